"""What the tables of a report say."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bcl_jax.report.comparisons import Comparison, Entry
from bcl_jax.report.markup import Table
from bcl_jax.report.spread import ERRORS, mean_and_error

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


def labels(comparison: Comparison) -> list[str]:
    return list(dict.fromkeys(e.label for column in comparison.columns.values() for e in column))


def cells(comparison: Comparison, errors: str, baseline: str | None) -> Iterator[Cell]:
    """A column's baseline is its first row with that label or method, else bcl, else any."""
    for heading, entries in comparison.columns.items():
        ranked = [
            entry
            for name in (baseline, "bcl")
            for entry in entries
            if name in (entry.label, entry.settings["method.name"])
        ]
        base = [*ranked, *entries][0]
        for entry in entries:
            ours, theirs, runs = entry.finals, {} if entry is base else base.finals, entry.runs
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
                base.label,
                len(pairs),
                *_summary(pairs, "ci95"),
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
    ('940–1,880', '2.0', '?', 'all')
    """

    def text(value: float | str) -> str:
        return (
            value
            if isinstance(value, str)
            else f"{value:,.{int(0 < value < 10 and value % 1 > 0)}f}"
        )

    known = sorted(value for value in values if value is not None)
    return "–".join(dict.fromkeys(map(text, known[:1] + known[-1:]))) or "?"


def tables(comparison: Comparison, own: Sequence[Cell]) -> Iterator[Table]:
    """The final scores and, if any seeds pair up, the differences."""
    found = {(cell.method, cell.scenario): cell for cell in own}

    def grid(show: Callable[[Cell], str]) -> list[list[str]]:
        rows = []
        for label in labels(comparison):
            row = [found.get((label, heading)) for heading in comparison.columns]
            costs = [(c.stored_examples, c.updates, c.train_seconds) for c in row if c]
            scores = [show(cell) if cell else ABSENT for cell in row]
            rows.append([label, *scores, *map(_span, zip(*costs, strict=True))])
        return rows

    header = ["Method", *comparison.columns, "Stored", "Updates", "Time (s)"]
    costs = (
        "Stored is the memory's capacity in examples. Updates and training time are per run. "
        f"Protocol: {comparison.protocol}."
    )
    yield Table(
        f"{comparison.title}: final average test {comparison.score_name}. Mean ± "
        f"{ERRORS[own[0].error_kind]} over (n) seeds, without those that diverged. {costs}",
        header,
        grid(_score),
    )
    if any(cell.pairs for cell in own):
        yield Table(
            f"{comparison.title}: {comparison.score_name} less the baseline's, paired by seed. "
            f"Mean [95% t-interval] over (n) pairs. {costs}",
            header,
            grid(_difference),
        )
