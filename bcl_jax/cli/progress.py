"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import datetime
import time

import numpy as np
import rich.progress
from rich.console import Console

from bcl_jax.common.hosts import is_leader
from bcl_jax.training.callbacks import Callback, Event
from bcl_jax.training.cohort import Cohort
from bcl_jax.training.forecast import Forecast

LINE_SECONDS = 30.0


class ProgressBar(Callback):
    """Shows the task, the loss and the time left, as the command line does.

    A terminal gets a bar on standard error. A log gets a line per task, and one every 30 seconds.
    For the time left it times a few steps of later tasks, on a copy that it then discards.

    Examples:
        >>> import bcl_jax
        >>> callbacks = [bcl_jax.ProgressBar("my run")]

    Args:
        label: starts each line.
    """

    _forecasts = True

    def __init__(self, label: str = "training") -> None:
        self._label, self._printed = label, (0.0, -1)

    def on_start(self, event: Event) -> None:
        self._console = Console(
            stderr=True, quiet=not is_leader(), markup=False, emoji=False, highlight=False
        )
        text = rich.progress.TextColumn("{task.description}", markup=False)
        status = rich.progress.TextColumn("{task.fields[status]}", markup=False)
        self._bar = rich.progress.Progress(
            text, rich.progress.BarColumn(), status, console=self._console, transient=True
        )
        self._row = self._bar.add_task(self._label, total=None, status="compiling")
        if hasattr(self, "_forecast") and self._forecast.fits(event._cohort):
            self._forecast.follow(event._cohort)
        else:
            self._forecast: Forecast = Forecast(event._cohort)
        if self._console.is_interactive:
            self._bar.start()

    def _status(self, event: Event) -> str:
        progress, backlog = event.progress, event._backlog
        line = f"task {progress.task + 1}/{progress.tasks}  {progress.step / progress.steps:4.0%}"
        if (count := len(progress.info["loss"])) < progress.runs:
            last = progress.runs_done + count
            line = f"runs {progress.runs_done + 1}-{last}/{progress.runs}  {line}"
        finite = progress.info["loss"][np.isfinite(progress.info["loss"])]
        line += f"  loss {finite.mean():.3g}" if len(finite) else "  diverged"
        if (left := self._forecast.seconds_left(backlog)) is not None:
            line += f"  {datetime.timedelta(seconds=round(left))} left"
            if backlog.later_seconds is None and backlog.done + backlog.waiting < backlog.total:
                line += " in this group"
            elif event.trial:
                line += " in the trials"
        return line

    def _needs_state(self, cohort: Cohort) -> bool:
        return not self._forecast.measured or super()._needs_state(cohort)

    def on_task_end(self, event: Event) -> None:
        self._forecast.update(event._backlog, task_ended=True)

    def on_progress(self, event: Event) -> None:
        self._forecast.update(event._backlog)
        progress, now, line = event.progress, time.monotonic(), self._status(event)
        if self._console.is_interactive:
            self._bar.update(self._row, completed=progress.step, total=progress.steps, status=line)
        elif progress.task != self._printed[1] or now - self._printed[0] >= LINE_SECONDS:
            self._console.print(f"{self._label}  {line}", soft_wrap=True)
            self._printed = now, progress.task

    def on_end(self, event: Event) -> None:
        if self._console.is_interactive:
            self._bar.stop()
