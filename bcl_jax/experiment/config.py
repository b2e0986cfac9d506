"""Configs from the declared keys, from files and from names, with every value type-checked."""

import collections
import copy
import importlib.resources
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from bcl_jax.common.errors import UserError, check_choice, unknown
from bcl_jax.experiment.registry import (
    MODELS,
    blaming,
    check_spelling,
    find_method,
    is_reference,
    model_settings,
    run_file,
)
from bcl_jax.experiment.values import typed
from bcl_jax.methods.settings import Setting, setting
from bcl_jax.methods.table import METHODS
from bcl_jax.store.keys import KEYS, METHOD, MODEL, RADII, with_one_radius

Settings = Mapping[str, Any]
"""Values by dotted key, such as `{"train.epochs": 4}`."""


def key_types(method: str, model: str) -> dict[str, Setting]:
    """The default and type of each key: the declared ones, the method's and the model's."""
    found = find_method(method)
    names = {METHOD: method, MODEL: model, "optimizer.name": found.optimizer}
    declared = {
        key: setting(names.get(key, own.default), own.annotation or type(own.default))
        for key, own in KEYS.items()
    }
    arguments = {"model": model_settings(model), "method": found.typed_settings()}
    return declared | flatten_dict(arguments, sep=".") | {"sweep": Setting({}, dict)}


def default_config(method: str = "bcl", model: str = "mlp") -> ConfigDict:
    """Every key that a run of a method on a model has. docs/configs.md describes them."""
    defaults = {key: own.default for key, own in key_types(method, model).items()}
    # `update` checks the types. The sweep stays a plain dict, since its keys hold dots.
    sections = {
        key: ConfigDict(value, type_safe=False) if value and isinstance(value, dict) else value
        for key, value in unflatten_dict(defaults, sep=".").items()
    }
    return ConfigDict(sections, type_safe=False, convert_dict=False).lock()


def make_config(
    variant: str,
    settings: Settings,
    methods: Mapping[str, Settings] | None = None,
    options: Mapping[str, Settings] | None = None,
) -> ConfigDict:
    """The config that a file's `get_config(variant)` returns.

    Args:
        variant: the words after the colon: at most one method, and any options.
        settings: what the experiment changes in the defaults. Its "method.name", or else bcl, is
            the method if `variant` names none. Settings of other methods are passed over.
        methods: what each method changes in that.
        options: what each other word, such as "quick", changes after that, in this order. An entry
            such as "gem,quick" needs all its words.

    Returns:
        A locked config with every key, which docs/configs.md describes.

    Examples:
        >>> import bcl_jax
        >>> def get_config(variant=""):
        ...     settings = {"train.epochs": 4, "method.memory_size": 500}
        ...     methods, options = {"ewc": {"method.strength": 10}}, {"quick": {"train.epochs": 1}}
        ...     return bcl_jax.make_config(variant, settings, methods, options)
        >>> get_config().method.name, get_config().train.epochs
        ('bcl', 4)
        >>> get_config("ewc,quick").method.strength, get_config("ewc,quick").train.epochs
        (10.0, 1)
    """
    methods, options, usual = methods or {}, options or {}, settings.get(METHOD, "bcl")
    words, families = _words(variant), [find_method(name) for name in {*METHODS, *methods, usual}]
    names = {*METHODS, *(name for name in options if "," not in name)}
    for word in sorted(words.union(*map(_words, options))):
        check_spelling("method or option", word, names)
        if not is_reference(word):
            check_choice("method or option", word, names)
    method, *others = [word for word in words if word in METHODS or is_reference(word)] or [usual]
    if others:
        raise UserError(f"A run has one method, but {variant!r} names {len(others) + 1}.")
    config = default_config(method)
    known = {f"method.{key}" for family in families for key in family.settings()}
    foreign = known - config_values(config).keys() | {METHOD}

    def own(changes: Settings) -> Settings:
        return {key: value for key, value in changes.items() if key not in foreign}

    update(config, {**own(settings), **methods.get(method, {}), "quick": "quick" in words})
    for name, changes in options.items():
        if _words(name) <= {method, *words}:
            update(config, own(changes))
    return config


def _words(text: str) -> set[str]:
    return {word.strip() for word in text.split(",")} - {""}


def config_values(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """A config's values by dotted key. The sweep counts as one value."""
    sections = ConfigDict({key: value for key, value in config.items() if key != "sweep"})
    if isinstance(sweep := config.get("sweep", {}), ConfigDict):
        sweep = flatten_dict(sweep.to_dict(), sep=".")
    return flatten_dict(sections.to_dict(), sep=".") | {"sweep": copy.copy(sweep)}


def key_type(config: ConfigDict, key: str, methods: Sequence[str] = ()) -> Setting:
    """The type of a dotted key, under the config's method or any of the swept `methods`."""
    methods = methods or [config.method.name]
    types = collections.ChainMap(*(key_types(method, config.model.name) for method in methods))
    if key in types:
        return types[key]
    section, method = key.rpartition(".")[0], " or ".join(methods)
    own = [name for name in types if name.startswith(f"{section}.") and name != METHOD]
    if section == "method" and not own:
        raise UserError(f"The method {method} has no settings, so it has no {key}.")
    if section in ("method", "model"):
        owner = method if section == "method" else f"the model {config.model.name}"
        raise UserError(unknown(f"setting of {owner}", key, own))
    raise UserError(unknown("key", key, types))


def update(config: ConfigDict, settings: Settings) -> None:
    """Sets dotted keys in place. Unknown keys and values of the wrong type are refused.

    Another model comes with its own keys, at their defaults. A radius unsets the other kind.
    """
    if isinstance(name := settings.get(MODEL), str) and name != config.model.name:
        with config.unlocked():
            config.model = default_config(model=name).model
    types = key_types(config.method.name, config.model.name)
    for key, value in with_one_radius(settings, types).items():
        value = typed(key, types.get(key) or key_type(config, key), value)
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = value


def checked(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A copy with every key of `default_config`, and no other."""
    given = config_values(config)
    complete = default_config(given.get(METHOD, "bcl"), given.get(MODEL, "mlp"))
    # Assigning to `config.model.name` leaves the keys of the model before it.
    stale = {
        f"model.{k}" for name in MODELS for k in model_settings(name) if k not in complete.model
    }
    # Assigning to `config.method.radius` leaves the default relative one, as this very object.
    if given.get(RADII[0]) is complete.method.get("relative_radius"):
        stale.add(RADII[0])
    update(complete, {key: value for key, value in given.items() if key not in stale})
    return complete


def _split(spec: str) -> tuple[str, str]:
    """A config's name or path, and its variant."""
    # Colons may be part of a path, and a variant may name a file: so it starts after the first
    # suffix, unless a name of at least two letters, which no drive has, comes first.
    named = re.match(r"\w{2,}:[^:]*\.py:", spec)
    file = None if named else re.fullmatch(r"(.*?\.py)(?::(.*))?", spec)
    return (file[1], file[2] or "") if file else spec.partition(":")[::2]


def load_config(spec: str | os.PathLike[str]) -> ConfigDict:
    """Loads a config, as the command line's `--config` does.

    Args:
        spec: `path.py[:variant]`, or `name[:variant]` for a config that ships with the package. The
            file is run, and its `get_config` gets the variant.

    Returns:
        A locked config with every key, for `run_experiment`. Its values may be changed.

    Examples:
        >>> import bcl_jax
        >>> config = bcl_jax.load_config("smnist_icl:adam,quick")
        >>> config.method.name, config.scenario, config.quick
        ('adam', 'class', True)
    """
    name, variant = _split(os.fspath(spec))
    files = Path(str(importlib.resources.files("bcl_jax.configs"))).glob("[!_]*.py")
    shipped = {path.stem: path for path in files}
    if not name.endswith(".py"):
        check_spelling("config", name, shipped)
        check_choice("config", name, shipped)
    path = shipped.get(name, Path(name).expanduser())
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
        options = ",".join([method, *sorted(_words(variant) - {config.method.name})])
        loaded, other = load_config(config.origin), load_config(f"{name}:{options}")
    if other.method.name != method:
        raise UserError(
            f"To sweep the method, get_config of {config.origin} must heed its variant."
        )
    before, keys = config_values(loaded), config_values(other)
    changes = {
        k: v for k, v in config_values(config).items() if v != before.get(k) and k != "sweep"
    }
    update(other, {k: v for k, v in changes.items() if k in keys or k.startswith("model.")})
    return other
