import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bcl_jax.training.compiling import compile_hoisted, trace


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv(4, (3, 3), 2), (2, 7, 8, 3)),
        (nn.Conv(4, (3,), kernel_dilation=2), (2, 9, 3)),
        (nn.Conv(4, (3, 3), feature_group_count=2), (2, 5, 6, 2)),
        (nn.Conv(6, (3, 3), feature_group_count=2), (2, 5, 6, 4)),
        (nn.ConvTranspose(2, (3, 3), (2, 2)), (2, 4, 5, 3)),
    ],
)
def test_gradients_in_a_loop_keep_their_value_and_get_the_cpus_layout(layer, shape):
    x = jax.random.normal(jax.random.key(0), (2, *shape))
    weights = layer.init(jax.random.key(1), x[0])

    @functools.partial(jax.vmap, in_axes=(None, 0))
    def descend(weights, x):
        gradient = jax.grad(lambda pair: jnp.sin(layer.apply(*pair)).sum())

        def step(pair):
            return jax.tree.map(lambda a, g: a - 0.01 * g, pair, gradient(pair))

        def branch(index, pair):
            return jax.lax.cond(index > 0, step, lambda pair: pair, pair)

        return jax.lax.fori_loop(0, 3, branch, (weights, x))

    def layouts(platform):
        text = trace(descend, (weights, x), platform).program.lower().as_text()
        return {
            re.sub(r", \d", "", found) for found in re.findall(r"dim_numbers = (\S.*?\]), w", text)
        }

    assert layouts("cpu") == {"[b, f]x[0, i, o]->[b, f]"} != layouts("cuda")
    with jax.default_matmul_precision("highest"):
        ours = compile_hoisted(descend, (weights, x))(weights, x)
        expected = jax.jit(descend)(weights, x)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), ours, expected)


def test_a_narrow_kernels_gradient_is_a_matmul_of_the_same_value():
    layer, x = nn.Conv(5, (3, 3)), jax.random.normal(jax.random.key(0), (2, 16, 7, 8))
    weights = layer.init(jax.random.key(1), x)
    gradient = jax.grad(lambda weights, x: jnp.sin(layer.apply(weights, x)).mean())
    text = trace(gradient, (weights, x), "cpu").program.lower().as_text()
    assert (text.count("stablehlo.convolution"), text.count("stablehlo.dot_general")) == (1, 1)
    with jax.default_matmul_precision("highest"):
        ours, expected = compile_hoisted(gradient, (weights, x))(weights, x), gradient(weights, x)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), ours, expected)
