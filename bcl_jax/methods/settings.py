"""The arguments of a method or a model that a config can set, with their types."""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bcl_jax.models.network import arguments_of

_SCALARS = float, int, bool, str  # Of a union, the first of these counts.


class Setting(NamedTuple):
    """An argument's default and its type.

    Attributes:
        default: its value unless a config sets it.
        kind: bool, int, float, str or tuple, or `object` for any plain value.
        optional: whether it may be None.
        item: the kind of a tuple's entries.
    """

    default: Any
    kind: type
    optional: bool = False
    item: type = object


def _is_plain(value: object) -> bool:
    """Whether JSON can hold the value."""
    if isinstance(value, tuple):
        return type(value) is tuple and all(map(_is_plain, value))
    return value is None or isinstance(value, _SCALARS)


def _alternatives(annotation: Any) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [option for argument in arguments for option in _alternatives(argument)]
    return list(map(type, arguments)) if origin is typing.Literal else [annotation]


def setting(default: Any, annotation: Any) -> Setting | None:
    """The setting with this default and annotation, or None if no config could hold its value.

    The type is the annotated one, or else the default's.
    """
    if not _is_plain(default):
        return None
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
        if annotation in (inspect.Parameter.empty, Any):
            return Setting(None, object, True)
        return Setting(None, scalars[0], True) if scalars else None
    if type(default) is int and float in options:
        return Setting(float(default), float, optional)
    return Setting(default, type(default), optional)


def _type_hint(parameter: inspect.Parameter, factory: Any) -> Any:
    """A parameter's annotation, also where `from __future__ import annotations` made it text."""
    function = getattr(factory, "func", factory)
    function = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
    # The module of a file that was run is gone, but its functions keep its names.
    names = getattr(inspect.unwrap(function), "__globals__", {})
    # One by one, since another parameter's type may be imported for type checkers alone.
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        return typing.get_type_hints(holder, names)["hint"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Any


def settings_of(factory: Callable[..., Any], skip: int) -> dict[str, Setting]:
    """The `setting` of each argument after the first `skip` that has one."""
    found = {
        parameter.name: setting(parameter.default, _type_hint(parameter, factory))
        for parameter in list(arguments_of(factory).values())[skip:]
        if parameter.name not in ("name", "rngs")  # The first is the key of the factory itself.
    }
    return {name: own for name, own in found.items() if own}
