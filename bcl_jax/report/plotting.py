"""The look of every figure: one column wide, readable without colour, with a caption and legend."""

import contextlib
import importlib
import io
import itertools
import textwrap
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from rich.cells import cell_len

from bcl_jax.common.files import children, read_bytes, remove, write_bytes
from bcl_jax.report import names
from bcl_jax.report.comparisons import Column, Comparison, Entry, scoring_note
from bcl_jax.report.markup import Picture, one_line
from bcl_jax.report.measures import ERRORS, mean_and_error
from bcl_jax.store.results import grouped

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
FONTS = (
    *("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei"),
    *("Noto Sans Devanagari", "Noto Sans Thai"),
    *("Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic"),
)
"""A character is drawn in the first of these that is installed and has it."""
_SHORT_ERRORS = {"std": "± standard deviation", "sem": "± standard error", "ci95": "95% t-interval"}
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
    "text.parse_math": False,  # Labels hold users' names.
    "pdf.fonttype": 42,  # Publishers refuse the default Type 3 fonts.
}


def load_in_background() -> None:
    """Imports what drawing needs, while the caller waits for something else."""

    def load() -> None:
        for name in ("figure", "style", "backends.backend_agg", "backends.backend_pdf"):
            importlib.import_module(f"matplotlib.{name}")

    threading.Thread(target=load, name="bcl_jax_imports").start()


def render(name: str, draw: Callable[[Figure], str], title: str = "", mark: str = "") -> Picture:
    """Draws on a fresh figure, whatever the user's own matplotlib settings are.

    `draw` gives the caption. A `title` stands above the PNG alone, since a paper gives the PDF a
    caption. A `mark` is a word in the margin of both.
    """
    import matplotlib.figure
    import matplotlib.style
    from matplotlib.font_manager import get_font_names
    from matplotlib.transforms import Bbox

    # matplotlib would log each family that is not installed, for every text.
    fonts = {"font.family": [font for font in FONTS if font in get_font_names()]}
    with matplotlib.style.context(["default", _SETTINGS | fonts]):
        figure: Figure = matplotlib.figure.Figure((COLUMN_INCHES, 2.2), layout="constrained")
        caption, title = draw(figure), wrapped(title, 56, 2)
        if mark:
            figure.get_layout_engine().set(rect=(0, 0, 0.97, 1))
            figure.text(0.998, 0.5, mark, rotation=90, ha="right", va="center", size=6, color="0.4")
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        figure.set_layout_engine("none")  # Half of the time goes into the layout, which is done.
        figure.text(0.5, 1, title, ha="center", va="bottom")
        top = figure.get_figheight() + 0.16 * len(title.splitlines())
        frame = Bbox.from_bounds(0, 0, COLUMN_INCHES, top) if title else None
        figure.savefig(png := io.BytesIO(), format="png", dpi=220, bbox_inches=frame)
    return Picture(name, caption, png.getvalue(), pdf.getvalue())


def save(picture: Picture, folder: Path) -> None:
    write_bytes(folder / f"{picture.name}.png", picture.png)
    write_bytes(folder / f"{picture.name}.pdf", picture.pdf)


def replace_all(pictures: Sequence[Picture], folder: Path) -> None:
    """Saves pictures in place of those that the last call left there. Other files stay."""
    index, drawn, stale = folder / ".drawn", [picture.name for picture in pictures], set()
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        stale = set(read_bytes(index).decode().split()) - set(drawn)
    write_bytes(index, "\n".join(drawn).encode())
    for path in children(folder):
        if path.stem in stale and path.suffix in (".png", ".pdf"):
            remove(path)
    for picture in pictures:
        save(picture, folder)


def line_style(index: int, marked: bool = True) -> dict[str, Any]:
    """The `index`-th colour, dashes and marker, as keywords of matplotlib's `plot`."""
    return {
        "color": COLORS[index % len(COLORS)],
        "linestyle": DASHES[index % len(DASHES)],
        "marker": MARKERS[index % len(MARKERS)] if marked else "",
    }


def _line(comparison: Comparison, entry: Entry) -> tuple[str, int]:
    """The entry's method, and the entry's place among that method's rows."""
    details = dict.fromkeys(e.detail for e in comparison.entries if e.method == entry.method)
    return entry.method, list(details).index(entry.detail)


def line_indices(comparisons: Iterable[Comparison]) -> dict[tuple[str, int], int]:
    """A style for each line of a report. The methods that are compared most have their own."""
    usual = {(method, 0): index for index, method in enumerate(list(names.METHODS)[: len(COLORS)])}
    lines = dict.fromkeys(_line(one, entry) for one in comparisons for entry in one.entries)
    own = {line: usual[line] for line in lines if line in usual}
    free = (index for index in itertools.count() if index not in own.values())
    return {line: own[line] if line in own else next(free) for line in lines}


def wrapped(text: str, width: int, lines: int = 3) -> str:
    """The text in a few lines. A wide character counts twice, and a cut spares the end."""
    text = one_line(text)
    width = max(width * len(text) // max(cell_len(text), 1), 1)
    own = textwrap.wrap(text, width, break_on_hyphens=False)
    if len(own) > lines:
        own = [*own[: lines - 1], f"…{text[1 - width :]}"]
    return "\n".join(own)


def legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str], note: str = "") -> None:
    """Adds a legend below the axes, and makes room for it. The note says what bands or bars are."""
    texts = [wrapped(label, 46) for label in labels]
    columns = max(min(60 // (max(map(cell_len, labels)) + 8), len(labels)), 1)
    rows = np.ceil(sum(text.count("\n") + 1 for text in texts) / columns) + bool(note)
    figure.set_figheight(figure.get_figheight() + 0.15 * rows)
    look = {"ncols": columns, "columnspacing": 1, "handlelength": 2.6, "title_fontsize": 7}
    box = figure.legend(handles, texts, loc="outside lower center", title=note, **look)
    box.get_title().set_color("0.3")


def count_tasks(axis: Any, ticks: int = 5) -> None:
    """Puts an axis's ticks at whole numbers."""
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(ticks, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


class Look(NamedTuple):
    """What all figures of a report share. A workdir's PNGs are `titled`, as they get no caption."""

    errors: str
    line_indices: Mapping[tuple[str, int], int]
    titled: bool = False


class Panel(NamedTuple):
    """Entries of one column that are drawn together. Each has a run that did not diverge.

    Attributes:
        cut: which of the column's entries these are, if there were too many.
        across: the setting along the x axis, in which an entry's runs differ besides their seed.
    """

    comparison: Comparison
    column: Column
    entries: Sequence[Entry]
    look: Look
    cut: str = ""
    across: str = ""

    @property
    def title(self) -> str:
        subject = self.entries[0].label if len(self.entries) == 1 else self.cut
        return names.joined(self.comparison.title, self.column.label, subject)

    @property
    def score(self) -> str:
        return self.comparison.score_name

    @property
    def seeds(self) -> str:
        """The number of seeds in each point's mean, such as "5" or "2 to 5"."""
        points = (grouped(e.runs, lambda run: run.settings.get(self.across)) for e in self.entries)
        counts = sorted(len(runs) for own in points for runs in own)
        return " to ".join(dict.fromkeys(map(str, (counts[0], counts[-1]))))

    def style(self, entry: Entry) -> dict[str, Any]:
        return line_style(self.look.line_indices[_line(self.comparison, entry)])

    def band(self, axes: Axes, entry: Entry, x: np.ndarray, values: np.ndarray) -> Any:
        """Draws the mean of `values[seeds, points]` as the entry's line, within its error band."""
        (mean, error), style = mean_and_error(values, self.look.errors), self.style(entry)
        (line,) = axes.plot(x, mean, markevery=max(len(x) // 10, 1), **style)
        axes.fill_between(x, mean - error, mean + error, color=style["color"], alpha=0.2, lw=0)
        if len(x) == 1:
            axes.errorbar(x, mean, np.nan_to_num(error), color=style["color"])
        return line

    def legend(self, figure: Figure, handles: Sequence[Any], spread: str) -> None:
        """Names the entries, and says what their `spread`, "Bands" or "Bars", stands for."""
        note = f"{spread}: {_SHORT_ERRORS[self.look.errors]} over {self.seeds} seeds"
        legend(figure, handles, [e.label for e in self.entries], "" if self.seeds == "1" else note)

    def caption(self, text: str, spread: str = "", scored: bool = True) -> str:
        """A whole caption. That of a figure of scores names the scoring rule."""
        rule = scoring_note([self.column]) if scored else ""
        bars = f" {spread} show the {ERRORS[self.look.errors]}." if spread else ""
        seeds = "One seed." if self.seeds == "1" else f"Means of {self.seeds} seeds.{bars}"
        return f"{self.title}: {text} {seeds} {rule}".strip()

    def picture(self, name: str, draw: Callable[["Panel", Figure], str]) -> Picture:
        title = self.title if self.look.titled else ""
        mark = "quick run" if self.entries[0].settings["quick"] else ""
        return render(name, lambda figure: draw(self, figure), title, mark)
