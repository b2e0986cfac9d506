"""Runs that go through a stream in lockstep, one compiled chunk of steps at a time."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import numpy as np

from bcl_jax.data.streams import sampled_task
from bcl_jax.data.tasks import Task
from bcl_jax.learning.learner import State
from bcl_jax.training import programs
from bcl_jax.training.checkpoints import Point, Scores, Snapshot, from_leaves, named_leaves
from bcl_jax.training.devices import Devices, largest
from bcl_jax.training.job import Job, RunSpec

CHUNK_SECONDS = 2.0
_FORECAST = "forecast_seconds"


class Cohort:
    """The host's side of some runs of a job, from their beginning or from a snapshot of them.

    Attributes:
        task, step, scores, timing, points, images, recorded, skipped: as in `Snapshot`.
        info: each run's mean diagnostics over the last chunk.
        pause_at: a step of this task at which a chunk must end, or 0.
        last_task: the task after which training stops. A callback may lower it.
    """

    def __init__(self, job: Job, specs: Sequence[RunSpec], start: Snapshot | None = None) -> None:
        self.job, self.specs, self._devices = job, specs, Devices(job, len(specs))
        seeds = np.array([spec.seed for spec in specs], np.int32)
        settings = {
            k: np.array([spec.settings[k] for spec in specs], float) for k in specs[0].settings
        }
        self._runs = self._devices.call(programs.init, self._devices.scatter((seeds, settings)))
        self._tests = list(job.stream.test_tasks(put=self._devices.share))
        self._tested: list[programs.Tested] = []
        if start is None:
            initial = self._means(self._test(self._runs, self._tests, 0), self._tests)
            start = Snapshot(
                0, 0, {}, Scores.blank(len(specs), job.stream)._replace(initial=initial)
            )
        else:
            state = from_leaves(self._devices.scatter(start.leaves), self._runs.state)
            self._runs = self._runs._replace(state=state)
        self.task, self.step, self.scores = start.task, start.step, start.scores
        self.points, self.images = list(start.points), start.images
        self.recorded, self.skipped = jax.tree.map(np.copy, dict(start.recorded)), start.skipped
        self.timing = self._devices.timing
        for account, seconds in start.timing.items():
            self.timing[account] += seconds
        self.info: dict[str, np.ndarray] = {}
        self.pause_at, self.last_task = 0, len(job.stream) - 1
        tasks = job.stream.train_tasks(put=self._devices.share)
        self._tasks = itertools.islice(tasks, min(self.task, self.last_task), None)
        self._task = next(self._tasks)
        self._chunk_length, self._epoch, self._cut_short = 1, (-1, -1), False

    @property
    def position(self) -> int:
        """How far the runs are through the batches of all tasks."""
        return sum(self.job.schedule.task_steps[: self.task]) + self.step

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
        return self.task_over or self.step % self.job.schedule.epoch_steps[self.task] == 0

    @property
    def task_over(self) -> bool:
        """Whether `end_task` is due."""
        return self._cut_short or self.step == self.job.schedule.task_steps[self.task]

    def cut_short(self) -> None:
        """Drops what is left of the current task's batches."""
        self._cut_short = True

    def snapshot(self) -> Snapshot:
        leaves = self._devices.gather(named_leaves(self._runs.state))
        scores, recorded = jax.tree.map(np.copy, (self.scores, self.recorded))
        curves = tuple(self.points), self.images
        return Snapshot(
            self.task, self.step, leaves, scores, dict(self.timing), *curves, recorded, self.skipped
        )

    def state(self) -> State:
        """The learner's state in host memory, with a leading run axis."""
        return from_leaves(self._devices.gather(named_leaves(self._runs.state)), self._runs.state)

    def release(self) -> None:
        """Frees the devices' memory for the next cohort."""
        vars(self).clear()

    def advance(self) -> None:
        """Trains for about `CHUNK_SECONDS`, but not past the epoch's end or `pause_at`."""
        schedule, devices, index = self.job.schedule, self._devices, self.task
        steps, length = schedule.task_steps[index], schedule.epoch_steps[index]
        epoch = self.step // length
        stop = min(self.step + self._chunk_length, (epoch + 1) * length, self.pause_at or steps)
        stop = min(stop, steps)
        bounds = self.step, stop, epoch, schedule.epoch_sizes[index], epoch * length, steps
        self._chunk = devices.share(programs.Chunk(*np.array(bounds, np.int32)))
        shared = self._task, self._chunk
        if self._epoch != (index, epoch):
            self._order = devices.call(programs.shuffle, (self._runs.seed,), shared)
            self._epoch = index, epoch
        self._runs, info, self._last_info = devices.call(
            programs.advance, (self._runs, self._order), shared, donate=True
        )
        (seconds,) = largest(devices.last_seconds)
        self._chunk_length = max(1, round(CHUNK_SECONDS * (stop - self.step) / seconds))
        self.step, self.info = stop, devices.gather(info)
        self.scores.healthy[~np.isfinite(self.info["loss"])] = False

    def time_step(self, task: int, seconds: float) -> float:
        """What one step of a task would take, from about `seconds` of steps that are discarded."""
        schedule, devices = self.job.schedule, self._devices
        stand_in = dataclasses.replace(self._task, index=self._latest(task + 1))
        runs, count = self._copy(), 1
        for _ in range(2):  # The first step warms the caches, and tells how many to time.
            bounds = 0, count, 0, schedule.epoch_sizes[self.task], 0, schedule.task_steps[task]
            shared = stand_in, devices.share(programs.Chunk(*np.array(bounds, np.int32)))
            runs = devices.call(
                programs.advance, (runs, self._order), shared, donate=True, account=_FORECAST
            )[0]
            each = largest(devices.last_seconds)[0] / count
            count = int(np.clip(seconds / each, 1, schedule.epoch_steps[self.task]))
        return each

    def time_task_end(self) -> float:
        """What `end_task` would take now, with its tests."""
        devices, before = self._devices, self.timing[_FORECAST]
        latest = self._latest(self.task + 1)
        runs = devices.call(
            programs.end_task, (self._copy(),), (self._task,), donate=True, account=_FORECAST
        )
        if self.job.learner.before_evaluation is not None:
            runs = devices.call(programs.before_evaluation, (runs,), (latest,), account=_FORECAST)
        ending = self.timing[_FORECAST] - before
        devices.call(programs.evaluate, (runs,), (self._tests[0], latest), account=_FORECAST)
        sizes = self.job.stream.test_sizes
        return ending + devices.last_seconds * sum(sizes) / sizes[0]

    def _copy(self) -> programs.Run:
        return jax.device_put(self._runs, may_alias=False)

    def sample(self, examples: int) -> Task:
        """Held-out examples of all tasks on the devices, for `observe`."""
        return self._devices.share(sampled_task(self.job.stream, examples))

    def observe(self, sample: Task) -> None:
        """Adds the point of the training curves that follows the last chunk."""
        seen = self._devices.call(
            programs.observe,
            (self._runs, self._order),
            (self._task, self._chunk, sample),
            account="curves_seconds",
        )
        info, (figures, self.images) = self._devices.gather((self._last_info, seen))
        places = {"task": self.task, "step": self.step, "total_step": self.position - self.skipped}
        point: Point = {name: np.full(len(self.specs), place) for name, place in places.items()}
        self.points.append(info | figures | point)

    def end_task(self) -> None:
        """Lets the method end the current task, tests on all tasks, and turns to the next."""
        stream, (_, test, validation, healthy) = self.job.stream, self.scores
        self._runs = self._devices.call(
            programs.end_task, (self._runs,), (self._task,), donate=True
        )
        ready = self._ready()
        self._tested = self._test(ready, self._tests, self.task + 1)
        row = self._means(self._tested, self._tests)
        healthy &= np.isfinite(row).all(axis=1)
        test[healthy, self.task] = row[healthy]
        self.skipped += self.job.schedule.task_steps[self.task] - self.step
        self.task, self.step, self._cut_short = self.task + 1, 0, False
        if self.task == len(stream) and stream.has_validation:
            validation[healthy] = self._validate(ready)[healthy]
        self._task = next(self._tasks, self._task)

    def validate(self) -> np.ndarray:
        """`[runs, tasks]`: the scores on the validation examples now."""
        return self._validate(self._ready())

    def predictions(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each task, its test examples' true and predicted outputs, each `[runs, examples]`."""
        # A cohort that was restored at its very end has tested nothing.
        tested = self._tested or self._test(self._ready(), self._tests, self.task)
        pairs = self._devices.gather([(one.true, one.predicted) for one in tested])
        return [
            tuple(units.reshape(len(units), -1)[:, :size] for units in pair)
            for pair, size in zip(pairs, self.job.stream.test_sizes, strict=True)
        ]

    @functools.cached_property
    def _validations(self) -> list[Task]:
        return list(self.job.stream.validation_tasks(put=self._devices.share))

    def _validate(self, runs: programs.Run) -> np.ndarray:
        tasks = self._validations
        return self._means(self._test(runs, tasks, self.task + bool(self.step)), tasks)

    def _latest(self, arrived: int) -> jax.Array:
        """The index of the last head in use, once this many training tasks have arrived."""
        stream = self.job.stream
        latest = len(stream.past.heads) + stream.heads_after(arrived) - 1
        return self._devices.share(np.int32(latest))

    def _ready(self) -> programs.Run:
        """The runs after their method's step before evaluation."""
        if self.job.learner.before_evaluation is None or not self.position:
            return self._runs
        latest = self._latest(self.task + bool(self.step))
        return self._devices.call(
            programs.before_evaluation, (self._runs,), (latest,), account="evaluate_seconds"
        )

    def _test(
        self, runs: programs.Run, tasks: Sequence[Task], arrived: int
    ) -> list[programs.Tested]:
        latest = self._latest(arrived)
        return [
            self._devices.call(programs.evaluate, (runs,), (t, latest), account="evaluate_seconds")
            for t in tasks
        ]

    def _means(self, tested: Sequence[programs.Tested], tasks: Sequence[Task]) -> np.ndarray:
        """`[runs, tasks]`: the mean scores, or NaN where a logit was not finite."""

        def mean(one: programs.Tested, task: Task) -> np.ndarray:
            sums, finite = self._devices.gather((one.sums, one.finite))
            total = sums.sum(axis=1, dtype=float)
            return np.where(finite.all(axis=1), total / int(task.size), np.nan)

        return np.stack(list(map(mean, tested, tasks)), axis=1)
