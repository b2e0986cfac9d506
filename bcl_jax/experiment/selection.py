"""Chooses each method's settings. Test scores play no part in it."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from bcl_jax.experiment.config import METHOD
from bcl_jax.results import Choice, RunRecord, by_overrides


def select(runs: Sequence[RunRecord], sweep: Mapping[str, Sequence[Any]]) -> list[Choice]:
    """Per method, the point with the best mean validation score. A tie goes to the first.

    A point at which any seed diverged cannot win.
    """
    best: dict[str | None, Choice] = {}
    for point in by_overrides(runs):
        scores = [run["validation"] for run in point if run["validation"] is not None]
        if len(scores) < len(point):
            continue
        overrides, score = point[0]["overrides"], statistics.fmean(scores)
        method = overrides.get(METHOD)
        if method not in best or score > best[method]["validation"]:
            edges = [key for key in sweep if _on_edge(overrides.get(key), sweep[key])]
            best[method] = Choice(overrides=overrides, validation=score, edges=edges)
    return list(best.values())


def _on_edge(value: object, values: Sequence[Any]) -> bool:
    # No setting goes below 0, so there is nothing to try beyond that edge.
    ordered = len(values) > 1 and all(type(v) in (int, float) for v in values)
    return ordered and value != 0 and value in (min(values), max(values))
