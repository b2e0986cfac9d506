"""What one run does on the device. What changes from task to task is traced, never static."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from bcl_jax.data.tasks import Task, Transform, shuffled
from bcl_jax.learning.learner import Clock, Info, State
from bcl_jax.seeds import seed_key
from bcl_jax.training.job import Job

EVALUATION_BATCH = 500


class Run(NamedTuple):
    """All that differs between the runs of a job."""

    seed: jax.Array
    settings: dict[str, jax.Array]
    transform: Transform
    state: State

    def view(self, task: Task) -> Task:
        """`task` as this run sees it."""
        return dataclasses.replace(task, transform=self.transform)


class Chunk(NamedTuple):
    """The steps `start` to `stop` − 1 of a task, which lie within one epoch."""

    start: jax.Array
    stop: jax.Array
    epoch: jax.Array
    epoch_size: jax.Array
    epoch_start: jax.Array
    task_steps: jax.Array


def init(job: Job, seed: jax.Array, settings: dict[str, jax.Array]) -> Run:
    state = job.make_learner(**settings).init(seed_key(seed, "init"))
    return Run(seed, settings, job.stream.transform(seed), state)


def shuffle(job: Job, seed: jax.Array, task: Task, chunk: Chunk) -> jax.Array:
    """The order of the chunk's epoch."""
    key = seed_key(seed, "shuffle", task.index, chunk.epoch)
    return shuffled(key, chunk.epoch_size, max(job.schedule.epoch_sizes))


def advance(job: Job, run: Run, order: jax.Array, task: Task, chunk: Chunk) -> tuple[Run, Info]:
    """Trains through a chunk. Returns the run and the means of its diagnostics."""
    learner = job.make_learner(**run.settings)
    task, batch_size = run.view(task), job.schedule.batch_size

    @functools.partial(jax.jit, inline=True)  # So that `eval_shape` and the loop share a trace.
    def update(state: State, step: jax.Array) -> tuple[State, Info]:
        places = (step - chunk.epoch_start) * batch_size + jnp.arange(batch_size)
        # The short last batch wraps around to real examples, which batch norm needs.
        batch = learner.epoch.take(state, task, order[places % chunk.epoch_size])
        batch = batch._replace(weight=jnp.where(places < chunk.epoch_size, batch.weight, 0))
        clock = Clock(task.index, step, chunk.task_steps)
        return learner.update(state, batch, clock, seed_key(run.seed, "update", task.index, step))

    def add(step: jax.Array, carry: tuple[State, Info]) -> tuple[State, Info]:
        state, info = update(carry[0], step)
        return state, optax.tree.add(carry[1], info)

    zeros = optax.tree.zeros_like(jax.eval_shape(update, run.state, chunk.start)[1], float)
    state, totals = jax.lax.fori_loop(chunk.start, chunk.stop, add, (run.state, zeros))
    return run._replace(state=state), optax.tree.scale(1 / (chunk.stop - chunk.start), totals)


def end_task(job: Job, run: Run, task: Task) -> Run:
    learner, key = job.make_learner(**run.settings), seed_key(run.seed, "end_task", task.index)
    return run._replace(state=learner.end_task(run.state, run.view(task), key))


def evaluate(job: Job, run: Run, task: Task) -> tuple[jax.Array, jax.Array]:
    """The summed scores of each of a task's batches, and whether all logits were finite."""
    learner = job.make_learner(**run.settings)
    task, weights = run.view(task), learner.weights(run.state)
    problem, size = learner.problem, min(EVALUATION_BATCH, len(task.rows))
    last_task = len(job.stream.past.heads + job.stream.heads) - 1

    def score(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        sums, finite = carry
        batch = task.take(index * size + jnp.arange(size))
        logits = problem.predict(weights, problem.inputs(batch.x))
        total = jnp.sum(batch.weight * problem.scenario.scores(logits, batch, last_task))
        return sums.at[index].set(total), finite & jnp.isfinite(logits).all()

    # The host adds the batches up, since float32 counts exactly only to 2²⁴.
    sums = jnp.zeros(-(-len(task.rows) // size), jnp.float32)
    return jax.lax.fori_loop(0, -(-task.size // size), score, (sums, jnp.array(True)))
