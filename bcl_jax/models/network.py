"""A Flax module as two pure functions over its weights. `nnx_modules` adapts NNX's modules."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import PyTree

FEATURES = "features"
"""The name under which a module sows its hidden features."""
_BATCH_STATS = "batch_stats"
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


Tap = Callable[[str, jax.Array], jax.Array]
"""`(layer, output) → output`, called as each submodule returns. A layer's name is its path."""


@dataclasses.dataclass(frozen=True)
class Shifted:
    """Inputs, and an offset `[examples, entries]` to add to the output of one layer."""

    inputs: jax.Array
    layer: str
    offset: jax.Array

    def __getitem__(self, rows: slice) -> "Shifted":
        return Shifted(self.inputs[rows], self.layer, self.offset[rows])

    def __len__(self) -> int:
        return len(self.inputs)

    def tap(self) -> Tap:
        """A `Tap` that adds the offset in one pass. A layer that runs twice is shifted once."""
        pending = {self.layer: self.offset}

        def add(layer: str, output: jax.Array) -> jax.Array:
            if layer not in pending or output.size != self.offset.size:
                return output
            return output + pending.pop(layer).reshape(output.shape).astype(output.dtype)

        return add


def tapped(tap: Tap | None, path: Sequence[object], output: Any) -> Any:
    """The output of the layer at `path`, passed through `tap` if it is a submodule's array."""
    if tap and path and isinstance(output, jax.Array):
        return tap("/".join(map(str, path)), output)
    return output


class Network(NamedTuple):
    """A model as two pure functions.

    Attributes:
        init: `(key, inputs) → weights`.
        apply: `(weights, inputs, key, features, frozen, tap) → (outputs, statistics, features)`.
            With None as the key it runs in inference mode. The hidden features are given only if
            `features` holds. `frozen` is the part of `weights.params` that does not train: the
            `frozen_layers` keep their batch statistics, and normalise by them.
    """

    init: Callable[[jax.Array, jax.Array], Weights]
    apply: Callable[
        [Weights, jax.Array, jax.Array | None, bool, PyTree, Tap | None],
        tuple[jax.Array, PyTree, tuple[jax.Array, ...]],
    ]


def computing_in(dtype: str, network: Network) -> Network:
    """A network that rounds parameters and inputs to `dtype`. Its results keep their types."""

    def cast(tree: PyTree, to: str) -> PyTree:
        return jax.tree.map(
            lambda a: a.astype(to) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree
        )

    def apply(weights: Weights, inputs: jax.Array, *rest: Any) -> Any:
        params, inputs = cast((weights.params, inputs), dtype)
        outputs, stats, hidden = network.apply(Weights(params, weights.stats), inputs, *rest)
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
    """The sown features: the submodules' by name, then the top module's in the order of sowing."""
    sown = {path: value for path, value in flatten_dict(intermediates).items() if FEATURES in path}
    paths = sorted(sown, key=lambda path: (path[0] == FEATURES, str(path[: path.index(FEATURES)])))
    return tuple(jax.tree.leaves([sown[path] for path in paths]))


def frozen_layers(stats: PyTree, params: PyTree, frozen: PyTree) -> set[tuple[Any, ...]]:
    """The paths of the layers that hold some of `stats`, and whose `params` are all in `frozen`.

    A layer without parameters goes with the nearest module around it that has some.
    """
    if not frozen:
        return set()
    fixed, trains = flatten_dict(frozen), dict[tuple[Any, ...], bool]()
    for path in flatten_dict(params):
        for depth in range(len(path)):
            trains[path[:depth]] = trains.get(path[:depth], False) or path not in fixed

    def is_frozen(layer: tuple[Any, ...]) -> bool:
        return not trains[layer] if layer in trains else is_frozen(layer[:-1])

    return set(filter(is_frozen, {path[:-1] for path in flatten_dict(stats)}))


def keep_statistics(layers: set[tuple[Any, ...]], before: PyTree, after: PyTree) -> PyTree:
    """The statistics `after` a pass, with those of `layers` as they were `before`."""

    def choose(path: tuple[Any, ...], old: jax.Array, new: jax.Array) -> jax.Array:
        return old if tuple(getattr(key, "key", key) for key in path[:-1]) in layers else new

    return jax.tree.map_with_path(choose, before, after) if layers else after


def _running_averages(layers: set[tuple[Any, ...]]) -> contextlib.AbstractContextManager[None]:
    """A block in which the Linen batch norms among `layers` are in inference mode."""

    def switch(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, mode = context.module, "use_running_average"
        is_norm = context.method_name == "__call__" and isinstance(layer, nn.BatchNorm)
        if is_norm and layer.path in layers:
            # Flax takes the mode from just one of three places.
            if layer.use_running_average is not None:
                object.__setattr__(layer, mode, True)  # `apply` works on a copy of the module.
            elif mode in kwargs:
                kwargs = {**kwargs, mode: True}
            elif len(args) == 2 and args[1] is False:
                args = args[0], True
        return call(*args, **kwargs)

    return nn.intercept_methods(switch) if layers else contextlib.nullcontext()


def after_layers(
    hook: Callable[[nn.Module, Sequence[Any], Any], Any],
) -> contextlib.AbstractContextManager[None]:
    """A block in which each Linen module returns `hook(layer, arguments, output)`."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output, layer = call(*args, **kwargs), context.module
        is_layer = context.method_name == "__call__" and layer.scope
        return hook(layer, args, output) if is_layer else output

    return nn.intercept_methods(intercept)


def linen_network(module: nn.Module) -> Network:
    """The `Network` of a Linen module."""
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
        weights: Weights, inputs: Any, key: Any, features: bool, frozen: PyTree, tap: Tap | None
    ) -> Any:
        variables, train = {"params": weights.params, **weights.stats}, key is not None
        # Flax draws from "params" for any stream that is not named.
        rngs = {} if key is None else {"dropout": key, "params": jax.random.fold_in(key, 1)}
        mutable = [*(weights.stats if train else ()), *(["intermediates"] if features else ())]
        layers = frozen_layers(weights.stats.get(_BATCH_STATS, {}), weights.params, frozen)
        tapping = after_layers(lambda layer, _, output: tapped(tap, layer.path, output))
        with _running_averages(layers), tapping if tap else contextlib.nullcontext():
            outputs, changed = bound("apply", train)(variables, inputs, rngs=rngs, mutable=mutable)
        stats = {name: changed[name] for name in weights.stats} if train else weights.stats
        stats = keep_statistics({(_BATCH_STATS, *path) for path in layers}, weights.stats, stats)
        return outputs, stats, sown_features(changed.get("intermediates", {}))

    return Network(init, apply)


def is_module(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Whoever holds an NNX module has imported it.
    return isinstance(value, nn.Module) or (nnx is not None and isinstance(value, nnx.Module))


def sized(model: Any, outputs: int, **settings: Any) -> Model:
    """The model that a class or function makes for this many outputs. A module is kept."""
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
