"""Online Split-CIFAR-100 at protocol A's memory and updates, with equal tuning effort."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bcl_jax.experiment.config import Settings
from bcl_jax.report.markup import markdown_grid
from bcl_jax.report.measures import rounded
from bcl_jax.store.results import Results
from benchmarks.plus import cells
from benchmarks.plus.sweeps import ASCENT, RADIUS, RATE, SMOOTHING, TEACHING, TRIAL
from benchmarks.plus.tuning import Tuned, trials_table

# The first seed, and so the first class order, of protocol A's replay in benchmarks/reproduction.
TEST = {"seeds": 1}
# A fifth of the classes, which end with 20 stored examples each, as the whole stream's do.
SHORT = TRIAL | {
    "stream.tasks": 4,
    "stream.order": ",".join(map(str, range(20))),
    "stream.randomize": False,
    "method.memory_size": 400,
    "validation.fraction": 0.2,
}
LEARNING_RATES = (0.02, 0.06)


_PLUS = {RATE: 0.06, RADIUS: 0.1, TEACHING: 0.35}
METHODS = {
    # It has the teaching that the trials without player 1 chose, so that the two differ in no more.
    "bcl_plus": Tuned("bcl_plus", _PLUS | {TEACHING: 0.1}, RADIUS, [0.1, 0.4]),
    "bcl_plus, no player 1": Tuned("bcl_plus", _PLUS | {ASCENT: 0}, TEACHING, [0.1, 0.35]),
    "derpp": Tuned("derpp", {RATE: 0.06, "method.alpha": 0.1}, "method.alpha", [0.1, 0.3]),
    "er_ace": Tuned(
        "er_ace",
        {RATE: 0.06, "method.separate_passes": False},
        "method.separate_passes",
        [False, True],
    ),
}
ABLATED = "bcl_plus, no player 1"
ABLATIONS: dict[str, Settings] = {
    "average alone": {TEACHING: 0.0, SMOOTHING: 0.0},
    "plain replay": {TEACHING: 0.0, SMOOTHING: 0.0, "method.momentum": 0.0},
}


def _cell(workdir: Path, name: str, suffix: str, settings: Settings) -> cells.Cell:
    tuned = METHODS[name]
    config = cells.configured(f"scifar100_online:{tuned.method}", {**tuned.settings, **settings})
    return cells.folder(workdir, "online", name, suffix), config


def trials(workdir: Path, name: str) -> cells.Cell:
    """A method's four trials."""
    return _cell(workdir, name, "trials", {**SHORT, **METHODS[name].sweep(LEARNING_RATES)})


def _as_chosen(workdir: Path, name: str, suffix: str, changes: Settings) -> cells.Cell | None:
    choice = cells.choice(*trials(workdir, name))
    return choice and _cell(workdir, name, suffix, {**choice["overrides"], **changes})


def tests(workdir: Path, name: str) -> cells.Cell | None:
    return _as_chosen(workdir, name, "tests", TEST)


def ablation(workdir: Path, name: str) -> cells.Cell | None:
    return _as_chosen(workdir, ABLATED, name, {**SHORT, **ABLATIONS[name]})


def plan(workdir: Path) -> Iterator[cells.Cell]:
    """The folders to fill, in order: the later ones depend on what the trials chose."""
    yield from (trials(workdir, name) for name in METHODS)
    yield from filter(None, (ablation(workdir, name) for name in ABLATIONS))
    yield from filter(None, (tests(workdir, name) for name in METHODS))


def _finished(cell: cells.Cell | None) -> Results | None:
    return cell and cells.finished(*cell)


def _accuracy(workdir: Path) -> str:
    rows = [["Method", "Accuracy", "Average incremental", "Forgetting", "Stored MB"]]
    for name in METHODS:
        if not (results := _finished(tests(workdir, name))):
            rows.append([name, cells.NOT_RUN, "", "", ""])
            continue
        runs = results["runs"]
        metrics = [(run["average_incremental"], run["forgetting"]) for run in runs]
        means = 100 * np.array(metrics, float).mean(axis=0)
        stored = runs[0]["stored_bytes"] / 1e6
        rows.append([name, cells.format_accuracy(results), *map(rounded, (*means, stored))])
    return markdown_grid(rows)


def _ablations(workdir: Path) -> str:
    rows = [["Ablation", "Changes", "Validation accuracy"]]
    for name, changes in ABLATIONS.items():
        results = _finished(ablation(workdir, name))
        listed = ", ".join(f"{cells.format_key(key)} {value}" for key, value in changes.items())
        score = cells.format_validation(results["runs"][0]) if results else cells.NOT_RUN
        rows.append([name, listed, score])
    return markdown_grid(rows)


def tables(workdir: Path) -> dict[str, str]:
    return {
        "online": _accuracy(workdir),
        "online_trials": trials_table(METHODS, LEARNING_RATES, lambda name: trials(workdir, name)),
        "online_ablations": _ablations(workdir),
    }
