"""The figure of generalization against forgetting, as player 1's radius grows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bcl_jax.report import names
from bcl_jax.report.comparisons import Entry
from bcl_jax.report.measures import mean_and_error
from bcl_jax.report.plotting import Axes, Figure, Panel
from bcl_jax.store.results import grouped

_ANGLES = np.linspace(0, 2 * np.pi, 12, endpoint=False)
_OFFSETS = np.column_stack([11 * np.cos(_ANGLES), 7 * np.sin(_ANGLES)])
"""Where a point's label may stand, in printer's points."""
_FAR_OFFSETS = 2.4 * _OFFSETS[np.abs(_OFFSETS[:, 1]) > 4]
"""In a crowd it stands further off, at the end of a line. A level one would read as a minus."""
_LEAST_ROOM = 5.5


def _points(panel: Panel, entry: Entry) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """The entry's radii, and at each the mean and error bar of (forgetting, generalization)."""
    radii = [run.settings.get(panel.across) for run in entry.runs]
    pairs = np.column_stack([entry.values("forgetting"), entry.values("generalization")])
    places = grouped(sorted(range(len(radii)), key=lambda run: radii[run] or 0), radii.__getitem__)
    means, errors = np.stack([mean_and_error(pairs[own], panel.look.errors) for own in places], 1)
    return [radii[own[0]] for own in places], means, np.nan_to_num(errors)


def _label_points(axes: Axes, labels: dict[Any, str], curves: Sequence[np.ndarray]) -> None:
    """Writes each `(text, x, y)` in its colour, on the side that is furthest from all else."""
    axes.figure.draw_without_rendering()  # The layout decides what is near on paper.

    def on_paper(points: Any) -> np.ndarray:
        return axes.transData.transform(points) * 72 / axes.figure.dpi

    lines = [np.linspace(own[:-1], own[1:], 30).reshape(-1, 2) for own in curves]
    taken = on_paper(np.concatenate([*curves, *lines]))

    def best_offset(point: Any, offsets: np.ndarray) -> tuple[np.ndarray, float]:
        gaps = (on_paper(point) + offsets)[:, None] - taken[None]
        room = np.linalg.norm(gaps / [1.6, 1], axis=2).min(axis=1)  # A label is wider than high.
        return offsets[room.argmax()], room.max()

    for (text, *point), color in labels.items():
        look: dict[str, Any] = {"color": color, "size": 6.5, "ha": "center", "va": "center"}
        offset, room = best_offset(point, _OFFSETS)
        if room < _LEAST_ROOM:
            offset, _ = best_offset(point, _FAR_OFFSETS)
            look["arrowprops"] = {"arrowstyle": "-", "color": "0.3", "lw": 0.4, "shrinkA": 0}
            look["bbox"] = {"pad": 0.5, "visible": False}
        axes.annotate(text, point, offset, textcoords="offset points", **look)
        taken = np.vstack([taken, on_paper(point) + offset + [[-4, 0], [0, 0], [4, 0]]])


def trade_off(panel: Panel, figure: Figure) -> str:
    """A curve for each entry, with a point for each value of the radius `panel.across`."""
    figure.set_figheight(2.5)
    axes, lines, curves, labels = figure.subplots(), [], [], dict[Any, str]()
    for entry in panel.entries:
        (radii, means, errors), style = _points(panel, entry), panel.style(entry)
        bars = {"fmt": "none", "ecolor": style["color"], "elinewidth": 0.6, "alpha": 0.3}
        axes.errorbar(*means.T, errors[:, 1], errors[:, 0], **bars)
        # A method without a radius, or a player that ignores it, is one point.
        moves = np.ptp(means, axis=0).any()
        lines += axes.plot(*means.T, **style | ({} if moves else {"linestyle": ""}))
        curves.append(means)
        for radius, (x, y) in zip(radii, means.tolist(), strict=True) if moves else ():
            if radius:
                labels[f"{radius:g}", x, y] = style["color"]
            elif all(text != "off" or not np.allclose(at, (x, y), 0.02) for text, *at in labels):
                labels["off", x, y] = "0.2"
                axes.plot(x, y, "o", color="0.2", markerfacecolor="white", markersize=5.5, zorder=3)
    accuracy, name = panel.comparison.metric == "accuracy", names.setting_name(panel.across)
    axes.set_xlabel(f"Forgetting ({'points' if accuracy else panel.score})")
    axes.set_ylabel(f"Generalization:\nnext task's {panel.score}")
    axes.margins(0.08)
    panel.legend(figure, lines, f"Numbers: {name}. Bars")
    _label_points(axes, labels, curves)
    text = f"the test {panel.score} on each task before it is learned, against forgetting. "
    text += f"Numbers give player 1's {name}. The {'upper' if accuracy else 'lower'} left is best."
    if any(entry.diverged for entry in panel.entries):
        text += " Runs that diverged are left out."
    return panel.caption(text, "Bars")
