"""Configs from files and names, with the overrides of a command line."""

import importlib.resources
import os
import re
import runpy
import traceback
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from bcl_jax.errors import UserError, check_choice
from bcl_jax.experiment.config import checked, describe, key_type, update

FLAG = "--config."
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def load_config(spec: str | os.PathLike[str]) -> ConfigDict:
    """Loads `path.py[:variant]`, or `name[:variant]` for a config that ships with the package.

    >>> load_config("smnist_icl:adam,quick").method.name
    'adam'
    """
    spec = os.fspath(spec)
    # Colons may be part of a path, so the variant starts only after its suffix.
    in_file = re.fullmatch(r"(.*\.py)(?::(.*))?", spec)
    name, variant = in_file.groups("") if in_file else spec.partition(":")[::2]
    shipped = {
        path.stem: path
        for path in Path(str(importlib.resources.files("bcl_jax.configs"))).glob("[!_]*.py")
    }
    if not in_file:
        check_choice("config", name, shipped)
    path = Path(name).expanduser() if in_file else shipped[name]
    if not path.is_file():
        raise UserError(
            f"There is no file {path}. These configs need none: {', '.join(sorted(shipped))}."
        )
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config and (get_config(variant) if variant else get_config())
    except UserError:
        raise
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must define get_config(variant=''), which returns a ConfigDict.")
    return checked(config)


def apply_flags(config: ConfigDict, flags: Sequence[str]) -> None:
    """Applies `--config.key=value` or `--config.key value`. A bare boolean key means True."""
    words = list(flags)
    while words:
        word = words.pop(0)
        if not word.startswith(FLAG):
            raise UserError(f"Unexpected argument {word!r}. Write a setting as {FLAG}key=value.")
        key, equals, text = word.removeprefix(FLAG).partition("=")
        if key in ("method", "method.name", "quick"):
            raise UserError(
                f"{key} brings other settings with it, so it goes after the config's colon, "
                "as in smnist_icl:adam,quick."
            )
        kind = key_type(config, key)
        if not equals and kind is bool:
            text = "True"
        elif not equals:
            if not words or words[0].startswith("--"):
                raise UserError(f"{word} needs a value, as in {word}=VALUE.")
            text = words.pop(0)
        try:
            value = _BOOLEANS[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            raise UserError(f"{key} takes {describe(kind)}, not {text!r}.") from None
        update(config, {key: value})
