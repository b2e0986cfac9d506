"""A learner's shell around a frozen copy of itself, which several methods share."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import optax

from bcl_jax.data.tasks import Batch, Task
from bcl_jax.game.cost import PyTree
from bcl_jax.learning.descent import TrainState, minimize, start_training
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.phases import in_phases
from bcl_jax.learning.problem import Problem
from bcl_jax.models.network import Weights


class TeacherState(NamedTuple):
    train: TrainState
    teacher: Weights
    """The weights as the last task ended."""


class TeacherLoss(Protocol):
    def __call__(
        self,
        weights: Weights,
        teacher: Weights | None,
        batch: Batch,
        task: jax.Array,
        key: jax.Array,
        /,
    ) -> tuple[jax.Array, PyTree]:
        """The loss and the new statistics. On the first task there is no teacher: it is None."""


def blend(task: jax.Array, current: jax.Array, replay: jax.Array) -> jax.Array:
    """(1/t)·current + (1 − 1/t)·replay on the t-th task (van de Ven & Tolias 2018)."""
    share = 1 / (task + 1).astype(current.dtype)
    return share * current + (1 - share) * replay


def teacher_learner(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    loss: TeacherLoss,
    init_weights: Callable[[jax.Array], Weights],
) -> Learner:
    """A learner that minimises `loss`, and freezes a copy of its weights as each task ends."""

    def init(key: jax.Array) -> TeacherState:
        weights = init_weights(key)
        return TeacherState(start_training(weights, optimizer), weights)

    def update(
        state: TeacherState, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[TeacherState, Info]:
        def step(first: bool, train: TrainState, key: jax.Array) -> tuple[TrainState, Info]:
            def objective(weights: Weights) -> tuple[jax.Array, tuple[PyTree, None]]:
                teacher = None if first else state.teacher
                value, stats = loss(weights, teacher, batch, clock.task, key)
                return value, (stats, None)

            return minimize(objective, train, optimizer, clock)[:2]

        train, info = in_phases(step, state.train, clock, key)
        return state._replace(train=train), info

    def end_task(state: TeacherState, task: Task, key: jax.Array) -> TeacherState:
        return state._replace(teacher=state.train.weights)

    return Learner(problem, init, update, lambda state: state.train.weights, end_task)
