"""What one run does on the device. What changes from task to task is traced, never static."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bcl_jax.common.seeds import seed_key
from bcl_jax.data.tasks import Batch, Task, Transform, shuffled
from bcl_jax.game.saddle import diagnose
from bcl_jax.learning.learner import Clock, Info, Learner, State
from bcl_jax.training.job import Job

EVALUATION_BATCH = 500
IMAGES = 8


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


def advance(
    job: Job, run: Run, order: jax.Array, task: Task, chunk: Chunk
) -> tuple[Run, Info, Info]:
    """Trains through a chunk. Returns the run, its mean diagnostics, and its last batch's."""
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

    def add(step: jax.Array, carry: tuple[State, Info, Info]) -> tuple[State, Info, Info]:
        state, info = update(carry[0], step)
        return state, optax.tree.add(carry[1], info), optax.tree.cast(info, float)

    zeros = optax.tree.zeros_like(jax.eval_shape(update, run.state, chunk.start)[1], float)
    state, totals, last = jax.lax.fori_loop(chunk.start, chunk.stop, add, (run.state, zeros, zeros))
    return run._replace(state=state), optax.tree.scale(1 / (chunk.stop - chunk.start), totals), last


def end_task(job: Job, run: Run, task: Task) -> Run:
    learner, key = job.make_learner(**run.settings), seed_key(run.seed, "end_task", task.index)
    return run._replace(state=learner.end_task(run.state, run.view(task), key))


def before_evaluation(job: Job, run: Run, task: jax.Array) -> Run:
    learner, key = job.make_learner(**run.settings), seed_key(run.seed, "evaluate", task)
    return run._replace(state=learner.ready(run.state, task, key))


class Tested(NamedTuple):
    """What a test finds. Its arrays have one row for each batch."""

    sums: jax.Array
    """The batch's summed scores. The host adds them up: float32 counts exactly only to 2²⁴."""
    finite: jax.Array
    """Whether all of its logits were finite."""
    true: jax.Array
    """The output that stands for each example's class."""
    predicted: jax.Array
    """The output that won."""


def _test(job: Job, learner: Learner, state: State, batch: Batch, latest: jax.Array) -> Tested:
    """One row of `Tested`, but with each example's weighted score in place of their sum."""
    scenario, logits = learner.problem.scenario, learner.logits(state, batch.x)
    last = job.last_competing(latest)
    return Tested(
        batch.weight * scenario.scores(logits, batch, last),
        jnp.isfinite(logits).all(),
        scenario.units(batch),
        scenario.predictions(logits, batch, last),
    )


def evaluate(job: Job, run: Run, task: Task, latest: jax.Array) -> Tested:
    """Tests on one task. `latest` is the last task that has arrived, or −1."""
    learner, task = job.make_learner(**run.settings), run.view(task)
    size = min(EVALUATION_BATCH, len(task.rows))

    def add(index: jax.Array, tested: Tested) -> Tested:
        row = _test(job, learner, run.state, task.take(index * size + jnp.arange(size)), latest)
        row = row._replace(sums=row.sums.sum())
        return jax.tree.map(lambda a, new: a.at[index].set(new.astype(a.dtype)), tested, row)

    batches = -(-len(task.rows) // size)
    units = jnp.zeros((batches, size), jnp.int32)
    blank = Tested(jnp.zeros(batches, jnp.float32), jnp.ones(batches, bool), units, units)
    return jax.lax.fori_loop(0, -(-task.size // size), add, blank)


def observe(
    job: Job, run: Run, order: jax.Array, task: Task, chunk: Chunk, sample: Task
) -> tuple[Info, dict[str, jax.Array]]:
    """The point of a curve that follows a chunk, and a few clean and perturbed images."""
    learner, sample, count = job.make_learner(**run.settings), run.view(sample), len(sample.rows)
    size, tasks = min(EVALUATION_BATCH, count), len(job.stream.heads)
    places = jnp.arange(-(-count // size) * size).reshape(-1, size)
    ready = learner.ready(run.state, task.index, seed_key(run.seed, "evaluate", task.index))
    scores, finite = jax.lax.map(
        lambda p: _test(job, learner, ready, sample.take(p), task.index)[:2], places
    )
    sums = jax.ops.segment_sum(scores.ravel()[:count], sample.origins, tasks)
    counts = jnp.bincount(sample.origins, length=tasks).astype(sums.dtype)
    point = {"scores": jnp.where(finite.all(), sums / counts, jnp.nan)}
    if learner.position is None:
        return point, {}
    batch_size = job.schedule.batch_size
    places = (chunk.stop - chunk.epoch_start) * batch_size + jnp.arange(batch_size)
    batch = learner.epoch.take(run.state, run.view(task), order[places % chunk.epoch_size])
    key = seed_key(run.seed, "observe", task.index, chunk.stop)
    position = learner.position(
        run.state, batch, Clock(task.index, chunk.stop, chunk.task_steps), key
    )
    figures, delta_x = diagnose(position)
    if not isinstance(x := position.x, jax.Array) or x.ndim not in (3, 4):
        return point | figures, {}
    shown = np.unique(np.arange(IMAGES) * len(x) // IMAGES)
    images = {"clean": x[shown], "perturbed": (x + delta_x)[shown]}
    return point | figures, images
