"""What one figure shows, with its lines' colours, its caption and its legend."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from bcl_jax.report import names, plotting
from bcl_jax.report.comparisons import Column, Comparison, Entry, scoring_note
from bcl_jax.report.error_bars import ERRORS, SHORT_ERRORS
from bcl_jax.report.markup import Picture
from bcl_jax.report.plotting import Figure
from bcl_jax.store.results import grouped

_FIRST_DARK = plotting.COLORS.index("#000000")


def _row(entry: Entry) -> tuple[str, str]:
    return entry.method, entry.detail


class Styles:
    """Those of all the lines in a report.

    A built-in method has its own colour, unless a line beside it has taken that. Other lines get
    the colours that are used least, dark ones first, which stand out from the usual methods'.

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
            own = places[line] % len(plotting.COLORS) if line in places else None
            colors[line] = min(
                range(len(plotting.COLORS)),
                key=lambda c: (near.count(c), c != own, used.count(c), c < _FIRST_DARK),
            )
            self._styles[line] = plotting.style(colors[line], used.count(colors[line]))

    def of(self, entry: Entry, points: int = 1) -> dict[str, Any]:
        """As keywords of matplotlib's `plot`, for a line of that many points."""
        return self._styles[self._lines[_row(entry)]] | {"markevery": max(points // 10, 1)}


class Look(NamedTuple):
    """What all figures of a report share. A workdir's PNGs are `titled`, as they get no caption."""

    errors: str
    styles: Styles
    titled: bool = False


@dataclasses.dataclass(frozen=True)
class Panel:
    """Entries of one column that are drawn together. Each has a run that did not diverge.

    Attributes:
        subject: what the title adds to the column's label, such as the one method that is shown.
        across: the setting along the x axis, in which an entry's runs differ besides their seed.
    """

    comparison: Comparison
    column: Column
    entries: Sequence[Entry]
    look: Look
    subject: str = ""
    across: str = ""

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.comparison.title, self.column.label, self.subject)))

    @property
    def score(self) -> str:
        return self.comparison.score_name

    @property
    def errors(self) -> str:
        return self.look.errors

    @property
    def seeds(self) -> str:
        """How many each point is a mean of, such as "5" or "2 to 5"."""
        points = (grouped(e.runs, lambda run: run.settings.get(self.across)) for e in self.entries)
        counts = sorted(len(runs) for own in points for runs in own)
        return " to ".join(dict.fromkeys(map(str, (counts[0], counts[-1]))))

    def only(self, entries: Sequence[Entry]) -> "Panel":
        return dataclasses.replace(self, entries=entries)

    def alone(self, entry: Entry) -> "Panel":
        return dataclasses.replace(self, entries=[entry], subject=entry.label)

    def style(self, entry: Entry, points: int = 1) -> dict[str, Any]:
        return self.look.styles.of(entry, points)

    def legend(self, figure: Figure, handles: Sequence[Any], spread: str) -> None:
        """Names the entries, and says what their `spread`, "Bands" or "Bars", stands for."""
        note = f"{spread}: {SHORT_ERRORS[self.errors]} over {self.seeds} seeds"
        labels = [entry.label for entry in self.entries]
        plotting.legend(figure, handles, labels, "" if self.seeds == "1" else note)

    def caption(self, text: str, spread: str | None = "Bands", scored: bool = True) -> str:
        """It names the scoring rule if the figure is `scored`, and so may depend on it."""
        rule = scoring_note([self.column]) if scored else ""
        bars = f" {spread} show the {ERRORS[self.errors]}." if spread else ""
        seeds = "One seed." if self.seeds == "1" else f"Means of {self.seeds} seeds.{bars}"
        return f"{self.title}: {text} {seeds} {rule}".strip()

    def figure(
        self, name: str, caption: str, draw: Callable[[Figure], None], height: float = 2.2
    ) -> Picture:
        title = self.title if self.look.titled else ""
        mark = "quick run" if self.entries[0].settings["quick"] else ""
        return plotting.render(name, caption, draw, height, title=title, mark=mark)
