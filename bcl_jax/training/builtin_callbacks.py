"""The callbacks that ship with the library. Their hooks use only the public `Event`."""

import datetime
import io
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import rich.console
import rich.progress

from bcl_jax.common.errors import check_count, check_installed, check_range
from bcl_jax.common.files import append_bytes, digest, in_bucket, slug, write_bytes
from bcl_jax.store.curves import Row, run_key
from bcl_jax.training.callbacks import Callback, Event

LINE_SECONDS = 30.0


class ProgressBar(Callback):
    """Shows the task, the loss and the time left, as the command line does.

    A terminal gets a bar on standard error. A log gets a line per task, and one every 30 seconds.
    The time left follows the recent pace, so it is too short while later tasks cost more.

    Examples:
        >>> import bcl_jax
        >>> callbacks = [bcl_jax.ProgressBar("my run")]

    Args:
        label: starts each line.
    """

    needs_state = False

    def __init__(self, label: str = "training") -> None:
        self._label, self._printed = label, (0.0, -1)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
            console=rich.console.Console(stderr=True, markup=False, emoji=False, highlight=False),
            transient=True,
            speed_estimate_period=120,
        )
        self._row = self._bar.add_task(label, status="")

    def on_start(self, event: Event) -> None:
        self._bar.console.quiet = jax.process_index() > 0
        self._bar.reset(self._row, total=event.progress.runs, status="compiling")
        if self._bar.console.is_interactive:
            self._bar.start()

    def on_progress(self, event: Event) -> None:
        progress, losses, now = event.progress, event.info["loss"], time.monotonic()
        share, first = progress.step / progress.steps, progress.runs_done
        self._bar.update(self._row, completed=first + share * len(losses))
        line = f"task {progress.task + 1}/{progress.tasks}  {share:4.0%}"
        if len(losses) < progress.runs:
            line = f"runs {first + 1}-{first + len(losses)}/{progress.runs}  {line}"
        finite = losses[np.isfinite(losses)]
        line += f"  loss {finite.mean():.3g}" if len(finite) else "  diverged"
        if (left := self._bar.tasks[0].time_remaining) is not None:
            line += f"  {datetime.timedelta(seconds=left)} left"
        self._bar.update(self._row, status=line)
        due = progress.task != self._printed[1] or now - self._printed[0] >= LINE_SECONDS
        if due and not self._bar.console.is_interactive:
            self._bar.console.print(f"{self._label}  {line}", soft_wrap=True)
            self._printed = now, progress.task

    def on_end(self, event: Event) -> None:
        if self._bar.console.is_interactive:
            self._bar.stop()


class Curves(Callback):
    """Sets the training curves that a workdir records in curves.csv. They change no weight.

    A workdir has one by default. Give your own to change its settings.

    Examples:
        >>> import bcl_jax
        >>> callbacks = [bcl_jax.Curves(every=20)]

    Args:
        every: the batches between points, or 0 for none. Scores move fastest after a switch of
            tasks, so batches 1, 4, 16 and so on below that interval get a point too.
        examples: how many held-out examples each point scores.
    """

    needs_workdir = True

    def __init__(self, every: int = 100, examples: int = 1000) -> None:
        check_count("curves.every", every, 0)
        check_count("curves.examples", examples, 1, 100_000)
        self.every, self.examples = every, examples if every else 0


class Checkpoints(Callback):
    """Saves the runs on a timer. A workdir also saves them after each task, and at a signal.

    A workdir has one by default. Give your own to change the timer.

    Examples:
        >>> import bcl_jax
        >>> callbacks = [bcl_jax.Checkpoints(seconds=60)]

    Args:
        seconds: the time between checkpoints within a task.
    """

    needs_state, needs_workdir = False, True

    def __init__(self, seconds: float = 300.0) -> None:
        check_range("checkpoint.seconds", seconds)
        self._seconds, self._saved = seconds, 0.0

    def on_start(self, event: Event) -> None:
        self._saved = time.monotonic()

    def on_progress(self, event: Event) -> None:
        if time.monotonic() - self._saved >= self._seconds:
            event.save_checkpoint()
            self._saved = time.monotonic()

    def on_task_end(self, event: Event) -> None:
        self._saved = time.monotonic()


class TensorBoard(Callback):
    """Also writes the workdir's curves as TensorBoard events, into its folder `tensorboard`.

    It needs the extra `tensorboard`.

    Examples:
        >>> import bcl_jax
        >>> callbacks = [bcl_jax.TensorBoard()]
    """

    needs_state, needs_workdir = False, True

    def __init__(self) -> None:
        check_installed("tensorboard", "tensorboard")

    def on_start(self, event: Event) -> None:
        self._written = [0] * len(event.seeds)
        self.on_task_end(event)

    def on_progress(self, event: Event) -> None:
        if not in_bucket(event.workdir):  # There each write replaces the whole file.
            self.on_task_end(event)

    def on_task_end(self, event: Event) -> None:
        for run, (seed, settings) in enumerate(zip(event.seeds, event.settings, strict=True)):
            rows = event.curve(run, after=self._written[run])
            if rows and event.workdir and jax.process_index() == 0:
                key = run_key(settings, settings, seed)
                words = [*key[:-1], f"seed{seed}", *([digest(key)] if settings else [])]
                folder = event.workdir / "tensorboard" / "-".join(slug(w, 24) for w in words)
                # A crash may have left points that follow the checkpoint, so a run starts anew.
                write = append_bytes if self._written[run] else write_bytes
                write(folder / "events.out.tfevents.bcl_jax", _tensorboard_events(rows))
                self._written[run] = rows[-1][2]


def _tensorboard_events(rows: Sequence[Row]) -> bytes:
    from tensorboard.compat.proto import event_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter

    events: dict[int, Any] = {}
    for _, _, total, metric, tested, value in rows:
        event = events.setdefault(total, event_pb2.Event(step=total, wall_time=time.time()))
        tag = f"{metric}/task_{tested}" if tested else metric
        event.summary.value.add(tag=tag, simple_value=value)
    writer = RecordWriter(content := io.BytesIO())
    for event in events.values():
        writer.write(event.SerializeToString())
    return content.getvalue()
