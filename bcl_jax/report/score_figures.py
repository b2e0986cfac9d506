"""Figures of the scores at the ends of tasks."""

from typing import Any

import numpy as np

from bcl_jax.report import names
from bcl_jax.report.error_bars import mean_and_error
from bcl_jax.report.markup import Picture
from bcl_jax.report.panels import Panel
from bcl_jax.report.plotting import Figure, band, count_tasks, wrapped
from bcl_jax.report.rounding import rounded
from bcl_jax.store.results import grouped


def over_tasks(panel: Panel) -> Picture:
    def draw(figure: Figure) -> None:
        axes, lines = figure.subplots(), []
        for entry in panel.entries:
            # A merged stream has one row, which follows all tasks.
            total = len(entry.runs[0].metrics)
            learned = np.arange(total)[total - entry.scores.shape[1] :]
            rows = learned >= entry.tasks[0]
            seen = entry.tasks[None] <= learned[rows, None]
            means = entry.scores[:, rows].mean(axis=2, where=seen[None])
            look = panel.style(entry, total)
            lines.append(band(axes, learned[rows] + 1, means, panel.errors, **look))
        axes.set(xlabel="Tasks learned", ylabel=f"Average {panel.score}")
        count_tasks(axes.xaxis)
        panel.legend(figure, lines, "Bands")

    return panel.figure(
        "tasks",
        panel.caption(f"the test {panel.score}, averaged over the tasks learned so far."),
        draw,
    )


def matrices(panel: Panel) -> Picture:
    columns = min(len(panel.entries), 2 if len(panel.entries) < 5 else 3)
    rows = -(-len(panel.entries) // columns)

    def draw(figure: Figure) -> None:
        means = [entry.scores.mean(axis=0) for entry in panel.entries]
        top = 100 if panel.comparison.metric == "accuracy" else max(mean.max() for mean in means)
        grid = figure.subplots(rows, columns, squeeze=False).ravel()
        for axes, entry, mean in zip(grid, panel.entries, means, strict=False):
            total = len(entry.runs[0].metrics)
            full = np.full((total, total), np.nan)
            full[total - len(mean) :, entry.tasks] = mean
            edges = 0.5, total + 0.5, total + 0.5, 0.5
            image = axes.imshow(full, vmin=0, vmax=top, extent=edges, interpolation="nearest")
            if len(means) > 1:
                axes.set_title(wrapped(entry.label, 13 if columns > 2 else 22, 4), fontsize=7)
            for axis in axes.xaxis, axes.yaxis:
                if total <= 5 or columns > 2:
                    axis.set_ticks(range(1, total + 1) if total <= 5 else [1, total])
                else:
                    count_tasks(axis, 6 // columns)
            for (t, j), value in np.ndenumerate(full if total * columns <= 10 else ()):
                if np.isnan(value):
                    continue
                text = rounded(value, places=0) if top == 100 else f"{value:.2g}"
                color = "white" if value < 0.55 * top else "black"
                axes.text(j + 1, t + 1, text, color=color, ha="center", va="center", fontsize=6)
        for axes in grid[len(means) :]:
            axes.set_axis_off()
        figure.supxlabel("Task tested", fontsize=8)
        figure.supylabel("After learning task", fontsize=8)
        figure.colorbar(image, ax=grid, label=f"Test {panel.score}", aspect=20 * rows, shrink=0.9)

    panel = panel.alone(panel.entries[0]) if len(panel.entries) == 1 else panel
    caption = panel.caption(f"the test {panel.score} on each task after learning each.", None)
    return panel.figure("matrix", caption, draw, 0.6 + rows * (2.0 / columns + 0.3))


def trade_off(panel: Panel) -> Picture | None:
    """Forgetting against the score on each task as it ends."""
    panel = panel.only([entry for entry in panel.entries if entry.values("forgetting")])

    def draw(figure: Figure) -> None:
        axes, marks = figure.subplots(), []
        for entry in panel.entries:
            x, dx = mean_and_error(entry.scores.diagonal(0, 1, 2).mean(axis=1), panel.errors)
            y, dy = mean_and_error(entry.values("forgetting"), panel.errors)
            look = panel.style(entry) | {"linestyle": "", "markersize": 5}
            marks.append(axes.errorbar(x, y, np.nan_to_num(dy), np.nan_to_num(dx), **look)[0])
        unit = " (points)" if panel.comparison.metric == "accuracy" else ""
        axes.set(xlabel=f"New-task {panel.score}", ylabel=f"Forgetting{unit}")
        panel.legend(figure, marks, "Bars")

    if not panel.entries:
        return None
    text = f"forgetting against the test {panel.score} on each task just after learning it."
    return panel.figure("forgetting", panel.caption(text, "Bars"), draw)


def across(panel: Panel, file: str) -> Picture:
    """The final score against `panel.across`: on validation data, if there is any."""
    key = panel.across
    runs, name = [run for entry in panel.entries for run in entry.runs], names.setting_name(key)
    validated = any(run.record["validation"] is not None for run in runs)
    split = "validation" if validated else "test"

    def final(record: Any) -> float:
        return abs(record["validation"]) if validated else record["final"]  # Errors are negated.

    def draw(figure: Figure) -> None:
        axes, lines, ticks = figure.subplots(), [], set()
        for entry in panel.entries:
            points = grouped(
                sorted(entry.runs, key=lambda r: r.settings[key]), lambda r: r.settings[key]
            )
            values = [[entry.unit * final(run.record) for run in runs] for runs in points]
            mean, error = np.array([mean_and_error(own, panel.errors) for own in values]).T
            x = [runs[0].settings[key] for runs in points]
            lines.append(axes.errorbar(x, mean, np.nan_to_num(error), **panel.style(entry))[0])
            ticks |= set(x)
        if min(ticks) > 0 and max(ticks) >= 10 * min(ticks):
            axes.set_xscale("log")
        shown = sorted(ticks)[:: -(-len(ticks) // 6)]
        axes.set_xticks(shown, [f"{tick:g}" for tick in shown])
        axes.minorticks_off()
        axes.set(xlabel=name.capitalize(), ylabel=f"Final {split} {panel.score}")
        panel.legend(figure, lines, "Bars")

    lost = {r.settings[key] for e in panel.entries for r in e.all_runs if r not in e.runs}
    first = runs[0].settings["validation.first_tasks"]
    when = f"after the first {first} tasks" if first else "after the last task"
    text = f"the {split} {panel.score} {when}, against the {name}."
    if lost:
        text += f" Runs that diverged at {', '.join(f'{x:g}' for x in sorted(lost))} are left out."
    if any(run.workdir.unfinished for run in runs):
        text += " The sweep is unfinished."
    return panel.figure(file, panel.caption(text, "Bars"), draw)
