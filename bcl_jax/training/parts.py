"""A recipe's parts as JSON, and back. A file can name only what `BUILT_IN` lists."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from bcl_jax.common.errors import check_choice
from bcl_jax.data.transforms import crop_and_flip, random_crop
from bcl_jax.game.settings import Game
from bcl_jax.learning.named_optimizers import make_optimizer
from bcl_jax.learning.optimizers import DefaultOptimizer, default_optimizer
from bcl_jax.methods.table import METHODS
from bcl_jax.models.backbone import Backbone
from bcl_jax.models.convolutional import ConvNet, SlimResNet, WideResNet
from bcl_jax.models.mlp import MLP
from bcl_jax.models.network import arguments_of
from bcl_jax.sources.encoders import Encoder

_PARTS: list[Any] = [
    *(method.factory for method in METHODS.values()),
    *(MLP, ConvNet, SlimResNet, WideResNet, Backbone, Encoder, Game),
    *(default_optimizer, make_optimizer, optax.adam, optax.adamw, optax.sgd),
    *(crop_and_flip, random_crop, tuple, np.array),
]
BUILT_IN: dict[str, Callable[..., Any]] = {part.__name__: part for part in _PARTS}
OWN = {"own": True}
"""Stands for a value that is, or holds, the user's code."""
_FLAX_FIELDS = "parent", "name"


def _described(kind: str, part: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
    given, named = list(map(as_data, arguments)), {k: as_data(v) for k, v in keywords.items()}
    if not any(part is known for known in _PARTS) or OWN in (*given, *named.values()):
        return OWN
    return {kind: part.__name__, "arguments": given, "keywords": named}


def as_data(value: Any) -> Any:
    """`value` in JSON's types, or `OWN`. Defaults are written out, since they may change.

    >>> as_data(functools.partial(random_crop)), as_data(lambda key, x: x)
    ({'partial': 'random_crop', 'arguments': [], 'keywords': {'border': 4}}, {'own': True})
    """
    match value:
        case None | int() | float() | str():
            return value
        case list():
            return OWN if OWN in (entries := list(map(as_data, value))) else entries
        case DefaultOptimizer():
            return _described("call", default_optimizer, value.learning_rate)
        case tuple():
            return _described("call", type(value), list(value))
        case np.ndarray() | np.generic() | jax.Array():
            return _described("call", np.array, value.tolist()) if value.ndim else value.item()
    if type(value) in _PARTS:
        fields = [f.name for f in dataclasses.fields(value) if f.name not in _FLAX_FIELDS]
        return _described("call", type(value), **{name: getattr(value, name) for name in fields})
    if not callable(value) or (call := functools.partial(value)).func not in _PARTS:
        return OWN
    defaults = {
        name: argument.default
        for name, argument in arguments_of(call).items()
        if name not in _FLAX_FIELDS and as_data(argument.default) != OWN
    }
    return _described("partial", call.func, *call.args, **defaults | call.keywords)


def from_data(data: Any, parts: Mapping[str, Callable[..., Any]] = BUILT_IN) -> Any:
    """The value that `as_data` has described."""
    if isinstance(data, list):
        return [from_data(entry, parts) for entry in data]
    if not isinstance(data, dict):
        return data
    check_choice("part of a saved learner", name := data.get("call") or data["partial"], parts)
    keywords = {key: from_data(value, parts) for key, value in data["keywords"].items()}
    call = functools.partial(parts[name], *from_data(data["arguments"], parts), **keywords)
    return call() if "call" in data else call
