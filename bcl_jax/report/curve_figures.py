"""Figures of what happens within tasks."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from bcl_jax.report.comparisons import Entry
from bcl_jax.report.markup import Picture
from bcl_jax.report.panels import Panel
from bcl_jax.report.plotting import (
    Axes,
    Figure,
    band,
    count_tasks,
    legend,
    style,
    task_lines,
    wrapped,
)
from bcl_jax.store.curves import Curve, read_images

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


def plays(curve: Curve) -> bool:
    """Whether it holds the game's figures."""
    return (TERMS | NORMS).keys() <= curve.diagnostics.keys()


def _curves(entry: Entry) -> list[Curve]:
    return [curve for run in entry.runs if (curve := run.curve)]


def _progress(curve: Curve) -> np.ndarray:
    """The tasks learned at each point, with the current one's share."""
    lengths = np.zeros(curve.task.max() + 1)
    np.maximum.at(lengths, curve.task, curve.step)
    return curve.task - 1 + curve.step / lengths[curve.task]


def _aligned(curves: Sequence[Curve], values: Callable[[Curve], np.ndarray]) -> np.ndarray:
    """`[seeds, points]` at the first curve's points, since class orders change a task's length."""
    return np.array([np.interp(_progress(curves[0]), _progress(c), values(c)) for c in curves])


def _mean_line(
    curves: Sequence[Curve], values: Callable[[Curve], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean over seeds by tasks learned. With many tasks, it has one point for each."""
    first, means = curves[0], _aligned(curves, values).mean(axis=0)
    if first.task.max() <= MANY_TASKS:
        return _progress(first), means
    tasks, places = np.unique(first.task, return_inverse=True)
    batches = np.diff(first.total_step, prepend=0)
    return tasks, np.bincount(places, batches * means) / np.bincount(places, batches)


def _around_switches(curve: Curve, entry: Entry, steps: np.ndarray) -> np.ndarray:
    """`[3, points]`: batches since a switch, and the mean scores on the old tasks and the new."""
    switches = []
    for new in entry.tasks[1:]:
        before, after = (np.flatnonzero(curve.task == task) for task in (new, new + 1))
        points = [
            *before[[max(len(before) - 2, 0), -1]],
            *after[np.isin(curve.step[after], steps)],
            after[-1],
        ]
        scores = entry.unit * curve.scores[points]
        old = scores[:, entry.tasks[entry.tasks < new]].mean(axis=1)
        switches.append(
            [curve.total_step[points] - curve.total_step[before[-1]], old, scores[:, new]]
        )
    return np.mean(switches, axis=0)


def switches(panel: Panel) -> Picture | None:
    def whole(entry: Entry) -> list[Curve]:
        return [c for c in _curves(entry) if len(set(c.task)) == len(entry.runs[0].metrics)]

    entries = [entry for entry in panel.entries if len(entry.tasks) > 1 and whole(entry)]
    panel = panel.only(entries)

    def draw(figure: Figure) -> None:
        (old, new), lines = figure.subplots(2, sharex=True), []
        for entry in entries:
            own = [c.step[c.task == task][:-1] for c in whole(entry) for task in set(c.task)]
            common = functools.reduce(np.intersect1d, own)
            x, *scores = np.stack([_around_switches(c, entry, common) for c in whole(entry)], 1)
            look = panel.style(entry, x.shape[1])
            band(old, x.mean(axis=0), scores[0], panel.errors, **look)
            lines.append(band(new, x.mean(axis=0), scores[1], panel.errors, **look))
        for axes, name in (old, "Earlier tasks"), (new, "New task"):
            axes.axvline(0, color="0.7", linewidth=0.6, zorder=0)
            axes.set_ylabel(f"{name},\n{panel.score}")
        new.set_xscale("symlog", linthresh=1, linscale=0.5)
        new.xaxis.set_major_formatter("{x:g}")
        new.set_xlabel("Batches since the switch")
        panel.legend(figure, lines, "Bands")

    if not entries:
        return None
    text = (
        f"the {panel.score} on a sample of the {entries[0].curve_data} data around a switch of "
        "tasks, averaged over all switches."
    )
    return panel.figure("switches", panel.caption(text), draw, 3.0)


def _timeline(axes: Axes, curves: Sequence[Curve]) -> None:
    tasks = curves[0].task.max()
    axes.set(xlabel="Tasks learned" if tasks > 1 else "Share of training", xlim=(0, tasks))
    count_tasks(axes.xaxis)


def _logarithmic(axes: Axes, label: str) -> None:
    values = np.concatenate([line.get_ydata() for line in axes.lines])
    if (shown := values[values > 0]).size and shown.max() > 100 * shown.min():
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    axes.set_ylabel(label)


def training(panel: Panel, entry: Entry) -> Picture | None:
    curves, panel = _curves(entry), panel.alone(entry)

    def draw(figure: Figure) -> None:
        loss, score = figure.subplots(2, sharex=True, height_ratios=[2, 3])
        loss.plot(*_mean_line(curves, lambda c: c.diagnostics["loss"]), color="black")
        _logarithmic(loss, "Loss")
        lines = [_mean_line(curves, lambda c: c.scores[:, task]) for task in entry.tasks]  # noqa: B023
        x, rows, name = lines[0][0], [entry.unit * y for _, y in lines], panel.score.capitalize()
        if len(rows) <= MANY_TASKS:
            task_lines(score, x, rows, entry.tasks + 1)
            score.set_ylabel(name)
        else:
            mesh = score.pcolormesh(x, entry.tasks + 1, rows, rasterized=True)
            figure.colorbar(mesh, ax=score, label=name)
            score.set_ylabel("Task tested")
        _timeline(score, curves)

    text = f"the loss, and the {panel.score} on a sample of each task's {entry.curve_data} data."
    return panel.figure("training", panel.caption(text, None), draw, 3.0) if curves else None


def game(panel: Panel, entry: Entry) -> Picture | None:
    curves, panel = [c for c in _curves(entry) if plays(c)], panel.alone(entry)

    def draw(figure: Figure) -> None:
        (terms, norms), lines = figure.subplots(2, sharex=True), []
        for index, name in enumerate(TERMS | NORMS):
            x, y = _mean_line(curves, lambda c: c.diagnostics[name])  # noqa: B023
            axes = terms if name in TERMS else norms
            lines += axes.plot(x, np.abs(y), **style(index) | {"marker": "", "linewidth": 0.9})
        _logarithmic(terms, "Sizes of H's terms")
        _logarithmic(norms, "Norms")
        _timeline(norms, curves)
        legend(figure, lines, list((TERMS | NORMS).values()))

    text = (
        "H and its terms after player 1's move on a batch, and the norms of Δx and H's gradients."
    )
    caption = panel.caption(text, None, scored=False)
    return panel.figure("game", caption, draw, 3.0) if curves else None


def perturbed(panel: Panel, entry: Entry) -> Picture | None:
    run, panel = entry.runs[0], panel.alone(entry)
    images = read_images(run.workdir.path, run.record["overrides"])
    if images is None:
        return None
    clean, moved = (
        x if x.shape[3:] == (3,) else x.reshape(*x.shape[:3], -1).mean(axis=3) for x in images
    )
    low, span, reach = clean.min(), np.ptp(clean) or 1, np.abs(moved - clean).max()
    strips = {
        "Clean": (clean - low) / span,
        "Perturbed": (moved - low) / span,
        "Δx": 0.5 + (moved - clean) / (2 * reach or 1),
    }

    def draw(figure: Figure) -> None:
        for axes, (name, strip) in zip(figure.subplots(3), strips.items(), strict=True):
            colors = "RdBu_r" if name == "Δx" else "gray"
            axes.imshow(
                np.hstack(strip).clip(0, 1), colors, vmin=0, vmax=1, interpolation="nearest"
            )
            axes.set(xticks=[], yticks=[], frame_on=False)
            axes.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=7)
        axes.set_xlabel(
            wrapped(f"Full colour is ±{reach / span:.2g} of the inputs' range", 50), fontsize=7
        )

    text = "player 1's move at the end of one run, on new examples (left) and stored ones (right)."
    return panel.figure("perturbed", f"{panel.title}: {text}", draw, 1.7)
