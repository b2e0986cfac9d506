"""A learner's outer shell around a `TaskMemory`, which several methods share."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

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
from bcl_jax.models.network import Weights

Memory = TypeVar("Memory")


class RehearsalState(NamedTuple, Generic[Memory]):
    train: TrainState
    memory: Memory


RehearsalStep = Callable[
    [TrainState, Memory | None, Batch, Clock, jax.Array], tuple[TrainState, Info]
]
"""One optimiser step. On the first task there is no memory to draw from: it is None."""


def mixed_epoch(memory_size: int) -> Epoch:
    """The N examples of the task, and max(⌊N/M⌋, 1) copies of a memory of capacity M."""

    def size(sizes: Sequence[int]) -> int:
        *earlier, current = sizes
        return current + max(current // memory_size, 1) * TaskMemory.size_after(
            memory_size, earlier
        )

    def take(state: RehearsalState[TaskMemory], task: Task, positions: jax.Array) -> Batch:
        stored = (positions - task.size) % jnp.maximum(state.memory.size, 1)
        return task.take(positions).where(
            positions < task.size, rows(state.memory.examples, stored)
        )

    return Epoch(size, take)


def memory_learner(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    step: RehearsalStep[Memory],
    *,
    empty: Callable[[Weights], Memory],
    remember: Callable[[RehearsalState[Memory], Task, jax.Array], Memory],
    updates_per_batch: int,
) -> Learner:
    """A learner whose memory changes only as a task ends, and which learns by `step`.

    Args:
        problem: what is learned.
        optimizer: the one that `step` uses.
        step: one update.
        empty: the first memory, from the initial weights.
        remember: the next memory, from the state at a task's end, the task and a key.
        updates_per_batch: κ, how often `step` is repeated on one batch, each time with a new key.
    """
    check_count("updates_per_batch", updates_per_batch, 1, 10_000)

    def init(key: jax.Array) -> RehearsalState[Memory]:
        weights = problem.init(key)
        return RehearsalState(start_training(weights, optimizer), empty(weights))

    def update(
        state: RehearsalState[Memory], batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[RehearsalState[Memory], Info]:
        def once(first: bool, train: TrainState, key: jax.Array) -> tuple[TrainState, Info]:
            return step(train, None if first else state.memory, batch, clock, key)

        train, info = in_phases(once, state.train, clock, key, updates_per_batch)
        return state._replace(train=train), info

    return Learner(
        problem,
        init,
        update,
        lambda state: state.train.weights,
        lambda state, task, key: state._replace(memory=remember(state, task, key)),
        updates_per_batch=updates_per_batch,
    )


def rehearsal_learner(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    step: RehearsalStep[TaskMemory],
    *,
    memory_size: int,
    mixed: bool,
    updates_per_batch: int = 1,
) -> Learner:
    """A `memory_learner` that stores examples.

    Args:
        problem, optimizer, step, updates_per_batch: as in `memory_learner`.
        memory_size: the capacity of the `TaskMemory`.
        mixed: whether the memory is shuffled into each epoch, as in `mixed_epoch`.
    """
    check_count("memory_size", memory_size, problem.scenario.tasks)
    learner = memory_learner(
        problem,
        optimizer,
        step,
        empty=lambda _: TaskMemory.empty(problem, memory_size),
        remember=lambda state, task, key: state.memory.add(task, key),
        updates_per_batch=updates_per_batch,
    )
    return learner._replace(epoch=mixed_epoch(memory_size)) if mixed else learner
