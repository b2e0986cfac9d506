"""Writes a batch's curves and checkpoints as it trains. Each process saves its own runs."""

import concurrent.futures
import time
from collections.abc import Callable

import jax

from bcl_jax.common.errors import Stopped, StorageError
from bcl_jax.common.files import in_bucket
from bcl_jax.common.hosts import is_leader, largest
from bcl_jax.store import curves
from bcl_jax.store.checkpoints import CheckpointFolder
from bcl_jax.store.snapshots import Snapshot
from bcl_jax.store.workdir import Workdir
from bcl_jax.training.run_batch import RunBatch

_WRITER = concurrent.futures.ThreadPoolExecutor(1, "bcl_jax_writer")


class Recorder:
    """Keeps a workdir up to date with a batch of runs. All processes must make the same calls.

    Checkpoints are written in another thread, and a write that fails is raised by a later call.
    """

    def __init__(self, batch: RunBatch, workdir: Workdir) -> None:
        group, sweep = batch.job.group, workdir.config["sweep"]
        self._batch, self._workdir = batch, workdir
        self._folder = CheckpointFolder.of(group.checkpoint_root(workdir.path), batch.specs)
        self._writes: list[concurrent.futures.Future[None]] = []
        self._begun, self._last_point, finished = False, 0, group.records(workdir.results)
        self._keys = {
            run: curves.run_key(sweep, group.overrides_of(spec), spec.seed)
            for run, spec in enumerate(batch.specs)
            if spec not in finished
        }

    def after_chunk(self, task_ended: bool) -> None:
        """Adds new points to the curves, and saves if that is due or a signal asks for it."""
        batch = self._batch
        if not in_bucket(self._workdir.path):  # There each write replaces the whole file.
            self._append_curves()
        if task_ended or (batch.settled and not batch.task_over):
            stop, due = largest(self._workdir.stop.is_set(), task_ended or batch.checkpoint_due)
            if stop or due:
                self._save()
            if stop:  # `finish` waits for the write.
                raise Stopped(
                    "Stopped by a signal, with a checkpoint written. Run it again to go on."
                )

    def finish(self, failed: bool) -> None:
        """Waits for the writes. Runs that have ended keep only their last checkpoint."""
        if failed:  # Other processes may not know of the error, so nothing may wait for them.
            concurrent.futures.wait(self._writes)
            return
        self._collect(wait=True)
        if self._begun:
            self._workdir.write(lambda: self._folder.prune(1 if self._batch.finished else 2))
        self._append_curves()

    def _append_curves(self) -> None:
        batch, path, sweep = self._batch, self._workdir.path, self._workdir.config["sweep"]
        rows = {key: batch.curve_rows(run, self._last_point) for run, key in self._keys.items()}
        if any(rows.values()):
            self._last_point = batch.points[-1]["total_step"][0]
            self._workdir.write(lambda: curves.append_rows(path, sweep, rows))

    def _save(self) -> None:
        if not self._begun:
            self._workdir.write(self._folder.begin)
        self._begun, self._batch.checkpoint_due = True, False
        # Where tasks end faster than they are written, a newer checkpoint takes the place of one
        # that waits. Several processes could drop different ones, so they wait instead.
        alone = jax.process_count() == 1
        self._writes = [write for write in self._writes if not (alone and write.cancel())]
        self._collect(wait=not alone)
        start, snapshot = time.perf_counter(), self._batch.snapshot(whole=not self._workdir.shared)
        self._batch.timing["save_seconds"] += time.perf_counter() - start
        if self._workdir.shared or is_leader():
            self._writes.append(_WRITER.submit(self._write, snapshot))

    def _write(self, snapshot: Callable[[], Snapshot]) -> None:
        self._workdir.owner.check()
        self._folder.save(snapshot())
        if is_leader():
            self._folder.prune(2)

    def _collect(self, wait: bool) -> None:
        """Raises the error of any write that has ended, in all processes."""
        start, ended = time.perf_counter(), [w for w in self._writes if wait or w.done()]
        self._writes = [write for write in self._writes if write not in ended]
        errors = [error for write in ended if (error := write.exception())]
        self._batch.timing["save_seconds"] += time.perf_counter() - start
        if largest(len(errors))[0]:
            raise errors[0] if errors else StorageError("Another process could not save its runs.")
