"""Each method's scores on a stream, and their table."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import bcl_jax
from bcl_jax.report.markup import markdown_grid
from bcl_jax.report.measures import mean_text
from benchmarks.defaults.streams import CASES, Case

TEST_SEEDS, VALIDATION_SEEDS = (2000, 2001, 2002), (100,)
OFF = ", player 1 off"
Scores = Mapping[str, Mapping[str, Any]]
"""By stream and method, each seed's score matrix."""


def recipes(case: Case, stream: bcl_jax.Stream) -> Iterator[tuple[str, bcl_jax.Recipe]]:
    """The game with and without player 1 and, for classes, a linear model."""
    recipe = functools.partial(bcl_jax.Recipe, scenario=case.scenario)
    for method in bcl_jax.bcl, bcl_jax.bcl_plus:
        sized = functools.partial(method, memory_size=case.memory_size)
        yield method.__name__, recipe(method=sized)
        yield method.__name__ + OFF, recipe(method=functools.partial(sized, ascent_steps=0))
    if "mse" not in stream.metrics:
        yield "slda", recipe(method=bcl_jax.slda)


def _cells(name: str, matrices: Sequence[Any] | None) -> list[str]:
    """The final score, and the mean score on a task just before it is learned."""
    if matrices is None:
        return ["", ""]
    metric, unit = ("mse", 1) if name == "ett" else ("accuracy", 100)
    scores = unit * np.array(matrices)
    final, ahead = (
        bcl_jax.average_accuracy(scores).tolist(),
        bcl_jax.generalization(scores).tolist(),
    )
    return [mean_text(final, metric), mean_text(ahead, metric) if CASES[name].drifts else ""]


def table(scores: Scores) -> str:
    rows = [["Stream", "Method", "Final", "Next", "Final, player 1 off", "Next, player 1 off"]]
    for name, methods in scores.items():
        for method in (method for method in methods if not method.endswith(OFF)):
            on, off = (_cells(name, methods.get(key)) for key in (method, method + OFF))
            rows.append([name, method, *on, *off])
    return markdown_grid(rows)
