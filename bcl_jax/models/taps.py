"""A view of the dense layers inside an unmodified network."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax

from bcl_jax.models.mlp import Linear


@contextlib.contextmanager
def tap_dense_layers(
    offsets: Mapping[str, jax.Array] | None = None,
) -> Iterator[dict[str, jax.Array]]:
    """Collects the input of each dense layer that runs inside the block, by path and in order.

    `offsets` are added to the layers' outputs. The gradient in an offset is that in the output.
    """
    inputs: dict[str, jax.Array] = {}

    def tap(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output = call(*args, **kwargs)
        if context.method_name != "__call__" or not isinstance(context.module, Linear | nn.Dense):
            return output
        path = "/".join(context.module.path)
        inputs[path] = args[0]
        return output if offsets is None else output + offsets[path]

    with nn.intercept_methods(tap):
        yield inputs
