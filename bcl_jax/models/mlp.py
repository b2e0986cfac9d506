"""The fully connected network of the MNIST benchmarks."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def dense(x: jax.Array, features: int, name: str) -> jax.Array:
    """A dense layer whose weights and biases start uniform on ±1/√fan_in.

    That is PyTorch's default, under which the published figures were measured.
    """
    bound = x.shape[-1] ** -0.5

    def uniform(key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return nn.Dense(features, kernel_init=uniform, bias_init=uniform, name=name)(x)


class MLP(nn.Module):
    """Flattened inputs → `depth` ReLU layers of `width` units → `outputs` logits (Hsu et al. 2018)."""

    outputs: int
    width: int = 400
    depth: int = 2

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for layer in range(self.depth):
            x = nn.relu(dense(x, self.width, f"hidden_{layer}"))
        return dense(x, self.outputs, "head")
