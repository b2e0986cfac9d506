"""The colour, dashes and marker of each line, which stay with its method."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from bcl_jax.report import names
from bcl_jax.report.comparisons import Entry

COLORS = (
    # Okabe & Ito's palette, without its pale yellow.
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    # Darker ones, for figures of more lines.
    *("#882255", "#999933", "#332288", "#888888", "#8C510A"),
)
MARKERS = "os^DvPX*"
DASHES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)))


def style(index: int, sharers: int = 0) -> dict[str, Any]:
    """That of the `index`-th colour, after `sharers` other lines have taken it."""
    return {
        "color": COLORS[index % len(COLORS)],
        "linestyle": DASHES[(index + sharers) % len(DASHES)],
        "marker": MARKERS[(index + sharers) % len(MARKERS)],
    }


def _row(entry: Entry) -> tuple[str, str]:
    return entry.method, entry.detail


class Styles:
    """Those of all the lines in a report.

    A built-in method has its own colour, unless a line beside it has taken that. Other lines get
    the colours that are used least.

    Args:
        figures: the entries that are drawn together.
    """

    def __init__(self, figures: Iterable[Sequence[Entry]]) -> None:
        beside: dict[tuple[str, str], set[tuple[str, str]]] = collections.defaultdict(set)
        for entries in figures:
            for entry in entries:
                beside[_row(entry)] |= set(map(_row, entries))
        # A method's rows that never meet, as in a table and in a sweep, share a line.
        self._lines: dict[tuple[str, str], tuple[str, int]] = {}
        for row, others in beside.items():
            taken = {self._lines.get(other) for other in others}
            free = ((row[0], n) for n in itertools.count() if (row[0], n) not in taken)
            self._lines[row] = next(free)
        neighbours: dict[tuple[str, int], set[tuple[str, int]]] = collections.defaultdict(set)
        for row, others in beside.items():
            neighbours[self._lines[row]] |= {self._lines[other] for other in others}

        places = {(method, 0): place for place, method in enumerate(names.METHODS)}
        colors: dict[tuple[str, int], int] = {}
        self._styles = {}
        for line in sorted(neighbours, key=lambda line: places.get(line, len(places))):
            near = [colors[other] for other in neighbours[line] if other in colors]
            used = list(colors.values())
            own = places[line] % len(COLORS) if line in places else None
            colors[line] = min(
                range(len(COLORS)), key=lambda c: (near.count(c), c != own, used.count(c))
            )
            self._styles[line] = style(colors[line], used.count(colors[line]))

    def of(self, entry: Entry, points: int = 1) -> dict[str, Any]:
        """As keywords of matplotlib's `plot`, for a line of that many points."""
        return self._styles[self._lines[_row(entry)]] | {"markevery": max(points // 10, 1)}
