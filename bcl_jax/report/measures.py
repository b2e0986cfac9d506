"""What a table's columns can hold, their error bars over seeds, and their rounding."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Measure(NamedTuple):
    """A field of a run. In `meaning`, {} stands for "accuracy" or "squared error"."""

    heading: str
    meaning: str


METRICS = {
    "final": Measure("Final", "Final: the test {} after the last task, averaged over tasks."),
    "pooled": Measure("Pooled", "Pooled: the final {} on all test examples together."),
    "average_incremental": Measure(
        "Average incremental",
        "Average incremental: the test {} on the tasks so far, averaged over the tasks' ends.",
    ),
    "anytime": Measure(
        "Anytime", "Anytime: the {} on the tasks so far, averaged over the whole of training."
    ),
    "forgetting": Measure("Forgetting", "Forgetting: how much worse than its best a task ends."),
    "generalization": Measure(
        "Generalization", "Generalization: the test {} on a task just before it is learned."
    ),
    "backward_transfer": Measure(
        "Backward transfer", "Backward transfer: how much a task improves after it is learned."
    ),
    "forward_transfer": Measure(
        "Forward transfer",
        "Forward transfer: how much better than the untrained network a task is before it arrives.",
    ),
}
COSTS = {
    "stored_examples": Measure("Stored examples", "Stored examples: the memory's capacity."),
    "stored_bytes": Measure(
        "Stored bytes", "Stored bytes: all that is kept beyond the network and its optimiser."
    ),
    "updates": Measure("Updates", "Updates are per run."),
    "train_seconds": Measure("Time (s)", "Time is that of training one run."),
}
COLUMNS = (*METRICS, *COSTS)
OVERALL = "pooled", "average_incremental", "anytime"
ABSENT = "–"
"""Stands for a figure that a run did not record."""

Errors = Literal["std", "sem", "ci95"]
ERRORS = {
    "std": "sample standard deviation",
    "sem": "standard error of the mean",
    "ci95": "half-width of the 95% t-interval",
}


def mean_and_error(values: ArrayLike, errors: str) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, and its error bar, which is NaN for one value."""
    array = np.asarray(values, float)
    mean, n = array.mean(axis=0), len(array)
    if n < 2:
        return mean, mean * np.nan
    factor = 1 if errors == "std" else 1 / np.sqrt(n)
    if errors == "ci95":
        from scipy.special import stdtrit  # It takes a third of a second, which few runs need.

        factor *= stdtrit(n - 1, 0.975)
    return mean, array.std(axis=0, ddof=1) * factor


def rounded(value: float, metric: str = "accuracy", sign: str = "") -> str:
    """A percentage to two places, or an error to four significant digits. Halves go away from 0.

    >>> rounded(77.825), rounded(77.824999), rounded(-0.001, sign="+"), rounded(0.012345, "mse")
    ('77.83', '77.83', '+0.00', '0.01235')
    """
    # The nudge exceeds the noise of float32, which must not decide a half.
    if metric == "accuracy":
        return f"{value + math.copysign(5e-6, value):{sign}z.2f}"
    return f"{value * (1 + 1e-7):{sign}z.4g}"


def mean_text(values: Sequence[float], metric: str = "accuracy", errors: str = "std") -> str:
    """The mean ± its error bar. Every table rounds here, so a score reads the same in all.

    >>> mean_text([90, 80]), mean_text([90])
    ('85.00 ± 7.07', '90.00')
    """
    mean, error = (rounded(float(own), metric) for own in mean_and_error(values, errors))
    return f"{mean} ± {error}" if len(values) > 1 else mean
