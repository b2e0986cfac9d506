"""The keys of a config and their defaults, and configs from files and names."""

import contextlib
import copy
import importlib.resources
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict, config_dict

from bcl_jax.common.errors import UserError, check_choice, unknown
from bcl_jax.data.dataset import TEST_FRACTION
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
from bcl_jax.learning.optimizers import WARMUP
from bcl_jax.methods.settings import Setting
from bcl_jax.methods.table import METHODS
from bcl_jax.store.keys import METHOD

MODEL, RADIUS, RELATIVE_RADIUS = "model.name", "method.radius", "method.relative_radius"
_OPTIONAL = "epochs", "per_channel"
"""Names that a config may set, and a flag then unset."""

Settings = Mapping[str, Any]
"""Values by dotted key, such as `{"train.epochs": 4}`."""


def _model_section(name: str) -> ConfigDict:
    defaults = {key: setting.default for key, setting in model_settings(name).items()}
    return ConfigDict({"name": name, "weights": config_dict.placeholder(str), **defaults})


def default_config(method: str = "bcl") -> ConfigDict:
    """Every key that a run of `method` on the MLP has. docs/configs.md describes them."""
    found = find_method(method)
    defaults = {
        "name": "experiment",
        "quick": False,
        "origin": config_dict.placeholder(str),
        "seeds": 1,
        "first_seed": 0,
        "runs_at_once": config_dict.placeholder(int),
        "matmul_precision": "default",
        "compute_dtype": "float32",
        "scenario": "class",
        "scoring": "seen",
        "softmax": "seen",
        "data": {
            "source": "mnist",
            "dir": config_dict.placeholder(str),
            "label": config_dict.placeholder(str),
            "inputs": config_dict.placeholder(str),
            "encoder": config_dict.placeholder(str),
            "max_length": config_dict.placeholder(int),
            "image_size": config_dict.placeholder(int),
            "test_fraction": TEST_FRACTION,
            "padding": 0,
            "normalize": True,
            "normalize_by": "first_task",
            "per_channel": config_dict.placeholder(bool),
            "robust": True,
            "scale_targets": True,
            "augment": "none",
            "bounds": "none",
        },
        "stream": {
            "kind": "split",
            "tasks": 5,
            "randomize": False,
            "order": config_dict.placeholder(str),
            "order_seed": config_dict.placeholder(int),
            "first_classes": config_dict.placeholder(int),
            "classes_per_task": config_dict.placeholder(int),
            "blur": 0.0,
            "degrees": 180.0,
        },
        "model": _model_section("mlp"),
        "train": {
            "epochs": config_dict.placeholder(int),
            "batch_size": 64,
            "steps": config_dict.placeholder(int),
            "shuffle": True,
        },
        "optimizer": {
            "name": found.optimizer,
            "learning_rate": 0.001,
            "schedule": "linear",
            "warmup": WARMUP,
            "weight_decay": 0.0,
            "head_start": "own_task",
            "trainable": config_dict.placeholder(str),
        },
        "method": {"name": method, **found.settings()},
        "validation": {"fraction": 0.0, "first_tasks": config_dict.placeholder(int)},
        "checkpoint": {"seconds": 300.0, "keep_final": True},
        "curves": {"every": 100, "examples": 1000, "tensorboard": False},
        "figures": True,
    }
    sections = {k: ConfigDict(v) if isinstance(v, dict) else v for k, v in defaults.items()}
    # The sweep stays a plain dict, since its keys hold dots.
    return ConfigDict(sections | {"sweep": {}}, convert_dict=False).lock()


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
    foreign = known - flatten(config).keys() | {METHOD}

    def own(changes: Settings) -> Settings:
        return {key: value for key, value in changes.items() if key not in foreign}

    update(config, {**own(settings), **methods.get(method, {}), "quick": "quick" in words})
    for name, changes in options.items():
        if _words(name) <= {method, *words}:
            update(config, own(changes))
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


def holder(config: ConfigDict, key: str, methods: Sequence[str]) -> ConfigDict:
    """A scratch config, with the model of `config`, of the first of `methods` that has this key."""
    configs = [default_config(method) for method in methods]
    scratch = next((scratch for scratch in configs if key in flatten(scratch)), configs[0])
    update(scratch, {MODEL: config.model.name})
    _locate(scratch, key)
    return scratch


def _declared(config: ConfigDict) -> dict[str, Setting]:
    """The keys that are arguments of the config's method or model."""
    sections = {
        "method": find_method(config.method.name).typed_settings(),
        "model": model_settings(config.model.name),
    }
    return flatten_dict(sections, sep=".")


def _type_of(section: ConfigDict, name: str) -> Setting:
    return Setting(
        section[name], section.get_type(name), optional=section[name] is None or name in _OPTIONAL
    )


def key_type(config: ConfigDict, key: str) -> Setting:
    """The type of value that a dotted key takes."""
    return _declared(config).get(key) or _type_of(*_locate(config, key))


def update(config: ConfigDict, settings: Settings) -> None:
    """Sets dotted keys in place. Unknown keys and values of the wrong type are refused.

    Another model comes with its own keys, at their defaults. A radius unsets the relative one.
    """
    if isinstance(name := settings.get(MODEL), str) and name != config.model.name:
        with config.unlocked():
            config.model = _model_section(name)
    declared = _declared(config)
    if settings.get(RADIUS) is not None and RELATIVE_RADIUS in declared:
        settings = {RELATIVE_RADIUS: None, **settings}
    for key, value in settings.items():
        section, name = _locate(config, key)
        value = typed(key, declared.get(key) or _type_of(section, name), value)
        # A key without an annotation may change its type. `ignore_type` is slow, so only then.
        same = type(value) is type(section[name])
        with contextlib.nullcontext() if same else section.ignore_type():
            section[name] = value


def checked(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A copy with every key of `default_config`, and no other."""
    given = flatten(config)
    complete = default_config(given.get(METHOD, "bcl"))
    # Assigning to `config.model.name` leaves the keys of the model before it.
    stale = {key for name in MODELS for key in model_settings(name)}
    stale -= model_settings(given.get(MODEL, "mlp")).keys()
    update(complete, {k: v for k, v in given.items() if k not in {f"model.{s}" for s in stale}})
    return complete


def _locate(config: ConfigDict, key: str) -> tuple[ConfigDict, str]:
    """The section that holds a dotted key, and its name there."""
    prefix, _, name = key.rpartition(".")
    section = config.get(prefix) if prefix else config
    known = isinstance(section, ConfigDict) and name in section
    if known and (key == "sweep" or not isinstance(section[name], ConfigDict)):
        return section, name
    keys = flatten(config)
    own = [k for k in keys if k.startswith(f"{prefix}.") and k != METHOD]
    if prefix == "method" and not own:
        raise UserError(f"The method {config.method.name} has no settings, so it has no {key}.")
    if prefix in ("method", "model"):
        owner = config.method.name if prefix == "method" else f"the model {config.model.name}"
        raise UserError(unknown(f"setting of {owner}", key, own))
    raise UserError(unknown("key", key, keys))


def _split(spec: str) -> tuple[str, str]:
    # Colons may be part of a path, and a variant may name a file: so it starts after the first
    # suffix, unless a name of at least two letters, which no drive has, comes first.
    in_file = not re.match(r"\w{2,}:[^:]*\.py:", spec) and re.fullmatch(
        r"(.*?\.py)(?::(.*))?", spec
    )
    return (in_file[1], in_file[2] or "") if in_file else spec.partition(":")[::2]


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
    in_file = name.endswith(".py")
    shipped = {
        path.stem: path
        for path in Path(str(importlib.resources.files("bcl_jax.configs"))).glob("[!_]*.py")
    }
    if not in_file:
        check_spelling("config", name, shipped)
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
