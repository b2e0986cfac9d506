"""From a config's `sweep` to groups of runs, each of which shares its compiled programs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.experiment.config import checked, config_values, for_method, key_type, update
from bcl_jax.experiment.values import typed
from bcl_jax.store.keys import METHOD, RADII, role
from bcl_jax.store.selection import combinations
from bcl_jax.store.workdir import Group, Stage
from bcl_jax.training.job import MAX_RUNS

MAX_GROUPS = 1000


def swept_key(name: str) -> str:
    """The dotted key that a sweep's name stands for."""
    key = name.strip().removeprefix("config.")
    return METHOD if key == "method" else key


def sweep_values(config: ConfigDict) -> dict[str, list[Any]]:
    """`config.sweep` as lists of distinct plain values, each of its key's type."""
    check_count("seeds", config.seeds, 1, MAX_RUNS)
    listed = {}
    for name, values in config.sweep.items():
        iterable = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        if not iterable or not (values := list(values)):
            raise UserError(f"The sweep of {name} must list at least one value, not be {values!r}.")
        listed[swept_key(name)] = [v.item() if isinstance(v, np.generic) else v for v in values]
    if all(len(listed.get(key, ())) > 1 for key in RADII):
        raise UserError(f"A run has one radius, so sweep either {' or '.join(RADII)}.")
    runs = config.seeds * math.prod(map(len, listed.values()))
    check_count("The number of runs", runs, 1, MAX_RUNS)
    for key, values in listed.items():
        setting = key_type(config, key, listed.get(METHOD, ()))
        if not role(key).sweep:
            hint = (
                "Set `seeds` to a count." if "seed" in key else "Give each value its own workdir."
            )
            raise UserError(f"{key} cannot be swept. {hint}")
        values = [typed(key, setting, value) for value in values]
        # A tuple is recorded as text, which JSON and CSV give back unchanged.
        listed[key] = list(dict.fromkeys(str(v) if isinstance(v, tuple) else v for v in values))
    return listed


def method_configs(config: ConfigDict) -> dict[str, ConfigDict]:
    """The config of each swept method, before the other swept values are put in."""
    return {method: for_method(config, method) for method in sweep_values(config).get(METHOD, ())}


def is_traced(key: str, value: object) -> bool:
    """Whether runs that differ in this setting can share a compiled program."""
    return isinstance(value, float) and key.startswith(("optimizer.", "method."))


def _choices(key: str, values: Sequence[Any]) -> list[Any]:
    """Each value that needs a group of its own, and one list of those that can share a group."""
    traced = [value for value in values if is_traced(key, value)]
    return [value for value in values if not is_traced(key, value)] + ([traced] if traced else [])


def sweep_groups(
    config: ConfigDict, by_method: Mapping[str, ConfigDict], stage: Stage = "runs"
) -> list[tuple[ConfigDict, Group]]:
    """A config and a group for each method and combination of the settings that fix shapes.

    `by_method` holds the config of each swept method, as `method_configs` gives them.
    """
    sweep, groups = sweep_values(config), list[tuple[ConfigDict, Group]]()
    methods = sweep.pop(METHOD, ())
    for base in [by_method[name] for name in methods] or [config]:
        keys = sorted(sweep.keys() & config_values(checked(base)))
        choices = {key: _choices(key, sweep[key]) for key in keys}
        count = len(groups) + math.prod(map(len, choices.values()))
        check_count("The number of groups", count, 1, MAX_GROUPS)
        for choice in combinations(choices):
            grid = {key: value for key, value in choice.items() if isinstance(value, list)}
            fixed = {key: value for key, value in choice.items() if key not in grid}
            radii = {key: grid[key][0] for key in RADII if key in grid}  # To unset the other kind.
            update(own := checked(base), fixed | radii)
            own.runs_at_once = config.runs_at_once  # A resumed method's config has an earlier one.
            method = {METHOD: base.method.name} if methods else {}
            groups.append((own, Group(grid, method | fixed, stage)))
    return groups
