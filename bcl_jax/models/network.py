"""Any Flax module as two pure functions over its weights."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import PyTree

FEATURES = "features"
"""The name under which a module sows its hidden features."""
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
    """A network's trained parameters, and its other variables.

    Attributes:
        params: the parameters that the optimiser trains.
        stats: the other variables, such as batch statistics.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.Weights.from_variables({"params": {"w": 1.0}, "batch_stats": {"mean": 0.0}})
        Weights(params={'w': 1.0}, stats={'batch_stats': {'mean': 0.0}})
    """

    params: PyTree
    stats: PyTree

    @classmethod
    def from_variables(cls, variables: Any) -> "Weights":
        """The weights in `variables`, the dict that a Linen module's `init` gives."""
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise UserError(
                'Linen variables have a key "params". An NNX module brings its own weights: '
                "give the module itself as the model."
            )
        others = {name: value for name, value in variables.items() if name != "params"}
        return cls(variables["params"], others)


class Apply(Protocol):
    def __call__(
        self, weights: Weights, inputs: jax.Array, key: jax.Array | None, features: bool = False
    ) -> tuple[jax.Array, PyTree, tuple[jax.Array, ...]]:
        """The outputs, the statistics and, if asked for, the hidden features.

        Without a key it runs in inference mode.
        """


class Network(NamedTuple):
    init: Callable[[jax.Array, jax.Array], Weights]
    """`(key, inputs) → weights`"""
    apply: Apply


def computing_in(dtype: str, network: Network) -> Network:
    """Rounds parameters and inputs to `dtype` for each pass. All that it returns keeps its type."""

    def cast(tree: PyTree, to: str) -> PyTree:
        return jax.tree.map(
            lambda a: a.astype(to) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree
        )

    def apply(
        weights: Weights, inputs: jax.Array, key: jax.Array | None, features: bool = False
    ) -> Any:
        params, inputs = cast((weights.params, inputs), dtype)
        outputs, stats, hidden = network.apply(
            Weights(params, weights.stats), inputs, key, features
        )
        outputs, hidden = cast((outputs, hidden), "float32")
        return outputs, optax.tree.cast_like(stats, weights.stats), hidden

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


Model = Callable[..., Any]
"""A module, or a function of `rngs` that builds an NNX module and so gives each seed its own."""


def sown_features(intermediates: Mapping[Any, Any]) -> tuple[jax.Array, ...]:
    """Those of submodules, by name, and then the top module's in the order of sowing."""
    sown = {path: value for path, value in flatten_dict(intermediates).items() if FEATURES in path}
    paths = sorted(sown, key=lambda path: (path[0] == FEATURES, str(path[: path.index(FEATURES)])))
    return tuple(jax.tree.leaves([sown[path] for path in paths]))


def _linen(module: nn.Module) -> Network:
    fields = {field.name for field in dataclasses.fields(module)}
    # Flax refuses a mode that is given both as a field and as an argument.
    in_call = {
        name for name in arguments_of(module.__call__) if getattr(module, name, None) is None
    }

    def bound(method: str, train: bool) -> Callable[..., Any]:
        changes = mode_arguments(fields - in_call, train)
        own = module.clone(**changes) if changes else module
        return functools.partial(getattr(own, method), **mode_arguments(in_call, train))

    def init(key: jax.Array, inputs: jax.Array) -> Weights:
        return Weights.from_variables(bound("init", False)(key, inputs))

    def apply(
        weights: Weights, inputs: jax.Array, key: jax.Array | None, features: bool = False
    ) -> Any:
        variables, train = {"params": weights.params, **weights.stats}, key is not None
        # Flax draws from "params" for any stream that is not named.
        rngs = {} if key is None else {"dropout": key, "params": jax.random.fold_in(key, 1)}
        mutable = [*(weights.stats if train else ()), *(["intermediates"] if features else ())]
        outputs, changed = bound("apply", train)(variables, inputs, rngs=rngs, mutable=mutable)
        stats = {name: changed[name] for name in weights.stats} if train else weights.stats
        return outputs, stats, sown_features(changed.get("intermediates", {}))

    return Network(init, apply)


def is_module(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Whoever holds an NNX module has imported it.
    return isinstance(value, nn.Module) or (nnx is not None and isinstance(value, nnx.Module))


def as_network(model: Model) -> Network:
    if isinstance(model, nn.Module):
        return _linen(model)
    if is_module(model) or (callable(model) and "rngs" in arguments_of(model)):
        # NNX reads JAX's private names, so a new JAX can break its import. Only its users pay.
        from bcl_jax.models.nnx_modules import nnx_network

        return nnx_network(model)
    raise UserError(
        f"The model must be a Flax module, or a function of `rngs` that builds one, not {model!r}."
    )


def sized(model: Any, outputs: int, **settings: Any) -> Model:
    """A model as it is, or the one that a class or function makes for this many outputs."""
    if is_module(model) or not callable(model) or list(arguments_of(model)) == ["rngs"]:
        return model
    arguments = arguments_of(model)
    needed = [
        name
        for name, argument in arguments.items()
        if argument.default is argument.empty
        and argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        and name != "rngs"
    ]
    # A first argument with a default, such as `hidden=256`, would silently take the number.
    if not needed or needed != list(arguments)[:1]:
        raise UserError(
            "A model's class or function gets the number of outputs as its first argument, which "
            f"alone must have no default. This one needs {', '.join(needed) or 'none'}. "
            "Wrap it, as in `lambda outputs: Net(classes=outputs)` or, for NNX, "
            "`lambda outputs, rngs: Net(784, outputs, rngs=rngs)`."
        )
    if "rngs" in arguments:
        return lambda rngs: model(outputs, rngs=rngs, **settings)
    return model(outputs, **settings)
