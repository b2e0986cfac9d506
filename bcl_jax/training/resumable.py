"""Training that saves as it goes, and goes on from what was saved."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcl_jax.common.errors import Stopped
from bcl_jax.training.checkpoints import Series, find_series
from bcl_jax.training.cohort import Cohort, Progress
from bcl_jax.training.curves import Curves
from bcl_jax.training.devices import largest, on_leader
from bcl_jax.training.job import Job, RunSpec
from bcl_jax.training.memory_estimate import Footprint
from bcl_jax.training.snapshots import Scores, Snapshot

_log = logging.getLogger(__name__)


class Saving(NamedTuple):
    """Where a job's checkpoints go, and when: as each task ends, on a timer, and on request."""

    folder: Path
    seconds: float
    stop: threading.Event
    log: Callable[[Sequence[RunSpec], Curves], None]
    """Gets each point of the curves once, those of a checkpoint included, in the leader alone."""


class Finished(NamedTuple):
    """Some runs that have ended."""

    specs: Sequence[RunSpec]
    scores: Scores
    metrics: Sequence[str]
    updates: int
    timing: dict[str, float]
    images: Mapping[str, np.ndarray]


def train_resumably(
    job: Job,
    specs: Sequence[RunSpec],
    footprint: Footprint,
    saving: Saving,
    on_progress: Callable[[Progress], None],
) -> Iterator[Finished]:
    """Trains each run from its furthest checkpoint, if it has one. Raises `Stopped` on request."""
    for members, start in _starts(specs, footprint, saving.folder):
        yield _finish(job, members, start, saving, on_progress)


def tidy(folder: Path, finished: Collection[RunSpec], keep_task: int | None) -> None:
    """Removes the checkpoints of finished runs, but for any that are at `keep_task`."""
    for series in find_series(folder):
        if all(spec in finished for spec in series.specs):
            if series.positions()[-1:] == [(keep_task, 0)]:
                series.prune(keep=1)
            else:
                series.remove()


def _starts(
    specs: Sequence[RunSpec], footprint: Footprint, folder: Path
) -> Iterator[tuple[list[RunSpec], Snapshot | None]]:
    """Cohorts and their snapshots. Saved runs stay together as far as the devices hold them."""
    waiting = dict.fromkeys(specs)
    for series in on_leader(lambda: [s for s in find_series(folder) if s.positions()]):
        rows = [row for row, spec in enumerate(series.specs) if spec in waiting]
        if not rows:
            continue
        snapshot = on_leader(series.load)
        _log.info("Resuming after %d tasks and %d steps.", snapshot.task, snapshot.step)
        for part in footprint.cohorts(len(rows)):
            chosen = [rows[index] for index in part]
            yield [series.specs[row] for row in chosen], snapshot.select(chosen)
        for row in rows:
            del waiting[series.specs[row]]
    fresh = list(waiting)
    for part in footprint.cohorts(len(fresh)) if fresh else ():
        yield [fresh[index] for index in part], None


def _finish(
    job: Job,
    specs: Sequence[RunSpec],
    start: Snapshot | None,
    saving: Saving,
    on_progress: Callable[[Progress], None],
) -> Finished:
    cohort, series = Cohort(job, specs, start), Series.of(saving.folder, specs)
    saved, logged = time.perf_counter(), 0

    def log() -> None:
        nonlocal logged
        if (new := cohort.curves.since(logged)).length:
            on_leader(lambda: saving.log(specs, new))
            logged += new.length

    def save() -> None:
        snapshot = cohort.snapshot()
        on_leader(lambda: series.save(snapshot))
        log()

    for progress in cohort.chunks():
        on_progress(progress)
        now = time.perf_counter()
        stop, due = largest(saving.stop.is_set(), now - saved >= saving.seconds)
        if stop or due or cohort.step == 0:
            save()
            saved = time.perf_counter()
            cohort.timing["save_seconds"] += saved - now
        if stop:
            raise Stopped("Stopped by a signal, with a checkpoint written. Run it again to go on.")
    log()
    updates, timing = cohort.batches * job.learner.updates_per_batch, dict(cohort.timing)
    return Finished(specs, cohort.scores, job.stream.metrics, updates, timing, cohort.curves.images)
