"""The one sweep driver and host loop. Recipes, `train`, `learn` and configs all use it."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from bcl_jax.common.errors import Stopped, UserError
from bcl_jax.common.hosts import on_leader
from bcl_jax.store.migrate import ANY_CALLBACK
from bcl_jax.store.snapshots import RunSpec, Snapshot
from bcl_jax.store.workdir import Workdir
from bcl_jax.training.builtin_callbacks import Checkpoints, Curves, ProgressBar, TensorBoard
from bcl_jax.training.callbacks import Callback, Event, Progress, notify, pauses_training
from bcl_jax.training.devices import Devices
from bcl_jax.training.job import Job
from bcl_jax.training.memory import plan_batches
from bcl_jax.training.recording import Recorder
from bcl_jax.training.records import add_runs
from bcl_jax.training.run_batch import RunBatch

_log = logging.getLogger(__name__)


def run_sweep(
    jobs: Iterable[tuple[Job, Sequence[RunSpec]]],
    trained_run: Callable[..., Any],
    callbacks: Sequence[Callback] = (),
    workdir: Workdir | None = None,
    *,
    start: Snapshot | None = None,
    done: int = 0,
    total: int = 1,
) -> Iterator[RunBatch]:
    """Trains each job's runs, as many at once as fit, and yields each batch of them as it ends.

    Args:
        jobs: each job with its runs.
        trained_run: makes the `Trained` of `Event.trained`. It is passed in, since `Trained.learn`
            imports this loop.
        callbacks: hear of training as it goes.
        workdir: gets the results. Runs go on from its checkpoints.
        start: where runs without a checkpoint begin, if not at the method's first state.
        done, total: for progress: the runs that ended before these, and all of them.
    """
    if workdir and not any(isinstance(callback, Checkpoints) for callback in callbacks):
        callbacks = [*callbacks, Checkpoints()]
    curves = next((c for c in callbacks if isinstance(c, Curves)), Curves(100 if workdir else 0))
    for job, specs in jobs:
        finished = job.group.records(workdir.results).keys() if workdir else set[RunSpec]()
        if workdir and not finished >= set(specs):
            # `bcl-jax resume` goes on with the request, and a report sees whether it is done.
            workdir.update(request={**workdir.config, "same_code": False}, selection=[])
        every, examples = (curves.every, curves.examples) if job.group.stage == "runs" else (0, 0)
        left = len(set(specs))
        for members, snapshot in _batches(job, specs, workdir, examples):
            if snapshot and snapshot.task < len(job.stream):
                _check_steering(snapshot.steering, callbacks)
            batch = RunBatch(job, members, snapshot or start, every, examples)
            left -= len(members)
            if not (batch.finished and finished >= set(members)):
                _train(batch, callbacks, workdir, trained_run, done, total)
                if workdir and batch.finished:
                    add_runs(workdir, batch, last=not left)
            done += len(members)
            yield batch
            batch.release()


def _batches(
    job: Job, specs: Sequence[RunSpec], workdir: Workdir | None, curve_examples: int
) -> Iterator[tuple[list[RunSpec], Snapshot | None]]:
    """Each batch's runs and snapshot. Saved runs stay together as far as the devices hold them."""
    waiting = dict.fromkeys(specs)
    for saved in workdir.checkpoints(job.group) if workdir else ():
        if not (rows := [row for row, spec in enumerate(saved.specs) if spec in waiting]):
            continue
        # One process holds all runs, and can find a damaged checkpoint before anything compiles.
        snapshot = saved.load(rows) if jax.process_count() == 1 else None
        batches = [[rows[n] for n in part] for part in plan_batches(job, len(rows), curve_examples)]
        if snapshot is None:
            held = {own[n] for own in batches for n in Devices(job, len(own)).held}
            shared = workdir and workdir.shared
            snapshot = saved.load(held, together=True) if shared else on_leader(saved.load)
        if snapshot.task < len(job.stream):
            _log.info("Resuming after %d tasks and %d steps.", snapshot.task, snapshot.step)
        for own in batches:
            yield [saved.specs[row] for row in own], snapshot.select(own)
        for row in rows:
            del waiting[saved.specs[row]]
    fresh = list(waiting)
    for part in plan_batches(job, len(fresh), curve_examples) if fresh else ():
        yield [fresh[n] for n in part], None


def _check_steering(needed: Sequence[str], callbacks: Sequence[Callback]) -> None:
    """Refuses to resume runs without a callback that has steered them, such as early stopping."""
    own = set(map(type, callbacks)) - {Checkpoints, Curves, ProgressBar, TensorBoard}
    given = {name for kind in own for name in (kind.__name__, ANY_CALLBACK)}
    if missing := set(needed) - given:
        raise UserError(
            f"These runs began with {' and '.join(sorted(missing))}, which has validated, stopped "
            "a task early or recorded a metric. Resume them from Python with the same `callbacks`, "
            "or choose another workdir."
        )


def _train(
    batch: RunBatch,
    callbacks: Sequence[Callback],
    workdir: Workdir | None,
    trained_run: Callable[..., Any],
    done: int,
    total: int,
) -> None:
    """Takes a batch of runs through the stream, a chunk of steps at a time."""
    recorder, steps = workdir and Recorder(batch, workdir), batch.job.counts.task_steps
    task, step = min(batch.task, batch.last_task), batch.step

    def tell(hook: str, listeners: Sequence[Callback] = callbacks) -> None:
        info = dict(batch.info)
        progress = Progress(task, len(steps), batch.position, sum(steps), info, done, total)
        with contextlib.ExitStack() as stack:
            if recorder and hook in ("on_progress", "on_task_end"):
                # Also if a callback fails, so that its error does not lose the task.
                stack.callback(recorder.after_chunk, task_ended=hook == "on_task_end")
            path = workdir.path if workdir else None
            notify(listeners, hook, Event(batch, progress, step, path, trained_run))

    # Hosts agree on each chunk's length through the devices, so they always wait for it.
    pauses = jax.process_count() > 1 or any(map(pauses_training, callbacks))
    started, failed = [], False
    try:
        for callback in callbacks:
            tell("on_start", [callback])
            started.append(callback)
        while not batch.finished and batch.task <= batch.last_task:
            saving = workdir and (batch.checkpoint_due or workdir.stop.is_set())
            batch.advance(ahead=not (pauses or saving))
            task, step = batch.task, batch.step
            if batch.epoch_over:
                tell("on_epoch_end")
            tell("on_progress")
            if batch.task_over:
                batch.end_task()
                tell("on_task_end")
    except BaseException as error:
        failed = not isinstance(error, Stopped)
        raise
    finally:
        try:
            tell("on_end", started)
        finally:
            if recorder:
                recorder.finish(failed)
