"""What one figure shows, and its caption and legend."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bcl_jax.report import plotting
from bcl_jax.report.comparisons import Column, Comparison, Entry, grouped
from bcl_jax.report.error_bars import ERRORS, SHORT_ERRORS
from bcl_jax.report.markup import Picture
from bcl_jax.report.plotting import Figure
from bcl_jax.report.styles import Styles
from bcl_jax.report.tables import scoring_note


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

    def caption(self, text: str, spread: str | None = "Bands") -> str:
        bars = f" {spread} show the {ERRORS[self.errors]}." if spread else ""
        seeds = "One seed." if self.seeds == "1" else f"Means of {self.seeds} seeds.{bars}"
        return f"{self.title}: {text} {seeds} {scoring_note([self.column])}".strip()

    def figure(
        self, name: str, caption: str, draw: Callable[[Figure], None], height: float = 2.2
    ) -> Picture:
        title = self.title if self.look.titled else ""
        mark = "quick run" if self.entries[0].settings["quick"] else ""
        return plotting.render(name, caption, draw, height, title=title, mark=mark)
