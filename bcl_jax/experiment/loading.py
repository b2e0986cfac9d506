"""Configs from files and names."""

import importlib.resources
import os
import re
from pathlib import Path

from ml_collections import ConfigDict

from bcl_jax.common.errors import UserError, check_choice
from bcl_jax.experiment.config import checked, default_config, flatten, update
from bcl_jax.experiment.references import blaming, run_file


def _split(spec: str) -> tuple[str, str]:
    # Colons may be part of a path, and a variant may name a file: so it starts after the first
    # suffix, unless a name of at least two letters, which no drive has, comes first.
    in_file = not re.match(r"\w{2,}:[^:]*\.py:", spec) and re.fullmatch(
        r"(.*?\.py)(?::(.*))?", spec
    )
    return (in_file[1], in_file[2] or "") if in_file else spec.partition(":")[::2]


def load_config(spec: str | os.PathLike[str]) -> ConfigDict:
    """Loads `path.py[:variant]`, or `name[:variant]` for a config that ships with the package.

    >>> load_config("smnist_icl:adam,quick").method.name
    'adam'
    """
    name, variant = _split(os.fspath(spec))
    in_file = name.endswith(".py")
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
    with blaming(path):
        get_config = run_file(path).get("get_config")
        config = get_config and (get_config(variant) if variant else get_config())
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must define get_config(variant=''), which returns a ConfigDict.")
    config = checked(config)
    config.origin = os.fspath(spec)
    return config


def for_method(config: ConfigDict, method: str) -> ConfigDict:
    """`config` as its file gives it for another method, with the changes made since loading."""
    if method == config.method.name:
        return checked(config)
    if config.origin is None:
        loaded, other = default_config(config.method.name), default_config(method)
    else:
        name, variant = _split(config.origin)
        options = [
            word for word in variant.split(",") if word.strip() not in ("", config.method.name)
        ]
        loaded, other = (
            load_config(config.origin),
            load_config(f"{name}:{','.join([method, *options])}"),
        )
    if other.method.name != method:
        raise UserError(
            f"To sweep the method, get_config of {config.origin} must heed its variant."
        )
    before, keys = flatten(loaded), flatten(other)
    changes = {
        k: v
        for k, v in flatten(config).items()
        if (k in keys or k.startswith("model.")) and k != "sweep" and v != before.get(k)
    }
    update(other, changes)
    return other
