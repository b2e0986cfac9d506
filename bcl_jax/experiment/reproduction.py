"""The cells of a benchmark's table, and how each compares with what was published."""

import logging
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from bcl_jax.data.dataset import fingerprint
from bcl_jax.data.sources import load_dataset
from bcl_jax.errors import UserError, check_choice, check_count
from bcl_jax.experiment.loading import load_config
from bcl_jax.experiment.progress import show_progress
from bcl_jax.experiment.published import MNIST_SHA256, Published, published_figures
from bcl_jax.experiment.runner import run_experiment
from bcl_jax.experiment.workdir import stored_results
from bcl_jax.methods.table import METHODS

BENCHMARKS = ("smnist", "pmnist")
SCENARIOS = ("itl", "idl", "icl")
# Split-MNIST gets 5 seeds but for these costly methods. Permuted-MNIST gets 1.
_FEWER_SEEDS = {"gem": 3, "bcl_released": 2, "dgr": 2, "dgr_distill": 2, "rtf": 2}
_VAN_DE_VEN = ("lwf", "dgr", "dgr_distill", "rtf")
# bcl_plus comes from no paper, so there is nothing to reproduce.
FROM_PAPERS = tuple(method for method in METHODS if method != "bcl_plus")

_log = logging.getLogger(__name__)


class Cell(NamedTuple):
    """One config to run, and the figures that were published for it."""

    config: ConfigDict
    figures: Sequence[Published]

    @property
    def memory(self) -> int | None:
        return self.config.method.get("memory_size")

    @property
    def folder(self) -> str:
        words = self.config.name, self.config.method.name, self.memory
        return "-".join(str(word) for word in words if word)


class Comparison(NamedTuple):
    """A cell's runs beside one published figure, or beside none. Accuracies are in percent."""

    cell: Cell
    finals: Sequence[float]
    diverged: int
    published: Published | None

    @property
    def finished(self) -> bool:
        """Whether the cell has as many runs as it asks for."""
        return len(self.finals) + self.diverged >= self.cell.config.seeds

    @property
    def difference(self) -> float | None:
        return (
            statistics.fmean(self.finals) - self.published.mean
            if self.finals and self.published
            else None
        )

    @property
    def tolerance(self) -> float | None:
        return (
            self.published.tolerance(len(self.finals)) if self.finals and self.published else None
        )

    @property
    def verdict(self) -> str:
        """One of "ok", "MISS", "DIVERGED", "not run" and "no target"."""
        if self.diverged:
            return "DIVERGED"
        if self.difference is None or self.tolerance is None:
            return "no target" if self.finals else "not run"
        return "ok" if abs(self.difference) <= self.tolerance else "MISS"

    @property
    def failed(self) -> bool:
        return self.verdict in ("MISS", "DIVERGED")


def cells(
    benchmark: str,
    methods: Sequence[str] | None = None,
    scenarios: Sequence[str] | None = None,
    seeds: int | None = None,
) -> Iterator[Cell]:
    """One cell per scenario, method and published memory size. None selects all, or usual seeds."""
    check_choice("benchmark", benchmark, BENCHMARKS)
    check_count("seeds", 1 if seeds is None else seeds)
    for method in methods or ():
        check_choice("method", method, METHODS)
    for scenario in scenarios or ():
        check_choice("scenario", scenario, SCENARIOS)
    figures = published_figures()
    for scenario in dict.fromkeys(scenarios or SCENARIOS):
        for method in dict.fromkeys(methods or FROM_PAPERS):
            name = f"{benchmark}_{scenario}"
            own = [figure for figure in figures if (figure.config, figure.method) == (name, method)]
            for memory in dict.fromkeys(figure.memory for figure in own) or [None]:
                config = load_config(f"{name}:{method}{',van_de_ven' * (method in _VAN_DE_VEN)}")
                usual = _FEWER_SEEDS.get(method, 5) if benchmark == "smnist" else 1
                config.seeds = usual if seeds is None else seeds
                if memory:
                    config.method.memory_size = memory
                yield Cell(config, [figure for figure in own if figure.memory == memory])


def _check_data(sha256: str, folder: object) -> None:
    # Fashion-MNIST and KMNIST have the same file names.
    if sha256 != MNIST_SHA256:
        raise UserError(f"The published figures are for MNIST, but {folder} has other data.")


def compare(cell: Cell, workdir: Path) -> list[Comparison]:
    """Those of a cell's seeds that `workdir` holds, beside each of its published figures."""
    runs = []
    if results := stored_results(workdir / cell.folder, cell.config):
        _check_data(results["data_sha256"], workdir / cell.folder)
        runs = [run for run in results["runs"] if run["seed"] < cell.config.seeds]
    finals = [100 * run["final"] for run in runs if run["final"] is not None]
    figures: Sequence[Published | None] = cell.figures or [None]
    return [Comparison(cell, finals, len(runs) - len(finals), figure) for figure in figures]


def run_cells(chosen: Sequence[Cell], workdir: Path, data_dir: str | None = None) -> None:
    """Trains the seeds that `workdir` lacks, and logs each cell's verdict as it ends."""
    # Comparing all cells first refuses a folder of other runs now, rather than hours from now.
    unfinished = [cell for cell in chosen if not compare(cell, workdir)[0].finished]
    if unfinished:
        _check_data(fingerprint(load_dataset("mnist", data_dir)), data_dir or "the data folder")
        _log.info("%d of %d cells are still to run.", len(unfinished), len(chosen))
    for cell in unfinished:
        cell.config.data.dir, cell.config.checkpoint.keep_final = data_dir, False
        with show_progress(cell.folder) as on_progress:
            run_experiment(cell.config, workdir / cell.folder, on_progress=on_progress)
        _log.info("%s: %s", cell.folder, ", ".join(c.verdict for c in compare(cell, workdir)))
