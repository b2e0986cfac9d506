"""The protocol between a method and the training loop, and a check of it."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import difference
from bcl_jax.data.preparation import conform_stream
from bcl_jax.data.streams import Stream
from bcl_jax.data.tasks import Batch, Task
from bcl_jax.game.moves import Position
from bcl_jax.learning.problem import Problem
from bcl_jax.models.network import Weights

State = Any
"""A method's own pytree. It keeps its structure, shapes and types throughout a run."""

Info = dict[str, jax.Array]
"""Scalar diagnostics of one update, among them "loss"."""


class Clock(NamedTuple):
    """A run's task and step. All seeds share them, so a `lax.cond` stays a branch under `vmap`.

    Attributes:
        task: the task being learned, counted from 0.
        step: the batch within that task, counted from 0.
        steps: the number of batches that the task gets.
        epoch: the pass over the task's examples, counted from 0.
        starts: for each task up to this one, the batches that came before it, if they are known.
    """

    task: jax.Array
    step: jax.Array
    steps: jax.Array
    epoch: jax.Array | int = 0
    starts: jax.Array | None = None


class UpdateFn(Protocol):
    def __call__(
        self, state: State, batch: Batch, clock: Clock, key: jax.Array, /
    ) -> tuple[State, Info]:
        """Learns from one batch, whose examples of weight 0 must not count."""


@dataclasses.dataclass(frozen=True)
class PhasedUpdate:
    """An update that is another computation in the first task, when there is no past to replay.

    The training loop compiles `first` and `later` apart, so that no step branches on the task. A
    call takes `any_task`, and so a method that wraps this update needs to know nothing of it.
    """

    any_task: UpdateFn
    first: UpdateFn
    later: UpdateFn

    def __call__(
        self, state: State, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[State, Info]:
        return self.any_task(state, batch, clock, key)


def check_same_diagnostics(first: Iterable[str], later: Iterable[str]) -> None:
    if set(first) != set(later):
        raise UserError(
            f"A step must give the same diagnostics in every task, but has {list(first)} "
            f"in the first and {list(later)} later. Give 0.0 for one that does not apply."
        )


def check_same_state(state: State, after: State, step: str) -> None:
    if fault := difference(state, after, "after init", f"after {step}"):
        raise UserError(f"The state must keep its shapes and types, but state{fault}.")


class Epoch(NamedTuple):
    """The examples of one epoch. The loop shuffles their positions and cuts them into batches.

    Attributes:
        size: `(sizes) → length`, from the sizes of the tasks so far, the current one last. It runs
            on the host.
        take: `(state, task, positions) → Batch`, the examples at positions below that length.

    Examples:
        An epoch with each of the task's examples twice, for `Learner.epoch`:

        >>> import bcl_jax
        >>> twice = bcl_jax.Epoch(
        ...     size=lambda sizes: 2 * sizes[-1],
        ...     take=lambda state, task, positions: task.take(positions // 2),
        ... )
        >>> twice.size([1000, 300])
        600
    """

    size: Callable[[Sequence[int]], int]
    take: Callable[[State, Task, jax.Array], Batch]


TASK_EPOCH = Epoch(lambda sizes: sizes[-1], lambda state, task, positions: task.take(positions))
"""Each of the task's examples once."""


def _keep_state(state: State, task: Task, key: jax.Array) -> State:
    return state


class Learner(NamedTuple):
    """A continual-learning method: pure functions over one pytree, written for a single seed.

    The state keeps its structure, shapes and dtypes throughout a run, which `check_learner` checks.

    Attributes:
        problem: what it learns, and is tested on.
        init: `(key) → state`, the first state.
        update: `(state, batch, clock, key) → (state, info)`, which learns from one batch. Examples
            of weight 0 must not count. `info` is a dict of scalars, among them "loss".
        weights: `(state) → Weights`, the weights to evaluate.
        end_task: `(state, task, key) → state`, which sees a task's training examples for the last
            time. By default it changes nothing.
        epoch: what an epoch consists of. By default, each of the task's examples once.
        updates_per_batch: the optimiser steps that one call of `update` takes. The default
            number of epochs depends on it.
        position: `(state, batch, clock, key) → Position`, the game that `update` would play, if
            any, for training curves and the balance check.
        predict: `(state, inputs) → logits` for normalised inputs, its own prediction rule, such as
            the nearest class mean. By default, the network's logits at `weights(state)`.
        before_evaluation: `(state, task, key) → state`, a step before each evaluation, such as
            fitting a head to the replay buffer. `task` is the latest task's index. Training goes on
            from the state as it was.
        after_drop: `(state, key) → state`, which rids the state of the outputs that are not
            `problem.scenario.live`. `Trained.drop` has cleared the built-in replay buffers.
        link: `(logits) → logits`, a rising function in NumPy that `Trained.probabilities` applies
            before its softmax, for a `predict` whose scores are not on the scale of log-odds.

    Examples:
        Fine-tuning, written out:

        >>> import bcl_jax
        >>> def my_method(problem, optimizer):
        ...     def init(key):
        ...         return bcl_jax.start_training(problem.init(key), optimizer)
        ...
        ...     def update(state, batch, clock, key):
        ...         objective = lambda weights: problem.loss(*weights, batch, clock.task, key)
        ...         return bcl_jax.minimize(objective, state, optimizer, clock)
        ...
        ...     return bcl_jax.Learner(problem, init, update, weights=lambda state: state.weights)
        >>> recipe = bcl_jax.Recipe(method=my_method, scenario="task")
        >>> stream = bcl_jax.task_stream(bcl_jax.sine_tasks(2))
        >>> learner = recipe.method(recipe.problem(stream), recipe.optimizer)
        >>> bcl_jax.check_learner(learner, stream)  # Raises if it breaks the protocol.
    """

    problem: Problem
    init: Callable[[jax.Array], State]
    update: UpdateFn
    weights: Callable[[State], Weights]
    end_task: Callable[[State, Task, jax.Array], State] = _keep_state
    epoch: Epoch = TASK_EPOCH
    updates_per_batch: int = 1
    position: Callable[[State, Batch, Clock, jax.Array], Position] | None = None
    predict: Callable[[State, jax.Array], jax.Array] | None = None
    before_evaluation: Callable[[State, jax.Array, jax.Array], State] | None = None
    after_drop: Callable[[State, jax.Array], State] | None = None
    link: Callable[[np.ndarray], np.ndarray] = np.asarray

    def ready(self, state: State, task: jax.Array, key: jax.Array) -> State:
        """The state to evaluate: that after `before_evaluation`, if the method has such a step."""
        return state if self.before_evaluation is None else self.before_evaluation(state, task, key)

    def logits(self, state: State, x: jax.Array) -> jax.Array:
        """The logits that are scored for stored inputs: those of `predict`, or the network's."""
        inputs = self.problem.inputs(x)
        if self.predict is None:
            return self.problem.predict(self.weights(state), inputs)
        return self.predict(state, inputs)


def check_learner(learner: Learner, stream: Stream, *, batch_size: int = 7) -> None:
    """Checks a learner against the protocol by tracing it. Nothing is compiled or computed.

    Args:
        learner: the method to check.
        stream: the tasks that it is to learn.
        batch_size: the size of the traced batch.

    Raises:
        UserError: if a leaf of the state changes its shape or dtype, which the message names, or
            if the diagnostics, the weights to evaluate or the logits are malformed.

    Examples:
        >>> import bcl_jax, optax
        >>> stream = bcl_jax.task_stream(bcl_jax.sine_tasks(2))
        >>> problem = bcl_jax.Recipe(scenario="task").problem(stream)
        >>> learner = bcl_jax.finetune(problem, optax.sgd(0.01))
        >>> silent = learner._replace(update=lambda state, batch, clock, key: (state, {}))
        >>> try:
        ...     bcl_jax.check_learner(silent, stream)
        ... except bcl_jax.UserError as error:
        ...     print(error)
        Diagnostics must be scalars, among them "loss", but are {}.
    """
    if not isinstance(learner, Learner):
        raise UserError(f"A method must return a Learner, not a {type(learner).__name__}.")
    problem = learner.problem
    problem.scenario.check(stream.past.heads + stream.heads)
    stream = conform_stream(stream, problem.scenario.heads, problem.example)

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
            check_same_state(state, after, name)
        if fault := difference(learner.weights(state), problem.init(key), "there", "in the model"):
            raise UserError(f"weights(state) must give the model's Weights, but weights{fault}.")
        wanted = batch_size, problem.scenario.outputs
        if (shape := jnp.shape(learner.logits(state, batch.x))) != wanted:
            raise UserError(f"predict must give logits of shape {wanted}, not {shape}.")

    task = next(stream.train_tasks(put=lambda arrays: arrays))
    jax.eval_shape(trace, task, jax.eval_shape(lambda: jax.random.key(0)), task.index)
