"""The look of every figure: one column wide, and readable without colour."""

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from bcl_jax.common.files import write_bytes
from bcl_jax.report.error_bars import mean_and_error
from bcl_jax.report.markup import Picture

# These stand for matplotlib's, which is imported only when a figure is drawn.
Axes: TypeAlias = Any
Figure: TypeAlias = Any

COLUMN_INCHES = 3.4
# Okabe & Ito's palette, without its pale yellow.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS, DASHES = "os^DvPX*", ("-", "--", ":", "-.")
_SETTINGS: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "image.cmap": "viridis",
    "text.parse_math": False,  # Labels hold users' names.
    "pdf.fonttype": 42,  # Publishers refuse the default Type 3 fonts.
}


def render(name: str, caption: str, draw: Callable[[Figure], None], height: float = 2.3) -> Picture:
    """Draws on a fresh figure, whatever the user's own matplotlib settings are."""
    import matplotlib.figure
    import matplotlib.style

    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = matplotlib.figure.Figure((COLUMN_INCHES, height), layout="constrained")
        draw(figure)
        figure.savefig(png := io.BytesIO(), format="png", dpi=220)
        figure.set_layout_engine("none")  # Half of the time goes into the layout, which is done.
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return Picture(name, caption, png.getvalue(), pdf.getvalue())


def save(picture: Picture, folder: Path) -> None:
    write_bytes(folder / f"{picture.name}.png", picture.png)
    write_bytes(folder / f"{picture.name}.pdf", picture.pdf)


def replace_all(pictures: Sequence[Picture], folder: Path) -> None:
    """Saves pictures in place of those that the last call left there. Other files stay."""
    index, names = folder / ".drawn", [picture.name for picture in pictures]
    stale = set(index.read_text("utf-8").split()) - set(names) if index.exists() else set()
    write_bytes(index, "\n".join(names).encode())
    for path in folder.iterdir():
        if path.stem in stale and path.suffix in (".png", ".pdf"):
            path.unlink()
    for picture in pictures:
        save(picture, folder)


def style(index: int, points: int = 1) -> dict[str, Any]:
    """That of the `index`-th line: no two of the first 28 share both their colour and dashes."""
    return {
        "color": COLORS[index % len(COLORS)],
        "linestyle": DASHES[index % len(DASHES)],
        "marker": MARKERS[index % len(MARKERS)],
        "markevery": max(points // 10, 1),
    }


def band(axes: Axes, x: Any, values: Any, errors: str, **look: Any) -> Any:
    """The mean of `values[seeds, points]` as a line, within its error band."""
    mean, error = mean_and_error(values, errors)
    (line,) = axes.plot(x, mean, **look)
    axes.fill_between(x, mean - error, mean + error, color=line.get_color(), alpha=0.2, linewidth=0)
    if len(x) == 1:
        axes.errorbar(x, mean, np.nan_to_num(error), color=line.get_color())
    return line


def wrapped(text: str, width: int, lines: int = 3) -> str:
    return textwrap.fill(text, width, max_lines=lines, placeholder="…")


def legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Puts it below the axes, and makes room for it."""
    texts = [wrapped(label, 52) for label in labels]
    columns = max(min(62 // (max(map(len, labels)) + 8), len(labels)), 1)
    rows = np.ceil(sum(text.count("\n") + 1 for text in texts) / columns)
    figure.set_figheight(figure.get_figheight() + 0.15 * rows)
    figure.legend(handles, texts, loc="outside lower center", ncols=columns, columnspacing=1)


def count_tasks(axis: Any, ticks: int = 5) -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(ticks, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def task_lines(axes: Axes, x: np.ndarray, rows: Sequence[np.ndarray], tasks: np.ndarray) -> None:
    """One line per task, told apart by a colour bar."""
    from matplotlib.collections import LineCollection
    from matplotlib.colors import ListedColormap

    lines = LineCollection([np.c_[x, row] for row in rows], array=tasks, linewidth=1.1)
    axes.add_collection(lines)
    axes.autoscale()
    lines.set_clim(tasks[0] - 0.5, tasks[-1] + 0.5)
    # The last of viridis is too pale for a line on white.
    lines.set_cmap(ListedColormap(lines.get_cmap()(np.linspace(0, 0.85, np.ptp(tasks) + 1))))
    axes.figure.colorbar(lines, ax=axes, label="Task tested", ticks=tasks[:: -(-len(tasks) // 5)])
