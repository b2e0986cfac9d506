"""What the tables of a report say, and the rows of tables.csv."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import rich.filesize

from bcl_jax.report import names
from bcl_jax.report.comparisons import Arrangement, Column, Comparison, Entry, scoring_note
from bcl_jax.report.folders import NO_WINNER, UNFINISHED
from bcl_jax.report.markup import Bold, Table
from bcl_jax.report.measures import (
    ABSENT,
    COSTS,
    ERRORS,
    METRICS,
    OVERALL,
    mean_and_error,
    mean_text,
    rounded,
)
from bcl_jax.store.keys import Role, role
from bcl_jax.store.results import grouped

_FURTHER = *OVERALL, "forgetting", "generalization", "backward_transfer"
_CSV_METRICS = *OVERALL, "forgetting", "backward_transfer", "forward_transfer", "generalization"
"""New columns go last, for programs that read the file by position."""
_SIDE_BY_SIDE = 6
"""The most columns of scores in one table. Beyond it, each scenario gets its own."""


def _estimate(values: Sequence[float], errors: str) -> tuple[float | None, float | None]:
    """The mean and its error bar, or None for either that is undefined."""
    if len(values) < 2:
        return float(values[0]) if values else None, None
    mean, error = mean_and_error(values, errors)
    return float(mean), float(error)


def _cost_range(field: str, values: Sequence[Any]) -> str:
    """A cost's least and greatest value, where the scenarios differ.

    >>> _cost_range("updates", [940, 1880]), _cost_range("train_seconds", [2.04, 2.01])
    ('940–1,880', '2.0')
    """

    def text(value: Any) -> str:
        if field == "stored_bytes":
            return rich.filesize.decimal(value, precision=2)
        if field == "train_seconds" and value < 10:
            return f"{value:.1f}" if value >= 1 else f"{value:.2g}"
        return value if isinstance(value, str) else f"{value:,.0f}"

    if not values or None in values:
        return ABSENT
    ends = sorted(values, key=lambda value: float("inf") if value == "all" else value)
    return "–".join(dict.fromkeys((text(ends[0]), text(ends[-1]))))


def _values_tried(values: Sequence[Any]) -> str:
    """A swept setting's values, or their range if they are many numbers.

    >>> _values_tried([0.1, 0.01, 0.1]), _values_tried(range(1000, 1009))
    ('0.01; 0.1', '9 from 1,000 to 1,008')
    """
    values = list(dict.fromkeys(values))
    ordered = all(type(value) in (int, float) for value in values)
    texts = [names.setting_value(value) for value in (sorted(values) if ordered else values)]
    if ordered and len(texts) > 6:
        return f"{len(texts)} from {texts[0]} to {texts[-1]}"
    return "; ".join(texts)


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
        rank = self.arrangement.rank
        entries = sorted(self.entries, key=lambda entry: (rank(entry), labels.index(entry.label)))
        return grouped(entries, lambda entry: entry.label)

    @functools.cached_property
    def seeds(self) -> int | None:
        """The number of seeds, if all entries have the same, so that the caption can give it."""
        counts = {len(runs) for e in self.entries if e.runs for runs in (e.runs, e.all_runs)}
        return counts.pop() if len(counts) == 1 else None

    def known(self, fields: Sequence[str]) -> list[str]:
        """The fields that any entry has, and "final", whose cells say why an entry has none."""
        return [
            field
            for field in fields
            if field == "final"
            or any(field in e.costs if field in COSTS else e.values(field) for e in self.entries)
        ]

    def _table(
        self, label: str, sentences: Sequence[str], columns: Sequence[tuple[str, list[str]]]
    ) -> Table:
        scenario = self.columns[0].label if len(self.columns) == 1 else ""
        title = names.joined(self.comparison.title, scenario)
        caption = " ".join(
            filter(None, [f"{title}:", *sentences, f"Setup: {self.comparison.setup}."])
        )
        header, cells = zip(("Method", [row[0].label for row in self.rows]), *columns, strict=True)
        return Table(header, list(zip(*cells, strict=True)), caption, label=label)

    def _cells(self, column: Column, cell: Callable[[Entry], str]) -> list[str]:
        own = {entry.label: cell(entry) for entry in column.entries}
        return [own.get(row[0].label, ABSENT) for row in self.rows]

    def _scores(self, column: Column, field: str, counted: bool) -> list[str]:
        """A metric's cells. If `counted`, each gives its number of seeds, or why it has none."""
        metric = self.comparison.metric
        found = {e.label: values for e in column.entries if (values := e.values(field))}
        shown = {label: float(rounded(sum(v) / len(v), metric)) for label, v in found.items()}
        # Errors enter forgetting and the transfers negated, so those keep their direction.
        maximise = field.endswith("transfer") or (field != "forgetting" and metric == "accuracy")
        best = (max if maximise else min)(shown.values()) if len(set(shown.values())) > 1 else None

        def cell(entry: Entry) -> str:
            if not entry.runs and counted:
                return entry.withheld or "diverged"
            if entry.label not in found:
                return ABSENT
            text = mean_text(found[entry.label], metric, self.errors)
            if counted and not self.seeds:
                text += f" ({names.share(len(entry.runs), len(entry.all_runs))})"
            return Bold(text) if shown[entry.label] == best else text

        return self._cells(column, cell)

    def _costs(self, field: str) -> list[str]:
        values = ([entry.costs.get(field) for entry in row if entry.runs] for row in self.rows)
        return [_cost_range(field, own) for own in values]

    def _heading(self, column: Column, field: str, metrics: Sequence[str]) -> str:
        """A heading leaves to the caption what all columns of scores share."""
        scenario, heading = column.label if len(self.columns) > 1 else "", METRICS[field].heading
        if len(metrics) > 1:
            return f"{scenario}: {heading}" if scenario else heading
        return scenario or (
            self.comparison.score_name.capitalize() if field == "final" else heading
        )

    def _meanings(self, metrics: Sequence[str]) -> Iterator[str]:
        score = self.comparison.score_name
        if metrics == ["final"]:
            yield f"final test {score}, averaged over tasks."
            return
        yield f"metrics of {score}." if metrics else "costs."
        for field in metrics:
            yield METRICS[field].meaning.format(score.removesuffix(" (%)"))
            if field == "anytime":
                runs = [run for e in self.entries if e.values(field) for run in e.runs]
                split = names.curve_split(run.record for run in runs)
                yield f"It is measured on a sample of the {split} data."
                configs = (run.workdir.results["config"] for run in runs)
                if len({config["curves"]["every"] for config in configs if "curves" in config}) > 1:
                    yield "Runs differ in how often it was measured, which can shift it."

    def _spread_note(self) -> str:
        spread = ERRORS[self.errors]
        if self.seeds:
            return "One seed." if self.seeds == 1 else f"Mean ± {spread} over {self.seeds} seeds."
        left_out = ", without those that diverged" if any(e.diverged for e in self.entries) else ""
        scored = any(entry.runs for entry in self.entries)
        return f"Mean ± {spread} over (n) seeds{left_out}." if scored else ""

    def _protocol_notes(self) -> Iterator[str]:
        yield scoring_note(self.columns)
        if any(entry.chosen for entry in self.entries):
            yield "Swept settings were chosen on validation data."
        if any(entry.withheld in (UNFINISHED, NO_WINNER) for entry in self.entries):
            yield "A sweep that is unfinished, or has no winner, shows no test score."
        if len(revisions := sorted({entry.settings["revision"] for entry in self.entries})) > 1:
            listed = ", ".join(map(names.revision_name, revisions))
            yield f"The training rules differ between these runs: {listed}."

    def measured(self, label: str, fields: Sequence[str]) -> Table:
        """The table of each metric among `fields` in each scenario, and of the costs."""
        metrics, costs = ([f for f in fields if f in kind] for kind in (METRICS, COSTS))
        counted = (self.known(metrics) or metrics)[:1]
        scores = [
            (self._heading(column, field, metrics), self._scores(column, field, field in counted))
            for column in self.columns
            for field in metrics
        ]
        spent = [(COSTS[field].heading, self._costs(field)) for field in costs]
        shown = [cell for _, own in scores + spent for cell in own]
        sentences = [*self._meanings(metrics), self._spread_note() if metrics else ""]
        if any(isinstance(cell, Bold) for cell in shown):
            sentences.append("The best of each column is bold.")
        sentences += (COSTS[field].meaning for field in costs)
        if any("–" in cell[1:] for cell in shown):
            sentences.append("A range spans the scenarios.")
        if ABSENT in shown:
            sentences.append("A dash is undefined or not recorded.")
        sentences += self._protocol_notes() if metrics else []
        leading = fields.index(metrics[0]) if metrics else 0  # Costs that are named first.
        return self._table(label, sentences, spent[:leading] + scores + spent[leading:])

    def differences(self) -> Iterator[Table]:
        """The table of each entry less the baseline, if any seeds pair up."""
        paired = [(column, self.arrangement.baseline_of(column)) for column in self.columns]
        paired = [(c, base) for c, base in paired if any(e.differences(base) for e in c.entries)]
        if not paired:
            return
        counts = {len(e.differences(base)) for c, base in paired for e in c.entries} - {0}
        signed = functools.partial(rounded, metric=self.comparison.metric, sign="+")

        def cell(baseline: Entry | None, entry: Entry) -> str:
            mean, error = _estimate(pairs := entry.differences(baseline), "ci95")
            if mean is None:
                return "baseline" if entry is baseline else ABSENT
            interval = "" if error is None else f" [{signed(mean - error)}, {signed(mean + error)}]"
            return signed(mean) + interval + (f" ({len(pairs)})" if len(counts) > 1 else "")

        over = names.count(min(counts), "pair") if len(counts) == 1 else "(n) pairs"
        sentences = [
            f"final test {self.comparison.score_name} less the baseline's, paired by seed.",
            "One pair." if counts == {1} else f"Mean [95% t-interval] over {over}.",
            *self._protocol_notes(),
        ]
        columns = []
        for column, baseline in paired:
            heading = column.label if len(self.columns) > 1 else "Difference"
            columns.append((heading, self._cells(column, functools.partial(cell, baseline))))
        yield self._table("differences", sentences, columns)

    def chosen(self) -> Iterator[Table]:
        """The table of the settings that validation data chose, if it chose any."""
        rows, stages = [], {}
        scenarios = {id(entry): column.label for column in self.columns for entry in column.entries}
        for entry in (entry for row in self.rows for entry in row):
            for key, value in entry.chosen.items():
                runs = [run for run in entry.all_runs if key in run.tuned]
                tried = _values_tried([value for run in runs for value in run.tried(key)])
                mark = " †" if any(key in run.edges for run in runs) else ""
                setting = names.setting_name(key), names.setting_value(value) + mark
                rows.append((entry.label, scenarios[id(entry)], *setting, tried))
                first = entry.settings["validation.first_tasks"]
                stages[first] = f"the first {first} tasks" if first else "all tasks"
        if rows:
            score = self.comparison.score_name.removesuffix(" (%)")
            caption = f"the settings with the best validation {score} after "
            caption = f"{self.comparison.title}: {caption}{' or '.join(stages.values())}."
            if any(row[3].endswith("†") for row in rows):
                caption += " † marks the least or greatest value tried."
            header = "Method", "Scenario", "Setting", "Chosen", "Tried"
            yield Table(header, rows, caption, len(header), "settings")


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


def csv_rows(
    comparison: Comparison, arrangement: Arrangement, errors: str
) -> Iterator[dict[str, Any]]:
    """One unrounded row for each entry. Programs read fields by place too, so new ones go last."""
    for column, entry in ((c, entry) for c in comparison.columns for entry in c.entries):
        baseline = arrangement.baseline_of(column)
        pairs = entry.differences(baseline)
        mean, error = _estimate(entry.values("final"), errors)
        difference, ci95 = _estimate(pairs, "ci95")
        own_roles = Role.ALGORITHM, Role.HYPERPARAMETER
        own = {k: v for k, v in entry.settings.items() if role(k) in own_roles and v is not None}
        row = {
            "benchmark": comparison.key,
            "protocol": comparison.protocol,
            "metric": comparison.metric,
            "scenario": column.key,
            "method": entry.key,
            "n": len(entry.runs),
            "diverged": entry.diverged,
            "mean": mean,
            "error": error,
            "error_kind": errors,
            **{k: entry.costs.get(k) for k in ("stored_examples", "updates", "train_seconds")},
            "baseline": baseline.key if baseline else "",
            "pairs": len(pairs),
            "difference": difference,
            "difference_ci95": ci95,
            "settings": names.settings_text(own),
            "label": entry.label,
            "benchmark_label": comparison.title,
            "scenario_label": column.label,
            "scoring": column.scoring,
            "revision": entry.settings["revision"],
            "withheld": entry.withheld,
            "chosen": names.settings_text(entry.chosen),
            "stored_bytes": entry.costs.get("stored_bytes"),
        }
        for field in _CSV_METRICS:
            row[field], row[f"{field}_error"] = _estimate(entry.values(field), errors)
        yield row
