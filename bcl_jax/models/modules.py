"""Any Flax module, or what makes one, as a `Network`."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from bcl_jax.errors import UserError
from bcl_jax.models.network import Network, Weights, arguments_of, mode_arguments

Model = Callable[..., Any]
"""A module, or a function of `rngs` that builds an NNX module and so gives each seed its own."""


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

    def apply(weights: Weights, inputs: jax.Array, key: jax.Array | None) -> Any:
        variables = {"params": weights.params, **weights.stats}
        if key is None:
            return bound("apply", False)(variables, inputs), weights.stats
        # Flax draws from "params" for any stream that is not named.
        rngs = {"dropout": key, "params": jax.random.fold_in(key, 1)}
        return bound("apply", True)(variables, inputs, rngs=rngs, mutable=list(weights.stats))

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
