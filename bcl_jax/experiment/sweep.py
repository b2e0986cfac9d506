"""From a config's `sweep` to groups of runs, each of which shares one compiled program."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.experiment.config import RADIUS, checked, flatten, for_method, holder, update
from bcl_jax.experiment.ignored import ignored_keys
from bcl_jax.experiment.values import swept
from bcl_jax.store.keys import METHOD
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.training.job import MAX_RUNS, combinations, run_specs

MAX_GROUPS = 1000
_SWEEPABLE = (
    "compute_dtype",
    "scenario",
    "data.padding",
    "data.normalize",
    "data.per_channel",
    "data.robust",
    "data.scale_targets",
    "data.augment",
    "data.bounds",
    "stream.",
    "model.",
    "train.",
    "optimizer.",
    "method.",
)

_log = logging.getLogger(__name__)


class Group(NamedTuple):
    """Runs that differ only in their seed and in real-valued settings.

    Attributes:
        config: the experiment's config with `overrides` applied.
        overrides: the settings that all these runs change.
        grid: the values of the real-valued settings.
    """

    config: ConfigDict
    overrides: dict[str, Any]
    grid: dict[str, list[float]]

    def specs(self, seeds: Sequence[int]) -> list[RunSpec]:
        return run_specs(seeds, self.grid)


def can_sweep(key: str) -> bool:
    return key.startswith(_SWEEPABLE)


def sweep_values(config: ConfigDict) -> dict[str, list[Any]]:
    """`config.sweep` as lists of distinct plain values, each of its key's type."""
    check_count("seeds", config.seeds, 1, MAX_RUNS)
    listed = {}
    for key, values in config.sweep.items():
        if (
            isinstance(values, str | Mapping)
            or not isinstance(values, Iterable)
            or not len(values := list(values))
        ):
            raise UserError(f"The sweep of {key} must list at least one value, not be {values!r}.")
        listed[METHOD if key == "method" else key] = [
            v.item() if isinstance(v, np.generic) else v for v in values
        ]
    check_count(
        "The number of runs", config.seeds * math.prod(map(len, listed.values())), 1, MAX_RUNS
    )
    for key, values in listed.items():
        scratch = holder(config, key, listed.get(METHOD, [config.method.name]))
        if not can_sweep(key):
            hint = (
                "Set `seeds` to a count." if "seed" in key else "Give each value its own workdir."
            )
            raise UserError(f"{key} cannot be swept. {hint}")
        typed = []
        for value in values:
            update(scratch, {key: value})
            typed.append(swept(flatten(scratch)[key]))
        listed[key] = list(dict.fromkeys(typed))
    return listed


def method_configs(config: ConfigDict) -> dict[str, ConfigDict]:
    """The config of each swept method, before the other swept values are put in."""
    return {method: for_method(config, method) for method in sweep_values(config).get(METHOD, ())}


def sweep_groups(config: ConfigDict, by_method: Mapping[str, ConfigDict]) -> list[Group]:
    """One group per method and combination of the settings that fix shapes or loop counts.

    `by_method` holds the config of each swept method, as `method_configs` gives them.
    """
    sweep, groups = sweep_values(config), list[Group]()
    methods = sweep.pop(METHOD, None)
    for base in by_method.values() or [checked(config)]:
        values, brought = flatten(base), {METHOD: base.method.name} if methods else {}
        own = {key: _choices(key, sweep[key]) for key in sorted(sweep) if key in values}
        check_count(
            "The number of groups", len(groups) + math.prod(map(len, own.values())), 1, MAX_GROUPS
        )
        for choice in combinations(own):
            grid = {key: value for key, value in choice.items() if isinstance(value, list)}
            point = {key: value for key, value in choice.items() if key not in grid}
            fixed = checked(base)
            update(fixed, point | ({RADIUS: grid[RADIUS][0]} if RADIUS in grid else {}))
            groups.append(Group(fixed, brought | point, grid))
    for key, reason in ignored_keys([flatten(group.config) for group in groups], sweep).items():
        _log.warning("Warning: %s has no effect, since %s.", key, reason)
    return groups


def _choices(key: str, values: Sequence[Any]) -> list[Any]:
    """Each value that needs a group of its own, and one list of those that can share a group."""
    traced = [value for value in values if is_traced(key, value)]
    return [value for value in values if not is_traced(key, value)] + ([traced] if traced else [])


def is_traced(key: str, value: object) -> bool:
    """Whether runs that differ in this setting can share a compiled program."""
    return isinstance(value, float) and key.startswith(("optimizer.", "method."))
