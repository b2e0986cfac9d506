"""What the tables of a report say."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bcl_jax.report import measures, names
from bcl_jax.report.arrangement import Arrangement
from bcl_jax.report.comparisons import Column, Comparison, Entry, scoring_note
from bcl_jax.report.error_bars import ERRORS
from bcl_jax.report.folders import NO_WINNER, UNFINISHED
from bcl_jax.report.markup import Cell, Heading, Table
from bcl_jax.report.measures import COSTS, METRICS
from bcl_jax.report.rounding import ABSENT, bytes_text, rounded
from bcl_jax.store.results import grouped

_FURTHER = ("pooled", "average_incremental", "anytime", "forgetting", "backward_transfer")
_SIDE_BY_SIDE = 6
"""The most columns of scores in one table. Beyond it, each scenario gets its own."""


def _seeds(entry: Entry) -> str:
    return f"{len(entry.runs)} of {len(entry.all_runs)}" if entry.diverged else str(len(entry.runs))


def _span(field: str, values: Sequence[Any]) -> str:
    """A cost's least and greatest value, where the scenarios differ.

    >>> _span("updates", [940, 1880]), _span("train_seconds", [2.04, 2.01])
    ('940–1,880', '2.0')
    >>> _span("stored_bytes", [1_180_000, 1_190_000]), _span("stored_bytes", [900, 2000])
    ('1.18–1.19 MB', '900 B–2 kB')
    """

    def text(value: float | str) -> str:
        if isinstance(value, str):
            return value
        if field == "stored_bytes":
            return bytes_text(value)
        if field == "train_seconds" and value < 10:
            return f"{value:.1f}" if value >= 1 else f"{value:.2g}"
        return f"{value:,.0f}"

    if not values or None in values:
        return ABSENT
    ends = sorted(values, key=lambda value: float("inf") if value == "all" else value)
    low, high = text(ends[0]), text(ends[-1])
    unit = high.partition(" ")[2]
    return high if low == high else f"{low.removesuffix(f' {unit}')}–{high}"


@dataclasses.dataclass(frozen=True)
class _Sheet:
    """Some columns of a comparison, from which tables are made."""

    comparison: Comparison
    columns: Sequence[Column]
    arrangement: Arrangement
    errors: str

    @functools.cached_property
    def entries(self) -> list[Entry]:
        return [entry for column in self.columns for entry in column.entries]

    @functools.cached_property
    def rows(self) -> list[list[Entry]]:
        """The entries of each label, in one order for all of the comparison's tables."""
        fullest = sorted(self.comparison.columns, key=lambda column: -len(column.entries))
        labels = [entry.label for column in fullest for entry in column.entries]
        entries = sorted(
            self.entries, key=lambda e: (self.arrangement.rank(e), labels.index(e.label))
        )
        return grouped(entries, lambda entry: entry.label)

    @functools.cached_property
    def seeds(self) -> int | None:
        """The number that all entries have, so that the caption can give it."""
        counts = {len(entry.all_runs) for entry in self.entries if entry.runs}
        whole = not any(entry.diverged and entry.runs for entry in self.entries)
        return counts.pop() if len(counts) == 1 and whole else None

    def table(
        self, label: str, sentences: Sequence[str], columns: Sequence[tuple[Heading, list[Cell]]]
    ) -> Table:
        scenario = f", {self.columns[0].label}" if len(self.columns) == 1 else ""
        caption = f"{self.comparison.title}{scenario}: {' '.join(filter(None, sentences))}"
        methods = [Cell(row[0].label) for row in self.rows]
        header, cells = zip((Heading("Method"), methods), *columns, strict=True)
        return Table(caption, header, list(zip(*cells, strict=True)), label=label)

    def cells(self, column: Column, cell: Callable[[Entry], Cell]) -> list[Cell]:
        own = {entry.label: cell(entry) for entry in column.entries}
        return [own.get(row[0].label, Cell(ABSENT)) for row in self.rows]

    def scores(self, column: Column, field: str, counted: bool) -> list[Cell]:
        metric = self.comparison.metric
        found = {e.label: measures.estimate(e.values(field), self.errors) for e in column.entries}
        shown = [float(rounded(mean, metric)) for mean, _ in found.values() if mean is not None]
        best = (max if measures.more_is_better(field, metric) else min)(shown, default=None)

        def cell(entry: Entry) -> Cell:
            mean, error = found[entry.label]
            note = f"({_seeds(entry)})" if counted and not self.seeds else ""
            if not entry.runs and counted:
                return Cell(entry.withheld or "diverged")
            if mean is None:
                return Cell(ABSENT)
            text, spread = rounded(mean, metric), "" if error is None else rounded(error, metric)
            bold = len(shown) > 1 and float(text) == best
            return Cell(f"{text} ± {spread}" if spread else text, bold, note)

        return self.cells(column, cell)

    def cost(self, field: str) -> list[Cell]:
        values = ([measures.costs(e)[field] for e in row if e.runs] for row in self.rows)
        return [Cell(_span(field, own)) for own in values]

    def spread_note(self) -> str:
        spread = ERRORS[self.errors]
        if self.seeds:
            return "One seed." if self.seeds == 1 else f"Mean ± {spread} over {self.seeds} seeds."
        left_out = ", without those that diverged" if any(e.diverged for e in self.entries) else ""
        scored = any(entry.runs for entry in self.entries)
        return f"Mean ± {spread} over (n) seeds{left_out}." if scored else ""

    def protocol_notes(self) -> Iterator[str]:
        yield scoring_note(self.columns)
        if any(entry.chosen for entry in self.entries):
            yield "Swept settings were chosen on validation data."
        if any(entry.withheld in (UNFINISHED, NO_WINNER) for entry in self.entries):
            yield "A sweep that is unfinished, or has no winner, shows no test score."
        revisions = sorted({entry.settings["revision"] for entry in self.entries})
        if len(revisions) > 1:
            listed = ", ".join(map(names.revision_name, revisions))
            yield f"The training rules differ between these runs: {listed}."
        yield f"Setup: {self.comparison.setup}."

    def known(self, fields: Sequence[str]) -> list[str]:
        """Those that any entry has a value of, and "final", whose cells say why one has none."""

        def has(entry: Entry, field: str) -> bool:
            if field in COSTS:
                return measures.costs(entry)[field] is not None
            return field == "final" or bool(entry.values(field))

        return [field for field in fields if any(has(entry, field) for entry in self.entries)]

    def heading(self, column: Column, field: str, metrics: Sequence[str]) -> Heading:
        """It leaves to the caption what all columns of scores share."""
        scenario = column.label if len(self.columns) > 1 else ""
        if len(metrics) > 1:
            return Heading(METRICS[field].heading, scenario)
        own = self.comparison.score_name.capitalize() if field == "final" else None
        return Heading(scenario or own or METRICS[field].heading)

    def meanings(self, metrics: Sequence[str]) -> Iterator[str]:
        score = self.comparison.score_name
        if metrics == ["final"]:
            yield f"final test {score}, averaged over tasks."
            return
        yield f"metrics of {score}." if metrics else "costs."
        for field in metrics:
            yield METRICS[field].meaning.format(score.removesuffix(" (%)"))
            if field == "anytime":
                yield f"It is measured on a sample of the {self.entries[0].curve_data} data."
                runs = [run for e in self.entries if e.values(field) for run in e.runs]
                if len({run.settings.get("curves.every") for run in runs} - {None}) > 1:
                    yield "Runs differ in how often it was measured, which can shift it."

    def measured(self, label: str, fields: Sequence[str]) -> Table:
        """Each of the metrics for each scenario, and then the costs."""
        metrics, costs = ([f for f in fields if f in kind] for kind in (METRICS, COSTS))
        counted = (self.known(metrics) or metrics)[:1]
        scores = [
            (self.heading(column, field, metrics), self.scores(column, field, field in counted))
            for column in self.columns
            for field in metrics
        ]
        spent = [(Heading(COSTS[field].heading), self.cost(field)) for field in costs]
        shown = [cell for _, own in scores + spent for cell in own]

        sentences = list(self.meanings(metrics))
        if metrics:
            sentences.append(self.spread_note())
        if any(cell.bold for cell in shown):
            sentences.append("The best of each column is bold.")
        sentences += (COSTS[field].meaning for field in costs)
        if any("–" in cell.text[1:] for _, own in spent for cell in own):
            sentences.append("A range spans the scenarios.")
        if Cell(ABSENT) in shown:
            sentences.append("A dash is undefined or not recorded.")
        sentences += self.protocol_notes() if metrics else [f"Setup: {self.comparison.setup}."]
        leading = fields.index(metrics[0]) if metrics else 0  # Costs that are named first.
        return self.table(label, sentences, spent[:leading] + scores + spent[leading:])

    def differences(self) -> Iterator[Table]:
        """If any seeds pair up."""
        metric, bases = self.comparison.metric, map(self.arrangement.baseline_of, self.columns)
        paired = [
            (column, base)
            for column, base in zip(self.columns, bases, strict=True)
            if any(measures.differences(entry, base) for entry in column.entries)
        ]

        def cell(base: Entry | None, entry: Entry) -> Cell:
            pairs = measures.differences(entry, base)
            mean, error = measures.estimate(pairs, "ci95")
            if mean is None:
                return Cell("baseline" if entry is base else ABSENT)
            text = rounded(mean, metric, "+")
            if error is not None:
                text += f" [{', '.join(rounded(mean + e, metric, '+') for e in (-error, error))}]"
            return Cell(text, note="" if len(counts) == 1 else f"({len(pairs)})")

        if paired:
            counts = {len(measures.differences(e, b)) for c, b in paired for e in c.entries} - {0}
            over = names.count(min(counts), "pair") if len(counts) == 1 else "(n) pairs"
            sentences = [
                f"final test {self.comparison.score_name} less the baseline's, paired by seed.",
                "One pair." if counts == {1} else f"Mean [95% t-interval] over {over}.",
                *self.protocol_notes(),
            ]
            cells = [
                (
                    Heading(column.label if len(self.columns) > 1 else "Difference"),
                    self.cells(column, functools.partial(cell, base)),
                )
                for column, base in paired
            ]
            yield self.table("differences", sentences, cells)

    def chosen(self) -> Iterator[Table]:
        """If validation data chose any settings."""
        rows, edges = [], False
        scenarios = {id(entry): column.label for column in self.columns for entry in column.entries}
        for entry in (entry for row in self.rows for entry in row):
            for key, value in entry.chosen.items():
                runs = [run for run in entry.all_runs if key in run.tuned]
                tried = list(dict.fromkeys(value for run in runs for value in run.tried(key)))
                edge = any(key in run.edges for run in runs)
                texts = (
                    *(entry.label, scenarios[id(entry)], names.setting_name(key)),
                    *(names.setting_value(value) + (" †" if edge else ""), _tried(tried)),
                )
                rows.append([Cell(text) for text in texts])
                edges |= edge
        if rows:
            first = {
                r.settings["validation.first_tasks"]
                for e in self.entries
                if e.chosen
                for r in e.all_runs
            }
            tasks = " or ".join(f"the first {n} tasks" if n else "all tasks" for n in first)
            caption = (
                f"{self.comparison.title}: the settings with the best validation "
                f"{self.comparison.score_name.removesuffix(' (%)')} after {tasks}."
                f"{' † marks the least or greatest value tried.' if edges else ''}"
            )
            header = [
                Heading(text) for text in ("Method", "Scenario", "Setting", "Chosen", "Tried")
            ]
            yield Table(caption, header, rows, len(header), "settings")


def _tried(values: Sequence[Any]) -> str:
    """
    >>> _tried([0.1, 0.01]), _tried(range(1000, 1009)), _tried(["sgd", "adam"])
    ('0.01; 0.1', '9 from 1,000 to 1,008', 'sgd; adam')
    """
    ordered = all(type(value) in (int, float) for value in values)
    texts = [names.setting_value(value) for value in (sorted(values) if ordered else values)]
    if ordered and len(texts) > 6:
        return f"{len(texts)} from {texts[0]} to {texts[-1]}"
    return "; ".join(texts)


def tables(
    comparison: Comparison, arrangement: Arrangement, errors: str, fields: Sequence[str]
) -> Iterator[Table]:
    """The scores and costs that `fields` names, or else the usual ones; differences; settings."""
    scenarios = comparison.columns
    sheet = _Sheet(comparison, scenarios, arrangement, errors)
    if fields:
        plans = {"scores": fields}
    elif len(scenarios) < 3:
        plans = {"final": ("final", *COSTS), "metrics": _FURTHER}
    else:
        stored, time = ("stored_examples", "stored_bytes"), ("updates", "train_seconds")
        plans = {"final": ("final", *stored), "metrics": _FURTHER, "costs": time}
    for label, own in plans.items():
        metrics = sum(field in METRICS for field in fields or sheet.known(own))
        parts = {label: sheet}
        if len(scenarios) > 1 and metrics > 1 and metrics * len(scenarios) > _SIDE_BY_SIDE:
            parts = {
                f"{label}-{c.label}": dataclasses.replace(sheet, columns=[c]) for c in scenarios
            }
        for name, part in parts.items():
            if shown := fields or part.known(own):
                yield part.measured(name, shown)
    yield from sheet.differences()
    yield from sheet.chosen()
