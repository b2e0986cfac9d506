"""Methods that minimise L + λ Σ_i Ω_i (θ_i − θ*_i)², in the forms of Hsu et al. 2018.

Each takes λ as `strength`, and a `base` method to add its penalty to. EWC with replay is

    ewc(problem, optimizer, functools.partial(er, memory_size=500), strength=100.0)

`importance_batch` is the `batch_size` of the estimate of Ω, whatever that of training is.
"""

import functools
from collections.abc import Callable

import chex
import jax
import optax

from bcl_jax.data.tasks import Task
from bcl_jax.errors import check_choice, check_count, check_positive, check_range
from bcl_jax.game.cost import PyTree
from bcl_jax.learning import importance
from bcl_jax.learning.learner import Learner
from bcl_jax.learning.penalty import Base, Consolidate, Penalty, PenaltyState, penalized
from bcl_jax.learning.problem import Problem
from bcl_jax.methods.finetune import finetune
from bcl_jax.models.network import Weights

_Estimate = Callable[[Weights, Task, jax.Array], PyTree]


def _fisher(problem: Problem, form: str, labels: str, batch_size: int) -> _Estimate:
    check_choice("fisher_form", form, importance.FISHER_FORMS)
    check_choice("fisher_labels", labels, importance.FISHER_LABELS)
    check_count("importance_batch", batch_size)
    return functools.partial(
        importance.fisher, problem, form=form, labels=labels, batch_size=batch_size
    )


def _accumulate(estimate: _Estimate, decay: chex.Numeric = 1.0) -> Consolidate:
    """Ω ← decay·Ω + estimate, anchored at the latest weights."""

    def consolidate(state: PenaltyState, weights: Weights, task: Task, key: jax.Array) -> Penalty:
        omega = optax.tree.add_scale(estimate(weights, task, key), decay, state.penalty.importance)
        return Penalty(omega, weights.params)

    return consolidate


def l2(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    base: Base = finetune,
    *,
    strength: chex.Numeric = 1.0,
) -> Learner:
    """Ω = 1, anchored at the previous task's weights (Hsu et al. 2018, arXiv:1810.12488)."""
    ones = _accumulate(lambda weights, task, key: optax.tree.ones_like(weights.params), decay=0.0)
    return penalized(problem, optimizer, base, ones, strength=strength)


def ewc(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    base: Base = finetune,
    *,
    strength: chex.Numeric = 100.0,
    fisher_form: str = "per_example",
    fisher_labels: str = "argmax",
    importance_batch: int = 128,
) -> Learner:
    """Elastic weight consolidation (Kirkpatrick et al. 2017): λ Σ_t Σ_i F_t,i (θ_i − θ*_t,i)².

    Each task t adds its own `fisher` estimate and anchor. They are merged exactly into one pair,
    so time and memory do not grow with the tasks.
    """
    estimate = _fisher(problem, fisher_form, fisher_labels, importance_batch)

    def consolidate(state: PenaltyState, weights: Weights, task: Task, key: jax.Array) -> Penalty:
        return state.penalty.plus(Penalty(estimate(weights, task, key), weights.params))

    return penalized(problem, optimizer, base, consolidate, strength=strength)


def online_ewc(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    base: Base = finetune,
    *,
    strength: chex.Numeric = 100.0,
    decay: chex.Numeric = 1.0,
    fisher_form: str = "per_example",
    fisher_labels: str = "argmax",
    importance_batch: int = 128,
) -> Learner:
    """Online EWC (Schwarz et al. 2018): Ω ← decay·Ω + F_t, anchored at the latest weights."""
    check_range("decay", decay, 0, 1)
    consolidate = _accumulate(_fisher(problem, fisher_form, fisher_labels, importance_batch), decay)
    return penalized(problem, optimizer, base, consolidate, strength=strength)


def si(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    base: Base = finetune,
    *,
    strength: chex.Numeric = 1.0,
    damping: chex.Numeric = 0.1,
) -> Learner:
    """Synaptic intelligence (Zenke et al. 2017): Ω ← Ω + w / ((θ − θ*)² + damping).

    w = −Σ g·Δθ over the task's steps, where g is the gradient without the penalty and Δθ is the
    step that the optimiser took with it. Negative values are kept. `mer` takes part of each step
    back, which w does not see, so it is no base for this method.
    """
    check_positive("damping", damping)

    def grow(omega: jax.Array, anchor: jax.Array, path: jax.Array, theta: jax.Array) -> jax.Array:
        return omega + path / ((theta - anchor) ** 2 + damping)

    def consolidate(state: PenaltyState, weights: Weights, task: Task, key: jax.Array) -> Penalty:
        return Penalty(
            jax.tree.map(grow, *state.penalty, state.path, weights.params), weights.params
        )

    return penalized(problem, optimizer, base, consolidate, strength=strength, track_path=True)


def mas(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    base: Base = finetune,
    *,
    strength: chex.Numeric = 1.0,
    importance_batch: int = 128,
) -> Learner:
    """Memory aware synapses (Aljundi et al. 2018): Ω ← Ω + `mas_importance`."""
    check_count("importance_batch", importance_batch)
    estimate = functools.partial(importance.mas_importance, problem, batch_size=importance_batch)
    return penalized(problem, optimizer, base, _accumulate(estimate), strength=strength)
