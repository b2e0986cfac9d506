"""Callbacks on the host loop: what they hear, and those that fill a workdir."""

import abc
import functools
import io
import time
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.buckets import in_bucket
from bcl_jax.common.errors import Stopped, UserError, check_choice, check_count, check_range
from bcl_jax.common.files import append_bytes, digest, slug, write_bytes
from bcl_jax.common.hosts import largest
from bcl_jax.learning.learner import State
from bcl_jax.models.network import Weights
from bcl_jax.store import curves
from bcl_jax.training.cohort import Cohort, Sampling
from bcl_jax.training.forecast import Backlog
from bcl_jax.training.job import Stage
from bcl_jax.training.saving import Saver
from bcl_jax.training.workdir import Workdir

if TYPE_CHECKING:
    from bcl_jax.training.trained import Trained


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
    """

    def __init__(
        self,
        cohort: Cohort,
        workdir: Workdir | None,
        task: int,
        step: int,
        backlog: Backlog,
        last: bool,
    ) -> None:
        job, past = cohort.job, len(cohort.job.stream.past.heads)
        latest = cohort.scores.test[:, cohort.task - 1] if cohort.task else cohort.scores.initial
        self.task, self.step, self.info = past + task, step, dict(cohort.info)
        self.seeds = tuple(spec.seed for spec in cohort.specs)
        self.settings = tuple({**job.overrides, **spec.settings} for spec in cohort.specs)
        self.scores = self._with_past(latest, past)
        steps = job.schedule.task_steps
        self.progress = Progress(
            task, len(steps), cohort.position, sum(steps), self.info, backlog.done, backlog.total
        )
        self._open: Cohort | None = cohort
        self._backlog, self._listener = backlog, ""
        self._workdir, self._last, self.trial = workdir, last, job.stage == "trials"

    @staticmethod
    def _with_past(scores: np.ndarray, past: int) -> np.ndarray:
        return np.pad(scores, ((0, 0), (past, 0)), constant_values=np.nan)

    def __enter__(self) -> "Event":
        return self

    def __exit__(self, *_: object) -> None:
        # Training goes on, and overwrites the weights in place.
        self._open = None
        vars(self).pop("_state", None)

    @property
    def _cohort(self) -> Cohort:
        if self._open is None:
            raise UserError("Training has gone on since this event. Call this inside the callback.")
        return self._open

    @property
    def _steered(self) -> Cohort:
        """The cohort, with a note that its runs cannot resume without the current callback."""
        self._cohort.steering.add(self._listener)
        return self._cohort

    @functools.cached_property
    def _state(self) -> State:
        return self._cohort.state()

    def trained(self, run: int = 0) -> "Trained":
        """One run as it stands, which can predict, be evaluated and be saved.

        Args:
            run: its place in `seeds`.

        Returns:
            The learner, which counts the current task as learned.
        """
        from bcl_jax.training.trained import trained_run  # `Trained.learn` runs this very loop.

        cohort = self._cohort
        check_count("run", run, 0, len(self.seeds) - 1)
        scores = cohort.scores.test[run, : self.progress.task + 1]
        return trained_run(cohort.job, cohort.specs[run], self._state, run, scores)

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
        return self._with_past(self._steered.validate(), self.task - self.progress.task)

    def record(self, name: str, values: ArrayLike) -> None:
        """Keeps a metric of your own for this task, in `Outcome.recorded` and in results.json.

        Checkpoints hold it, so it survives a resume. The last value given in a task counts.

        Args:
            name: the metric's.
            values: one number for each run.
        """
        cohort, numbers = self._steered, np.ravel(values)
        if self._last:
            raise UserError("on_end comes after the last checkpoint. Call record in on_task_end.")
        if not isinstance(name, str) or numbers.dtype.kind not in "biuf":
            raise UserError(f"record takes a name and numbers, not {name!r} and {values!r}.")
        if len(numbers) != len(self.seeds):
            raise UserError(
                f"record needs one value of {name} for each of the {len(self.seeds)} runs in "
                f"event.seeds, not {len(numbers)}."
            )
        blank = np.full(cohort.scores.test.shape[:2], np.nan)
        cohort.recorded.setdefault(name, blank)[:, self.progress.task] = numbers

    def stop_task(self) -> None:
        """Ends the current task now, for all of these runs, and goes on to the next."""
        if not self._cohort.step:
            raise UserError("No task is under way. Call stop_task in on_epoch_end or on_progress.")
        self._steered.cut_short()

    def stop_training(self) -> None:
        """Makes this task the last for these runs. In a workdir they stay unfinished, to resume."""
        self._cohort.last_task = self.progress.task


class Callback:
    """Hears of training as it goes. Subclass it, and override the hooks that you need.

    Runs that do not fit the devices at once train in turns, and each turn has its own `on_start`
    and `on_end`. On several hosts every process runs the callbacks, and all must make the same
    calls on the event.

    Examples:
        >>> import bcl_jax
        >>> class Report(bcl_jax.Callback):
        ...     def on_task_end(self, event):
        ...         print(event.task, event.scores.shape)
        >>> recipe = bcl_jax.Recipe(method=bcl_jax.finetune, scenario="task")
        >>> trained = recipe.fit(bcl_jax.sine_tasks(2, examples=64), callbacks=[Report()])
        0 (1, 2)
        1 (1, 2)
    """

    _forecasts = False  # Whether a sweep should time all of its groups first.

    def _needs_state(self, cohort: Cohort) -> bool:
        """Whether it may read or stop the runs after the next chunk, so none may queue behind."""
        hooks = self.on_progress, self.on_epoch_end
        return not all(str(hook.__module__).startswith("bcl_jax.") for hook in hooks)

    def on_start(self, event: Event) -> None:
        """Some runs begin, or go on from a checkpoint."""

    def on_epoch_end(self, event: Event) -> None:
        """An epoch has ended. `on_progress` follows."""

    def on_progress(self, event: Event) -> None:
        """A chunk of steps has ended. Chunks are cut by the clock, about two seconds apart."""

    def on_task_end(self, event: Event) -> None:
        """A task has ended, and `event.scores` holds the new test scores."""

    def on_end(self, event: Event) -> None:
        """These runs train no further: they are done, or were stopped, or met an error."""


class _CurveWriter(Callback, abc.ABC):
    """Hands out each point of the curves once, those of a checkpoint included."""

    def on_start(self, event: Event) -> None:
        job, workdir = event._cohort.job, _workdir_of(event)
        held = workdir.records(job)
        self._keys = {
            row: workdir.run_key(job, spec)
            for row, spec in enumerate(event._cohort.specs)
            if spec not in held and job.stage == "runs"
        }
        self._written = 0
        self.on_progress(event)

    def on_progress(self, event: Event) -> None:
        if not in_bucket(_workdir_of(event).path):  # There each write replaces the whole file.
            self._flush(event)

    def on_end(self, event: Event) -> None:
        if not event._cohort.failed:
            self._flush(event)

    def _flush(self, event: Event) -> None:
        if runs := self._new_rows(event._cohort):
            workdir = _workdir_of(event)
            workdir.write(lambda: self._write(workdir, runs))

    @abc.abstractmethod
    def _write(self, workdir: Workdir, runs: dict[curves.RunKey, list[curves.Row]]) -> None: ...

    def _new_rows(self, cohort: Cohort) -> dict[curves.RunKey, list[curves.Row]]:
        points, self._written = cohort.points[self._written :], len(cohort.points)
        split = "validation" if cohort.job.stream.has_validation else "test"
        names = [f"{split}_{metric}" for metric in cohort.job.stream.metrics]
        runs = self._keys.items() if points else ()
        return {key: list(curves.point_rows(points, row, names)) for row, key in runs}


def _workdir_of(event: Event) -> Workdir:
    assert event._workdir is not None
    return event._workdir


class Curves(_CurveWriter):
    """Records training curves in the workdir's curves.csv. Recording changes no weight.

    A workdir has one by default. Give your own to change its settings.

    Examples:
        >>> import bcl_jax
        >>> callbacks = [bcl_jax.Curves(every=20)]

    Args:
        every: the batches between points, or 0 for none. Scores move fastest after a switch of
            tasks, so batches 1, 4, 16 and so on below that interval get a point too.
        examples: how many held-out examples each point scores.
    """

    def __init__(self, every: int = 100, examples: int = 1000) -> None:
        check_count("curves.every", every, 0)
        check_count("curves.examples", examples, 1, 100_000)
        self._sampling = Sampling(every, examples) if every else Sampling()

    def _write(self, workdir: Workdir, runs: dict[curves.RunKey, list[curves.Row]]) -> None:
        curves.append_rows(workdir.path, workdir.config["sweep"], runs)


def sampling_of(callbacks: Iterable[Callback], stage: Stage) -> Sampling:
    """That of the first `Curves`. Trials have no curves."""
    found = (c._sampling for c in callbacks if isinstance(c, Curves) and stage == "runs")
    return next(found, Sampling())


class TensorBoard(_CurveWriter):
    """Also writes the workdir's curves as TensorBoard events, into its folder `tensorboard`.

    It needs the extra `tensorboard`.

    Examples:
        >>> import bcl_jax
        >>> callbacks = [bcl_jax.TensorBoard()]
    """

    def __init__(self) -> None:
        if find_spec("tensorboard") is None:
            raise UserError('curves.tensorboard needs the extra: pip install ".[tensorboard]".')

    def on_start(self, event: Event) -> None:
        self._begun: set[curves.RunKey] = set()
        super().on_start(event)

    def _write(self, workdir: Workdir, runs: dict[curves.RunKey, list[curves.Row]]) -> None:
        for key, rows in runs.items():
            # A crash may have left points that follow the checkpoint.
            write = append_bytes if key in self._begun else write_bytes
            write(_events_path(workdir, key), _events(rows))
            self._begun.add(key)


def _events_path(workdir: Workdir, key: curves.RunKey) -> Path:
    words = [*key[:-1], f"seed{key[-1]}", *([digest(key)] if len(key) > 1 else [])]
    folder = "-".join(slug(word, 24) for word in words)
    return workdir.path / "tensorboard" / folder / "events.out.tfevents.bcl_jax"


def _events(rows: Sequence[curves.Row]) -> bytes:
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


class Checkpoints(Callback):
    """Saves the runs in the workdir as each task ends, on a timer, and when a signal asks for it.

    It writes as training goes on. A workdir has one by default. Give your own to change the timer.

    Examples:
        >>> import bcl_jax
        >>> callbacks = [bcl_jax.Checkpoints(seconds=60)]

    Args:
        seconds: the time between checkpoints within a task.
    """

    def __init__(self, seconds: float = 300.0) -> None:
        check_range("checkpoint.seconds", seconds)
        self._seconds = seconds

    def on_start(self, event: Event) -> None:
        self._saver = Saver(event._cohort, _workdir_of(event))
        self._saved, self._stop = time.perf_counter(), _workdir_of(event).stop

    def _due(self) -> bool:
        return time.perf_counter() - self._saved >= self._seconds

    def _needs_state(self, cohort: Cohort) -> bool:
        return self._due() or self._stop.is_set() or super()._needs_state(cohort)

    def on_progress(self, event: Event) -> None:
        if event._cohort.settled and not event._cohort.task_over:
            self._save_if(self._due())

    def on_task_end(self, event: Event) -> None:
        self._save_if(True)

    def on_end(self, event: Event) -> None:
        self._saver.finish()

    def _save_if(self, due: bool) -> None:
        stop, save = largest(self._stop.is_set(), due)
        if stop or save:
            self._saver.save()
            self._saved = time.perf_counter()
        if stop:  # `on_end` waits for the write.
            raise Stopped("Stopped by a signal, with a checkpoint written. Run it again to go on.")


# In this order and after the user's, so that a checkpoint holds what the others have recorded.
_WORKDIR_CALLBACKS = (Curves, TensorBoard, Checkpoints)


def checked_callbacks(callbacks: Iterable[Callback], workdir: object) -> list[Callback]:
    """The argument `callbacks` as a list, once each entry is known to fit the call."""
    listed = list(callbacks) if isinstance(callbacks, Iterable) else None
    if listed is None or not all(isinstance(callback, Callback) for callback in listed):
        raise UserError(
            "callbacks must list instances of bcl_jax.Callback's subclasses, as in [MyCallback()], "
            f"not be {callbacks!r}."
        )
    for callback in listed:
        if workdir is None and isinstance(callback, _WORKDIR_CALLBACKS):
            raise UserError(
                f"{type(callback).__name__} writes into a workdir, and this call has none."
            )
        if strays := [
            h for h in dir(type(callback)) if h.startswith("on_") and not hasattr(Callback, h)
        ]:
            check_choice("hook", strays[0], [h for h in dir(Callback) if h.startswith("on_")])
    return listed


def config_callbacks(config: Any) -> list[Callback]:
    """Those that the sections `curves` and `checkpoint` of a config ask for."""
    return [
        Curves(config.curves.every, config.curves.examples),
        *([TensorBoard()] if config.curves.tensorboard else []),
        Checkpoints(config.checkpoint.seconds),
    ]


def with_workdir_callbacks(
    callbacks: Sequence[Callback], workdir: Workdir | None
) -> list[Callback]:
    """The user's callbacks, then the first of each kind that fills the workdir, or a default."""
    every = [*callbacks, *([Curves(), Checkpoints()] if workdir else [])]
    firsts = ([c for c in every if isinstance(c, kind)][:1] for kind in _WORKDIR_CALLBACKS)
    own = [callback for callback in callbacks if not isinstance(callback, _WORKDIR_CALLBACKS)]
    return own + [callback for first in firsts for callback in first]
