"""The value of a config key: checked against its type, read from text, and written as text."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

from bcl_jax.common.errors import UserError
from bcl_jax.methods.settings import Setting

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_WORDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    dict: "a dict",
    tuple: "a tuple, as in (64, 32)",
    object: "a number, True, False, text, a tuple",
}


def _refusal(key: str, setting: Setting, value: object) -> UserError:
    wanted = _WORDS.get(setting.kind, "text") + (" or None" if setting.kind is object else "")
    return UserError(f"{key} takes {wanted}, not {value!r}.")


def split_list(text: str) -> list[str]:
    """The words between those commas that are in no brackets."""
    words, depth = [""], 0
    for letter in text:
        depth += (letter in "([") - (letter in ")]")
        if letter == "," and depth <= 0:
            words.append("")
        else:
            words[-1] += letter
    return [word.strip() for word in words if word.strip()]


def _entries(text: str) -> list[str]:
    words = split_list(text)
    enclosed = len(words) == 1 and words[0][0] in "([" and words[0][-1] in ")]"
    return split_list(words[0][1:-1]) if enclosed else words


def _guess(text: str) -> Any:
    """The value of a key that has no annotation."""
    if text and (entries := _entries(text)) != [text.strip()]:
        return tuple(map(_guess, entries))
    for kind in int, float:
        with contextlib.suppress(ValueError):
            if math.isfinite(number := kind(text)):
                return number
    return {"true": True, "false": False, "none": None}.get(text.lower(), text.strip("'\""))


def parse(key: str, setting: Setting, text: str) -> Any:
    """A value as a command line spells it."""
    kind = setting.kind
    if setting.optional and text.lower() == "none":
        return None
    if kind is tuple:
        item, name = Setting(None, setting.item), f"Each entry of {key}"
        return tuple(parse(name, item, word.strip("'\"")) for word in _entries(text))
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        return _guess(text) if kind is object else kind(text)
    except (KeyError, ValueError):
        raise _refusal(key, setting, text) from None


def typed(key: str, setting: Setting, value: Any) -> Any:
    """`value` in the key's type. A list, which is how JSON holds a tuple, becomes one again."""
    kind, value = setting.kind, os.fspath(value) if isinstance(value, Path) else value
    if value is None and (setting.optional or kind is object):
        return None
    if isinstance(value, str) and (kind is tuple or (kind is object and value.startswith("("))):
        return parse(key, setting, value)
    if kind in (tuple, object) and isinstance(value, tuple | list):
        item, name = Setting(None, setting.item), f"Each entry of {key}"
        return tuple(typed(name, item, entry) for entry in value)
    if kind is object and isinstance(value, int | float | str):
        return value
    allowed: Any = (int, float) if kind is float else kind
    if (
        kind is object
        or not isinstance(value, allowed)
        or isinstance(value, bool) != (kind is bool)
    ):
        raise _refusal(key, setting, value)
    return float(value) if kind is float else value


def swept(value: Any) -> Any:
    """A value as a sweep records it. A tuple is text, which JSON and CSV give back unchanged."""
    return str(value) if isinstance(value, tuple) else value
