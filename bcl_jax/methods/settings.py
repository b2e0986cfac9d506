"""The arguments of a method or a model that a config can set, with their types."""

import inspect
import sys
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bcl_jax.game.saddle import Game
from bcl_jax.models.network import arguments_of

_SCALARS = float, int, bool, str  # Of a union, the first of these counts.


class Setting(NamedTuple):
    """An argument's default and its type.

    Attributes:
        default: its value unless a config sets it.
        kind: bool, int, float, str, tuple or `Game`, or `object` for any plain value.
        optional: whether it may be None.
        item: the kind of a tuple's entries.
    """

    default: Any
    kind: type
    optional: bool = False
    item: type = object


def is_plain(value: object) -> bool:
    """Whether JSON can hold it."""
    if isinstance(value, tuple):
        return type(value) is tuple and all(map(is_plain, value))
    return value is None or isinstance(value, _SCALARS)


def _alternatives(annotation: Any) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [option for argument in arguments for option in _alternatives(argument)]
    if origin is typing.Annotated:
        return _alternatives(arguments[0])
    return list(map(type, arguments)) if origin is typing.Literal else [annotation]


def _setting(default: Any, annotation: Any) -> Setting | None:
    """None if no config can set an argument like this."""
    if not is_plain(default):
        return Setting(default, Game) if isinstance(default, Game) else None
    options = _alternatives(annotation)
    optional = default is None or type(None) in options
    sequences = [o for o in options if (typing.get_origin(o) or o) in (tuple, Sequence)]
    scalars = [kind for kind in _SCALARS if kind in options]
    if isinstance(default, tuple) or (default is None and sequences and not scalars):
        items = {item for o in sequences for item in typing.get_args(o)} - {...}
        item = items.pop() if len(items) == 1 and items <= set(_SCALARS) else object
        # A default that contradicts its annotation must still be a valid value.
        fits = all(type(v) is item or (type(v), item) == (int, float) for v in default or ())
        if fits and default and item is float:
            default = tuple(map(float, default))
        return Setting(default, tuple, optional, item if fits else object)
    if default is None:
        if annotation in (inspect.Parameter.empty, Any) or isinstance(annotation, str):
            return Setting(None, object, True)
        return Setting(None, scalars[0], True) if scalars else None
    if type(default) is int and float in options:
        return Setting(float(default), float, optional)
    return Setting(default, type(default), optional)


def _evaluated(annotation: Any, factory: Any) -> Any:
    """An annotation that is text, as under `from __future__ import annotations`, as an object."""
    if not isinstance(annotation, str):
        return annotation
    target = inspect.unwrap(getattr(factory, "func", factory))
    # The module of a file that was run is gone, but its functions keep its names.
    members = [target, *(vars(target).values() if isinstance(target, type) else ())]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    names = dict(getattr(sys.modules.get(target.__module__), "__dict__", {}))
    for function in functions:
        names |= function.__globals__
    try:
        return eval(annotation, names)
    except (NameError, AttributeError, TypeError, SyntaxError):  # It is for type checkers alone.
        return annotation


def settings_of(factory: Callable[..., Any], skip: int) -> dict[str, Setting]:
    """The arguments after the first `skip` whose default is plain or a `Game`.

    The type is the annotated one, or else the default's.
    """
    found = {
        p.name: _setting(p.default, _evaluated(p.annotation, factory))
        for p in list(arguments_of(factory).values())[skip:]
        if p.name not in ("name", "rngs")  # The first is the key of the factory itself.
    }
    return {name: setting for name, setting in found.items() if setting}


def game_settings(game: Game) -> dict[str, Setting]:
    """Its plain fields. The bounds belong to the data, and come from the `Problem`."""
    found = {
        k: _setting(v, Game.__annotations__[k]) for k, v in vars(game).items() if k != "bounds"
    }
    return {name: setting for name, setting in found.items() if setting}
