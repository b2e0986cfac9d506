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

from bcl_jax.common.errors import UserError, check_choice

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


def _pooled(scores: np.ndarray, sizes: ArrayLike, seen: ArrayLike = True) -> np.ndarray:
    """The mean along the last axis over the `seen` tasks, each weighted by its size."""
    tasks, counts = scores.shape[-1], np.asarray(sizes, float)
    if counts.shape != (tasks,) or not (counts > 0).all():
        raise UserError(f"sizes must give the test examples of each of {tasks} tasks: {counts}.")
    return np.where(seen, counts * scores, 0).sum(axis=-1) / np.where(seen, counts, 0).sum(axis=-1)


def pooled_accuracy(scores: ArrayLike, sizes: ArrayLike) -> np.ndarray:
    """The final score on all test examples together, so that a larger task counts for more.

        Σ_j n_j R[T, j] / Σ_j n_j

    Args:
        scores: R, where `scores[..., t, j]` is the score on task j after learning task t.
        sizes: n, each task's number of test examples, as in `Stream.test_sizes`.

    Returns:
        The score for each index of the leading axes, such as seeds.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.pooled_accuracy([[0.75, 0.0], [0.5, 1.0]], sizes=[300, 100]).item()
        0.625
    """
    return _pooled(_matrix(scores)[..., -1, :], sizes)


def average_incremental_accuracy(scores: ArrayLike, sizes: ArrayLike) -> np.ndarray:
    """The mean over tasks of the score on all test examples so far (Rebuffi et al. 2017).

        (1/T) Σ_t  Σ_{j ≤ t} n_j R[t, j] / Σ_{j ≤ t} n_j

    Args:
        scores: R, where `scores[..., t, j]` is the score on task j after learning task t.
        sizes: n, each task's number of test examples, as in `Stream.test_sizes`.

    Returns:
        The mean for each index of the leading axes, or NaN if the tasks were merged into one row.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.average_incremental_accuracy([[0.75, 0.0], [0.5, 1.0]], [300, 100]).item()
        0.6875
    """
    r = _matrix(scores)
    if r.shape[-2] != r.shape[-1]:
        return _undefined(r)
    return _pooled(r, sizes, np.tri(r.shape[-1], dtype=bool)).mean(axis=-1)


def anytime_accuracy(
    scores: ArrayLike, sizes: ArrayLike, *, steps: ArrayLike, tasks: ArrayLike
) -> np.ndarray:
    """The mean over all steps of the score on the tasks so far (Caccia et al. 2022).

        (1/S) Σ_{s=1..S} A(s),  A(steps[p]) = Σ_{j ≤ tasks[p]} n_j C[p, j] / Σ_{j ≤ tasks[p]} n_j

    A is linear between the points, so they need not be evenly spaced. Before the first it is flat.

    Args:
        scores: C, where `scores[..., p, j]` is the score on task j at a curve's point p.
        sizes: n, each task's number of test examples, as in `Stream.test_sizes`.
        steps: the batches done in all tasks at each point, rising to S.
        tasks: the task being learned at each point, counted from 0.

    Returns:
        The mean for each index of the leading axes, such as seeds.

    Examples:
        >>> import bcl_jax
        >>> curve = [[0.5, 0.0], [1.0, 0.0], [1.0, 0.0], [0.5, 1.0]]
        >>> bcl_jax.anytime_accuracy(curve, [1, 1], steps=[1, 2, 3, 4], tasks=[0, 0, 1, 1]).item()
        0.6875
    """
    curve, gaps, latest = _matrix(scores), np.diff(steps, prepend=0), np.asarray(tasks)
    if not gaps.shape == latest.shape == curve.shape[-2:-1] or not (gaps > 0).all():
        raise UserError(
            f"steps and tasks need one entry for each of {curve.shape[-2]} points, and steps must "
            "rise from 1 or more."
        )
    now = _pooled(curve, sizes, np.arange(curve.shape[-1]) <= latest[:, None])
    before = np.concatenate([now[..., :1], now[..., :-1]], axis=-1)
    return ((gaps + 1) * now + (gaps - 1) * before).sum(axis=-1) / (2 * gaps.sum())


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


def generalization(scores: ArrayLike) -> np.ndarray:
    """The score on the next task, before it is learned. It is an accuracy or an error, as R is.

        the mean over t < T of  R[t, t + 1]

    BCL weighs this against `forgetting` (Raghavan & Balaprakash 2021). It says something where
    tasks share their classes, as periods of time do.

    Args:
        scores: R, where `scores[..., t, j]` is the score on task j after learning task t.

    Returns:
        The mean for each index of the leading axes, or NaN if R has one row.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.generalization([[1.0, 0.75], [0.5, 1.0]]).item()
        0.75
    """
    r = _matrix(scores)
    return _undefined(r) if r.shape[-2] < 2 else r.diagonal(1, -2, -1).mean(axis=-1)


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
