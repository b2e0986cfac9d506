"""The final confusion matrix, with the classes in the order of their arrival."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len

from bcl_jax.report.comparisons import Entry
from bcl_jax.report.markup import Picture, one_line
from bcl_jax.report.panels import Panel
from bcl_jax.report.plotting import Axes, Figure, count_tasks
from bcl_jax.store.confusion import Confusion, read_confusion

MAX_CELLS = 100
"""About the most cells along a side. Beyond it, neighbouring classes share one."""
MAX_NAMED = 20
"""The most classes that are named, and the most tasks whose boundaries are drawn."""


class Matrix(NamedTuple):
    """What is drawn. Classes are counted from 0 in the order of their arrival.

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


def _edges(starts: np.ndarray) -> np.ndarray:
    """No cell crosses a boundary between tasks, unless there are more tasks than cells."""
    step = -(-starts[-1] // MAX_CELLS)
    if len(starts) - 1 > MAX_CELLS:
        return np.append(np.arange(0, starts[-1], step), starts[-1])
    tasks = itertools.pairwise(starts)
    parts = [np.linspace(start, end, -((start - end) // step) + 1) for start, end in tasks]
    return np.unique(np.concatenate(parts).round().astype(int))


def matrix_of(runs: Sequence[Confusion]) -> Matrix:
    """The sum of runs whose tasks have the same sizes. Their class orders may differ."""
    orders = [np.argsort(run.tasks, kind="stable") for run in runs]
    places = list(zip(runs, map(np.argsort, orders), strict=True))
    true = np.concatenate([place[run.true] for run, place in places])
    predicted = np.concatenate([place[run.predicted] for run, place in places])
    counts = np.concatenate([run.counts for run in runs])
    starts = np.cumsum([0, *np.unique(runs[0].tasks, return_counts=True)[1]])
    edges = _edges(starts)

    def bins(bounds: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return np.searchsorted(bounds, classes, side="right") - 1

    cells = np.zeros((len(edges) - 1, len(edges) - 1))
    np.add.at(cells, (bins(edges, true), bins(edges, predicted)), counts)
    totals = cells.sum(axis=1, keepdims=True)
    shares = 100 * cells / np.where(totals > 0, totals, np.nan)
    by_task = (
        100 * np.bincount(bins(starts, classes), counts, len(starts) - 1) / counts.sum()
        for classes in (predicted, true)
    )
    labels = [run.labels[order].tolist() for run, order in zip(runs, orders, strict=True)]
    same = all(own == labels[0] for own in labels)
    return Matrix(shares, edges, starts, next(by_task), next(by_task), labels[0] if same else None)


def _ticks(axes: Axes, matrix: Matrix) -> None:
    classes = matrix.starts[-1]
    if matrix.labels is None or classes > MAX_NAMED:
        for axis in axes.xaxis, axes.yaxis:
            count_tasks(axis)
        return
    labels = [one_line(label) for label in matrix.labels]
    labels = [label if len(label) <= 12 else f"{label[:6]}…{label[-5:]}" for label in labels]
    upright = max(map(cell_len, labels)) * classes <= 40
    axes.set_xticks(np.arange(classes) + 1, labels, rotation=0 if upright else 90)
    axes.set_yticks(np.arange(classes) + 1, labels)
    axes.tick_params(length=0, labelsize=7 if classes <= 12 else 6)


def _draw(matrix: Matrix, figure: Figure) -> None:
    from matplotlib.colors import PowerNorm

    # Where all tasks share their classes, there is no task to favour.
    rows, heights = [["matrix", "colors"]], [4]
    if len(matrix.starts) > 2:
        rows, heights = [["shares", "."], *rows], [1, *heights]
    grid = figure.subplot_mosaic(rows, height_ratios=heights, width_ratios=[22, 1])
    axes, bar = grid["matrix"], grid["colors"]
    edges, starts = matrix.edges + 0.5, matrix.starts + 0.5
    # Mistakes spread over many cells, where a linear scale would hide them.
    norm = PowerNorm(0.5, 0, 100)
    mesh = axes.pcolormesh(edges, edges, matrix.shares, cmap="Blues", norm=norm, rasterized=True)
    figure.colorbar(mesh, bar, ticks=[0, 5, 25, 50, 100], label="Share of the true class (%)")
    for start in starts[1:-1] if len(starts) - 1 <= MAX_NAMED else ():
        for line in axes.axhline, axes.axvline:
            line(start, color="0.35", linewidth=0.4)
    axes.set(xlim=edges[[0, -1]], ylim=edges[[-1, 0]], ylabel="True class")
    axes.set_xlabel("Predicted class, in order of arrival" if len(rows) > 1 else "Predicted class")
    axes.spines[:].set_visible(True)
    _ticks(axes, matrix)
    if "shares" in grid:
        _draw_shares(grid["shares"], matrix)


def _draw_shares(top: Axes, matrix: Matrix) -> None:
    starts = matrix.starts + 0.5
    gap = 0.5 if len(starts) - 1 <= MAX_NAMED else 0
    look = {"align": "edge", "color": "#6BAED6", "edgecolor": "white", "linewidth": gap}
    bars = top.bar(starts[:-1], matrix.predicted, np.diff(starts), **look)
    line = top.stairs(matrix.true, starts, baseline=None, color="black", linestyle="--")
    top.set(xlim=starts[[0, -1]], xticks=[], ylabel="Per task\n(%)")
    place = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0, "ncols": 2}
    top.legend([bars, line], ["predictions", "test examples"], **place)


def confusion(panel: Panel, entry: Entry) -> Picture | None:
    """If any of the entry's runs has kept its confusion matrix."""
    found = {
        r: read_confusion(r.workdir.path, r.record["overrides"], r.record["seed"])
        for r in entry.runs
    }
    held = {run: own for run, own in found.items() if own and own.counts.size}
    if not held:
        return None
    sizes = np.sort(next(iter(held.values())).tasks)
    held = {run: own for run, own in held.items() if np.array_equal(np.sort(own.tasks), sizes)}
    matrix = matrix_of(list(held.values()))
    panel = panel.alone(dataclasses.replace(entry, all_runs=list(held)))
    widest, tasks = np.diff(matrix.edges).max(), len(matrix.starts) - 1
    text = (
        "the final predictions on the test data, with each row normalised and colours on a "
        "square-root scale."
    )
    if widest > 1:
        text += f" A cell joins up to {widest} classes."
    if 1 < tasks <= MAX_NAMED:
        text += " Lines separate the tasks."
    if matrix.labels is None:
        text += " Each seed has its own class order."
    if tasks > 1:
        text += " Bars show how many predictions fall on each task's classes."
    draw, height = functools.partial(_draw, matrix), 3.4 if tasks > 1 else 2.7
    return panel.figure("confusion", panel.caption(text, None, scored=False), draw, height)
