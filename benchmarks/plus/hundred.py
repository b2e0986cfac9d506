"""A hundred tasks of Permuted-MNIST, and what keeps their accuracy down."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bcl_jax.experiment.config import Settings
from bcl_jax.report import plotting
from bcl_jax.report.markup import markdown_grid
from bcl_jax.report.measures import rounded
from bcl_jax.store.results import RunRecord
from benchmarks.plus import cells
from benchmarks.plus.sweeps import DECAY, FEATURES, GAMMA, GROWTH, MEMORY, RATE, TRIAL

DISCOUNT = "method.discount"
# A discount of 1 makes the weights equal, so both runs share one program.
_DISCOUNTS: Settings = {GAMMA: "discount", FEATURES: 10.0, "sweep": {DISCOUNT: [0.9, 1.0]}}
FULL: dict[str, tuple[str, Settings]] = {
    "discounts": ("bcl_plus", _DISCOUNTS),
    "bcl_plus": ("bcl_plus", {}),
    "naive_rehearsal": ("naive_rehearsal", {}),
}
"""Each folder's method and settings."""
ROWS: dict[str, tuple[str, Settings]] = {
    "bcl_plus, γ discounted": ("discounts", {DISCOUNT: 0.9}),
    "bcl_plus, γ equal": ("discounts", {DISCOUNT: 1.0}),
    "bcl_plus, γ half, features 30": ("bcl_plus", {}),
    "naive_rehearsal": ("naive_rehearsal", {}),
}
"""Each row's folder, and its point of that folder's sweep."""

# Half of the tasks, which end with 160 stored examples each, as the hundred do.
NARROW = TRIAL | {
    "model.width": 200,
    "stream.tasks": 50,
    MEMORY: 8000,
    GAMMA: "equal",
    FEATURES: 10.0,
}
TRIALS: dict[str, Settings] = {
    "γ equal": {},
    "growth 0.35": {GROWTH: 0.35},
    "features 3": {FEATURES: 3.0},
    "features 30": {FEATURES: 30.0},
    "learning rate 0.0005": {RATE: 0.0005},
    "weight decay 0.05": {DECAY: 0.05},
    "γ half": {GAMMA: "half"},
    "γ half, learning rate 0.0005": {GAMMA: "half", RATE: 0.0005},
    "γ half, features 30": {GAMMA: "half", FEATURES: 30.0},
    "γ half, features 100": {GAMMA: "half", FEATURES: 100.0},
}


def _trial(workdir: Path, name: str) -> cells.Cell:
    config = cells.configured("pmnist_icl:bcl_plus,hundred_tasks", {**NARROW, **TRIALS[name]})
    return cells.folder(workdir, "hundred", "trial", name.replace("γ", "gamma")), config


def _full(workdir: Path, name: str) -> cells.Cell:
    method, settings = FULL[name]
    config = cells.configured(f"pmnist_icl:{method},hundred_tasks", settings)
    return cells.folder(workdir, "hundred", name), config


def plan(workdir: Path) -> Iterator[cells.Cell]:
    yield from (_trial(workdir, name) for name in TRIALS)
    yield from (_full(workdir, name) for name in FULL)


def _full_runs(workdir: Path) -> dict[str, RunRecord]:
    return {
        name: run
        for name, (folder, point) in ROWS.items()
        if (results := cells.finished(*_full(workdir, folder)))
        for run in results["runs"]
        if point.items() <= run["overrides"].items()
    }


def curves(run: RunRecord) -> tuple[np.ndarray, np.ndarray]:
    """After each task, the test accuracy in percent on that task, and on all tasks so far."""
    scores = 100 * np.array(run["scores"], float)
    return scores.diagonal(), np.tril(scores).sum(axis=1) / np.arange(1, len(scores) + 1)


def _figures(run: RunRecord) -> list[str]:
    newest, so_far = curves(run)
    return [rounded(figure) for figure in (so_far[-1], newest.mean(), newest[-1])]


def tables(workdir: Path) -> dict[str, str]:
    header = ["All tasks at the end", "Each task when new", "The last task"]
    runs = _full_runs(workdir)
    full, trials = [["Method", *header]], [["Trial", "Validation accuracy", *header]]
    for name in ROWS:
        full.append([name, *(_figures(runs[name]) if name in runs else [cells.NOT_RUN, "", ""])])
    for name in TRIALS:
        trials.append([name, cells.NOT_RUN, "", "", ""])
        if results := cells.finished(*_trial(workdir, name)):
            (run,) = results["runs"]
            trials[-1][1:] = cells.format_validation(run), *_figures(run)
    return {"hundred": markdown_grid(full), "hundred_trials": markdown_grid(trials)}


def picture(workdir: Path) -> bytes:
    """A PNG of each full run's `curves`."""

    def draw(figure: plotting.Figure) -> str:
        panels = figure.subplots(1, 2, sharey=True)
        for index, (name, run) in enumerate(_full_runs(workdir).items()):
            for axes, curve in zip(panels, curves(run), strict=True):
                style = plotting.line_style(index, marked=False)
                axes.plot(np.arange(1, len(curve) + 1), curve, label=name, **style)
        for axes, title in zip(panels, ("The newest task", "All tasks so far"), strict=True):
            axes.set(title=title, xlabel="Tasks learned")
        panels[0].set_ylabel("Test accuracy, %")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
        return ""

    return plotting.render("hundred_tasks", draw).png
