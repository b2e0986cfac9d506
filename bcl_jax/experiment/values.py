"""The value of a config key: read from text, and checked against the key's type."""

import ast
import contextlib
import math
import os
import re
from pathlib import Path
from typing import Any

from bcl_jax.common.errors import UserError
from bcl_jax.methods.settings import Setting

_CONSTANTS = {"true": True, "false": False, "none": None}
_KINDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a dict",
    tuple: "a tuple, as in (64, 32)",
    object: "a number, True, False, text, a tuple or None",
}


def split_list(text: str) -> list[str]:
    """The parts between those commas that are in no brackets."""
    parts = re.findall(r"(?:[(\[][^)\]]*[)\]]|[^,])+", text)
    return [part.strip() for part in parts if part.strip()]


def list_entries(text: str | None) -> list[str]:
    """The entries of a list, bare or as Python prints it. Without commas, spaces separate them.

    >>> [list_entries(text) for text in ("3,1", "[3 1]", "('a, b', 'c')", "block_[12]*")]
    [['3', '1'], ['3', '1'], ['a, b', 'c'], ['block_[12]*']]
    """
    text = (text or "").strip()
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        if text.startswith(("(", "[")) and isinstance(
            value := ast.literal_eval(text), list | tuple
        ):
            return list(map(str, value))
    text = re.sub(r"^[(\[]([^][()]*)[)\]]$", r"\1", text)
    return [part.strip() for part in text.split("," if "," in text else None) if part.strip()]


def _literal(text: str) -> Any:
    """The Python literal that `text` spells, or else the text itself."""
    try:
        return _CONSTANTS[text.lower()] if text.lower() in _CONSTANTS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        entries = list_entries(text)  # Such as (relu,tanh), whose words have no quotes.
        return text if entries == text.split() else tuple(map(_literal, entries))


def parse(key: str, setting: Setting, text: str) -> Any:
    """A value as a command line spells it."""
    if setting.kind is str:
        return None if setting.optional and text.lower() == "none" else text
    value = _literal(text)
    if setting.kind is bool and text in ("0", "1"):
        value = bool(value)
    elif setting.kind is tuple and not isinstance(value, tuple | list | None):
        value = (value,)
    return typed(key, setting, value)


def typed(key: str, setting: Setting, value: Any) -> Any:
    """`value` in the key's type. A tuple may come as JSON's list, or as a sweep's text."""
    kind, value = setting.kind, os.fspath(value) if isinstance(value, Path) else value
    if isinstance(value, str) and (kind is tuple or (kind is object and value.startswith("("))):
        value = _literal(value)
    if value is None and (setting.optional or kind is object):
        return None
    if kind in (tuple, object) and isinstance(value, tuple | list):
        item, name = Setting(None, setting.item), f"Each entry of {key}"
        return tuple(typed(name, item, entry) for entry in value)
    wider: dict[Any, Any] = {float: int | float, object: int | float | str}
    if not isinstance(value, wider.get(kind, kind)) or (
        isinstance(value, bool) and kind in (int, float)
    ):
        raise UserError(f"{key} takes {_KINDS[kind]}, not {value!r}.")
    if isinstance(value, float) and not math.isfinite(value):  # JSON could not record it.
        raise UserError(f"{key} must be a finite number, not {value}.")
    return float(value) if kind is float else value
