"""The time that training has left.

A step's cost changes with the task: replay begins with the second, and some methods grow with each.
So the pace so far says little, and a few steps of later tasks are timed on a copy of the state.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bcl_jax.common.hosts import largest
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.training.cohort import Cohort, Sampling
from bcl_jax.training.job import Job
from bcl_jax.training.memory_estimate import plan_cohorts

TIMING_SHARE = 0.002
"""The share of the training time that goes into timing each of three tasks, up to a second."""
LONG_SECONDS = 30.0
"""In runs that take longer, the end of a task is timed too."""


class Backlog(NamedTuple):
    """Where some runs stand among all those of a call.

    Attributes:
        done, total: the runs that have ended, and all of them.
        waiting: the runs of this job that have not ended.
        seconds_each: what `survey` found for each of those, or 0.
        later_seconds: what it found for all runs of later jobs, or None if that is unknown.
    """

    done: int
    total: int
    waiting: int
    seconds_each: float = 0.0
    later_seconds: float | None = 0.0

    def after(self, runs: int) -> "Backlog":
        return self._replace(done=self.done + runs, waiting=self.waiting - runs)


class Costs(NamedTuple):
    """Seconds for a step of each task, and for the end of a task with its tests."""

    step: np.ndarray
    task_end: float


def _measure(cohort: Cohort, step_seconds: float, runs: int) -> Costs:
    """The costs from the cohort's task on. A rough figure for a step now sizes the effort."""
    steps, tasks = cohort.job.schedule.task_steps, np.arange(len(cohort.job.stream))
    if not cohort.roomy:
        return Costs(np.full(len(tasks), step_seconds), 0.0)
    (rough,) = largest(step_seconds * sum(steps) * runs / len(cohort.specs))
    probed = sorted({cohort.task, min(cohort.task + 1, tasks[-1]), tasks[-1]})
    seconds = [cohort.time_step(task, min(TIMING_SHARE * rough, 1.0)) for task in probed]
    task_end = cohort.time_task_end() if rough > LONG_SECONDS else 0.0
    return Costs(np.interp(tasks, probed, seconds), task_end)


def survey(job: Job, specs: Sequence[RunSpec], sampling: Sampling) -> float:
    """The seconds that each of these runs will take. It compiles the job's programs."""
    members = [specs[row] for row in plan_cohorts(job, len(specs), sampling.examples)[0]]
    cohort = Cohort(job, members)
    cohort.advance()
    rough = cohort.time_step(0, 0.0) if cohort.roomy else cohort.timing["train_seconds"]
    costs = _measure(cohort, rough, len(specs))
    cohort.release()
    whole = costs.step @ job.schedule.task_steps + costs.task_end * len(job.stream)
    return float(whole) / len(members)


class Forecast:
    """Follows a job's cohorts. Every process must call `update` after each chunk and each task."""

    def __init__(self, cohort: Cohort) -> None:
        self._job, self._runs = cohort.job, len(cohort.specs)
        self._costs: Costs | None = None
        self._steps, self._training = np.zeros((2, len(cohort.job.stream)))
        self._between = 0.0
        self._task_ends: list[float] = []
        self.follow(cohort)

    @property
    def measured(self) -> bool:
        """Until then `update` may time steps, which needs the devices to itself."""
        return self._costs is not None

    def fits(self, cohort: Cohort) -> bool:
        """Whether what it has seen holds for this cohort too."""
        return cohort.job is self._job and len(cohort.specs) == self._runs

    def follow(self, cohort: Cohort) -> None:
        self._cohort = cohort
        self._last = self._now()

    def _now(self) -> tuple[float, float, int]:
        """The clock without compiling, the training time, and the batches done."""
        timing = self._cohort.timing
        clock = time.monotonic() - timing["compile_seconds"]
        return clock, timing["train_seconds"], self._cohort.position

    def update(self, backlog: Backlog, task_ended: bool = False) -> None:
        cohort = self._cohort
        wall, training, steps = np.subtract(self._now(), self._last)
        if task_ended:
            self._task_ends.append(wall)
        else:
            self._steps[cohort.task] += steps
            self._training[cohort.task] += training
            self._between += wall - training
            if self._costs is None and self._steps.sum() > 1:  # A program's first call is slow.
                self._costs = _measure(cohort, training / steps, backlog.waiting)
        self._last = self._now()

    def seconds_left(self, backlog: Backlog) -> float | None:
        """For all runs of the backlog, or for this job's if the others are unknown."""
        if self._costs is None:
            return None
        cohort, steps = self._cohort, np.array(self._job.schedule.task_steps)
        # Each task's own pace outweighs the timed one after a second or so.
        timed = self._costs.step * self._training.sum() / (self._costs.step @ self._steps)
        step = (self._training + 1) / (self._steps + 1 / timed) + self._between / self._steps.sum()
        task_end = np.mean(self._task_ends or self._costs.task_end)
        tasks = step * steps + task_end
        own = tasks[cohort.task : cohort.last_task + 1].sum() - step[cohort.task] * cohort.step
        each = tasks.sum() / len(cohort.specs)
        left = own + each * (backlog.waiting - len(cohort.specs))
        if backlog.later_seconds is None:
            return left
        # What the survey does not see, such as curves and checkpoints, is much alike for all jobs.
        later_runs = backlog.total - backlog.done - backlog.waiting
        return left + max(backlog.later_seconds + later_runs * (each - backlog.seconds_each), 0)
