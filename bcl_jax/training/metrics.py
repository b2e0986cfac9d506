"""Summaries of a score matrix R, where R[..., t, j] is the score on task j after learning task t.

Leading axes, such as seeds, are kept. With T tasks, a mean over j < T is undefined for T = 1, and
for a merged stream's single row; it is then NaN. `metrics` names each task's score, as
`Stream.metrics` does, and by default all are accuracies. Errors count with a minus sign, so a
rising error is forgetting.
"""

from collections.abc import Sequence

import chex
import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import check_choice

_Metrics = Sequence[str] | None


def as_gains(scores: ArrayLike, metrics: _Metrics) -> np.ndarray:
    """Scores, with tasks along their last axis, such that more is better."""
    for name in metrics or ():
        check_choice("metric", name, ("accuracy", "mse"))
    signs = 1 if metrics is None else np.where(np.array(metrics) == "mse", -1, 1)
    return signs * np.asarray(scores, float)


def _matrix(scores: ArrayLike, metrics: _Metrics = None) -> np.ndarray:
    matrix = as_gains(scores, metrics)
    chex.assert_rank(matrix, set(range(2, 32)))
    return matrix


def _undefined(matrix: np.ndarray) -> np.ndarray:
    return np.full(matrix.shape[:-2], np.nan)


def average_accuracy(scores: ArrayLike) -> np.ndarray:
    """The final score, with each task counting equally (Hsu et al. 2018).

        (1/T) Σ_j R[T, j]

    Args:
        scores: R, where `scores[..., t, j]` is the score on task j after learning task t.

    Returns:
        The mean for each index of the leading axes, such as seeds.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.average_accuracy([[0.75, 0.0], [0.5, 1.0]]).item()
        0.75
    """
    return _matrix(scores)[..., -1, :].mean(axis=-1)


def backward_transfer(scores: ArrayLike, metrics: _Metrics = None) -> np.ndarray:
    """How later tasks changed the scores on earlier ones (Lopez-Paz & Ranzato 2017).

        the mean over j < T of  R[T, j] − R[j, j]

    Args:
        scores: R, where `scores[..., t, j]` is the score on task j after learning task t.
        metrics: each task's "accuracy" or "mse", as in `Stream.metrics`. An error enters negated.
            By default all scores are accuracies.

    Returns:
        The mean for each index of the leading axes, or NaN if R has one row.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.backward_transfer([[0.75, 0.0], [0.5, 1.0]]).item()
        -0.25
    """
    r = _matrix(scores, metrics)
    if r.shape[-2] < 2:
        return _undefined(r)
    return (r[..., -1, :] - r.diagonal(0, -2, -1))[..., :-1].mean(axis=-1)


def forgetting(scores: ArrayLike, metrics: _Metrics = None) -> np.ndarray:
    """How far the earlier tasks' scores have fallen from their best (Chaudhry et al. 2018).

        the mean over j < T of  max_{j ≤ t < T} R[t, j] − R[T, j]

    Args:
        scores: R, where `scores[..., t, j]` is the score on task j after learning task t.
        metrics: each task's "accuracy" or "mse", as in `Stream.metrics`. An error enters negated,
            so a rising one is forgetting. By default all scores are accuracies.

    Returns:
        The mean for each index of the leading axes, or NaN if R has one row.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.forgetting([[0.75, 0.0], [0.5, 1.0]]).item()
        0.25
        >>> bcl_jax.forgetting([[0.5, 9.0], [2.0, 0.5]], metrics=["mse", "mse"]).item()
        1.5
    """
    r = _matrix(scores, metrics)
    if r.shape[-2] < 2:
        return _undefined(r)
    best = np.where(np.tri(r.shape[-1] - 1, dtype=bool), r[..., :-1, :-1], -np.inf).max(axis=-2)
    return (best - r[..., -1, :-1]).mean(axis=-1)


def forward_transfer(
    scores: ArrayLike, initial_scores: ArrayLike, metrics: _Metrics = None
) -> np.ndarray:
    """How earlier tasks helped on a task before it was learned (Lopez-Paz & Ranzato 2017).

        the mean over j > 1 of  R[j − 1, j] − b[j]

    Args:
        scores: R, where `scores[..., t, j]` is the score on task j after learning task t.
        initial_scores: b, the untrained network's score on each task.
        metrics: each task's "accuracy" or "mse", as in `Stream.metrics`. An error enters negated.
            By default all scores are accuracies.

    Returns:
        The mean for each index of the leading axes, or NaN if R has one row.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.forward_transfer([[1.0, 0.75], [0.5, 1.0]], initial_scores=[0.5, 0.5]).item()
        0.25
    """
    r = _matrix(scores, metrics)
    if r.shape[-2] < 2:
        return _undefined(r)
    return (r.diagonal(1, -2, -1) - as_gains(initial_scores, metrics)[..., 1:]).mean(axis=-1)
