"""Convolutions that are fast on a CPU, also inside a compiled loop.

XLA's fast CPU kernels take images as NHWC and kernels as HWIO, and a gradient's convolutions have
other layouts. XLA transposes those only outside loops, and inside one falls back to code that is
12 to 19 times slower. So `with_fast_convolutions` writes the transposes into any traced program.
It also runs the groups that `vmap` makes of several runs one after another, which is faster.

The built-in networks know which of their layers are faster still as `convolve_by_patches`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.extend.core.primitives import conv_general_dilated_p


def _as_matmul(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Sequence[tuple[int, int]]
) -> jax.Array:
    """A convolution as one matmul with the image's patches."""
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    rows, columns, _, features = kernel.shape
    height, width = x.shape[1] - rows + 1, x.shape[2] - columns + 1
    shifts = [
        x[:, i : i + height : strides[0], j : j + width : strides[1]]
        for i in range(rows)
        for j in range(columns)
    ]
    patches = jnp.concatenate(shifts, axis=-1)
    flat = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, features)
    return flat.reshape(*patches.shape[:-1], features)


def convolve_by_patches(
    x: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **rest: Any
) -> jax.Array:
    """`conv_general_dilated`, on a CPU as a matmul. That wins with few channels or under vmap."""
    return jax.lax.platform_dependent(
        x,
        kernel,
        cpu=functools.partial(_as_matmul, strides=strides, padding=padding),
        default=lambda x, kernel: jax.lax.conv_general_dilated(x, kernel, strides, padding, **rest),
    )


def _split(array: jax.Array, groups: int) -> jax.Array:
    """Groups of channels, along a new first axis."""
    return jnp.moveaxis(array.reshape(*array.shape[:-1], groups, -1), -2, 0)


def _is_narrow_kernel_gradient(images: jax.Array, kernel: jax.Array, settings: Any) -> bool:
    """Recognises the gradient in a narrow 3×3 kernel, at stride 1 on large images."""
    plain = (
        settings["window_strides"] == settings["lhs_dilation"] == settings["rhs_dilation"] == (1, 1)
        and settings["padding"] == ((1, 1), (1, 1))
        and settings["feature_group_count"] == settings["batch_group_count"] == 1
        and settings["preferred_element_type"] in (None, images.dtype)
    )
    narrow = 8 <= len(images) <= 48 and kernel.shape[-1] <= 48
    return plain and narrow and images.shape[1:3] == kernel.shape[:2] and kernel.shape[0] >= 16


def _narrow_kernel_gradient(images: jax.Array, kernel: jax.Array, precision: Any) -> jax.Array:
    """A narrow kernel's gradient as one matmul of 3 shifts by 3. XLA's is up to thrice as slow."""
    x, gradient = images.transpose(3, 1, 2, 0), kernel.transpose(2, 0, 1, 3)
    padded, width = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), x.shape[2]
    columns = jnp.concatenate([padded[:, :, j : j + width] for j in range(3)], axis=-1)
    shifts = [jnp.pad(gradient, ((0, 0), (i, 2 - i), (0, 0), (0, 0))) for i in range(3)]
    rows = jnp.concatenate(shifts, axis=-1).reshape(-1, 3 * gradient.shape[-1])
    sums = jnp.dot(columns.reshape(len(rows), -1).T, rows, precision=precision)
    return sums.reshape(3, len(images), 3, -1).transpose(1, 2, 0, 3)


def _channels_last(
    images: jax.Array, kernel: jax.Array, *, dimension_numbers: Any, **settings: Any
) -> jax.Array:
    """A convolution of any layout as one in NHWC and HWIO, with transposes around it."""
    (batch, channels, *space), (outputs, inputs, *window), result = dimension_numbers
    images = images.transpose(batch, *space, channels)
    kernel = kernel.transpose(*window, inputs, outputs)
    last, groups = images.ndim - 1, settings["feature_group_count"]
    nhwc, hwio = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    settings["dimension_numbers"] = jax.lax.ConvDimensionNumbers(nhwc, hwio, nhwc)
    convolve = functools.partial(conv_general_dilated_p.bind, **settings)
    if 1 < groups < math.prod(kernel.shape[-2:]):  # A depthwise convolution is better left whole.
        parts = _split(images, groups), _split(kernel, groups)
        each = jax.lax.map(lambda part: convolve(*part, feature_group_count=1), parts)
        convolved = jnp.moveaxis(each, 0, -2).reshape(*each.shape[1:-1], -1)
    elif _is_narrow_kernel_gradient(images, kernel, settings):
        convolved = _narrow_kernel_gradient(images, kernel, settings["precision"])
    else:
        convolved = convolve(images, kernel)
    return convolved.transpose(np.argsort([result[0], *result[2:], result[1]]))


def _equations(equation: JaxprEqn) -> list[JaxprEqn]:
    if equation.primitive is not conv_general_dilated_p:
        params = {name: with_fast_convolutions(value) for name, value in equation.params.items()}
        same = all(params[name] is value for name, value in equation.params.items())
        return [equation if same else equation.replace(params=params)]
    with equation.ctx.manager:
        convolve = functools.partial(_channels_last, **equation.params)
        inner = jax.make_jaxpr(convolve)(*(operand.aval for operand in equation.invars)).jaxpr
    outer = dict(
        zip([*inner.invars, *inner.outvars], [*equation.invars, *equation.outvars], strict=True)
    )
    return [
        own.replace(
            invars=[v if isinstance(v, Literal) else outer.get(v, v) for v in own.invars],
            outvars=[outer.get(v, v) for v in own.outvars],
        )
        for own in inner.eqns
    ]


def with_fast_convolutions(traced: Any) -> Any:
    """The jaxpr with XLA's CPU layout in each convolution, or the same object if it has none."""
    if isinstance(traced, Jaxpr):
        equations = [new for old in traced.eqns for new in _equations(old)]
        same = list(map(id, equations)) == list(map(id, traced.eqns))
        return traced if same else traced.replace(eqns=equations)
    if hasattr(traced, "consts"):  # jax 0.10 wraps a jaxpr and its constants in another type.
        jaxpr = with_fast_convolutions(traced.jaxpr)
        return traced if jaxpr is traced.jaxpr else traced.replace(jaxpr=jaxpr)
    if type(traced) is tuple:  # The branches of a `cond`.
        branches = tuple(map(with_fast_convolutions, traced))
        return traced if list(map(id, branches)) == list(map(id, traced)) else branches
    return traced
