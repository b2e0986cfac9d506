"""Figures of the scores at the ends of tasks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bcl_jax.common.files import slug
from bcl_jax.report.comparisons import Comparison, Entry, grouped
from bcl_jax.report.error_bars import ERRORS, mean_and_error
from bcl_jax.report.markup import Picture
from bcl_jax.report.plotting import Figure, band, count_tasks, legend, render, style, wrapped


@dataclasses.dataclass(frozen=True)
class Panel:
    """Entries of one column that are drawn together. Each has a run that did not diverge."""

    comparison: Comparison
    heading: str
    entries: Sequence[Entry]
    errors: str

    @property
    def title(self) -> str:
        return f"{self.comparison.title}, {self.heading}"

    @property
    def score(self) -> str:
        return self.comparison.score_name

    @property
    def labels(self) -> list[str]:
        return [entry.label for entry in self.entries]

    def caption(self, text: str, spread: str | None = "Bands") -> str:
        counts = sorted({len({run.record["seed"] for run in e.runs}) for e in self.entries})
        seeds = " to ".join(dict.fromkeys(map(str, (counts[0], counts[-1]))))
        bars = f" {spread} show the {ERRORS[self.errors]}." if spread else ""
        return f"{self.title}: {text} " + (
            "One seed." if counts == [1] else f"Means of {seeds} seeds.{bars}"
        )

    def figure(
        self, name: str, caption: str, draw: Callable[[Figure], None], height: float = 2.4
    ) -> Picture:
        def titled(figure: Figure) -> None:
            figure.suptitle(wrapped(self.title, 56, 2), fontsize=8)
            draw(figure)

        return render(name, caption, titled, height)


def over_tasks(panel: Panel) -> Picture:
    def draw(figure: Figure) -> None:
        axes, lines = figure.subplots(), []
        for index, entry in enumerate(panel.entries):
            # A merged stream has one row, which follows all tasks.
            total = len(entry.runs[0].metrics)
            learned = np.arange(total)[total - entry.scores.shape[1] :]
            rows = learned >= entry.tasks[0]
            seen = entry.tasks[None] <= learned[rows, None]
            means = entry.scores[:, rows].mean(axis=2, where=seen[None])
            lines.append(band(axes, learned[rows] + 1, means, panel.errors, **style(index, total)))
        axes.set(xlabel="Tasks learned", ylabel=f"Average {panel.score}")
        count_tasks(axes.xaxis)
        legend(figure, lines, panel.labels)

    return panel.figure(
        "tasks", panel.caption("the test score over the tasks learned so far."), draw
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
            axes.set_title(wrapped(entry.label, 42 // columns + 1), fontsize=7)
            for axis in axes.xaxis, axes.yaxis:
                count_tasks(axis, 6 // columns)
            for (t, j), value in np.ndenumerate(full if total * columns <= 10 else ()):
                text = "" if np.isnan(value) else f"{value:.0f}" if top == 100 else f"{value:.2g}"
                color = "white" if value < 0.55 * top else "black"
                axes.text(j + 1, t + 1, text, color=color, ha="center", va="center", fontsize=6)
        for axes in grid[len(means) :]:
            axes.set_axis_off()
        figure.supxlabel("Task tested", fontsize=8)
        figure.supylabel("After learning task", fontsize=8)
        figure.colorbar(image, ax=grid, label=f"Test {panel.score}", aspect=20 * rows, shrink=0.9)

    caption = panel.caption("the test score on each task after learning each.", None)
    return panel.figure("matrix", caption, draw, 0.6 + rows * (2.0 / columns + 0.3))


def trade_off(panel: Panel) -> Picture | None:
    """Forgetting against the score on each task as it ends."""
    entries = [
        entry
        for entry in panel.entries
        if entry.runs[0].record["forgetting"] is not None and len(set(entry.runs[0].metrics)) == 1
    ]

    def draw(figure: Figure) -> None:
        axes, marks = figure.subplots(), []
        for entry in entries:
            x, dx = mean_and_error(entry.scores.diagonal(0, 1, 2).mean(axis=1), panel.errors)
            forgetting = [entry.unit * (run.record["forgetting"] or 0) for run in entry.runs]
            y, dy = mean_and_error(forgetting, panel.errors)
            look = style(panel.entries.index(entry)) | {"linestyle": "", "markersize": 5}
            marks.append(axes.errorbar(x, y, np.nan_to_num(dy), np.nan_to_num(dx), **look)[0])
        unit = " (points)" if panel.comparison.metric == "accuracy" else ""
        axes.set(xlabel=f"New-task {panel.score}", ylabel=f"Forgetting{unit}")
        legend(figure, marks, [entry.label for entry in entries])

    text = "forgetting against the test score on each task just after learning it."
    return panel.figure("forgetting", panel.caption(text, "Bars"), draw) if entries else None


def across(panel: Panel, key: str) -> Picture:
    """The final score against a setting. Where validation data chooses, its scores are shown."""
    validated = panel.entries[0].settings["validation.fraction"] > 0
    split = "validation" if validated else "test"

    def final(record: Any) -> float:
        return abs(record["validation"]) if validated else record["final"]  # Errors are negated.

    def draw(figure: Figure) -> None:
        axes, lines, ticks = figure.subplots(), [], set()
        for index, entry in enumerate(panel.entries):
            points = grouped(
                sorted(entry.runs, key=lambda r: r.settings[key]), lambda r: r.settings[key]
            )
            values = [[entry.unit * final(run.record) for run in runs] for runs in points]
            mean, error = np.array([mean_and_error(own, panel.errors) for own in values]).T
            x = [runs[0].settings[key] for runs in points]
            lines.append(axes.errorbar(x, mean, np.nan_to_num(error), **style(index))[0])
            ticks |= set(x)
        if min(ticks) > 0 and max(ticks) >= 10 * min(ticks):
            axes.set_xscale("log")
        shown = sorted(ticks)[:: -(-len(ticks) // 6)]
        axes.set_xticks(shown, [f"{tick:g}" for tick in shown])
        axes.minorticks_off()
        axes.set(xlabel=key, ylabel=f"Final {split} {panel.score}")
        legend(figure, lines, panel.labels)

    lost = {r.settings[key] for e in panel.entries for r in e.all_runs if r not in e.runs}
    note = f" Runs that diverged at {', '.join(map('{:g}'.format, sorted(lost)))} are left out."
    text = f"the final {split} score against {key}.{note * bool(lost)}"
    return panel.figure(slug(key), panel.caption(text, "Bars"), draw)
