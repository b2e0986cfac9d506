"""The labels and the order that a user gives to a report's rows."""

import dataclasses
from collections.abc import Mapping, Sequence

from bcl_jax.common.errors import UserError, check_choice
from bcl_jax.report.comparisons import Column, Comparison, Entry
from bcl_jax.report.names import qualified
from bcl_jax.store.results import grouped


def _row_names(comparisons: Sequence[Comparison]) -> set[str]:
    return {name for one in comparisons for entry in one.entries for name in entry.aliases}


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """The `labels`, `order` and `baseline` of `write_report`."""

    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    order: Sequence[str] = ()
    baseline: str | None = None

    def check(self, comparisons: Sequence[Comparison]) -> None:
        """Refuses names that these tables lack, and labels that would make two rows alike."""
        if not isinstance(self.labels, Mapping):
            raise UserError(f"labels must be a dict such as {{'er': 'Replay'}}, not {self.labels}.")
        rows = _row_names(comparisons)
        others = {one.name for one in comparisons}
        others |= {name for one in comparisons for c in one.columns for name in (c.key, c.label)}
        for name, label in self.labels.items():
            check_choice("name to label", name, rows | others)
            if not isinstance(label, str) or not label.strip():
                raise UserError(f"The label of {name} must be some text, not {label!r}.")
        for one in map(self.applied, comparisons):
            _check_distinct("columns", [(column.key, column.label) for column in one.columns])
            for column in one.columns:
                _check_distinct("rows", [(entry.key, entry.label) for entry in column.entries])
            rows |= _row_names([one])
        for name in self.order:
            check_choice("row to order", name, rows)
        if self.baseline is not None:
            check_choice("baseline", self.baseline, rows)

    def _labelled(self, entry: Entry) -> Entry:
        """A method's label keeps what tells its rows apart. A row's label is all of it."""
        whole = [n for n in (entry.label, entry.key) if n not in (entry.name, entry.method)]
        for name in *whole, entry.name, entry.method:
            if name in self.labels:
                label = qualified(self.labels[name], "" if name in whole else entry.detail)
                return dataclasses.replace(entry, given=label)
        return entry

    def rank(self, entry: Entry) -> int:
        """Its place in the order. The rows that the order leaves out share the last."""
        places = [self.order.index(name) for name in entry.aliases if name in self.order]
        return places[0] if places else len(self.order)

    def _column(self, column: Column) -> Column:
        label = self.labels.get(column.label, self.labels.get(column.key, column.label))
        entries = sorted(map(self._labelled, column.entries), key=self.rank)
        return column._replace(label=label, entries=entries)

    def applied(self, comparison: Comparison) -> Comparison:
        name = self.labels.get(comparison.name, comparison.name)
        return comparison._replace(name=name, columns=list(map(self._column, comparison.columns)))

    def baseline_of(self, column: Column) -> Entry | None:
        """The first row with the baseline's name. If none is named, bcl or else the first row."""
        wanted = self.baseline or "bcl"
        named = [e for e in column.entries if wanted in (e.label, e.key)]
        named += [e for e in column.entries if wanted in e.aliases]
        if self.baseline:
            return next(iter(named), None)
        return next((e for e in (*named, *column.entries) if not e.withheld), None)


def _check_distinct(what: str, labelled: Sequence[tuple[str, str]]) -> None:
    for (key, label), *others in grouped(labelled, lambda pair: pair[1]):
        if others:
            raise UserError(
                f"The {what} {key!r} and {others[0][0]!r} would both read {label!r}. "
                "Give each a label of its own."
            )
