"""Chooses the settings of each method. Test scores play no part in it."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from bcl_jax.common.results import Choice, RunRecord, by_overrides
from bcl_jax.experiment.config import METHOD

# These set the method or the benchmark, which are compared and not chosen.
_APART = (METHOD, "scenario", "stream.")


def select(runs: Sequence[RunRecord], sweep: Mapping[str, Sequence[Any]]) -> list[Choice]:
    """Per method and benchmark, the point with the best mean validation score.

    A tie goes to the first. A point at which any seed diverged cannot win.
    """
    best: dict[tuple[Any, ...], Choice] = {}
    for point in by_overrides(runs):
        scores = [run["validation"] for run in point if run["validation"] is not None]
        if len(scores) < len(point):
            continue
        overrides, score = point[0]["overrides"], statistics.fmean(scores)
        rivals = tuple(overrides.get(key) for key in sweep if key.startswith(_APART))
        if rivals not in best or score > best[rivals]["validation"]:
            tuned = [key for key in sweep if not key.startswith(_APART)]
            edges = [key for key in tuned if _on_edge(overrides.get(key), sweep[key])]
            best[rivals] = Choice(overrides=overrides, validation=score, edges=edges)
    return list(best.values())


def _on_edge(value: object, values: Sequence[Any]) -> bool:
    # No setting goes below 0, so there is nothing to try beyond that edge.
    ordered = len(values) > 1 and all(type(v) in (int, float) for v in values)
    return ordered and value != 0 and value in (min(values), max(values))
