"""Figures of what happens within tasks. Each function draws on a figure, and gives its caption."""

import functools
from collections.abc import Sequence

import numpy as np

from bcl_jax.report.comparisons import Entry
from bcl_jax.report.plotting import Axes, Figure, Panel, count_tasks, legend, line_style
from bcl_jax.store.curves import Curve

TERMS = {
    "H": "H",
    "H_cost": "cost",
    "H_forgetting": "forgetting",
    "H_generalization": "generalization",
}
NORMS = {
    "delta_x_norm": "‖Δx‖",
    "delta_x_gradient_norm": "‖∂H/∂x‖",
    "params_gradient_norm": "‖∂H/∂θ‖",
}
MANY_TASKS = 20
"""Beyond this, a column is too narrow for what happens within a task, or for a line per task."""


def curves_of(entry: Entry) -> list[Curve]:
    return [curve for run in entry.runs if (curve := run.curve)]


def game_curves(entry: Entry) -> list[Curve]:
    """The entry's curves that hold H, its terms and the norms."""
    return [c for c in curves_of(entry) if (TERMS | NORMS).keys() <= c.diagnostics.keys()]


def switch_curves(entry: Entry) -> list[Curve]:
    """The entry's curves that cover each of several tasks."""
    tasks = len(entry.runs[0].metrics)
    return [c for c in curves_of(entry) if len(set(c.task)) == tasks and len(entry.tasks) > 1]


def _progress(curve: Curve) -> np.ndarray:
    """The tasks learned at each point, with the current one's share."""
    lengths = np.zeros(curve.task.max() + 1)
    np.maximum.at(lengths, curve.task, curve.step)
    return curve.task - 1 + curve.step / lengths[curve.task]


def _mean_line(
    curves: Sequence[Curve], values: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the curves' values by tasks learned. With many tasks, each has one point."""
    first, x = curves[0], _progress(curves[0])
    # Class orders change a task's length, so the seeds' points differ.
    aligned = [np.interp(x, _progress(c), own) for c, own in zip(curves, values, strict=True)]
    means = np.mean(aligned, axis=0)
    if first.task.max() <= MANY_TASKS:
        return x, means
    tasks, places = np.unique(first.task, return_inverse=True)
    batches = np.diff(first.total_step, prepend=0)
    return tasks, np.bincount(places, batches * means) / np.bincount(places, batches)


def _around_switches(curve: Curve, entry: Entry, steps: np.ndarray) -> np.ndarray:
    """`[3, points]`: batches since a switch, and the mean scores on the old tasks and the new."""
    switches = []
    for new in entry.tasks[1:]:
        before, after = (np.flatnonzero(curve.task == task) for task in (new, new + 1))
        last_two = before[[max(len(before) - 2, 0), -1]]
        points = [*last_two, *after[np.isin(curve.step[after], steps)], after[-1]]
        since = curve.total_step[points] - curve.total_step[before[-1]]
        scores = entry.unit * curve.scores[points]
        old = scores[:, entry.tasks[entry.tasks < new]].mean(axis=1)
        switches.append([since, old, scores[:, new]])
    return np.mean(switches, axis=0)


def switches(panel: Panel, figure: Figure) -> str:
    figure.set_figheight(3)
    (old, new), lines = figure.subplots(2, sharex=True), []
    for entry in panel.entries:
        curves = switch_curves(entry)
        steps = [c.step[c.task == task][:-1] for c in curves for task in set(c.task)]
        common = functools.reduce(np.intersect1d, steps)
        x, *scores = np.stack([_around_switches(c, entry, common) for c in curves], 1)
        panel.band(old, entry, x.mean(axis=0), scores[0])
        lines.append(panel.band(new, entry, x.mean(axis=0), scores[1]))
    for axes, name in (old, "Earlier tasks"), (new, "New task"):
        axes.axvline(0, color="0.7", linewidth=0.6, zorder=0)
        axes.set_ylabel(f"{name},\n{panel.score}")
    new.set_xscale("symlog", linthresh=1, linscale=0.5)
    new.xaxis.set_major_formatter("{x:g}")
    new.set_xlabel("Batches since the switch")
    panel.legend(figure, lines, "Bands")
    text = f"the {panel.score} on a sample of the {curves[0].split} data around a switch of tasks"
    return panel.caption(f"{text}, averaged over all switches.", "Bands")


def _timeline(axes: Axes, curve: Curve) -> None:
    tasks = curve.task.max()
    axes.set(xlabel="Tasks learned" if tasks > 1 else "Share of training", xlim=(0, tasks))
    count_tasks(axes.xaxis)


def _log_scale_if_wide(axes: Axes, label: str) -> None:
    values = np.concatenate([line.get_ydata() for line in axes.lines])
    if (shown := values[values > 0]).size and shown.max() > 100 * shown.min():
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    axes.set_ylabel(label)


def _task_lines(axes: Axes, x: np.ndarray, rows: Sequence[np.ndarray], tasks: np.ndarray) -> None:
    """Draws one line per task, told apart by a colour bar."""
    from matplotlib.collections import LineCollection
    from matplotlib.colors import ListedColormap

    lines = LineCollection([np.c_[x, row] for row in rows], array=tasks, linewidth=1.1)
    axes.add_collection(lines)
    axes.autoscale()
    lines.set_clim(tasks[0] - 0.5, tasks[-1] + 0.5)
    # The last of viridis is too pale for a line on white.
    lines.set_cmap(ListedColormap(lines.get_cmap()(np.linspace(0, 0.85, np.ptp(tasks) + 1))))
    axes.figure.colorbar(lines, ax=axes, label="Task tested", ticks=tasks[:: -(-len(tasks) // 5)])


def training(panel: Panel, figure: Figure) -> str:
    figure.set_figheight(3)
    curves = curves_of(entry := panel.entries[0])
    loss, score = figure.subplots(2, sharex=True, height_ratios=[2, 3])
    x, losses = _mean_line(curves, [c.diagnostics["loss"] for c in curves])
    loss.plot(x, losses, color="black")
    _log_scale_if_wide(loss, "Loss")
    by_task = ([entry.unit * c.scores[:, task] for c in curves] for task in entry.tasks)
    rows = [_mean_line(curves, scores)[1] for scores in by_task]
    if len(rows) <= MANY_TASKS:
        _task_lines(score, x, rows, entry.tasks + 1)
        score.set_ylabel(panel.score.capitalize())
    else:
        mesh = score.pcolormesh(x, entry.tasks + 1, rows, rasterized=True)
        figure.colorbar(mesh, ax=score, label=panel.score.capitalize())
        score.set_ylabel("Task tested")
    _timeline(score, curves[0])
    split = curves[0].split
    return panel.caption(
        f"the loss, and the {panel.score} on a sample of each task's {split} data."
    )


def game(panel: Panel, figure: Figure) -> str:
    figure.set_figheight(3)
    curves, (terms, norms) = game_curves(panel.entries[0]), figure.subplots(2, sharex=True)
    for index, name in enumerate(TERMS | NORMS):
        x, y = _mean_line(curves, [c.diagnostics[name] for c in curves])
        axes = terms if name in TERMS else norms
        axes.plot(x, np.abs(y), linewidth=0.9, **line_style(index, marked=False))
    _log_scale_if_wide(terms, "Sizes of H's terms")
    _log_scale_if_wide(norms, "Norms")
    _timeline(norms, curves[0])
    legend(figure, [*terms.lines, *norms.lines], list((TERMS | NORMS).values()))
    text = "H and its terms after player 1's move on a batch, and the norms of Δx and H's gradients"
    return panel.caption(f"{text}.", scored=False)


def perturbed(panel: Panel, figure: Figure) -> str:
    figure.set_figheight(1.7)
    clean, moved = (
        x if x.shape[3:] == (3,) else x.reshape(*x.shape[:3], -1).mean(axis=3)
        for x in panel.entries[0].runs[0].images or ()
    )
    low, span, reach = clean.min(), np.ptp(clean) or 1, np.abs(moved - clean).max()
    strips = {
        "Clean": (clean - low) / span,
        "Perturbed": (moved - low) / span,
        "Δx": 0.5 + (moved - clean) / (2 * reach or 1),
    }
    for axes, (name, strip) in zip(figure.subplots(3), strips.items(), strict=True):
        colors = "RdBu_r" if name == "Δx" else "gray"
        axes.imshow(np.hstack(strip).clip(0, 1), colors, vmin=0, vmax=1, interpolation="nearest")
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=7)
    axes.set_xlabel(f"Full colour is ±{reach / span:.2g} of the inputs' range", fontsize=7)
    text = "player 1's move at the end of one run, on new examples (left) and stored ones (right)."
    return f"{panel.title}: {text}"
