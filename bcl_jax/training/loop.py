"""The one host loop. A recipe, `train` and a config all hand it a `Job`."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import jax

from bcl_jax.common.errors import Stopped, UserError
from bcl_jax.store.migrate import ANY_CALLBACK
from bcl_jax.store.snapshots import RunSpec, Snapshot
from bcl_jax.training.callbacks import Callback, Event, sampling_of, with_workdir_callbacks
from bcl_jax.training.cohort import Cohort
from bcl_jax.training.devices import Devices
from bcl_jax.training.forecast import Backlog
from bcl_jax.training.job import Job
from bcl_jax.training.memory_estimate import plan_cohorts
from bcl_jax.training.workdir import Workdir

_log = logging.getLogger(__name__)


def run_job(
    job: Job,
    specs: Sequence[RunSpec],
    callbacks: Sequence[Callback],
    workdir: Workdir | None = None,
    *,
    start: Snapshot | None = None,
    backlog: Backlog | None = None,
) -> Iterator[Cohort]:
    """Trains the runs, as many at once as fit, and yields each cohort as it ends.

    Args:
        job, specs: what to train.
        callbacks: hear of it, before those that fill the workdir.
        workdir: gets the results. Runs go on from its checkpoints.
        start: where runs without a checkpoint begin, if not at the method's first state.
        backlog: for progress: where these runs stand among others.
    """
    callbacks = with_workdir_callbacks(callbacks, workdir)
    backlog = backlog or Backlog(0, len(specs), len(specs))
    sampling = sampling_of(callbacks, job.stage)
    plan = functools.partial(plan_cohorts, job, curve_examples=sampling.examples)
    left = set(specs)
    for members, snapshot in _starts(job, specs, workdir, plan):
        left.difference_update(members)
        if snapshot and snapshot.task < len(job.stream):
            _check_steering(snapshot.steering, callbacks)
        cohort = Cohort(job, members, snapshot or start, sampling)
        held = workdir and cohort.finished and workdir.records(job).keys() >= set(members)
        if not held:
            _train(cohort, callbacks, workdir, backlog)
            if workdir and cohort.finished:
                workdir.add(cohort, last=not left)
        backlog = backlog.after(len(members))
        yield cohort
        cohort.release()


def _check_steering(needed: Sequence[str], callbacks: Sequence[Callback]) -> None:
    """Refuses to resume runs without a callback that has steered them, such as early stopping."""
    own = {type(c).__name__ for c in callbacks if not type(c).__module__.startswith("bcl_jax.")}
    if missing := set(needed) - own - ({ANY_CALLBACK} if own else set()):
        raise UserError(
            f"These runs began with {' and '.join(sorted(missing))}, which has validated, stopped "
            "a task early or recorded a metric. Resume them from Python with the same `callbacks`, "
            "or choose another workdir."
        )


def _train(
    cohort: Cohort,
    callbacks: Sequence[Callback],
    workdir: Workdir | None,
    backlog: Backlog,
) -> None:
    def notify(hook: str, listeners: Sequence[Callback] = callbacks) -> None:
        event = Event(cohort, workdir, task, step, backlog, last=hook == "on_end")

        def tell(callback: Callback) -> None:
            event._listener = type(callback).__name__
            getattr(callback, hook)(event)

        # Every callback hears it even if an earlier one fails, so that no checkpoint is lost.
        with event, contextlib.ExitStack() as stack:
            for callback in reversed(listeners):
                stack.callback(tell, callback)

    task, step, started = min(cohort.task, cohort.last_task), cohort.step, []
    try:
        for callback in callbacks:
            notify("on_start", [callback])
            started.append(callback)
        while not cohort.finished and cohort.task <= cohort.last_task:
            # Hosts agree on each chunk's length through the devices, so they wait for it.
            waits = jax.process_count() > 1 or any(c._needs_state(cohort) for c in callbacks)
            cohort.advance(ahead=not waits)
            task, step = cohort.task, cohort.step
            if cohort.epoch_over:
                notify("on_epoch_end")
            notify("on_progress")
            if cohort.task_over:
                cohort.end_task()
                notify("on_task_end")
    except BaseException as error:
        cohort.failed = not isinstance(error, Stopped)
        raise
    finally:
        notify("on_end", started)


def _starts(
    job: Job, specs: Sequence[RunSpec], workdir: Workdir | None, plan: Callable[[int], list[range]]
) -> Iterator[tuple[list[RunSpec], Snapshot | None]]:
    """Cohorts and their snapshots. Saved runs stay together as far as the devices hold them."""
    waiting = dict.fromkeys(specs)
    for series in workdir.saved(job) if workdir else ():
        if not (rows := [row for row, spec in enumerate(series.specs) if spec in waiting]):
            continue
        assert workdir is not None
        # One process holds all runs, and can find a damaged checkpoint before anything compiles.
        snapshot = workdir.load(series, rows) if jax.process_count() == 1 else None
        cohorts = [[rows[index] for index in part] for part in plan(len(rows))]
        held = {chosen[index] for chosen in cohorts for index in Devices(job, len(chosen)).held}
        snapshot = snapshot or workdir.load(series, held)
        if snapshot.task < len(job.stream):
            _log.info("Resuming after %d tasks and %d steps.", snapshot.task, snapshot.step)
        for chosen in cohorts:
            yield [series.specs[row] for row in chosen], snapshot.select(chosen)
        for row in rows:
            del waiting[series.specs[row]]
    fresh = list(waiting)
    for part in plan(len(fresh)) if fresh else ():
        yield [fresh[index] for index in part], None
