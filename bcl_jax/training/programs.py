"""What one run does on the device. What changes from task to task is traced, never static."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bcl_jax.common.pytrees import tree_bytes
from bcl_jax.common.seeds import seed_key
from bcl_jax.data.streams import (
    Stream,
    is_padded,
    joined_tasks,
    padded_rows,
    resident_bytes,
    room_for,
    tested_tasks,
)
from bcl_jax.data.tasks import Task, Transform, in_arrival_order, shuffled
from bcl_jax.game.saddle import diagnose
from bcl_jax.learning.learner import Clock, Info, Learner, PhasedUpdate, State
from bcl_jax.training.job import Job

EVALUATION_BATCH = 500
_PADDED_BATCH = 128
IMAGES = 8
SMALL_TESTS = 2**25
"""Test inputs of up to this many bytes stay on the device, however small the tasks are."""


class Run(NamedTuple):
    """All that differs between the runs of a job."""

    seed: jax.Array
    settings: dict[str, jax.Array]
    transform: Transform
    state: State

    def view(self, task: Task) -> Task:
        """`task` as this run sees it."""
        return dataclasses.replace(task, transform=self.transform)


class Span(NamedTuple):
    """The steps `start` to `stop` − 1 of a task, which lie within one epoch."""

    start: jax.Array
    stop: jax.Array
    epoch: jax.Array
    epoch_size: jax.Array
    epoch_start: jax.Array
    task_steps: jax.Array
    task_starts: jax.Array
    """As `Clock.starts`."""

    @classmethod
    def of(cls, job: Job, counts: Sequence[int]) -> "Span":
        """The span with these values of the first six fields, on the host."""
        return cls._make([*np.array(counts, np.int32), job.schedule.task_starts])


def init(job: Job, seed: jax.Array, settings: dict[str, jax.Array]) -> Run:
    state = job.make_learner(**settings).init(seed_key(seed, "init"))
    return Run(seed, settings, job.stream.transform(seed), state)


def shuffle(job: Job, seed: jax.Array, task: Task, span: Span) -> jax.Array:
    """The order of the span's epoch."""
    capacity = job.schedule.capacity
    if not job.schedule.shuffle:
        return in_arrival_order(task.size, span.epoch_size, capacity)
    return shuffled(seed_key(seed, "shuffle", task.index, span.epoch), span.epoch_size, capacity)


def advance(
    job: Job, run: Run, order: jax.Array, task: Task, span: Span, *, first: bool = False
) -> tuple[Run, Info, Info]:
    """Trains through a span. Returns the run, its summed diagnostics, and its last batch's."""
    learner = job.make_learner(**run.settings)
    if isinstance(phased := learner.update, PhasedUpdate):
        learner = learner._replace(update=phased.first if first else phased.later)
    task, batch_size = run.view(task), job.schedule.batch_size

    @functools.partial(jax.jit, inline=True)  # So that `eval_shape` and the loop share a trace.
    def update(state: State, step: jax.Array) -> tuple[State, Info]:
        places = (step - span.epoch_start) * batch_size + jnp.arange(batch_size)
        # The short last batch wraps around to real examples, which batch norm needs.
        batch = learner.epoch.take(state, task, order[places % span.epoch_size])
        batch = batch._replace(weight=jnp.where(places < span.epoch_size, batch.weight, 0))
        clock = Clock(task.index, step, span.task_steps, span.epoch, span.task_starts)
        return learner.update(state, batch, clock, seed_key(run.seed, "update", task.index, step))

    def add(step: jax.Array, carry: tuple[State, Info, Info]) -> tuple[State, Info, Info]:
        state, info = update(carry[0], step)
        return state, optax.tree.add(carry[1], info), optax.tree.cast(info, float)

    zeros = optax.tree.zeros_like(jax.eval_shape(update, run.state, span.start)[1], float)
    state, totals, last = jax.lax.fori_loop(span.start, span.stop, add, (run.state, zeros, zeros))
    return run._replace(state=state), totals, last


_advance_first = functools.partial(advance, first=True)


def advance_in(job: Job, task: int) -> Callable[..., tuple[Run, Info, Info]]:
    """The program that trains a task of the job's stream."""
    first = task == 0 and not job.stream.past.heads and job.stream.heads_after(1) == 1
    return _advance_first if first and isinstance(job.learner.update, PhasedUpdate) else advance


def end_task(job: Job, run: Run, task: Task) -> Run:
    learner, key = job.make_learner(**run.settings), seed_key(run.seed, "end_task", task.index)
    return run._replace(state=learner.end_task(run.state, run.view(task), key))


def before_evaluation(job: Job, run: Run, task: jax.Array) -> Run:
    learner, key = job.make_learner(**run.settings), seed_key(run.seed, "evaluate", task)
    return run._replace(state=learner.ready(run.state, task, key))


def _room(stream: Stream) -> int:
    """The bytes of test inputs that are on a device at once."""
    return max(resident_bytes(stream), SMALL_TESTS)


class Tests(NamedTuple):
    """The held-out examples of all tasks, in batches of one task each."""

    examples: Task
    batches: Any
    """`[batches, size]`: places in `examples`. Those past its end pad a task's last batch."""

    @classmethod
    def of(cls, stream: Stream, name: str) -> "Tests":
        """The "test" or "validation" examples, on the host."""
        examples = joined_tasks(stream, name)
        origins = examples.origins[: examples.size]
        _, starts, counts = np.unique(origins, return_index=True, return_counts=True)
        size = _PADDED_BATCH if is_padded(stream) else min(EVALUATION_BATCH, counts.max())
        places = []
        for start, count in zip(starts, counts, strict=True):
            ranks = np.arange(-(-count // size) * size)
            places.append(start + ranks % count + (ranks >= count) * examples.size)
        batches = np.concatenate(places).astype(np.int32).reshape(-1, size)
        empty = room_for(stream, f"{name} batches", len(batches)) - len(batches)
        last = 2 * examples.size - 1  # The last task's last example, at weight 0.
        return cls(examples, np.pad(batches, ((0, empty), (0, 0)), constant_values=last))

    def fits(self, stream: Stream) -> bool:
        """Whether all of them may stay on the device, beside the training inputs."""
        return self.examples.inputs.nbytes <= _room(stream)

    def parts(self, stream: Stream) -> Iterator["Tests"]:
        """These tests, or else their batches in parts of one shape. The last repeats a batch."""
        if self.fits(stream):
            yield self
            return
        whole, size = self.examples, self.batches.shape[1]
        count = max(_room(stream) // (size * tree_bytes(stream.example)), 1)
        places = np.arange(count * size, dtype=np.int32)
        for start in range(0, len(self.batches), count):
            own = padded_rows(self.batches[start : start + count], count).ravel()
            rows, labels, origins = (
                column[own % whole.size] for column in (whole.rows, whole.labels, whole.origins)
            )
            fields: Any = {"rows": places, "labels": labels, "origins": origins}
            fields |= {"inputs": whole.inputs[rows], "size": np.int32(len(places))}
            batches = np.where(own < whole.size, places, places + len(places))
            yield Tests(dataclasses.replace(whole, **fields), batches.reshape(count, size))

    def means(self, sums: np.ndarray, finite: np.ndarray) -> np.ndarray:
        """`[runs, tasks]` from those fields of `Tested`, with NaN where a logit was not finite."""
        origins = np.asarray(self.examples.origins)[: self.examples.size]
        _, firsts = np.unique(origins[self.batches[:, 0] % len(origins)], return_index=True)
        totals = np.add.reduceat(np.where(finite, sums.astype(float), np.nan), firsts, axis=1)
        return totals / np.bincount(origins - origins[0])

    def by_example(self, values: np.ndarray) -> np.ndarray:
        """`[runs, examples]` from `[runs, batches, size]`."""
        return values[:, self.batches < self.examples.size]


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


def _test(
    job: Job, learner: Learner, state: State, examples: Task, places: jax.Array, latest: jax.Array
) -> Tested:
    """One row of `Tested`, but with each example's weighted score in place of their sum."""
    batch = examples.take(places)
    scenario, logits = learner.problem.scenario, learner.logits(state, batch.x)
    last = job.last_competing(latest)
    return Tested(
        batch.weight * scenario.scores(logits, batch, last, examples.scales),
        jnp.isfinite(logits).all(),
        scenario.units(batch),
        scenario.predictions(logits, batch, last),
    )


def evaluate(job: Job, run: Run, tests: Tests, latest: jax.Array) -> Tested:
    """Tests on all tasks. `latest` is the last task that has arrived, or −1."""
    learner, examples = job.make_learner(**run.settings), run.view(tests.examples)

    def test(places: jax.Array) -> Tested:
        row = _test(job, learner, run.state, examples, places, latest)
        return row._replace(sums=row.sums.sum())

    return jax.lax.map(test, tests.batches)


def observe(
    job: Job, run: Run, order: jax.Array, task: Task, span: Span, sample: Task
) -> tuple[Info, dict[str, jax.Array]]:
    """The point of a curve that follows a span, and a few clean and perturbed images."""
    learner, sample, count = job.make_learner(**run.settings), run.view(sample), len(sample.rows)
    size, tasks = min(EVALUATION_BATCH, count), len(job.stream.heads)
    places = jnp.arange(-(-count // size) * size).reshape(-1, size)
    ready = learner.ready(run.state, task.index, seed_key(run.seed, "evaluate", task.index))
    scores, finite = jax.lax.map(
        lambda p: _test(job, learner, ready, sample, p, task.index)[:2], places
    )
    sums = jax.ops.segment_sum(scores.ravel()[:count], sample.origins, tasks)
    counts = jnp.bincount(sample.origins, length=tasks).astype(sums.dtype)
    known = job.stream.has_validation | tested_tasks(job.stream)
    point = {"scores": jnp.where(finite.all() & known, sums / counts, jnp.nan)}
    if learner.position is None:
        return point, {}
    batch_size = job.schedule.batch_size
    places = (span.stop - span.epoch_start) * batch_size + jnp.arange(batch_size)
    batch = learner.epoch.take(run.state, run.view(task), order[places % span.epoch_size])
    key = seed_key(run.seed, "observe", task.index, span.stop)
    position = learner.position(
        run.state, batch, Clock(task.index, span.stop, span.task_steps), key
    )
    figures, delta_x = diagnose(position)
    if not isinstance(x := position.x, jax.Array) or x.ndim not in (3, 4):
        return point | figures, {}
    shown = np.unique(np.arange(IMAGES) * len(x) // IMAGES)
    images = {"clean": x[shown], "perturbed": (x + delta_x)[shown]}
    return point | figures, images
