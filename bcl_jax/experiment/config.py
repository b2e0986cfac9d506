"""The keys of a config, their defaults, and how settings are put into it."""

from collections.abc import Mapping
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict, config_dict

from bcl_jax.errors import UserError, check_choice
from bcl_jax.methods.table import METHODS

Settings = Mapping[str, Any]
"""Values by dotted key, such as `{"train.epochs": 4}`."""


def default_config(method: str = "bcl") -> ConfigDict:
    """Every key that a run of `method` has. docs/configs.md describes them."""
    check_choice("method", method, METHODS)
    config = ConfigDict(
        {
            "name": "experiment",
            "quick": False,
            "seeds": 1,
            "first_seed": 0,
            "scenario": "class",
            "data": {"source": "mnist", "dir": config_dict.placeholder(str), "padding": 2},
            "stream": {"kind": "split", "tasks": 5},
            "model": {"width": 400, "depth": 2},
            "train": {"epochs": 2, "batch_size": 128},
            "optimizer": {
                "name": METHODS[method].optimizer,
                "learning_rate": 0.001,
                "schedule": "constant",
            },
            "method": {"name": method, **METHODS[method].settings()},
        }
    )
    return config.lock()


def make_config(
    variant: str, settings: Settings, methods: Mapping[str, Settings], quick: Settings
) -> ConfigDict:
    """The config that a file's `get_config(variant)` returns.

    Args:
        variant: the text after the colon: a method (by default bcl), `quick`, or both.
        settings: what the experiment changes in `default_config`.
        methods: what each method changes in that.
        quick: what `quick` changes after that; settings that the method lacks are passed over.
            An entry of `methods` under a name such as "bcl,quick" has the last word.
    """
    words = [word.strip() for word in variant.split(",") if word.strip()]
    for word in words:
        check_choice("method", word, [*METHODS, "quick"])
    method, *others = [word for word in words if word != "quick"] or ["bcl"]
    if others:
        raise UserError(f"A run has one method, but {variant!r} names {len(others) + 1}.")
    config = default_config(method)
    update(config, {**settings, **methods.get(method, {})})
    if "quick" in words:
        own = {
            k: v for k, v in quick.items() if not k.startswith("method.") or k in flatten(config)
        }
        update(config, {"quick": True, **own, **methods.get(f"{method},quick", {})})
    return config


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """A config's values by dotted key."""
    return flatten_dict(ConfigDict(config).to_dict(), sep=".")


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
    return {bool: "True or False", int: "a whole number", float: "a number"}.get(kind, "text")


def checked(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A copy with every key of `default_config`, and no other."""
    given = flatten(config)
    complete = default_config(given.get("method.name", "bcl"))
    update(complete, given)
    return complete


def _locate(config: ConfigDict, key: str) -> tuple[ConfigDict, str]:
    keys = flatten(config)
    if key.startswith("method.") and key not in keys:
        check_choice(f"setting of {config.method.name}", key, (k for k in keys if "method." in k))
    check_choice("key", key, keys)
    section, _, name = key.rpartition(".")
    return config[section] if section else config, name
