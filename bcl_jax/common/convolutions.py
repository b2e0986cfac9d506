"""Convolutions that stay fast inside a compiled loop on a CPU.

XLA's fast CPU kernels take images as NHWC and kernels as HWIO, and a gradient's convolutions have
other layouts. XLA transposes those only outside loops, and inside one falls back to code that is
12 to 19 times slower. So the transposes are written into the traced program here.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn


def _channels_last(
    images: jax.Array, kernel: jax.Array, *, dimension_numbers: Any, **settings: Any
) -> jax.Array:
    """The same convolution, with transposes around it."""
    (batch, channels, *space), (outputs, inputs, *window), result = dimension_numbers
    last = images.ndim - 1
    nhwc, hwio = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    convolved = jax.lax.conv_general_dilated_p.bind(
        images.transpose(batch, *space, channels),
        kernel.transpose(*window, inputs, outputs),
        dimension_numbers=jax.lax.ConvDimensionNumbers(nhwc, hwio, nhwc),
        **settings,
    )
    return convolved.transpose(np.argsort([result[0], *result[2:], result[1]]))


def _equations(equation: JaxprEqn) -> list[JaxprEqn]:
    if equation.primitive is not jax.lax.conv_general_dilated_p:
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
            invars=[outer.get(v, v) for v in own.invars],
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
    if isinstance(traced, ClosedJaxpr):
        jaxpr = with_fast_convolutions(traced.jaxpr)
        return traced if jaxpr is traced.jaxpr else ClosedJaxpr(jaxpr, traced.consts)
    if type(traced) is tuple:  # The branches of a `cond`.
        branches = tuple(map(with_fast_convolutions, traced))
        return traced if list(map(id, branches)) == list(map(id, traced)) else branches
    return traced
