"""An NNX module as a `Network`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from bcl_jax.common.pytrees import PyTree
from bcl_jax.models.network import (
    Network,
    Tap,
    Weights,
    arguments_of,
    frozen_layers,
    keep_statistics,
    mode_arguments,
    sown_features,
    tapped,
)


class _BatchNorm(nnx.BatchNorm):
    """A batch norm that keeps bfloat16, as Linen's does, so that later layers compute in it."""

    def __call__(self, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        y = super().__call__(x, *args, **kwargs)
        return y.astype(x.dtype) if self.dtype is None and x.dtype == jnp.bfloat16 else y


class _FrozenBatchNorm(_BatchNorm):
    """A batch norm that stays in inference mode, whatever its caller asks for."""

    def __call__(self, x: jax.Array, use_running_average: Any = None, **kwargs: Any) -> jax.Array:
        return super().__call__(x, True, **kwargs)


def _set_mode(module: nnx.Module, train: bool, frozen: set[tuple[Any, ...]]) -> None:
    """Switches a module, except for the layers in it that are `frozen` or in inference mode."""
    layers = [(path, layer) for path, layer in nnx.iter_modules(module) if path]
    held = [
        (layer, mode)
        for path, layer in layers
        for mode in ("deterministic", "use_running_average")
        if getattr(layer, mode, None) is True
        or (mode == "use_running_average" and hasattr(layer, mode) and path in frozen)
    ]
    module.train() if train else module.eval()
    for layer, mode in held:
        setattr(layer, mode, True)
    for path, layer in layers:
        if type(layer) is nnx.BatchNorm:  # NNX has no way to intercept a call.
            own = _FrozenBatchNorm if path in frozen else _BatchNorm
            object.__setattr__(layer, "__class__", own)


@functools.cache
def _with_tap(cls: type) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.bcl_jax_tap(cls.__call__(self, *args, **kwargs))

    return type(cls)(cls.__name__, (cls,), {"__call__": call})


def _set_taps(module: nnx.Module, tap: Tap) -> None:
    for path, layer in list(nnx.iter_modules(module)):
        if path and callable(layer):
            object.__setattr__(layer, "__class__", _with_tap(type(layer)))
            layer.bcl_jax_tap = functools.partial(tapped, tap, path)  # type: ignore[attr-defined]


def _weights(module: nnx.Module) -> Weights:
    params, _, stats = nnx.state(module, nnx.Param, nnx.RngState, ...)
    return Weights(nnx.to_pure_dict(params), nnx.to_pure_dict(stats))


def _network(build: Callable[[jax.Array], nnx.Module]) -> Network:
    graph, like = nnx.split(nnx.eval_shape(lambda: build(jax.random.key(0))))
    batch_stats = nnx.to_pure_dict(nnx.filter_state(like, nnx.BatchStat))

    def apply(
        weights: Weights, inputs: Any, key: Any, features: bool, frozen: PyTree, tap: Tap | None
    ) -> Any:
        train, rngs = key is not None, nnx.Rngs(0 if key is None else key)

        def fresh(leaf: jax.ShapeDtypeStruct) -> jax.Array:
            # The module's own streams start anew from `key`, so they need no place in the state.
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jax.random.split(rngs(), leaf.shape)
            return jnp.zeros(leaf.shape, leaf.dtype)

        state = jax.tree.map(fresh, like)
        for part in weights:
            nnx.replace_by_pure_dict(state, part)
        module = nnx.merge(graph, state)
        layers = frozen_layers(batch_stats, weights.params, frozen)
        _set_mode(module, train, layers)
        arguments = arguments_of(module.__call__)
        if tap:
            _set_taps(module, tap)
        extra = {"rngs": rngs} if "rngs" in arguments else {}
        call = nnx.capture(module, nnx.Intermediate)
        outputs, sown = call(inputs, **mode_arguments(arguments, train), **extra)
        stats = _weights(module).stats if train else weights.stats
        stats = keep_statistics(layers, weights.stats, stats)
        return outputs, stats, sown_features(nnx.to_pure_dict(sown)) if features else ()

    return Network(lambda key, inputs: _weights(build(key)), apply)


def nnx_network(model: Callable[..., Any]) -> Network:
    """The `Network` of an NNX module, or of a function of `rngs` that builds one."""
    if isinstance(model, nnx.Module):
        parts = nnx.split(nnx.clone(model))
        return _network(lambda key: nnx.merge(*parts, copy=True))
    return _network(lambda key: model(rngs=nnx.Rngs(key)))
