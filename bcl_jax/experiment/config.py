"""The keys of a config, their defaults, and how settings are put into it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict, config_dict

from bcl_jax.errors import UserError, check_choice
from bcl_jax.methods.table import METHODS

METHOD = "method.name"

Settings = Mapping[str, Any]
"""Values by dotted key, such as `{"train.epochs": 4}`."""


def default_config(method: str = "bcl") -> ConfigDict:
    """Every key that a run of `method` has. docs/configs.md describes them."""
    check_choice("method", method, METHODS)
    defaults = {
        "name": "experiment",
        "quick": False,
        "origin": config_dict.placeholder(str),
        "seeds": 1,
        "first_seed": 0,
        "runs_at_once": config_dict.placeholder(int),
        "matmul_precision": "default",
        "scenario": "class",
        "data": {
            "source": "mnist",
            "dir": config_dict.placeholder(str),
            "padding": 2,
            "normalize": True,
        },
        "stream": {"kind": "split", "tasks": 5, "randomize": False},
        "model": {"width": 400, "depth": 2},
        "train": {"epochs": 2, "batch_size": 128, "steps": config_dict.placeholder(int)},
        "optimizer": {
            "name": METHODS[method].optimizer,
            "learning_rate": 0.001,
            "schedule": "constant",
            "head_start": "own_task",
        },
        "method": {"name": method, **METHODS[method].settings()},
        "validation": {"fraction": 0.0, "tasks": config_dict.placeholder(int)},
        "checkpoint": {"seconds": 300.0, "keep": True},
    }
    sections = {k: ConfigDict(v) if isinstance(v, dict) else v for k, v in defaults.items()}
    # The sweep stays a plain dict, since its keys hold dots.
    return ConfigDict(sections | {"sweep": {}}, convert_dict=False).lock()


def make_config(
    variant: str,
    settings: Settings,
    methods: Mapping[str, Settings],
    options: Mapping[str, Settings],
) -> ConfigDict:
    """The config that a file's `get_config(variant)` returns.

    Args:
        variant: the words after the colon: at most one method (by default bcl), and any options.
        settings: what the experiment changes in `default_config`.
        methods: what each method changes in that.
        options: what each other word, such as "quick", changes after that, in this order. An entry
            such as "gem,quick" needs all its words. Settings of other methods are passed over.
    """
    for name in methods:
        check_choice("method", name, METHODS)
    words = _words(variant)
    for word in sorted(words.union(*map(_words, options))):
        check_choice("method or option", word, {*METHODS, *(k for k in options if "," not in k)})
    method, *others = words & METHODS.keys() or {"bcl"}
    if others:
        raise UserError(f"A run has one method, but {variant!r} names {len(others) + 1}.")
    config = default_config(method)
    update(config, {**settings, **methods.get(method, {}), "quick": "quick" in words})
    foreign = {f"method.{k}" for other in METHODS.values() for k in other.settings()} - flatten(
        config
    ).keys()
    for name, changes in options.items():
        if _words(name) <= {method, *words}:
            update(config, {key: value for key, value in changes.items() if key not in foreign})
    return config


def _words(text: str) -> set[str]:
    return {word.strip() for word in text.split(",")} - {""}


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """A config's values by dotted key. The sweep counts as one value."""
    sections = ConfigDict({key: value for key, value in config.items() if key != "sweep"})
    sweep = config.get("sweep", {})
    sweep = (
        flatten_dict(sweep.to_dict(), sep=".")
        if isinstance(sweep, ConfigDict)
        else copy.copy(sweep)
    )
    return flatten_dict(sections.to_dict(), sep=".") | {"sweep": sweep}


def holder(key: str, methods: Sequence[str]) -> ConfigDict:
    """The default config of the first of `methods` that has this key."""
    configs = [default_config(method) for method in methods]
    config = next((config for config in configs if key in flatten(config)), configs[0])
    _locate(config, key)
    return config


def key_type(config: ConfigDict, key: str) -> type:
    """The type of value that a dotted key takes."""
    section, name = _locate(config, key)
    return section.get_type(name)


def update(config: ConfigDict, settings: Settings) -> None:
    """Sets dotted keys in place. Unknown keys and values of the wrong type are refused."""
    for key, value in settings.items():
        section, name = _locate(config, key)
        kind = section.get_type(name)
        allowed = (int, float) if kind is float else kind
        unset = value is None and section[name] is None
        if not unset and (
            not isinstance(value, allowed) or isinstance(value, bool) != (kind is bool)
        ):
            raise UserError(f"{key} takes {describe(kind)}, not {value!r}.")
        section[name] = float(value) if kind is float and not unset else value


def describe(kind: type) -> str:
    """A type in the words of an error message."""
    words = {bool: "True or False", int: "a whole number", float: "a number", dict: "a dict"}
    return words.get(kind, "text")


def checked(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A copy with every key of `default_config`, and no other."""
    given = flatten(config)
    complete = default_config(given.get(METHOD, "bcl"))
    update(complete, given)
    return complete


def _locate(config: ConfigDict, key: str) -> tuple[ConfigDict, str]:
    keys = flatten(config)
    if key.startswith("method.") and key not in keys:
        own = [k for k in keys if k.startswith("method.") and k != METHOD]
        if not own:
            raise UserError(f"The method {config.method.name} has no settings, so it has no {key}.")
        check_choice(f"setting of {config.method.name}", key, own)
    check_choice("key", key, keys)
    section, _, name = key.rpartition(".")
    return config[section] if section else config, name
