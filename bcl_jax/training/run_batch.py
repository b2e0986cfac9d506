"""A batch of runs, which go through a stream in lockstep, a chunk of steps at a time."""

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bcl_jax.common.hosts import largest
from bcl_jax.data.streams import MAX_TASKS, sampled_task, tested_tasks
from bcl_jax.learning.learner import Info, State
from bcl_jax.store import curves
from bcl_jax.store.migrate import MIXED
from bcl_jax.store.results import REVISION
from bcl_jax.store.snapshots import Point, RunSpec, Scores, Snapshot, from_leaves, named_leaves
from bcl_jax.training import programs
from bcl_jax.training.compiling import shapes
from bcl_jax.training.devices import Call, Devices
from bcl_jax.training.held_out import HeldOut
from bcl_jax.training.job import Job
from bcl_jax.training.memory import measure_footprint

CHUNK_SECONDS = 2.0


def next_point(step: int, every: int, last: int) -> int:
    """The step after `step` at which the curves have a point, or `last` if `every` is 0.

    >>> [next_point(step, every=10, last=25) for step in (0, 1, 4, 9, 10, 20)]
    [1, 4, 10, 10, 20, 25]
    """
    if not every:
        return last
    early = 4 ** ((step.bit_length() + 1) // 2)
    return min(early if early < every else (step // every + 1) * every, last)


class _Chunk(NamedTuple):
    """Steps up to `stop` that are queued on the devices, and what they will give."""

    stop: int
    calls: int
    totals: list[Info]
    points: dict[int, Any]


class RunBatch:
    """Some runs of a job that train side by side, from their beginning or from a snapshot.

    The curves get a point `every` so many batches, on that many `examples`. 0 means no curves.

    Attributes:
        task, step, scores, timing, points, images, recorded, skipped, steering, revision: as in
            `Snapshot`.
        info: each run's mean diagnostics over the last chunk.
        last_task: the task after which training stops. A callback may lower it.
        checkpoint_due: whether a callback has asked for a checkpoint.
    """

    def __init__(
        self,
        job: Job,
        specs: Sequence[RunSpec],
        start: Snapshot | None = None,
        every: int = 0,
        examples: int = 0,
    ) -> None:
        self.job, self.specs, self._every = job, specs, every
        self._devices = devices = Devices(job, len(specs))
        self._copies_fit = measure_footprint(devices, examples).copies_fit()
        seeds = np.array([spec.seed for spec in specs], np.int32)
        settings = job.traced_settings(specs)
        self._runs = devices.queue(Call(programs.init, devices.scatter((seeds, settings))))
        self._tested: list[programs.TestResult] = []
        self._held_out = functools.cache(functools.partial(_held_out, devices))
        if start is None:
            initial = self._means(self._test(self._runs, "test", 0), "test")
            initial[:, ~tested_tasks(job.stream)] = np.nan
            start = Snapshot(
                0, 0, {}, Scores.blank(len(specs), job.stream)._replace(initial=initial)
            )
        else:
            devices.wait()
            like = shapes(self._runs.state)
            self._runs = self._runs._replace(state=None)  # Or both would be on the devices.
            state = from_leaves(devices.scatter(start.leaves, start.held), like)
            self._runs = self._runs._replace(state=state)
        self.task, self.step, self.scores = start.task, start.step, start.scores
        self.points, self.images = list(start.points), start.images
        self.recorded, self.skipped = jax.tree.map(np.copy, dict(start.recorded)), start.skipped
        self.steering = set(start.steering)
        self.revision = start.revision if self.finished or start.revision == REVISION else MIXED
        self.timing = devices.timing
        for account, seconds in start.timing.items():
            self.timing[account] += seconds
        self.info: dict[str, np.ndarray] = {}
        self.last_task, self.checkpoint_due = len(job.stream) - 1, False
        if every:
            self._sample = devices.share(sampled_task(job.stream, examples))
        tasks = job.stream.train_tasks(put=devices.share)
        self._tasks = itertools.islice(tasks, min(self.task, self.last_task), None)
        self._task = next(self._tasks)
        self._chunks = collections.deque[_Chunk]()
        self._chunk_length: int | None = None
        self._epoch, self._cut_short = (-1, -1), False

    @property
    def position(self) -> int:
        """How far the runs are through the batches of all tasks."""
        return sum(self.job.counts.task_steps[: self.task]) + self.step

    @property
    def updates(self) -> int:
        """The optimiser steps of one run so far."""
        return (self.position - self.skipped) * self.job.learner.updates_per_batch

    @property
    def finished(self) -> bool:
        """Whether all tasks are learned, or all runs have diverged."""
        return self.task == len(self.job.stream) or not self.scores.healthy.any()

    @property
    def epoch_over(self) -> bool:
        """Whether the last chunk ended an epoch."""
        return self.task_over or self.step % self.job.counts.epoch_steps[self.task] == 0

    @property
    def task_over(self) -> bool:
        """Whether the task's batches are done, so that `end_task` is due."""
        return self._cut_short or self.step == self.job.counts.task_steps[self.task]

    @property
    def settled(self) -> bool:
        """Whether nothing is queued, so that the state on the devices is that of `step`."""
        return not self._chunks

    def cut_short(self) -> None:
        """Drops what is left of the current task's batches."""
        self._cut_short = True
        marked = self.points and self.points[-1]["total_step"][0] == self.position - self.skipped
        if self._every and self._epoch[0] == self.task and not marked:
            self._add_points(self._devices.gather({self.step: self._observe()}))

    def snapshot(self, whole: bool = False) -> Callable[[], Snapshot]:
        """Copies the runs as they stand. Any thread may call the result, which fetches the copy.

        It has the states of this process's own runs, or with `whole` those of all.
        """
        devices, leaves = self._devices, named_leaves(self._runs.state)
        scores, recorded = jax.tree.map(np.copy, (self.scores, self.recorded))
        rest = Snapshot(
            self.task,
            self.step,
            {},
            scores,
            dict(self.timing),
            tuple(self.points),
            self.images,
            recorded,
            self.skipped,
            sorted(self.steering),
            self.revision,
        )
        if whole:
            rest = rest._replace(leaves=devices.gather(leaves))
        elif self._copies_fit:
            copy = devices.copy(leaves)
            return lambda: rest._replace(leaves=devices.owned_rows(copy), held=devices.owned)
        else:
            rest = rest._replace(leaves=devices.owned_rows(leaves), held=devices.owned)
        return lambda: rest

    def curve_rows(self, run: int, after: int) -> list[curves.Row]:
        """One run's rows of curves.csv, from the points whose `total_step` exceeds `after`."""
        start = bisect.bisect(self.points, after, key=lambda point: point["total_step"][0])
        split = "validation" if self.job.stream.has_validation else "test"
        metrics = [f"{split}_{metric}" for metric in self.job.stream.metrics]
        return list(curves.point_rows(self.points[start:], run, metrics))

    def state(self) -> State:
        """The learner's state in host memory, with a leading run axis."""
        return from_leaves(self._devices.gather(named_leaves(self._runs.state)), self._runs.state)

    def release(self) -> None:
        """Frees the devices' memory for the next runs."""
        vars(self).clear()

    def advance(self, ahead: bool = False) -> None:
        """Trains for about `CHUNK_SECONDS`, but not past the epoch's end.

        With `ahead` the task's next chunk is queued first, so that the devices never stand still.
        """
        if not self._chunks:
            self._queue_chunk(self.step)
        stop = self._chunks[0].stop
        if ahead and self._chunk_length and stop < self.job.counts.task_steps[self.task]:
            self._queue_chunk(stop)
        chunk, steps = self._chunks.popleft(), stop - self.step
        (seconds,) = largest(self._devices.wait(chunk.calls))
        self._chunk_length = max(1, round(CHUNK_SECONDS * steps / seconds))
        totals, points = self._devices.gather((chunk.totals, chunk.points))
        self.step, self.info = stop, jax.tree.map(lambda *sums: sum(sums) / steps, *totals)
        self.scores.healthy[~np.isfinite(self.info["loss"])] = False
        self._add_points(points)

    def _queue_chunk(self, start: int) -> None:
        """Queues spans of steps, each followed by the point of the curves at which it ends."""
        devices, counts = self._devices, self.job.counts
        steps, length = counts.task_steps[self.task], counts.epoch_steps[self.task]
        epoch, size = start // length, counts.epoch_sizes[self.task]
        stop = min(start + (self._chunk_length or 1), (epoch + 1) * length, steps)
        before, totals, points = sum(chunk.calls for chunk in self._chunks), [], {}
        while start < stop:
            point = next_point(start, self._every, steps)
            bounds = start, min(point, stop), epoch, size, epoch * length, steps
            self._last_span = programs.StepRange.of(self.job, bounds)
            shared = self._task, self._last_span
            if self._epoch != (self.task, epoch):
                self._order = devices.queue(Call(programs.shuffle, (self._runs.seed,), shared))
                self._epoch = self.task, epoch
            advance = programs.advance_in(self.job, self.task)
            self._runs, total, self._last_info = devices.queue(
                Call(advance, (self._runs, self._order), shared, donate=True)
            )
            totals.append(total)
            if (start := min(point, stop)) == point and self._every:
                points[point] = self._observe()
        self._chunks.append(_Chunk(stop, devices.queued - before, totals, points))

    def _observe(self) -> tuple[Info, Any]:
        """Queues the point of the curves that follows the last span."""
        shared = self._task, self._last_span, self._sample
        call = Call(programs.observe, (self._runs, self._order), shared)
        return self._last_info, self._devices.queue(call, "curves_seconds")

    def _add_points(self, observed: dict[int, Any]) -> None:
        done = self.position - self.step - self.skipped
        for step, (info, (figures, self.images)) in observed.items():
            places = {"task": self.task, "step": step, "total_step": done + step}
            point: Point = {name: np.full(len(self.specs), at) for name, at in places.items()}
            self.points.append(info | figures | point)

    def end_task(self) -> None:
        """Lets the method end the current task, tests the runs, and turns to the next."""
        stream, (_, test, validation, healthy) = self.job.stream, self.scores
        self._runs = self._devices.queue(
            Call(programs.end_task, (self._runs,), (self._task,), donate=True)
        )
        ready = self._before_evaluation(self._runs, self.task + 1)
        scored = stream.heads_after(self.task + 1) + self.job.options.score_ahead
        self._tested = self._test(ready, "test", self.task + 1, scored)
        row = self._means(self._tested, "test")
        if self.task + 1 < len(stream):
            del self._task  # Or two tasks would be on the devices.
            self._task = next(self._tasks)
        healthy &= np.isfinite(row).all(axis=1)
        test[healthy, self.task] = np.where(tested_tasks(stream), row[healthy], np.nan)
        test[:, self.task, scored:] = np.nan
        self.skipped += self.job.counts.task_steps[self.task] - self.step
        self.task, self.step, self._cut_short = self.task + 1, 0, False
        if programs.advance_in(self.job, self.task) != programs.advance_in(self.job, self.task - 1):
            self._chunk_length = None  # Another program has another pace.
        if self.task == len(stream) and stream.has_validation:
            tested = self._test(ready, "validation", self.task)
            validation[healthy] = self._means(tested, "validation")[healthy]

    def validate(self) -> np.ndarray:
        """`[runs, tasks]`: the scores on the validation examples now."""
        arrived = self.task + bool(self.step)
        tested = self._test(self._before_evaluation(self._runs, arrived), "validation", arrived)
        return self._means(tested, "validation")

    def predictions(self) -> tuple[np.ndarray, np.ndarray]:
        """All test examples' true and predicted outputs, each `[runs, examples]`."""
        # Runs that were restored at their very end have tested nothing.
        tested = self._tested or self._test(
            self._before_evaluation(self._runs, self.task), "test", self.task
        )
        true, predicted = self._gathered(tested, "test", "true", "predicted")
        tests = self._held_out("test")[0]
        return tests.by_example(true), tests.by_example(predicted)

    def _last_head(self, arrived: int) -> Any:
        """The index of the last head in use, once this many training tasks have arrived."""
        return np.int32(len(self.job.stream.past.heads) + self.job.stream.heads_after(arrived) - 1)

    def _before_evaluation(self, runs: programs.Run, arrived: int) -> programs.Run:
        """The runs after their method's step before evaluation."""
        if self.job.learner.before_evaluation is None or not arrived:
            return runs
        call = Call(programs.before_evaluation, (runs,), (self._last_head(arrived),))
        return self._devices.queue(call, "evaluate_seconds")

    def _test(
        self, runs: programs.Run, split: str, arrived: int, tasks: int = MAX_TASKS
    ) -> list[programs.TestResult]:
        """Queues the first tasks' tests. If they come in parts, it waits for all but the last."""
        until = np.int32(len(self.job.stream.past.heads) + tasks - 1)
        devices, (tests, resident) = self._devices, self._held_out(split)
        found: list[programs.TestResult] = []
        for part in [resident] if resident else tests.parts(self.job.stream):
            if found:
                jax.block_until_ready(found[-1])
            shared = resident or devices.share(part), self._last_head(arrived), until
            found.append(
                devices.queue(Call(programs.evaluate, (runs,), shared), "evaluate_seconds")
            )
            del shared  # Or the next part would arrive beside it.
        return found

    def _gathered(
        self, tested: list[programs.TestResult], split: str, *fields: str
    ) -> list[np.ndarray]:
        parts = self._devices.gather([[getattr(part, name) for part in tested] for name in fields])
        batches = len(self._held_out(split)[0].batches)
        return [np.concatenate(own, axis=1)[:, :batches] for own in parts]

    def _means(self, tested: list[programs.TestResult], split: str) -> np.ndarray:
        self._devices.wait()
        return self._held_out(split)[0].means(*self._gathered(tested, split, "sums", "finite"))


def _held_out(devices: Devices, split: str) -> tuple[HeldOut, HeldOut | None]:
    """The "test" or "validation" examples on the host and, if they fit, on the devices."""
    tests = HeldOut.of(devices.job.stream, split)
    return tests, devices.share(tests) if tests.fits(devices.job.stream) else None
