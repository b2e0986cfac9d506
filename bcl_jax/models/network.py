"""A network as two pure functions over its weights."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bcl_jax.errors import UserError
from bcl_jax.game.cost import PyTree

# The usual names of a module's mode, each with its value in training.
_MODES = {
    "train": True,
    "training": True,
    "is_train": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Weights(NamedTuple):
    """A network's trained parameters, and its other variables, such as batch statistics."""

    params: PyTree
    stats: PyTree

    @classmethod
    def from_variables(cls, variables: Any) -> "Weights":
        """From what a Linen module's `init` gives."""
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise UserError(
                'Linen variables have a key "params". An NNX module brings its own weights: '
                "give the module itself as the model."
            )
        others = {name: value for name, value in variables.items() if name != "params"}
        return cls(variables["params"], others)


class Network(NamedTuple):
    init: Callable[[jax.Array, jax.Array], Weights]
    """`(key, inputs) → weights`"""
    apply: Callable[[Weights, jax.Array, jax.Array | None], tuple[jax.Array, PyTree]]
    """`(weights, inputs, key) → outputs, statistics`. Without a key it runs in inference mode."""


def computing_in(dtype: str, network: Network) -> Network:
    """Rounds parameters and inputs to `dtype` for each pass. All that it returns keeps its type."""

    def cast(tree: PyTree, to: str) -> PyTree:
        return jax.tree.map(
            lambda a: a.astype(to) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree
        )

    def apply(weights: Weights, inputs: jax.Array, key: jax.Array | None) -> Any:
        params, inputs = cast((weights.params, inputs), dtype)
        outputs, stats = network.apply(Weights(params, weights.stats), inputs, key)
        return cast(outputs, "float32"), optax.tree.cast_like(stats, weights.stats)

    return network._replace(apply=apply)


def mode_arguments(names: Any, train: bool) -> dict[str, Any]:
    """The values that put a module with these arguments or fields into its mode."""
    return {name: value == train for name, value in _MODES.items() if name in names}


def arguments_of(function: Any) -> dict[str, inspect.Parameter]:
    """The arguments of a function or a class."""
    call = functools.partial(function)  # It unwraps a partial, and so finds any class within.
    target: Any = call.func
    if isinstance(target, type):  # NNX's metaclass hides the arguments of `__init__`.
        target = functools.partial(inspect.getattr_static(target, "__init__"), None)
    return dict(
        inspect.signature(functools.partial(target, *call.args, **call.keywords)).parameters
    )
