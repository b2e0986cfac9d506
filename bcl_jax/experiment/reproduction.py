"""The cells of a benchmark's table, and how each compares with what was published.

published.csv holds, for each method and scenario of MNIST, the BCL authors' log of a whole run.
Where that ran 4 epochs it also holds the figure of Hsu et al. Other methods, and online CIFAR-100,
have their own sources.
"""

import csv
import logging
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from bcl_jax.common.errors import UserError, check_choice, check_count
from bcl_jax.data.dataset import fingerprint
from bcl_jax.experiment.config import load_config
from bcl_jax.experiment.run import final_results, run_experiment
from bcl_jax.methods.table import METHODS
from bcl_jax.report.markup import Table, markdown_table
from bcl_jax.report.measures import mean_text, rounded
from bcl_jax.report.names import MNIST_SHA256, count, qualified, revision_name
from bcl_jax.sources.dataset import load_dataset
from bcl_jax.store.results import RunRecord, grouped
from bcl_jax.training.callbacks import Callback

SOURCES = {
    "bcl_logs": "logs in github.com/krm9c/Balanced-Continual-Learning",
    "hsu": "Hsu et al. 2018 (arXiv:1810.12488), Table 2",
    "van_de_ven": "van de Ven & Tolias 2018 (arXiv:1809.10635), Tables 3 and 4",
    "prabhu": "Prabhu et al. 2020 (ECCV), GDumb",
    "arani": "Arani et al. 2022, in github.com/NeurAI-Lab/CLS-ER",
    "ocl_survey": "logs in github.com/AlbinSou/ocl_survey (arXiv:2308.10328)",
    "avalanche": "github.com/ContinualAI/continual-learning-baselines",
    "caccia": "Caccia et al. 2022 (arXiv:2104.05025), as those baselines quote it",
}
# The option of the config that has a source's protocol.
_OPTIONS = {
    "van_de_ven": "van_de_ven",
    "prabhu": "prabhu",
    "arani": "arani",
    "avalanche": "protocol_b",
    "caccia": "protocol_b",
}


class Published(NamedTuple):
    """One figure, in percent. `std` is the standard deviation of its runs: 0 for a single one."""

    config: str
    method: str
    memory: int | None
    epochs: int | None
    mean: float
    std: float
    runs: int
    source: str
    assumed_std: float = 0.0
    """Stands in where the source gives none, and a like protocol does."""

    def tolerance(self, seeds: int) -> float:
        """How far a mean of `seeds` runs may lie from it: max(0.5, 3·σ·√(1/n + 1/n_published))."""
        return max(0.5, 3 * (self.std or self.assumed_std) * math.sqrt(1 / seeds + 1 / self.runs))


def published_figures() -> list[Published]:
    """Every figure that ships with the package."""

    def parse(row: dict[str, str]) -> Published:
        runs = int(row["runs"])
        return Published(
            config=f"{row['benchmark']}_{row['scenario']}",
            method=row["method"],
            memory=int(row["memory"]) if row["memory"] else None,
            epochs=int(row["epochs"]) if row["epochs"] else None,
            mean=float(row["mean"]),
            std=float(row["std"] or 0) or float(row["standard_error"] or 0) * math.sqrt(runs),
            runs=runs,
            source=row["source"],
            assumed_std=float(row["assumed_std"] or 0),
        )

    lines = Path(__file__).with_name("published.csv").read_text(encoding="utf-8").splitlines()
    return [parse(row) for row in csv.DictReader(lines)]


SCENARIOS = ("itl", "idl", "icl")
# bcl_plus comes from no paper, and those without gradients start from pretrained features.
FROM_PAPERS = tuple(name for name, own in METHODS.items() if own.gradients and name != "bcl_plus")


class Benchmark(NamedTuple):
    """What a benchmark's table holds by default."""

    seeds: int
    scenarios: Sequence[str] = SCENARIOS
    methods: Sequence[str] = FROM_PAPERS


BENCHMARKS = {
    "smnist": Benchmark(5),
    "pmnist": Benchmark(1),
    "scifar100": Benchmark(2, ["online"], ["er", "er_ace"]),
}
_MOST_SEEDS = {"gem": 3, "gdumb": 3, "bcl_released": 2, "dgr": 2, "dgr_distill": 2, "rtf": 2}
_CIFAR100_MEAN = (0.5071, 0.4865, 0.4409)

_log = logging.getLogger(__name__)


class Cell(NamedTuple):
    """One config to run, and the figures that were published for it."""

    config: ConfigDict
    figures: Sequence[Published]
    all_seeds: bool = False
    """Whether a workdir's further seeds count too, beyond those of the config."""

    @property
    def memory(self) -> int | None:
        return self.config.method.get("memory_size")

    @property
    def scenario(self) -> str:
        return self.config.name.partition("_")[2].upper()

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
    revision: str = ""
    """These runs' revision in words, if the cell has others too."""

    @property
    def seeds(self) -> int:
        return len(self.finals) + self.diverged

    @property
    def is_blank(self) -> bool:
        """Whether it has neither runs nor a published figure, and so gets no row in a table."""
        return not (self.seeds or self.published)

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
    usual, figures = BENCHMARKS[benchmark], published_figures()
    for scenario in scenarios or ():
        check_choice("scenario", scenario, usual.scenarios)
    for scenario in dict.fromkeys(scenarios or usual.scenarios):
        for method in dict.fromkeys(methods or usual.methods):
            name = f"{benchmark}_{scenario}"
            own = [figure for figure in figures if (figure.config, figure.method) == (name, method)]
            for alike in grouped(own, lambda figure: figure.memory) or [[]]:
                config = _config(name, method, alike[0] if alike else None)
                config.seeds = seeds or min(usual.seeds, _MOST_SEEDS.get(method, usual.seeds))
                yield Cell(config, alike, all_seeds=seeds is None)


def _config(name: str, method: str, figure: Published | None) -> ConfigDict:
    option = figure and _OPTIONS.get(figure.source)
    config = load_config(f"{name}:{method},{option}" if option else f"{name}:{method}")
    if figure and figure.memory:
        config.method.memory_size = figure.memory
    return config


def _check_mnist(sha256: str, folder: object) -> None:
    # Fashion-MNIST and KMNIST have the same file names.
    if sha256 != MNIST_SHA256:
        raise UserError(f"The published figures are for MNIST, but {folder} has other data.")


def _check_data(source: str, data_dir: str | None) -> None:
    data, folder = load_dataset(source, data_dir), data_dir or "the data folder"
    if source == "mnist":
        _check_mnist(fingerprint(data), folder)
        return
    # Copies differ in the order of their images, and so in their fingerprints.
    whole = (data.train.x.shape, len(data.test.x)) == ((50_000, 32, 32, 3), 10_000)
    if not (whole and np.allclose(data.train.x.mean((0, 1, 2)) / 255, _CIFAR100_MEAN, 0, 1e-4)):
        raise UserError(f"The published figures are for CIFAR-100, but {folder} has other data.")


def _runs(cell: Cell, workdir: Path) -> list[RunRecord]:
    """The runs of a cell that `workdir` holds."""
    if not (results := final_results(workdir / cell.folder, cell.config)):
        return []
    if cell.config.data.source == "mnist":
        _check_mnist(results["data_sha256"], workdir / cell.folder)
    return [run for run in results["runs"] if cell.all_seeds or run["seed"] < cell.config.seeds]


def compare(cell: Cell, workdir: Path) -> list[Comparison]:
    """A cell's runs beside each of its published figures. Another revision makes another row."""
    groups = grouped(_runs(cell, workdir), lambda run: run["revision"])
    figures: Sequence[Published | None] = cell.figures or [None]
    comparisons = []
    for runs in groups or [[]]:
        finals = [100 * run["final"] for run in runs if run["final"] is not None]
        diverged = len(runs) - len(finals)
        telling = revision_name(runs[0]["revision"]) if len(groups) > 1 else ""
        comparisons += [Comparison(cell, finals, diverged, figure, telling) for figure in figures]
    return comparisons


def run_cells(
    chosen: Sequence[Cell], workdir: Path, data_dir: str | None, progress: Callable[[str], Callback]
) -> None:
    """Trains the seeds that `workdir` lacks, and logs each cell's verdict as it ends."""
    # Reading all cells first refuses a folder of other runs now, rather than hours from now.
    unfinished = [cell for cell in chosen if len(_runs(cell, workdir)) < cell.config.seeds]
    if unfinished:
        _check_data(unfinished[0].config.data.source, data_dir)
        _log.info("%d of %d cells are still to run.", len(unfinished), len(chosen))
    for cell in unfinished:
        cell.config.data.dir, cell.config.checkpoint.keep_final = data_dir, False
        run_experiment(cell.config, workdir / cell.folder, callbacks=[progress(cell.folder)])
        _log.info("%s: %s", cell.folder, ", ".join(c.verdict for c in compare(cell, workdir)))


COLUMNS = (
    "Scenario",
    "Method",
    "Memory",
    "Training",
    "Seeds",
    "Ours",
    "Published",
    "Source",
    "Difference",
    "Tolerance",
    "Verdict",
)


def _row(comparison: Comparison) -> tuple[str, ...]:
    cell, figure, seeds = comparison.cell, comparison.published, len(comparison.finals)
    train = cell.config.train
    spread = f" ± {rounded(figure.std)}" if figure and figure.std else ""
    return (
        cell.scenario,
        qualified(cell.config.method.name, comparison.revision),
        str(cell.memory or ""),
        f"{train.steps} steps" if train.steps else count(train.epochs, "epoch"),
        str(seeds) if comparison.seeds >= cell.config.seeds else f"{seeds} of {cell.config.seeds}",
        mean_text(comparison.finals) if seeds else "",
        f"{rounded(figure.mean)}{spread}" if figure else "",
        figure.source if figure else "",
        "" if comparison.difference is None else rounded(comparison.difference, sign="+"),
        "" if comparison.tolerance is None else rounded(comparison.tolerance),
        comparison.verdict,
    )


def reproduction_table(comparisons: Sequence[Comparison]) -> str:
    """The comparisons that have runs or a figure, then the sources and a count of the verdicts."""
    rows = [_row(own) for own in comparisons if not own.is_blank]
    grid = markdown_table(Table(COLUMNS, rows))
    verdicts = [comparison.verdict for comparison in comparisons if comparison.published]
    waiting = verdicts.count("not run")
    summary = (
        f"{verdicts.count('ok')} of {len(verdicts) - waiting} compared figures are within tolerance"
    )
    summary += f"; {waiting} more not run." if waiting else "."
    if blank := len(comparisons) - len(rows):
        summary += f" Left out, with no published figure and no run yet: {count(blank, 'cell')}."
    cited = {comparison.published.source for comparison in comparisons if comparison.published}
    sources = [f"- {name}: {text}" for name, text in SOURCES.items() if name in cited]
    return "\n".join([grid, "", *sources, "", summary])
