"""Checks a method against the `Learner` protocol, from shapes alone."""

import jax
import jax.numpy as jnp

from bcl_jax.data.streams import Stream, fitted
from bcl_jax.data.tasks import Task
from bcl_jax.errors import UserError
from bcl_jax.layouts import difference
from bcl_jax.learning.learner import Clock, Learner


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
        for name, after in ("update", updated), ("end_task", learner.end_task(state, task, key)):
            if fault := difference(state, after, "after init", f"after {name}"):
                raise UserError(f"The state must keep its shapes and types, but state{fault}.")
        if fault := difference(learner.weights(state), problem.init(key), "there", "in the model"):
            raise UserError(f"weights(state) must give the model's Weights, but weights{fault}.")

    task = next(stream.train_tasks(put=lambda arrays: arrays))
    jax.eval_shape(trace, task, jax.eval_shape(lambda: jax.random.key(0)), task.index)
