"""A workdir keeps the rules that it began under. docs/results.md describes them."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from bcl_jax.training.hosts import on_leader
from bcl_jax.training.workdir import stored_results

DEFAULT_RULES = {"scoring": "seen", "data.normalize_by": "protocol"}
EARLIER_RULES = {"scoring": "all", "data.normalize_by": "all_tasks"}
"""What a stored config means by lacking these keys."""

_log = logging.getLogger(__name__)


def inherited_rules(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
    """The earlier rules of a stored config, for the keys that `settings` leave at their default."""
    keys = flatten_dict(dict(stored), sep=".")
    return {
        key: EARLIER_RULES[key]
        for key, default in DEFAULT_RULES.items()
        if key not in keys and settings.get(key, default) == default
    }


def workdir_rules(workdir: Path | None, settings: Mapping[str, Any]) -> dict[str, str]:
    """`inherited_rules` of a workdir, so that all of its runs are made alike."""

    results = on_leader(lambda: stored_results(workdir)) if workdir else None
    stored = results["config"] if results else None
    rules = inherited_rules(stored, settings) if stored else {}
    if stored and rules and (stored["scenario"] == "class" or stored["stream"]["kind"] == "given"):
        _log.warning(
            "Warning: %s began under an earlier version, and keeps its rules: %s. "
            "For today's, choose another workdir.",
            *(workdir, ", ".join(f"{key}={value}" for key, value in rules.items())),
        )
    return rules
