"""Writes a cohort's checkpoints in the background, each process the shard of its own runs."""

import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Iterator

import jax

from bcl_jax.common.errors import StorageError
from bcl_jax.common.hosts import is_leader, largest
from bcl_jax.store.checkpoints import Series
from bcl_jax.store.snapshots import Snapshot
from bcl_jax.training.cohort import Cohort
from bcl_jax.training.workdir import Workdir

_WRITER = concurrent.futures.ThreadPoolExecutor(1, "bcl_jax_writer")


class Saver:
    """All processes must make the same calls. A write that fails is raised by a later one."""

    def __init__(self, cohort: Cohort, workdir: Workdir) -> None:
        self._cohort, self._workdir = cohort, workdir
        self._series = Series.of(workdir.checkpoints(cohort.job), cohort.specs)
        self._writes: list[concurrent.futures.Future[None]] = []
        self._begun = False

    def save(self) -> None:
        """Copies the runs, and leaves the rest to another thread."""
        with self._timed():
            if not self._begun:
                self._workdir.write(self._series.begin)
                self._begun = True
            # Where tasks end faster than they are written, a newer checkpoint takes the place of
            # one that waits. Several processes could drop different ones, so they wait instead.
            alone = jax.process_count() == 1
            self._writes = [write for write in self._writes if not (alone and write.cancel())]
            self._collect(wait=not alone)
            snapshot = self._cohort.snapshot(whole=not self._workdir.shared)
            if self._workdir.shared or is_leader():
                self._writes.append(_WRITER.submit(self._write, snapshot))

    def finish(self) -> None:
        """Waits for the writes. Runs that have ended keep only their last checkpoint."""
        if self._cohort.failed:
            concurrent.futures.wait(self._writes)
            return
        with self._timed():
            self._collect(wait=True)
            if self._begun:
                self._workdir.write(lambda: self._series.prune(1 if self._cohort.finished else 2))

    def _write(self, snapshot: Callable[[], Snapshot]) -> None:
        self._workdir.claim.check()
        self._series.save(snapshot())
        if is_leader():
            self._series.prune(2)

    def _collect(self, wait: bool) -> None:
        ended = [write for write in self._writes if wait or write.done()]
        self._writes = [write for write in self._writes if write not in ended]
        errors = [error for write in ended if (error := write.exception())]
        if largest(len(errors))[0]:
            raise errors[0] if errors else StorageError("Another process could not save its runs.")

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        """Counts the time for which training is held up."""
        start = time.perf_counter()
        yield
        self._cohort.timing["save_seconds"] += time.perf_counter() - start
