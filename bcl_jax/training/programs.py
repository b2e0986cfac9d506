"""What one run does on the device. What changes from task to task is traced, never static."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bcl_jax.common.seeds import seed_key
from bcl_jax.data.streams import (
    sampled_task,
    tested_tasks,
)
from bcl_jax.data.tasks import Task, Transform, in_arrival_order, shuffled
from bcl_jax.game.saddle import diagnose
from bcl_jax.learning.learner import (
    Clock,
    Info,
    Learner,
    PhasedUpdate,
    State,
    check_same_diagnostics,
    check_same_state,
)
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.training.cache import compilation_cache
from bcl_jax.training.devices import Call, Devices, Program
from bcl_jax.training.held_out import EVALUATION_BATCH, HeldOut
from bcl_jax.training.job import Job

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


class StepRange(NamedTuple):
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
    def of(cls, job: Job, counts: Sequence[int]) -> "StepRange":
        """The span with these values of the first six fields, on the host."""
        return cls._make([*np.array(counts, np.int32), job.counts.task_starts])


def init(job: Job, seed: jax.Array, settings: dict[str, jax.Array]) -> Run:
    state = job.make_learner(**settings).init(seed_key(seed, "init"))
    if job.stream.past.heads:  # A learned state takes its place, so no draw need be compiled.
        state = jax.tree.map(jnp.zeros_like, state)
    return Run(seed, settings, job.stream.transform(seed), state)


def shuffle(job: Job, seed: jax.Array, task: Task, span: StepRange) -> jax.Array:
    """The order of the span's epoch."""
    capacity = job.counts.capacity
    if not job.options.shuffle:
        return in_arrival_order(task.size, span.epoch_size, capacity)
    return shuffled(seed_key(seed, "shuffle", task.index, span.epoch), span.epoch_size, capacity)


def advance(
    job: Job, run: Run, order: jax.Array, task: Task, span: StepRange, *, first: bool = False
) -> tuple[Run, Info, Info]:
    """Trains through a span. Returns the run, its summed diagnostics, and its last batch's."""
    learner = job.make_learner(**run.settings)
    if isinstance(phased := learner.update, PhasedUpdate):
        learner = learner._replace(update=phased.first if first else phased.later)
    task, batch_size = run.view(task), job.options.batch_size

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

    updated, info = update.eval_shape(run.state, span.start)
    check_same_state(run.state, updated, "update")
    zeros = optax.tree.zeros_like(info, float)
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


class TestResult(NamedTuple):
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
) -> TestResult:
    """One row of `TestResult`, but with each example's weighted score in place of their sum."""
    batch = examples.take(places)
    scenario, logits = learner.problem.scenario, learner.logits(state, batch.x)
    last = job.last_competing(latest)
    return TestResult(
        batch.weight * scenario.scores(logits, batch, last, examples.scales),
        jnp.isfinite(logits).all(),
        scenario.units(batch),
        scenario.predictions(logits, batch, last),
    )


def evaluate(job: Job, run: Run, tests: HeldOut, latest: jax.Array, until: jax.Array) -> TestResult:
    """Tests on the tasks up to `until`. `latest` is the last task that has arrived, or −1."""
    learner, examples = job.make_learner(**run.settings), run.view(tests.examples)

    def test(places: jax.Array) -> TestResult:
        row = _test(job, learner, run.state, examples, places, latest)
        return row._replace(sums=row.sums.sum())

    if len(job.stream.heads) <= job.options.score_ahead + 1:  # Then no task is ever left out.
        return jax.lax.map(test, tests.batches)
    blank = optax.tree.ones_like(jax.eval_shape(test, tests.batches[0]))

    def test_if_due(places: jax.Array) -> TestResult:
        due = examples.origins[places[0] % examples.size] <= until
        return jax.lax.cond(due, test, lambda places: blank, places)

    return jax.lax.map(test_if_due, tests.batches)


def observe(
    job: Job, run: Run, order: jax.Array, task: Task, span: StepRange, sample: Task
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
    batch_size = job.options.batch_size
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


def first_call(devices: Devices) -> Call:
    """The call that makes the runs."""
    seeds = np.zeros(len(devices.rows), np.int32)
    settings = devices.job.traced_settings([RunSpec(0, {})] * len(seeds))
    return Call(init, (seeds, settings))


def later_calls(devices: Devices, runs: Run, curve_examples: int) -> dict[str, Call]:
    """The other calls, given the shapes of the runs. One compiles while the next is traced."""
    job, stream, latest = devices.job, devices.job.stream, np.int32(0)
    task, span = next(stream.train_tasks(put=lambda arrays: arrays)), StepRange.of(job, [0] * 6)
    order = np.broadcast_to(latest, (len(devices.rows), job.counts.capacity))
    calls = {"end task": Call(end_task, (runs,), (task,), donate=True)}
    for name, index in ("last task", len(stream) - 1), ("first task", 0):
        calls[name] = Call(advance_in(job, index), (runs, order), (task, span), donate=True)
    if curve_examples:
        shared = task, span, sampled_task(stream, curve_examples)
        calls["observe"] = Call(observe, (runs, order), shared)
    if job.learner.before_evaluation is not None:
        calls["before evaluation"] = Call(before_evaluation, (runs,), (latest,))
    for name in ("test", "validation") if stream.has_validation else ("test",):
        part = next(HeldOut.of(stream, name).parts(stream))
        calls[name] = Call(evaluate, (runs,), (part, latest, latest))
    return calls | {"shuffle": Call(shuffle, (runs.seed,), (task, span))}


def prepare(devices: Devices, curve_examples: int) -> dict[str, Program]:
    """Compiles all of a job's programs side by side, from shapes alone."""
    with compilation_cache():
        prepared = {"init": devices.prepare(first_call(devices))}
        for name, call in later_calls(devices, prepared["init"].results, curve_examples).items():
            prepared[name] = devices.prepare(call)
        check_same_diagnostics(*(prepared[f"{n} task"].results[1] for n in ("first", "last")))
        for program in prepared.values():
            devices.executable(program)
    return prepared
