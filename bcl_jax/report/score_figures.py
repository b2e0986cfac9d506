"""Figures of the scores at the ends of tasks. Each draws on a figure, and gives its caption."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from rich.cells import cell_len

from bcl_jax.report import names
from bcl_jax.report.markup import one_line
from bcl_jax.report.measures import mean_and_error
from bcl_jax.report.plotting import Axes, Figure, Panel, count_tasks, wrapped
from bcl_jax.store.arrays import Confusion
from bcl_jax.store.results import grouped

MAX_CELLS = 100
"""About the most cells along a side of a confusion matrix. Beyond it, classes share cells."""
MAX_NAMED = 20
"""The most classes that are named, and the most tasks whose boundaries are drawn."""


def over_tasks(panel: Panel, figure: Figure) -> str:
    axes, lines = figure.subplots(), []
    for entry in panel.entries:
        # A merged stream has one row, which follows all tasks.
        total = len(entry.runs[0].metrics)
        learned = np.arange(total)[total - entry.scores.shape[1] :]
        rows = learned >= entry.tasks[0]
        seen = entry.tasks[None] <= learned[rows, None]
        means = entry.scores[:, rows].mean(axis=2, where=seen[None])
        lines.append(panel.band(axes, entry, learned[rows] + 1, means))
    axes.set(xlabel="Tasks learned", ylabel=f"Average {panel.score}")
    count_tasks(axes.xaxis)
    panel.legend(figure, lines, "Bands")
    text = f"the test {panel.score}, averaged over the tasks learned so far."
    return panel.caption(text, "Bands")


def matrices(panel: Panel, figure: Figure) -> str:
    columns = min(len(panel.entries), 2 if len(panel.entries) < 5 else 3)
    rows = -(-len(panel.entries) // columns)
    figure.set_figheight(0.6 + rows * (2.0 / columns + 0.3))
    means = [entry.scores.mean(axis=0) for entry in panel.entries]
    top = 100 if panel.comparison.metric == "accuracy" else max(map(np.nanmax, means))
    grid = [figure.add_subplot(rows, columns, place + 1) for place in range(len(means))]
    for axes, entry, mean in zip(grid, panel.entries, means, strict=True):
        total = len(entry.runs[0].metrics)
        full = np.full((total, total), np.nan)
        full[total - len(mean) :, entry.tasks] = mean
        edges = 0.5, total + 0.5, total + 0.5, 0.5
        image = axes.imshow(full, vmin=0, vmax=top, extent=edges, interpolation="nearest")
        if len(means) > 1:
            axes.set_title(wrapped(entry.label, 13 if columns > 2 else 22, 4), fontsize=7)
        for axis in axes.xaxis, axes.yaxis:
            count_tasks(axis, 5 if total <= 5 else 6 // columns)
        for (t, j), value in np.ma.ndenumerate(np.ma.masked_invalid(full)):
            if total * columns <= 10:
                text = f"{value:.0f}" if top == 100 else f"{value:.2g}"
                color = "white" if value < 0.55 * top else "black"
                axes.text(j + 1, t + 1, text, color=color, ha="center", va="center", fontsize=6)
    figure.supxlabel("Task tested", fontsize=8)
    figure.supylabel("After learning task", fontsize=8)
    figure.colorbar(image, ax=grid, label=f"Test {panel.score}", aspect=20 * rows, shrink=0.9)
    return panel.caption(f"the test {panel.score} on each task after learning each.")


def forgetting(panel: Panel, figure: Figure) -> str:
    axes, marks, errors = figure.subplots(), [], panel.look.errors
    for entry in panel.entries:
        x, dx = mean_and_error(entry.scores.diagonal(0, 1, 2).mean(axis=1), errors)
        y, dy = mean_and_error(entry.values("forgetting"), errors)
        style = panel.style(entry) | {"linestyle": "", "markersize": 5}
        marks.append(axes.errorbar(x, y, np.nan_to_num(dy), np.nan_to_num(dx), **style)[0])
    unit = " (points)" if panel.comparison.metric == "accuracy" else ""
    axes.set(xlabel=f"New-task {panel.score}", ylabel=f"Forgetting{unit}")
    panel.legend(figure, marks, "Bars")
    text = f"forgetting against the test {panel.score} on each task just after learning it."
    return panel.caption(text, "Bars")


def across(panel: Panel, figure: Figure) -> str:
    """The final score against `panel.across`: on validation data, if there is any."""
    key, name = panel.across, names.setting_name(panel.across)
    runs = [run for entry in panel.entries for run in entry.runs]
    split = names.curve_split(run.record for run in runs)

    def final(record: Any) -> float:
        # Errors on validation data are stored negated.
        return record["final"] if split == "test" else abs(record["validation"])

    axes, lines = figure.subplots(), []
    for entry in panel.entries:
        ordered = sorted(entry.runs, key=lambda run: run.settings[key])
        points = grouped(ordered, lambda run: run.settings[key])
        values = [[entry.unit * final(run.record) for run in point] for point in points]
        mean, error = np.array([mean_and_error(own, panel.look.errors) for own in values]).T
        x = [point[0].settings[key] for point in points]
        lines.append(axes.errorbar(x, mean, np.nan_to_num(error), **panel.style(entry))[0])
    ticks = sorted({run.settings[key] for run in runs})
    if ticks[0] > 0 and ticks[-1] >= 10 * ticks[0]:
        axes.set_xscale("log")
    ticks = ticks[:: -(-len(ticks) // 6)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set(xlabel=name.capitalize(), ylabel=f"Final {split} {panel.score}")
    panel.legend(figure, lines, "Bars")

    first = runs[0].settings["validation.first_tasks"]
    when = f"after the first {first} tasks" if first else "after the last task"
    text = f"the {split} {panel.score} {when}, against the {name}."
    if lost := {r.settings[key] for e in panel.entries for r in e.all_runs if r not in e.runs}:
        text += f" Runs that diverged at {', '.join(f'{x:g}' for x in sorted(lost))} are left out."
    if any(run.workdir.unfinished for run in runs):
        text += " The sweep is unfinished."
    return panel.caption(text, "Bars")


class ConfusionMatrix(NamedTuple):
    """A confusion matrix as it is drawn. Classes count from 0 in the order of their arrival.

    Attributes:
        shares: `[true, predicted]` cells, in percent of a row's examples, or NaN if it has none.
        edges: the first class of each cell, and the number of classes.
        starts: the same for each task.
        predicted, true: each task's percentage of all predictions, and of all examples.
        labels: those of the classes, if all runs have them in the same order.
    """

    shares: np.ndarray
    edges: np.ndarray
    starts: np.ndarray
    predicted: np.ndarray
    true: np.ndarray
    labels: list[str] | None


def _cell_edges(starts: np.ndarray) -> np.ndarray:
    """No cell crosses a boundary between tasks, unless there are more tasks than cells."""
    step = -(-starts[-1] // MAX_CELLS)
    tasks = itertools.pairwise(starts[[0, -1]] if len(starts) - 1 > MAX_CELLS else starts)
    parts = [np.linspace(start, end, -((start - end) // step) + 1) for start, end in tasks]
    return np.unique(np.concatenate(parts).round().astype(int))


def confusion_matrix(runs: Sequence[Confusion]) -> ConfusionMatrix:
    """The sum of runs whose tasks have the same sizes. Their class orders may differ."""
    orders = [np.argsort(run.tasks, kind="stable") for run in runs]
    places = list(zip(runs, map(np.argsort, orders), strict=True))
    true = np.concatenate([place[run.true] for run, place in places])
    predicted = np.concatenate([place[run.predicted] for run, place in places])
    counts = np.concatenate([run.counts for run in runs])
    starts = np.cumsum([0, *np.unique(runs[0].tasks, return_counts=True)[1]])
    edges = _cell_edges(starts)
    cells = np.histogram2d(true, predicted, edges, weights=counts)[0]
    totals = cells.sum(axis=1, keepdims=True)
    shares = 100 * cells / np.where(totals > 0, totals, np.nan)
    percents = 100 * counts / counts.sum()
    predicted, true = (np.histogram(own, starts, weights=percents)[0] for own in (predicted, true))
    labels = [run.labels[order].tolist() for run, order in zip(runs, orders, strict=True)]
    same = all(own == labels[0] for own in labels)
    return ConfusionMatrix(shares, edges, starts, predicted, true, labels[0] if same else None)


def _name_classes(axes: Axes, labels: Sequence[str] | None) -> None:
    if labels is None or len(labels) > MAX_NAMED:
        count_tasks(axes.xaxis)
        count_tasks(axes.yaxis)
        return
    labels = [own if len(own) <= 12 else f"{own[:6]}…{own[-5:]}" for own in map(one_line, labels)]
    upright = max(map(cell_len, labels)) * len(labels) <= 40
    axes.set_xticks(range(1, len(labels) + 1), labels, rotation=0 if upright else 90)
    axes.set_yticks(range(1, len(labels) + 1), labels)
    axes.tick_params(length=0, labelsize=7 if len(labels) <= 12 else 6)


def _task_shares(top: Axes, matrix: ConfusionMatrix) -> None:
    starts = matrix.starts + 0.5
    gap = 0.5 if len(starts) - 1 <= MAX_NAMED else 0
    look = {"align": "edge", "color": "#6BAED6", "edgecolor": "white", "linewidth": gap}
    bars = top.bar(starts[:-1], matrix.predicted, np.diff(starts), **look)
    line = top.stairs(matrix.true, starts, baseline=None, color="black", linestyle="--")
    top.set(xlim=starts[[0, -1]], xticks=[], ylabel="Per task\n(%)")
    place = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0, "ncols": 2}
    top.legend([bars, line], ["predictions", "test examples"], **place)


def confusion(panel: Panel, figure: Figure) -> str:
    from matplotlib.colors import PowerNorm

    found = [(run, run.confusion) for run in panel.entries[0].runs if run.confusion]
    alike = dict(grouped(found, lambda pair: tuple(np.sort(pair[1].tasks)))[0])
    matrix = confusion_matrix(list(alike.values()))
    edges, tasks = matrix.edges + 0.5, len(matrix.starts) - 1
    text = "the final predictions on the test data, with each row normalised and colours on a "
    text += "square-root scale."

    # Where all tasks share their classes, there is no task to favour.
    rows, heights = [["matrix", "colors"]], [4]
    if tasks > 1:
        rows, heights = [["shares", "."], *rows], [1, *heights]
    figure.set_figheight(3.4 if tasks > 1 else 2.7)
    grid = figure.subplot_mosaic(rows, height_ratios=heights, width_ratios=[22, 1])
    axes, bar = grid["matrix"], grid["colors"]
    norm = PowerNorm(0.5, 0, 100)  # Mistakes spread over many cells, which a linear scale hides.
    mesh = axes.pcolormesh(edges, edges, matrix.shares, cmap="Blues", norm=norm, rasterized=True)
    figure.colorbar(mesh, bar, ticks=[0, 5, 25, 50, 100], label="Share of the true class (%)")
    axes.set(xlim=edges[[0, -1]], ylim=edges[[-1, 0]], ylabel="True class")
    axes.set_xlabel("Predicted class, in order of arrival" if tasks > 1 else "Predicted class")
    axes.spines[:].set_visible(True)
    _name_classes(axes, matrix.labels)
    if (widest := np.diff(matrix.edges).max()) > 1:
        text += f" A cell joins up to {widest} classes."
    if 1 < tasks <= MAX_NAMED:
        for line in axes.vlines, axes.hlines:
            line(matrix.starts[1:-1] + 0.5, edges[0], edges[-1], color="0.35", linewidth=0.4)
        text += " Lines separate the tasks."
    if matrix.labels is None:
        text += " Each seed has its own class order."
    if tasks > 1:
        _task_shares(grid["shares"], matrix)
        text += " Bars show how many predictions fall on each task's classes."
    entry = dataclasses.replace(panel.entries[0], all_runs=list(alike))
    return panel._replace(entries=[entry]).caption(text, scored=False)
