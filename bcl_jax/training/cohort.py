"""Runs that go through a stream in lockstep, one compiled chunk of steps at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from bcl_jax.data.streams import sampled_task
from bcl_jax.data.tasks import Task
from bcl_jax.learning.learner import Info, State
from bcl_jax.training import programs
from bcl_jax.training.curves import Curves
from bcl_jax.training.devices import Devices, largest
from bcl_jax.training.job import Job, RunSpec
from bcl_jax.training.snapshots import Scores, Snapshot, from_leaves, named_leaves

CHUNK_SECONDS = 2.0


class Progress(NamedTuple):
    """What the host hears after each chunk."""

    task: int
    """The task being learned, counted from 0."""
    tasks: int
    step: int
    """The batches that the current runs have done in all tasks so far."""
    steps: int
    info: dict[str, np.ndarray]
    """The learner's diagnostics, such as "loss": each current run's mean over the chunk."""
    runs_done: int = 0
    """The runs that ended before the current ones began."""
    runs: int = 1


class Cohort:
    """The host's side of some runs of a job, from their beginning or from a snapshot of them."""

    def __init__(self, job: Job, specs: Sequence[RunSpec], start: Snapshot | None = None) -> None:
        self._job, self._devices = job, Devices(job, len(specs))
        self.timing = self._devices.timing
        seeds = np.array([spec.seed for spec in specs], np.int32)
        settings = {
            k: np.array([spec.settings[k] for spec in specs], float) for k in specs[0].settings
        }
        self._runs = self._devices.call(programs.init, self._devices.scatter((seeds, settings)))
        self._tests = list(job.stream.test_tasks(put=self._devices.share))
        if start is None:
            self.task = self.step = 0
            initial = self._evaluate(self._tests)
            self.scores = Scores.blank(len(specs), job.stream)._replace(initial=initial)
        else:
            self.task, self.step, self.scores = start.task, start.step, start.scores
            state = from_leaves(self._devices.scatter(start.leaves), self._runs.state)
            self._runs = self._runs._replace(state=state)
            for account, seconds in start.timing.items():
                self.timing[account] += seconds
        self._chunk_length = 1
        self._curves = Curves() if start is None else start.curves
        self._points: list[dict[str, np.ndarray]] = []
        if job.watch:
            self._sample = self._devices.share(sampled_task(job.stream, job.watch.examples))

    @property
    def curves(self) -> Curves:
        self._curves, self._points = self._curves.extended(self._points), []
        return self._curves

    @property
    def batches(self) -> int:
        """The batches done in all tasks so far."""
        return sum(self._job.schedule.task_steps[: self.task]) + self.step

    @property
    def finished(self) -> bool:
        return self.task == len(self._job.stream) or not self.scores.healthy.any()

    def snapshot(self) -> Snapshot:
        leaves = self._devices.gather(named_leaves(self._runs.state))
        scores = jax.tree.map(np.copy, self.scores)
        return Snapshot(self.task, self.step, leaves, scores, dict(self.timing), self.curves)

    def state(self) -> State:
        """The learner's state in host memory, with a leading run axis."""
        return from_leaves(self.snapshot().leaves, self._runs.state)

    def chunks(self) -> Iterator[Progress]:
        """Trains to the end. A snapshot can be taken at each pause; `step` is 0 after a task."""
        steps = self._job.schedule.task_steps
        for index, task in enumerate(self._job.stream.train_tasks(put=self._devices.share)):
            while self.task == index and not self.finished:
                for info in self._epoch(task):
                    if self.step == steps[index]:
                        self._end_task(task)
                    yield Progress(index, len(steps), self.batches, sum(steps), info)

    def _epoch(self, task: Task) -> Iterator[dict[str, np.ndarray]]:
        """Trains through what is left of the current epoch."""
        schedule, devices, index = self._job.schedule, self._devices, self.task
        steps, length = schedule.task_steps[index], schedule.epoch_steps[index]
        epoch = self.step // length
        end, order = min((epoch + 1) * length, steps), None
        while self.task == index and self.step < end and not self.finished:
            point = watch.next_point(self.step, steps) if (watch := self._job.watch) else end
            stop = min(self.step + self._chunk_length, end, point)
            bounds = self.step, stop, epoch, schedule.epoch_sizes[index], epoch * length, steps
            chunk = devices.share(programs.Chunk(*np.array(bounds, np.int32)))
            if order is None:
                order = devices.call(programs.shuffle, (self._runs.seed,), (task, chunk))
            self._runs, info, last = devices.call(
                programs.advance, (self._runs, order), (task, chunk), donate=True
            )
            (seconds,) = largest(devices.last_seconds)
            self._chunk_length = max(1, round(CHUNK_SECONDS * (stop - self.step) / seconds))
            self.step, info = stop, devices.gather(info)
            self.scores.healthy[~np.isfinite(info["loss"])] = False
            if watch and stop == point:
                self._observe(order, task, chunk, last)
            yield info

    def _observe(self, order: jax.Array, task: Task, chunk: programs.Chunk, info: Info) -> None:
        seen = self._devices.call(
            programs.observe,
            (self._runs, order),
            (task, chunk, self._sample),
            account="curves_seconds",
        )
        info, (point, images) = self._devices.gather((info, seen))
        places = {"task": self.task, "step": self.step, "total_step": self.batches}
        columns = {name: np.full(len(info["loss"]), value) for name, value in places.items()}
        self._points.append(info | point | columns)
        self._curves = self._curves._replace(images=images)

    def _end_task(self, task: Task) -> None:
        stream, (_, test, validation, healthy) = self._job.stream, self.scores
        self._runs = self._devices.call(programs.end_task, (self._runs,), (task,), donate=True)
        row = self._evaluate(self._tests)
        healthy &= np.isfinite(row).all(axis=1)
        test[healthy, self.task] = row[healthy]
        self.task, self.step = self.task + 1, 0
        if self.task == len(stream) and stream.has_validation:
            row = self._evaluate(list(stream.validation_tasks(put=self._devices.share)))
            validation[healthy] = row[healthy]

    def _evaluate(self, tasks: Sequence[Task]) -> np.ndarray:
        def score(task: Task) -> np.ndarray:
            counts = self._devices.call(
                programs.evaluate, (self._runs,), (task,), account="evaluate_seconds"
            )
            sums, finite = self._devices.gather(counts)
            return np.where(finite, sums.sum(axis=1, dtype=float) / int(task.size), np.nan)

        return np.stack([score(task) for task in tasks], axis=1)
