"""Plain training on each task in turn, with or without a memory shuffled in."""

import functools

import jax
import optax

from bcl_jax.data.tasks import Batch
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.optimizers import TrainState, descend, start_training
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.replay import MemoryPolicy, replay_learner


def finetune_step(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    batch: Batch,
    clock: Clock,
    key: jax.Array,
) -> tuple[TrainState, Info]:
    """One optimiser step along ∇L(batch)."""
    (loss, stats), gradient = problem.gradient(state.weights, batch, clock.task, key)
    return descend(state, gradient, stats, optimizer, clock), {"loss": loss}


def finetune(problem: Problem, optimizer: optax.GradientTransformation) -> Learner:
    """Minimises L on each task in turn, and keeps nothing but the optimiser's state.

    These are the SGD, Adam and Adagrad baselines of Hsu et al. 2018 (arXiv:1810.12488).
    """
    return Learner(
        problem,
        init=lambda key: start_training(problem.init(key), optimizer),
        update=functools.partial(finetune_step, problem, optimizer),
        weights=lambda state: state.weights,
    )


def naive_rehearsal(
    problem: Problem, optimizer: optax.GradientTransformation, *, memory_size: int = 4400
) -> Learner:
    """Minimises L on epochs of the task's N examples and max(⌊N/M⌋, 1) copies of the memory.

    M is `memory_size`, shared equally by the earlier tasks (Hsu et al. 2018, arXiv:1810.12488).
    """
    return replay_learner(
        problem,
        optimizer,
        lambda train, memory, *rest: finetune_step(problem, optimizer, train, *rest),
        MemoryPolicy.per_task(problem, memory_size, mixed=True),
    )
