"""Callbacks, and the events that they hear."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError, check_choice, check_count
from bcl_jax.learning.learner import State
from bcl_jax.models.network import Weights
from bcl_jax.store.curves import Row
from bcl_jax.training.run_batch import RunBatch


class Progress(NamedTuple):
    """How far training has come, after a chunk of steps."""

    task: int
    """The task being learned, counted from 0."""
    tasks: int
    """The number of tasks."""
    step: int
    """The batches that the current runs have done in all tasks so far."""
    steps: int
    """The batches of all tasks."""
    info: dict[str, np.ndarray]
    """The learner's diagnostics, such as "loss": each current run's mean over the chunk."""
    runs_done: int = 0
    """The runs that ended before the current ones began."""
    runs: int = 1
    """The number of runs in all."""


class Event:
    """What a `Callback` hears, about the runs that are training side by side.

    Arrays lead with the run axis. The attributes are copies, which may be kept. The methods work
    only until the callback returns.

    Attributes:
        task (int): the task being learned, or just ended, counted from 0. In `Trained.learn` the
            count goes on from the earlier tasks.
        step (int): the batches done in that task.
        seeds (tuple[int, ...]): each run's seed.
        settings (tuple[dict, ...]): each run's values of the swept hyper-parameters.
        scores (np.ndarray): `scores[run, task tested]`, the test scores as the latest task ended,
            or before that those of the untrained network. NaN for a run that has diverged.
        info (dict[str, np.ndarray]): the learner's diagnostics, such as "loss", as means over the
            last chunk of steps.
        progress (Progress): how far training has come.
        trial (bool): whether these are a config's trials on `validation.first_tasks` tasks.
        workdir (Path | None): the folder of the results, if the call has one.
    """

    def __init__(
        self,
        batch: RunBatch,
        progress: Progress,
        step: int,
        workdir: Path | None,
        trained_run: Callable[..., Any],
    ) -> None:
        job, scores = batch.job, batch.scores
        self._open: RunBatch | None = batch
        self._trained_run, self._past = trained_run, len(job.stream.past.heads)
        self._callback, self._hook = Callback(), ""
        self.task, self.step, self.progress = self._past + progress.task, step, progress
        self.seeds = tuple(spec.seed for spec in batch.specs)
        self.settings = tuple({**job.group.overrides, **spec.settings} for spec in batch.specs)
        latest = scores.test[:, batch.task - 1] if batch.task else scores.initial
        self.scores, self.info = self._with_past(latest), progress.info
        self.trial, self.workdir = job.group.stage == "trials", workdir

    def _with_past(self, scores: np.ndarray) -> np.ndarray:
        return np.pad(scores, ((0, 0), (self._past, 0)), constant_values=np.nan)

    @property
    def _batch(self) -> RunBatch:
        if self._open is None:
            raise UserError("Training has gone on since this event. Call this inside the callback.")
        return self._open

    def _paused(self, steers: bool = False) -> RunBatch:
        """The runs, for a method that needs their state. Runs that a callback `steers` need it."""
        if self._hook in ("on_progress", "on_epoch_end") and not self._callback.needs_state:
            raise UserError("The devices are training on. Set the callback's needs_state to True.")
        if steers:
            self._batch.steering.add(type(self._callback).__name__)
        return self._batch

    @functools.cached_property
    def _state(self) -> State:
        return self._batch.state()

    def trained(self, run: int = 0) -> Any:
        """One run as it stands, which can predict, be evaluated and be saved.

        Args:
            run: its place in `seeds`.

        Returns:
            A `Trained`, which counts the current task as learned.
        """
        batch = self._paused()
        check_count("run", run, 0, len(self.seeds) - 1)
        scores = batch.scores.test[run, : self.progress.task + 1]
        return self._trained_run(batch.job, batch.specs[run], self._state, run, scores)

    def weights(self, run: int = 0) -> Weights:
        """One run's network as it stands.

        Args:
            run: its place in `seeds`.

        Returns:
            Its parameters and statistics.
        """
        return self.trained(run).weights

    def validation_scores(self) -> np.ndarray:
        """Scores the runs on the validation examples now. See `Dataset.with_validation`.

        Returns:
            `[run, task tested]`
        """
        return self._with_past(self._paused(steers=True).validate())

    def record(self, name: str, values: ArrayLike) -> None:
        """Keeps a metric of your own for this task, in `Outcome.recorded` and in results.json.

        Checkpoints hold it, so it survives a resume. The last value given in a task counts.

        Args:
            name: the metric's.
            values: one number for each run.
        """
        batch, numbers = self._batch, np.ravel(values)
        if self._hook == "on_end":
            raise UserError("on_end comes after the last checkpoint. Call record in on_task_end.")
        if not isinstance(name, str) or numbers.dtype.kind not in "biuf":
            raise UserError(f"record takes a name and numbers, not {name!r} and {values!r}.")
        if len(numbers) != len(self.seeds):
            raise UserError(
                f"record needs one value of {name} for each of the {len(self.seeds)} runs in "
                f"event.seeds, not {len(numbers)}."
            )
        batch.steering.add(type(self._callback).__name__)
        blank = np.full(batch.scores.test.shape[:2], np.nan)
        batch.recorded.setdefault(name, blank)[:, self.progress.task] = numbers

    def curve(self, run: int = 0, after: int = 0) -> list[Row]:
        """One run's training curves so far, which it has in a workdir.

        Args:
            run: its place in `seeds`.
            after: leaves out the points up to this `total_step`.

        Returns:
            Rows `(task, step, total_step, metric, tested_task, value)`, as in curves.csv.
        """
        check_count("run", run, 0, len(self.seeds) - 1)
        return self._batch.curve_rows(run, after)

    def save_checkpoint(self) -> None:
        """Has the workdir save these runs, once the steps that are under way have ended."""
        if self.workdir is None or self._hook == "on_end":
            raise UserError("save_checkpoint needs a workdir, and a hook before on_end.")
        self._batch.checkpoint_due = True

    def stop_task(self) -> None:
        """Ends the current task now, for all of these runs, and goes on to the next."""
        if not self._batch.step:
            raise UserError("No task is under way. Call stop_task in on_epoch_end or on_progress.")
        self._paused(steers=True).cut_short()

    def stop_training(self) -> None:
        """Makes this task the last for these runs. In a workdir they stay unfinished, to resume."""
        self._batch.last_task = self.progress.task


class Callback:
    """Hears of training as it goes. Subclass it, and override the hooks that you need.

    Runs that do not fit the devices at once train in turns, and each turn has its own `on_start`
    and `on_end`. On several hosts every process runs the callbacks, and all must make the same
    calls on the event.

    Attributes:
        needs_state: whether the devices wait for `on_progress` and `on_epoch_end`, so that those
            can read or stop the runs. A callback that only logs should set it to False.
        needs_workdir: whether a call without a workdir is refused.

    Examples:
        >>> import bcl_jax
        >>> class Report(bcl_jax.Callback):
        ...     def on_task_end(self, event):
        ...         print(event.task, event.scores.shape)
        >>> recipe = bcl_jax.Recipe(method=bcl_jax.finetune, scenario="task", epochs=5)
        >>> trained = recipe.fit(bcl_jax.sine_tasks(2, examples=64), callbacks=[Report()])
        0 (1, 2)
        1 (1, 2)
    """

    needs_state = True
    needs_workdir = False

    def on_start(self, event: Event) -> None:
        """Some runs begin, or go on from a checkpoint."""

    def on_epoch_end(self, event: Event) -> None:
        """An epoch has ended. `on_progress` follows."""

    def on_progress(self, event: Event) -> None:
        """A chunk of steps has ended. A chunk takes about two seconds, or ends with its epoch."""

    def on_task_end(self, event: Event) -> None:
        """A task has ended, and `event.scores` holds the new test scores."""

    def on_end(self, event: Event) -> None:
        """These runs train no further: they are done, or were stopped, or met an error."""


def notify(callbacks: Sequence[Callback], hook: str, event: Event) -> None:
    """Calls a hook of each callback, also after one of them has failed, and closes the event."""

    def call(callback: Callback) -> None:
        event._callback, event._hook = callback, hook
        getattr(callback, hook)(event)

    try:
        with contextlib.ExitStack() as stack:
            for callback in reversed(callbacks):
                stack.callback(call, callback)
    finally:  # Training goes on, and overwrites the weights in place.
        event._open = None
        vars(event).pop("_state", None)


def pauses_training(callback: Callback) -> bool:
    """Whether the next chunk of steps must wait until the callback has heard of this one."""
    hooks = {
        getattr(hook, "__func__", hook) for hook in (callback.on_progress, callback.on_epoch_end)
    }
    return callback.needs_state and hooks != {Callback.on_progress, Callback.on_epoch_end}


def checked_callbacks(callbacks: Iterable[Callback], workdir: object) -> list[Callback]:
    """The argument `callbacks` as a list, once each entry is known to fit the call."""
    listed = list(callbacks) if isinstance(callbacks, Iterable) else None
    if listed is None or not all(isinstance(callback, Callback) for callback in listed):
        raise UserError(
            "callbacks must list instances of bcl_jax.Callback's subclasses, as in [MyCallback()], "
            f"not be {callbacks!r}."
        )
    hooks = [name for name in dir(Callback) if name.startswith("on_")]
    for callback in listed:
        name = type(callback).__name__
        if workdir is None and callback.needs_workdir:
            raise UserError(f"{name} writes into a workdir, and this call has none.")
        for hook in (own for own in dir(type(callback)) if own.startswith("on_")):
            check_choice("hook", hook, hooks)
    return listed
