"""The fully connected network of the MNIST benchmarks, and its dense layer."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from bcl_jax.common.errors import check_count
from bcl_jax.models.network import FEATURES, after_layers


class Linear(nn.Module):
    """A dense layer as PyTorch has it, under which the published figures were measured.

    Weights and biases start uniform on ±1/√fan_in. The kernel is `[features, fan_in]`: JAX
    computes its gradient in that layout, and on a CPU transposing it costs more than the matmul.
    """

    features: int
    xavier: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        chex.assert_rank(x, 2)
        fan_in = x.shape[1]
        bound = (6 / (fan_in + self.features)) ** 0.5 if self.xavier else fan_in**-0.5

        def uniform(key: jax.Array, shape: Sequence[int]) -> jax.Array:
            return jax.random.uniform(key, shape, jnp.float32, -bound, bound)

        kernel = self.param("kernel", uniform, (self.features, fan_in))
        bias = self.param(
            "bias", nn.initializers.zeros if self.xavier else uniform, (self.features,)
        )
        return jnp.einsum("bi,oi->bo", x, kernel) + bias[None]


class MLP(nn.Module):
    """A multilayer perceptron: flattened inputs → `depth` ReLU layers → `outputs` logits.

    It starts from PyTorch's default weights, under which the published figures were measured.

    Attributes:
        outputs: the number of logits, which is `Scenario.outputs`.
        width: the units in each hidden layer.
        depth: the number of hidden layers. 0 gives a linear model.
        xavier: starts from weights uniform on ±√(6/(fan_in + fan_out)) and no bias instead (Glorot
            & Bengio 2010), as Mammoth's network does.

    Examples:
        >>> import bcl_jax, jax, numpy as np
        >>> model = bcl_jax.MLP(10, width=32, depth=1)
        >>> variables = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 28, 28)))
        >>> {name: layer["kernel"].shape for name, layer in variables["params"].items()}
        {'head': (10, 32), 'hidden_0': (32, 784)}
    """

    outputs: int
    width: int = 400
    depth: int = 2
    xavier: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        check_count("model.width", self.width)
        check_count("model.depth", self.depth, 0, 100)
        x = x.reshape(len(x), -1)
        for layer in range(self.depth):
            x = nn.relu(Linear(self.width, self.xavier, name=f"hidden_{layer}")(x))
            self.sow("intermediates", FEATURES, x)
        return Linear(self.outputs, self.xavier, name="head")(x)


@contextlib.contextmanager
def tap_dense_layers(
    offsets: Mapping[str, jax.Array] | None = None,
) -> Iterator[dict[str, jax.Array]]:
    """Collects the input of each dense layer that runs inside the block, by path and in order.

    `offsets` are added to the layers' outputs. The gradient in an offset is that in the output.
    """
    inputs: dict[str, jax.Array] = {}

    def collect(layer: nn.Module, arguments: Sequence[Any], output: Any) -> Any:
        if not isinstance(layer, Linear | nn.Dense):
            return output
        inputs[path := "/".join(layer.path)] = arguments[0]
        return output if offsets is None else output + offsets[path]

    with after_layers(collect):
        yield inputs
