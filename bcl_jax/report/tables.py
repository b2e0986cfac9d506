"""What the tables of a report say."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bcl_jax.report.comparisons import Comparison, Entry, grouped
from bcl_jax.report.error_bars import ERRORS, mean_and_error
from bcl_jax.report.markup import Table

ABSENT = "–"


class Cell(NamedTuple):
    """One method in one column, as a row of the CSV file. None stands for undefined."""

    benchmark: str
    protocol: str
    metric: str
    scenario: str
    method: str
    n: int
    diverged: int
    mean: float | None
    error: float | None
    error_kind: str
    stored_examples: int | str | None
    updates: int | None
    train_seconds: float | None
    baseline: str
    pairs: int
    difference: float | None
    difference_ci95: float | None
    settings: str


def _summary(values: Sequence[float], errors: str) -> tuple[float | None, float | None]:
    if not values:
        return None, None
    mean, error = map(float, mean_and_error(values, errors))
    return mean, None if math.isnan(error) else error


def _stored(entry: Entry) -> int | str | None:
    method = entry.settings["method.name"]
    # What a user's own method stores is unknown, unless it has the usual setting.
    usual = "all" if method == "offline" else None if ":" in method else 0
    return entry.settings.get("method.memory_size", usual)


def cells(comparison: Comparison, errors: str, baseline: str | None) -> Iterator[Cell]:
    """A column's baseline is its first row with that label or method. Unnamed, bcl or the first."""
    for heading, entries in comparison.columns.items():
        named = [e for e in entries if (baseline or "bcl") in (e.label, e.settings["method.name"])]
        base = next(iter(named if baseline else [*named, *entries]), None)
        for entry in entries:
            ours, theirs, runs = (
                entry.finals,
                base.finals if base and base is not entry else {},
                entry.runs,
            )
            pairs = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
            yield Cell(
                *comparison[:3],
                heading,
                entry.label,
                len(runs),
                len(entry.all_runs) - len(runs),
                *_summary(list(ours.values()), errors),
                errors,
                _stored(entry),
                round(statistics.fmean(r.record["updates"] for r in runs)) if runs else None,
                statistics.fmean(run.train_seconds for run in runs) if runs else None,
                base.label if base else "",
                len(pairs),
                *_summary(pairs, "ci95"),
                entry.own_settings,
            )


def _number(cell: Cell, value: float, sign: str = "") -> str:
    return f"{value:{sign}z{'.2f' if cell.metric == 'accuracy' else '.3g'}}"


def _score(cell: Cell) -> str:
    if cell.mean is None:
        return "diverged"
    error = "" if cell.error is None else f" ± {_number(cell, cell.error)}"
    total = f" of {cell.n + cell.diverged}" if cell.diverged else ""
    return f"{_number(cell, cell.mean)}{error} ({cell.n}{total})"


def _difference(cell: Cell) -> str:
    if cell.difference is None:
        return "baseline" if cell.method == cell.baseline else ABSENT
    signs = (-1, 1) if cell.difference_ci95 is not None else ()
    ends = [_number(cell, cell.difference + s * (cell.difference_ci95 or 0), "+") for s in signs]
    interval = f" [{', '.join(ends)}]" if ends else ""
    return f"{_number(cell, cell.difference, '+')}{interval} ({cell.pairs})"


def _span(values: Sequence[float | str | None]) -> str:
    """The least and the greatest, where the scenarios differ.

    >>> _span([940, 1880]), _span([2.04, 2.01]), _span([None]), _span(["all"])
    ('940–1,880', '2', '?', 'all')
    """

    def text(value: float | str) -> str:
        if isinstance(value, str):
            return value
        return f"{value:.2g}" if value < 10 else f"{value:,.0f}"

    known = sorted(value for value in values if value is not None)
    return "–".join(dict.fromkeys(map(text, known[:1] + known[-1:]))) or "?"


def _costs(own: Sequence[Cell]) -> list[str]:
    costs = [(cell.stored_examples, cell.updates, cell.train_seconds) for cell in own]
    return [_span(values) for values in zip(*costs, strict=True)]


def tables(comparison: Comparison, own: Sequence[Cell]) -> Iterator[Table]:
    """The final scores and, if any seeds pair up, the differences."""
    rows = []
    for row in grouped(own, lambda cell: cell.method):
        scores = {cell.scenario: _score(cell) for cell in row}
        shown = [scores.get(heading, ABSENT) for heading in comparison.columns]
        rows.append([row[0].method, *shown, *_costs(row)])
    runs = [run for column in comparison.columns.values() for e in column for run in e.all_runs]
    chosen = any(run.workdir.results["selection"] for run in runs)
    cost_names = ["Stored", "Updates", "Time (s)"]
    selection = "Swept settings were chosen on validation data. " if chosen else ""
    notes = (
        "Stored is the memory's capacity in examples. Updates and training time are per run. "
        f"{selection}Protocol: {comparison.protocol}."
    )
    yield Table(
        f"{comparison.title}: final average test {comparison.score_name}. Mean ± "
        f"{ERRORS[own[0].error_kind]} over (n) seeds, without those that diverged. {notes}",
        ["Method", *comparison.columns, *cost_names],
        rows,
    )
    # One row per cell, since intervals side by side are wider than a page.
    if any(cell.pairs for cell in own):
        yield Table(
            f"{comparison.title}: {comparison.score_name} less that of the scenario's baseline, "
            f"paired by seed. Mean [95% t-interval] over (n) pairs. {notes}",
            ["Method", "Scenario", "Difference", *cost_names],
            [[c.method, c.scenario, _difference(c), *_costs([c])] for c in own if c.baseline],
        )
