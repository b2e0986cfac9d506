"""Error bars over seeds."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

Errors = Literal["std", "sem", "ci95"]
ERRORS = {
    "std": "sample standard deviation",
    "sem": "standard error of the mean",
    "ci95": "half-width of the 95% t-interval",
}
SHORT_ERRORS = {"std": "± standard deviation", "sem": "± standard error", "ci95": "95% t-interval"}


def mean_and_error(values: ArrayLike, errors: str) -> tuple[np.ndarray, np.ndarray]:
    """Over the first axis. One value has no error bar, which is NaN."""
    array = np.asarray(values, float)
    mean, n = array.mean(axis=0), len(array)
    if n < 2:
        return mean, mean * np.nan
    factor = 1 if errors == "std" else 1 / np.sqrt(n)
    if errors == "ci95":
        from scipy.special import stdtrit  # It takes a third of a second, which few runs need.

        factor *= stdtrit(n - 1, 0.975)
    return mean, array.std(axis=0, ddof=1) * factor
