"""An NNX module as a `Network`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from bcl_jax.models.network import Network, Weights, arguments_of, mode_arguments, sown_features


def _weights(module: nnx.Module) -> Weights:
    params, _, stats = nnx.state(module, nnx.Param, nnx.RngState, ...)
    return Weights(nnx.to_pure_dict(params), nnx.to_pure_dict(stats))


def _network(build: Callable[[jax.Array], nnx.Module]) -> Network:
    graph, like = nnx.split(nnx.eval_shape(lambda: build(jax.random.key(0))))

    def apply(
        weights: Weights, inputs: jax.Array, key: jax.Array | None, features: bool = False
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
        module.train() if train else module.eval()
        arguments = arguments_of(module.__call__)
        extra = {"rngs": rngs} if "rngs" in arguments else {}
        call = nnx.capture(module, nnx.Intermediate)
        outputs, sown = call(inputs, **mode_arguments(arguments, train), **extra)
        stats = _weights(module).stats if train else weights.stats
        return outputs, stats, sown_features(nnx.to_pure_dict(sown)) if features else ()

    return Network(lambda key, inputs: _weights(build(key)), apply)


def nnx_network(model: Callable[..., Any]) -> Network:
    """From a module, or from a function of `rngs` that builds one."""
    if isinstance(model, nnx.Module):
        parts = nnx.split(nnx.clone(model))
        return _network(lambda key: nnx.merge(*parts, copy=True))
    return _network(lambda key: model(rngs=nnx.Rngs(key)))
