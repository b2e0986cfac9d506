"""The look of every figure: one column wide, readable without colour, and in any script."""

import contextlib
import functools
import importlib
import io
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from rich.cells import cell_len

from bcl_jax.common.files import children, remove, write_bytes
from bcl_jax.report.error_bars import mean_and_error
from bcl_jax.report.markup import Picture, one_line

# These stand for matplotlib's, which is imported only when a figure is drawn.
Axes: TypeAlias = Any
Figure: TypeAlias = Any

COLUMN_INCHES = 3.4
COLORS = (
    # Okabe & Ito's palette, without its pale yellow.
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    # Darker ones, for figures of more lines.
    *("#882255", "#999933", "#332288", "#888888", "#8C510A"),
)
MARKERS = "os^DvPX*"
DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)))
_FONT = "DejaVu Sans"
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
    "savefig.dpi": 300,  # That of the images within a PDF.
    "image.cmap": "viridis",
    "text.parse_math": False,  # Labels hold users' names.
    "pdf.fonttype": 42,  # Publishers refuse the default Type 3 fonts.
}


def load_in_background() -> None:
    """Imports what drawing needs, while the caller waits for something else."""

    def load() -> None:
        for name in ("figure", "style", "backends.backend_agg", "backends.backend_pdf"):
            importlib.import_module(f"matplotlib.{name}")

    threading.Thread(target=load, name="bcl_jax_imports").start()


def style(index: int, sharers: int = 0) -> dict[str, Any]:
    """That of the `index`-th colour, after `sharers` other lines have taken it."""
    return {
        "color": COLORS[index % len(COLORS)],
        "linestyle": DASHES[(index + sharers) % len(DASHES)],
        "marker": MARKERS[(index + sharers) % len(MARKERS)],
    }


@functools.cache
def _characters(path: str) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    with contextlib.suppress(OSError, RuntimeError):
        if (font := FT2Font(path)).scalable:
            return frozenset(map(chr, font.get_charmap()))
    return frozenset()


def _installed_fonts() -> Iterator[Any]:
    """Upright fonts, the regular sans-serif ones first."""
    from matplotlib.font_manager import findSystemFonts, fontManager

    # matplotlib lists the fonts once, and misses any that were installed since.
    for path in set(findSystemFonts()) - {font.fname for font in fontManager.ttflist}:
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            fontManager.addfont(path)
    for font in sorted(
        fontManager.ttflist, key=lambda f: (f.weight != 400, "Sans" not in f.name, f.name, f.fname)
    ):
        # Last Resort has a placeholder for every character.
        if font.style == "normal" and "lastresort" not in font.name.replace(" ", "").lower():
            yield font


@functools.cache
def _fallbacks(lacking: frozenset[str]) -> tuple[list[str], str]:
    families = []
    fonts = list(_installed_fonts()) if lacking else []
    while lacking:
        best = max(fonts, key=lambda font: len(lacking & _characters(font.fname)), default=None)
        if not best or lacking.isdisjoint(_characters(best.fname)):
            break
        families.append(best.name)
        lacking -= _characters(best.fname)
    return families, "".join(sorted(lacking))


def _fonts_for(text: str) -> tuple[list[str], str]:
    """The families that `text` needs beside the default, and the characters that none has."""
    from matplotlib.font_manager import findfont

    return _fallbacks(frozenset(text) - _characters(findfont(_FONT)) - {"\n"})


def _drawn(draw: Callable[[Figure], None], height: float, mark: str) -> Figure:
    import matplotlib.figure

    figure: Figure = matplotlib.figure.Figure((COLUMN_INCHES, height), layout="constrained")
    draw(figure)
    if mark:
        figure.get_layout_engine().set(rect=(0, 0, 0.97, 1))
        figure.text(0.998, 0.5, mark, rotation=90, ha="right", va="center", size=6, color="0.4")
    return figure


def render(
    name: str,
    caption: str,
    draw: Callable[[Figure], None],
    height: float = 2.3,
    *,
    title: str = "",
    mark: str = "",
) -> Picture:
    """Draws on a fresh figure, whatever the user's own matplotlib settings are.

    A `title` stands above the PNG alone, since a paper gives the PDF a caption. A `mark` is a word
    in the margin of both.
    """
    import matplotlib.style
    from matplotlib.text import Text
    from matplotlib.transforms import Bbox

    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The picture names them all at once.
        figure, title = _drawn(draw, height, mark), wrapped(title, 56, 2)
        texts = [title, *(text.get_text() for text in figure.findobj(Text))]
        families, missing = _fonts_for("".join(texts))
        if families:
            matplotlib.rcParams["font.family"] = [_FONT, *families]
            figure = _drawn(draw, height, mark)
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        figure.set_layout_engine("none")  # Half of the time goes into the layout, which is done.
        figure.text(0.5, 1, title, ha="center", va="bottom")
        top = figure.get_figheight() + 0.16 * len(title.splitlines())
        frame = Bbox.from_bounds(0, 0, COLUMN_INCHES, top) if title else None
        figure.savefig(png := io.BytesIO(), format="png", dpi=220, bbox_inches=frame)
    return Picture(name, caption, png.getvalue(), pdf.getvalue(), missing)


def save(picture: Picture, folder: Path) -> None:
    write_bytes(folder / f"{picture.name}.png", picture.png)
    write_bytes(folder / f"{picture.name}.pdf", picture.pdf)


def replace_all(pictures: Sequence[Picture], folder: Path) -> None:
    """Saves pictures in place of those that the last call left there. Other files stay."""
    index, names = folder / ".drawn", [picture.name for picture in pictures]
    stale = set(index.read_text("utf-8").split()) - set(names) if index.exists() else set()
    write_bytes(index, "\n".join(names).encode())
    for path in children(folder):
        if path.stem in stale and path.suffix in (".png", ".pdf"):
            remove(path)
    for picture in pictures:
        save(picture, folder)


def band(axes: Axes, x: Any, values: Any, errors: str, **look: Any) -> Any:
    """The mean of `values[seeds, points]` as a line, within its error band."""
    mean, error = mean_and_error(values, errors)
    (line,) = axes.plot(x, mean, **look)
    axes.fill_between(x, mean - error, mean + error, color=line.get_color(), alpha=0.2, linewidth=0)
    if len(x) == 1:
        axes.errorbar(x, mean, np.nan_to_num(error), color=line.get_color())
    return line


def wrapped(text: str, width: int, lines: int = 3) -> str:
    """A Chinese character counts twice. A cut spares the end, where names differ."""
    text = one_line(text)
    width = max(width * len(text) // max(cell_len(text), 1), 1)
    own = textwrap.wrap(text, width, break_on_hyphens=False)
    if len(own) > lines:
        own = [*own[: lines - 1], f"…{text[1 - width :]}"]
    return "\n".join(own)


def legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str], note: str = "") -> None:
    """Puts it below the axes, and makes room for it. The note says what bands or bars are."""
    texts = [wrapped(label, 46) for label in labels]
    columns = max(min(60 // (max(map(cell_len, labels)) + 8), len(labels)), 1)
    rows = np.ceil(sum(text.count("\n") + 1 for text in texts) / columns) + bool(note)
    figure.set_figheight(figure.get_figheight() + 0.15 * rows)
    look = {"ncols": columns, "columnspacing": 1, "handlelength": 2.6, "title_fontsize": 7}
    # matplotlib may pass over a label that starts with an underscore.
    box = figure.legend(handles, [" "] * len(texts), loc="outside lower center", title=note, **look)
    for shown, text in zip(box.get_texts(), texts, strict=True):
        shown.set_text(text)
    box.get_title().set_color("0.3")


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
