"""An open workdir: the folder of one experiment's results, curves and checkpoints."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax

from bcl_jax.common.errors import Stopped, UserError
from bcl_jax.common.files import digest
from bcl_jax.common.hosts import all_agree, largest, on_leader
from bcl_jax.store import curves, migrate
from bcl_jax.store.checkpoints import CheckpointFolder, find_checkpoint_folders
from bcl_jax.store.identity import CHECKPOINTS, config_identity, merged_results
from bcl_jax.store.locks import OwnerToken, locked
from bcl_jax.store.results import Results, RunRecord, write_results
from bcl_jax.store.selection import combinations, is_unfinished, winners
from bcl_jax.store.snapshots import RunSpec

SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP")]
Grid = Mapping[str, Sequence[float]]
"""The values of each real-valued hyper-parameter."""
Stage = Literal["runs", "trials"]
"""The list of results.json that a run goes to. Trials learn only the first tasks."""


def dotted(name: str) -> str:
    """A setting's key in results.json. A bare name, from the grid of `train`, is the method's."""
    return name if "." in name else f"method.{name}"


class Group(NamedTuple):
    """Runs that differ only in their seed and in a `grid`, and so share compiled programs.

    `overrides` has their values of the other swept keys.
    """

    grid: Mapping[str, Sequence[float]] = {}
    overrides: Mapping[str, Any] = {}
    stage: Stage = "runs"

    def specs(self, seeds: Iterable[int]) -> list[RunSpec]:
        """Every point of the grid with every seed."""
        return [RunSpec(int(seed), point) for point in combinations(self.grid) for seed in seeds]

    def overrides_of(self, spec: RunSpec) -> dict[str, Any]:
        """A run's values of all swept keys, as results.json has them."""
        return {**self.overrides, **{dotted(name): v for name, v in spec.settings.items()}}

    def records(self, results: Results) -> dict[RunSpec, RunRecord]:
        """The finished runs with these overrides, at any seed and any values of the grid's keys."""
        keys = {dotted(name): name for name in self.grid}
        return {
            RunSpec(run["seed"], {name: run["overrides"][key] for key, name in keys.items()}): run
            for run in results[self.stage]
            if {k: v for k, v in run["overrides"].items() if k not in keys} == self.overrides
        }

    def checkpoint_root(self, workdir: Path) -> Path:
        return workdir / CHECKPOINTS / f"{self.stage}-{digest(self.overrides)}"

    def checkpoints(self, workdir: Path, results: Results) -> list[CheckpointFolder]:
        """The folders with a checkpoint of some of these runs, the furthest along first."""
        found = find_checkpoint_folders(self.checkpoint_root(workdir))
        sweep = results["config"]["sweep"]
        for overrides in migrate.earlier_groups(sweep, self.overrides, self.grid):
            settings = {key: float(overrides[key]) for key in self.grid if key in overrides}
            for saved in find_checkpoint_folders(
                self._replace(overrides=overrides).checkpoint_root(workdir)
            ):
                specs = [RunSpec(seed, {**own, **settings}) for seed, own in saved.specs]
                found.append(CheckpointFolder(saved.folder, specs))
        found = [saved for saved in found if saved.positions()]
        return sorted(found, key=lambda saved: saved.positions()[-1], reverse=True)


def environment() -> dict[str, Any]:
    """The versions and hardware on which a run's rounding depends."""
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
        config: the current call's or command's, as in results.json.
        stop: set by a signal that asks for a checkpoint and an exit.
        owner: this job's token, which each write checks.
        shared: whether all processes see the folder. If not, checkpoints go through the leader.
    """

    path: Path
    config: Mapping[str, Any]
    results: Results
    stop: threading.Event
    owner: OwnerToken
    shared: bool

    def write(self, function: Callable[[], None]) -> None:
        """Calls `function` in the leader, unless another job has taken the folder over."""

        def checked() -> None:
            self.owner.check()
            function()

        on_leader(checked)

    def update(self, **fields: Any) -> None:
        """Replaces some fields of results.json."""
        results: Any = self.results | fields
        self.write(lambda: write_results(self.path, results))
        self.results = results

    def checkpoints(self, group: Group) -> list[CheckpointFolder]:
        """`Group.checkpoints` as the leader sees them. Each host has its own path to them."""
        found = on_leader(lambda: group.checkpoints(self.path, self.results))
        return [
            CheckpointFolder(self.path.joinpath(*own.folder.parts[-3:]), own.specs) for own in found
        ]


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
def open_workdir(
    path: Path, fresh: Results, defaults: Mapping[str, Mapping[str, Any]] = {}
) -> Iterator[Workdir]:
    """Locks a folder for a call, and records the winners of its sweep once that is finished.

    The arguments are those of `merged_results`, which refuses the folder of another experiment.
    """
    config = fresh["config"]
    same_in_all = [config.get(key) for key in ("sweep", "curves", "seeds", "first_seed")]
    if not all_agree((config_identity(config), same_in_all, fresh["data_sha256"])):
        raise UserError("The processes differ in their config or data. Give all of them the same.")
    with contextlib.ExitStack() as stack:
        on_leader(lambda: stack.enter_context(locked(path)))
        results = on_leader(lambda: merged_results(path, fresh, defaults))
        # Only now, so that a command with a mistake in it does not stop a job that is running.
        owner = OwnerToken(path, on_leader(lambda: OwnerToken.make(path).token))
        shared = not largest(not owner.holds())[0]
        workdir = Workdir(
            path, config, results, stack.enter_context(_stop_requests()), owner, shared
        )
        workdir.update()  # At once, since it says which experiment the checkpoints belong to.
        # Checkpoints hold an unfinished run's points, so the file can drop them and start over.
        workdir.write(lambda: curves.keep_runs(path, results["config"]["sweep"], results["runs"]))
        yield workdir
        if not is_unfinished(workdir.results):
            workdir.update(selection=winners(workdir.results))
        if largest(workdir.stop.is_set())[0]:  # Or a caller with more to run would go on.
            raise Stopped("Stopped by a signal, with all results saved. Run it again to go on.")
