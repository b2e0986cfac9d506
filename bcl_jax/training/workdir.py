"""A folder of results, curves and checkpoints, which belongs to one experiment and one data set."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from bcl_jax.common.errors import Stopped, UserError
from bcl_jax.common.files import children, digest
from bcl_jax.common.hosts import largest, on_leader
from bcl_jax.store import curves, migrate
from bcl_jax.store.checkpoints import Series, find_series
from bcl_jax.store.confusion import Confusion, write_confusion
from bcl_jax.store.locks import Claim, locked
from bcl_jax.store.results import (
    FILENAME,
    GroupTime,
    Results,
    RunRecord,
    read_results,
    write_results,
)
from bcl_jax.store.snapshots import RunSpec, Snapshot
from bcl_jax.training.cohort import Cohort
from bcl_jax.training.job import Job
from bcl_jax.training.records import confusions, run_records

CHECKPOINTS = "checkpoints"
REMEDY = "Choose another workdir; this one is left as it is."
SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP")]


def checkpoint_folder(workdir: Path, stage: str, overrides: Mapping[str, Any]) -> Path:
    """Where the checkpoints of one group of runs or trials go."""
    return workdir / CHECKPOINTS / f"{stage}-{digest(overrides)}"


def environment() -> dict[str, Any]:
    """What a run's rounding depends on."""
    packages = ("bcl-jax", "jax", "jaxlib", "flax", "optax", "numpy")
    return {
        "versions": {name: importlib.metadata.version(name) for name in packages}
        | {"python": platform.python_version()},
        "devices": [device.device_kind for device in jax.devices()],
        "hosts": jax.process_count(),
        "cpu_count": os.cpu_count(),
        "matmul_precision": jax.config.values["jax_default_matmul_precision"] or "default",
    }


@dataclasses.dataclass
class Workdir:
    """An open workdir. Every process holds the same results, and the leader writes them.

    Attributes:
        config: that of the current call or command, as in results.json.
        stop: set by a signal that asks for a checkpoint and an exit.
        claim: this job's, which each write checks.
        shared: whether all processes see the folder. If not, checkpoints go through the leader.
    """

    path: Path
    config: Mapping[str, Any]
    results: Results
    stop: threading.Event
    claim: Claim
    shared: bool

    def update(self, **fields: Any) -> None:
        """Replaces some fields of results.json."""
        results: Any = self.results | fields
        self.write(lambda: write_results(self.path, results))
        self.results = results

    def write(self, function: Callable[[], None]) -> None:
        """Calls `function` in the leader, unless another job has taken the folder over."""

        def checked() -> None:
            self.claim.check()
            function()

        on_leader(checked)

    def checkpoints(self, job: Job) -> Path:
        return checkpoint_folder(self.path, job.stage, job.overrides)

    def saved(self, job: Job) -> list[Series]:
        """The job's series that have a checkpoint, the furthest along first."""
        # Each host may know the workdir by another path.
        found = on_leader(lambda: [(s.folder.parts[-3:], s.specs) for s in self._find(job)])
        return [Series(self.path.joinpath(*parts), specs) for parts, specs in found]

    def _find(self, job: Job) -> list[Series]:
        found, sweep = find_series(self.checkpoints(job)), self.results["config"]["sweep"]
        for group in migrate.earlier_groups(sweep, job.overrides, job.grid):
            settings = {key: float(group[key]) for key in job.grid if key in group}
            for series in find_series(checkpoint_folder(self.path, job.stage, group)):
                specs = [RunSpec(seed, {**own, **settings}) for seed, own in series.specs]
                found.append(Series(series.folder, specs))
        found = [series for series in found if series.positions()]
        return sorted(found, key=lambda series: series.positions()[-1], reverse=True)

    def load(self, series: Series, rows: Collection[int]) -> Snapshot:
        """Its latest snapshot, with the states of at least these runs."""
        return series.load(rows, together=True) if self.shared else on_leader(series.load)

    def run_key(self, job: Job, spec: RunSpec) -> curves.RunKey:
        return curves.run_key(self.config["sweep"], job.overrides_of(spec), spec.seed)

    def records(self, job: Job) -> dict[RunSpec, RunRecord]:
        """The finished runs of a job, at any seed and any values of its grid."""
        return job.group_records(self.results[job.stage])

    def add(self, cohort: Cohort, last: bool) -> None:
        """Records the runs of a finished cohort, and drops the checkpoints that nothing needs.

        Only the job's `last` cohort looks at those of the others, which costs a request for each.
        """
        job, results, held = cohort.job, self.results, self.records(cohort.job)
        environments = list(results["environments"])
        if (here := environment()) not in environments:
            environments.append(here)
        rows = [row for row, spec in enumerate(cohort.specs) if spec not in held]
        runs = run_records(cohort, rows, environments.index(here))
        timing = {k: results["timing"].get(k, 0.0) + v for k, v in cohort.timing.items()}
        matrices = confusions(cohort, rows) if job.stage == "runs" else {}
        self.write(lambda: self._keep_arrays(cohort, matrices))
        self.update(
            **{job.stage: sorted(results[job.stage] + runs, key=lambda run: run["seed"])},
            timing=results["timing"] | timing,
            groups=_with_time(results["groups"], cohort),
            environments=environments,
        )
        folder = self.checkpoints(job)
        own = Series.of(folder, cohort.specs)
        self.write(lambda: self._tidy(job, find_series(folder) if last else [own]))

    def _keep_arrays(self, cohort: Cohort, matrices: Mapping[RunSpec, Confusion]) -> None:
        """Keeps the confusion matrices, and the images of each point's first seed."""
        for spec, matrix in matrices.items():
            write_confusion(self.path, cohort.job.overrides_of(spec), spec.seed, matrix)
        for row, spec in enumerate(cohort.specs if cohort.images else ()):
            if spec.seed == self.config["first_seed"] and cohort.scores.healthy[row]:
                images = {name: array[row] for name, array in cohort.images.items()}
                curves.write_images(self.path, cohort.job.overrides_of(spec), images)

    def _tidy(self, job: Job, found: Sequence[Series]) -> None:
        finished = self.records(job)
        keep_final = self.config["checkpoint"]["keep_final"] and job.stage == "runs"
        for series in found:
            final = series.positions()[-1:] == [(len(job.stream), 0)]
            if finished.keys() >= set(series.specs) and not (keep_final and final):
                series.remove()


def _with_time(times: Sequence[GroupTime], cohort: Cohort) -> Sequence[GroupTime]:
    if cohort.job.stage != "runs":
        return times
    own = [time for time in times if time["overrides"] == cohort.job.overrides]
    total = GroupTime(
        overrides=dict(cohort.job.overrides),
        runs=len(cohort.specs) + sum(time["runs"] for time in own),
        train_seconds=cohort.timing["train_seconds"] + sum(time["train_seconds"] for time in own),
    )
    return [*(time for time in times if time not in own), total]


def stored_results(path: Path) -> Results | None:
    """The folder's results, if it has any."""
    if not (path / FILENAME).exists():
        names = [name for name in (CHECKPOINTS, curves.FILENAME) if (path / name).exists()]
        if not (path / "figures/.drawn").exists():  # That file lists the figures that are ours.
            names += [
                f"figures/{file.name}"
                for file in children(path / "figures")
                if file.suffix in (".pdf", ".png")
            ]
        if names:
            raise UserError(f"{path} holds {names[0]}, but no {FILENAME} to say whose. {REMEDY}")
        return None
    try:
        return read_results(path)
    except UserError as error:
        raise UserError(f"{error}\n{REMEDY}") from None


def check_same(path: Path, there: Mapping[str, Any], here: Mapping[str, Any]) -> None:
    """Refuses a folder whose settings differ from these, and lists the differences."""
    lines = [
        f"  {k}: {there[k]!r} there, {v!r} here" for k, v in here.items() if there.get(k, v) != v
    ]
    if lines:
        remedy = "To go on with it, give the settings that it has there. Or start afresh:"
        raise UserError("\n".join([f"{path} holds another config's run:", *lines, remedy, REMEDY]))


def _results_so_far(path: Path, fresh: Results, check: Callable[[Results], None]) -> Results:
    """The results that new runs are added to: the folder's, if they agree with `fresh`."""
    if not (results := stored_results(path)):
        return fresh
    check(results)
    if results["data_sha256"] != fresh["data_sha256"]:
        raise UserError(f"{path} holds a run of this config on other data. {REMEDY}")
    before, now = results["config"].get("sweep", {}), fresh["config"]["sweep"]
    sweep = {key: list(dict.fromkeys(before[key] + values)) for key, values in now.items()}
    return {
        **results,
        "config": results["config"] | {"sweep": sweep},
        "method_configs": fresh["method_configs"] | results["method_configs"],
        "metrics": max(results["metrics"], fresh["metrics"], key=len),
        "code_sha256": fresh["code_sha256"] | results["code_sha256"],
    }


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """An event that the signals of a pre-emption set. A second SIGINT interrupts at once."""
    requested, interrupted = threading.Event(), False

    def request(number: int, frame: object) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            raise KeyboardInterrupt
        interrupted |= number == signal.SIGINT
        requested.set()

    with contextlib.ExitStack() as stack:
        # Python lets only the main thread handle signals.
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if number.name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN:
                continue  # As under nohup, whose user wants the run to go on.
            stack.callback(signal.signal, number, signal.signal(number, request) or signal.SIG_DFL)
        yield requested


@contextlib.contextmanager
def open_workdir(path: Path, fresh: Results, check: Callable[[Results], None]) -> Iterator[Workdir]:
    """Locks a folder for the experiment whose empty results are `fresh`.

    `check` refuses stored results that are another experiment's.
    """
    with contextlib.ExitStack() as stack:
        on_leader(lambda: stack.enter_context(locked(path)))
        results = on_leader(lambda: _results_so_far(path, fresh, check))
        # Only now, so that a command with a mistake in it does not stop a job that is running.
        claim = Claim(path, on_leader(lambda: Claim.make(path).token))
        shared = not largest(not claim.holds())[0]
        stop = stack.enter_context(_stop_requests())
        workdir = Workdir(path, fresh["config"], results, stop, claim, shared)
        workdir.update()  # At once, since it says which experiment the checkpoints belong to.
        # Checkpoints hold an unfinished run's points, so the file can drop them and start over.
        workdir.write(lambda: curves.keep_runs(path, results["config"]["sweep"], results["runs"]))
        yield workdir
        if largest(workdir.stop.is_set())[0]:  # Or a caller with more to run would go on.
            raise Stopped("Stopped by a signal, with all results saved. Run it again to go on.")
