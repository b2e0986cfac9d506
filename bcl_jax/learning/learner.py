"""The protocol between a method and the training loop, and a check of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import difference
from bcl_jax.data.streams import Stream, fitted
from bcl_jax.data.tasks import Batch, Task
from bcl_jax.game.saddle import Position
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


TASK_EPOCH = Epoch(lambda sizes: sizes[-1], lambda state, task, positions: task.take(positions))
"""Each of the task's examples once."""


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
    epoch: Epoch = TASK_EPOCH
    """By default, each of the task's examples once."""
    updates_per_batch: int = 1
    """The optimiser steps that one call of `update` takes, for the record."""
    extra_gradients: int = 0
    """How many gradients it holds at once beyond the usual few, for the estimate of its memory."""
    position: Callable[[State, Batch, Clock, jax.Array], Position] | None = None
    """The game that `update` would play, if any, for training curves and the balance check."""
    predict: Callable[[State, jax.Array], jax.Array] | None = None
    """Its own prediction rule, such as the nearest class mean: `(state, inputs) → logits`, for
    normalised inputs. By default, the network's logits at `weights(state)`."""
    before_evaluation: Callable[[State, jax.Array, jax.Array], State] | None = None
    """`(state, task, key) → state`: a step before each evaluation, such as fitting a head to the
    memory. `task` is the latest task's index. Training goes on from the state as it was."""

    def ready(self, state: State, task: jax.Array, key: jax.Array) -> State:
        """The state to evaluate: that after `before_evaluation`, if the method has such a step."""
        return state if self.before_evaluation is None else self.before_evaluation(state, task, key)

    def logits(self, state: State, x: jax.Array) -> jax.Array:
        """What is scored for stored inputs: `predict`, or else the network's logits."""
        inputs = self.problem.inputs(x)
        if self.predict is None:
            return self.problem.predict(self.weights(state), inputs)
        return self.predict(state, inputs)


def check_learner(learner: Learner, stream: Stream, *, batch_size: int = 7) -> None:
    """Raises a `UserError` that names the leaf of the state which changes its shape or type.

    It also checks the diagnostics and the weights to evaluate. Nothing is compiled or computed.
    """
    if not isinstance(learner, Learner):
        raise UserError(f"A method must return a Learner, not a {type(learner).__name__}.")
    problem = learner.problem
    problem.scenario.check(stream.past.heads + stream.heads)
    stream = fitted(stream, problem.scenario.heads, problem.example)

    def trace(task: Task, key: jax.Array, step: jax.Array) -> None:
        state = learner.init(key)
        batch = learner.epoch.take(state, task, jnp.arange(batch_size))
        result = learner.update(state, batch, Clock(task.index, step, step), key)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UserError('update must return the state and a dict, as in {"loss": loss}.')
        updated, info = result
        if "loss" not in info or any(jnp.ndim(value) for value in info.values()):
            shapes = {name: jnp.shape(value) for name, value in info.items()}
            raise UserError(f'Diagnostics must be scalars, among them "loss", but are {shapes}.')
        states = {
            "update": updated,
            "end_task": learner.end_task(state, task, key),
            "before_evaluation": learner.ready(state, task.index, key),
        }
        for name, after in states.items():
            if fault := difference(state, after, "after init", f"after {name}"):
                raise UserError(f"The state must keep its shapes and types, but state{fault}.")
        if fault := difference(learner.weights(state), problem.init(key), "there", "in the model"):
            raise UserError(f"weights(state) must give the model's Weights, but weights{fault}.")
        wanted = batch_size, problem.scenario.outputs
        if (shape := jnp.shape(learner.logits(state, batch.x))) != wanted:
            raise UserError(f"predict must give logits of shape {wanted}, not {shape}.")

    task = next(stream.train_tasks(put=lambda arrays: arrays))
    jax.eval_shape(trace, task, jax.eval_shape(lambda: jax.random.key(0)), task.index)
