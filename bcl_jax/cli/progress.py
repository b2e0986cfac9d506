"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator

import numpy as np
import rich.progress
from rich.console import Console

from bcl_jax.training.cohort import Progress
from bcl_jax.training.devices import is_leader

LINE_SECONDS = 30.0


@contextlib.contextmanager
def show_progress(label: str) -> Iterator[Callable[[Progress], None]]:
    """Gives an `on_progress` for one experiment."""
    console = Console(
        stderr=True, quiet=not is_leader(), markup=False, emoji=False, highlight=False
    )
    text = rich.progress.TextColumn("{task.description}", markup=False)
    status = rich.progress.TextColumn("{task.fields[status]}", markup=False)
    bar = rich.progress.Progress(
        text, rich.progress.BarColumn(), status, console=console, transient=True
    )
    row = bar.add_task(label, total=None, status="starting")
    # The pace is taken from the first report on, which leaves compiling out of it.
    first: tuple[float, int, int] | None = None
    printed = (0.0, -1)

    def on_progress(progress: Progress) -> None:
        nonlocal first, printed
        now = time.monotonic()
        if first is None or progress.step <= first[1] or progress.runs_done != first[2]:
            first = now, progress.step, progress.runs_done  # Each cohort of runs starts afresh.
        line = f"task {progress.task + 1}/{progress.tasks}  {progress.step / progress.steps:4.0%}"
        if (count := len(progress.info["loss"])) < progress.runs:
            last = progress.runs_done + count
            line = f"runs {progress.runs_done + 1}-{last}/{progress.runs}  {line}"
        finite = progress.info["loss"][np.isfinite(progress.info["loss"])]
        line += f"  loss {finite.mean():.3g}" if len(finite) else "  diverged"
        if progress.step > first[1]:
            left = (now - first[0]) * (progress.steps - progress.step) / (progress.step - first[1])
            line += f"  {datetime.timedelta(seconds=round(left))} left"
        if console.is_interactive:
            bar.update(row, completed=progress.step, total=progress.steps, status=line)
        elif progress.task != printed[1] or now - printed[0] >= LINE_SECONDS:
            console.print(f"{label}  {line}", soft_wrap=True)
            printed = (now, progress.task)

    with bar if console.is_interactive else contextlib.nullcontext():
        yield on_progress
