"""The protocol between a method and the training loop."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from bcl_jax.data.tasks import Batch, Task
from bcl_jax.game.position import Position
from bcl_jax.learning.problem import Problem
from bcl_jax.models.network import Weights

State = Any
"""A method's own pytree. It keeps its structure, shapes and types throughout a run."""

Info = dict[str, jax.Array]
"""Scalar diagnostics of one update, among them "loss"."""


class Clock(NamedTuple):
    """Where a run stands. All seeds share it, so a `lax.cond` on it stays a branch under `vmap`."""

    task: jax.Array
    """The task being learned, counted from 0."""
    step: jax.Array
    """The batch within that task, counted from 0."""
    steps: jax.Array
    """The number of batches that the task gets."""


class UpdateFn(Protocol):
    def __call__(
        self, state: State, batch: Batch, clock: Clock, key: jax.Array, /
    ) -> tuple[State, Info]:
        """Learns from one batch, whose examples of weight 0 must not count."""


class EndTaskFn(Protocol):
    def __call__(self, state: State, task: Task, key: jax.Array, /) -> State:
        """Sees a task's training examples for the last time."""


class Epoch(NamedTuple):
    """What one epoch consists of. The loop shuffles its positions and cuts them into batches."""

    size: Callable[[Sequence[int]], int]
    """Its length, from the sizes of the tasks so far, the current one last. Runs on the host."""
    take: Callable[[State, Task, jax.Array], Batch]
    """The examples at some positions, all below that length."""


def _own_size(sizes: Sequence[int]) -> int:
    return sizes[-1]


def _own_examples(state: State, task: Task, positions: jax.Array) -> Batch:
    return task.take(positions)


def _keep_state(state: State, task: Task, key: jax.Array) -> State:
    return state


class Learner(NamedTuple):
    """A continual-learning method: pure functions over one pytree, written for a single seed."""

    problem: Problem
    """What it learns, and is tested on."""
    init: Callable[[jax.Array], State]
    """The first state, from a key."""
    update: UpdateFn
    weights: Callable[[State], Weights]
    """The weights to evaluate."""
    end_task: EndTaskFn = _keep_state
    epoch: Epoch = Epoch(_own_size, _own_examples)
    """By default, each of the task's examples once."""
    updates_per_batch: int = 1
    """The optimiser steps that one call of `update` takes, for the record."""
    extra_gradients: int = 0
    """How many gradients it holds at once beyond the usual few, for the estimate of its memory."""
    position: Callable[[State, Batch, Clock, jax.Array], Position] | None = None
    """The game that `update` would play, if any, for training curves and the balance check."""
