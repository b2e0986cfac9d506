"""A learner's outer shell around a `TaskMemory`, which several methods share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from bcl_jax.data.tasks import Batch, Task
from bcl_jax.errors import check_count
from bcl_jax.learning.descent import TrainState, start_training
from bcl_jax.learning.learner import Clock, Epoch, Info, Learner
from bcl_jax.learning.memory import TaskMemory, rows
from bcl_jax.learning.phases import in_phases
from bcl_jax.learning.problem import Problem


class RehearsalState(NamedTuple):
    train: TrainState
    memory: TaskMemory


class RehearsalStep(Protocol):
    def __call__(
        self,
        train: TrainState,
        memory: TaskMemory | None,
        batch: Batch,
        clock: Clock,
        key: jax.Array,
        /,
    ) -> tuple[TrainState, Info]:
        """One optimiser step. On the first task there is no memory to draw from: it is None."""


def mixed_epoch(memory_size: int) -> Epoch:
    """The N examples of the task, and max(⌊N/M⌋, 1) copies of a memory of capacity M."""

    def size(sizes: Sequence[int]) -> int:
        *earlier, current = sizes
        return current + max(current // memory_size, 1) * TaskMemory.size_after(
            memory_size, earlier
        )

    def take(state: RehearsalState, task: Task, positions: jax.Array) -> Batch:
        stored = (positions - task.size) % jnp.maximum(state.memory.size, 1)
        return task.take(positions).where(
            positions < task.size, rows(state.memory.examples, stored)
        )

    return Epoch(size, take)


def rehearsal_learner(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    step: RehearsalStep,
    *,
    memory_size: int,
    mixed: bool,
    updates_per_batch: int = 1,
) -> Learner:
    """A learner that stores examples as each task ends, and learns by `step`.

    Args:
        problem: what is learned.
        optimizer: the one that `step` uses.
        step: one update.
        memory_size: the capacity of the `TaskMemory`.
        mixed: whether the memory is shuffled into each epoch, as in `mixed_epoch`.
        updates_per_batch: κ, how often `step` is repeated on one batch, each time with a new key.
    """
    check_count("memory_size", memory_size, problem.scenario.tasks)
    check_count("updates_per_batch", updates_per_batch, 1, 10_000)

    def init(key: jax.Array) -> RehearsalState:
        train = start_training(problem.init(key), optimizer)
        return RehearsalState(train, TaskMemory.empty(problem, memory_size))

    def update(
        state: RehearsalState, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[RehearsalState, Info]:
        def once(first: bool, train: TrainState, key: jax.Array) -> tuple[TrainState, Info]:
            return step(train, None if first else state.memory, batch, clock, key)

        train, info = in_phases(once, state.train, clock, key, updates_per_batch)
        return state._replace(train=train), info

    def end_task(state: RehearsalState, task: Task, key: jax.Array) -> RehearsalState:
        return state._replace(memory=state.memory.add(task, key))

    learner = Learner(
        problem,
        init,
        update,
        lambda state: state.train.weights,
        end_task,
        updates_per_batch=updates_per_batch,
    )
    return learner._replace(epoch=mixed_epoch(memory_size)) if mixed else learner
