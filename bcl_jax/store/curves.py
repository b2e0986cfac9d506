"""A workdir's curves.csv, which holds the training curves of its runs, one value to a row."""

import collections
import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import append_bytes, csv_bytes, csv_cell, exists, read_bytes, write_bytes
from bcl_jax.store.results import RunRecord

FILENAME = "curves.csv"
COLUMNS = ("seed", "task", "step", "total_step", "metric", "tested_task", "value")
"""These follow one column for each swept key."""

Sweep = Mapping[str, Sequence[Any]]
"""All values that each swept key has had in a workdir."""
RunKey = tuple[str, ...]
"""The cells that tell a run's rows from the others: its swept values and its seed."""
Row = tuple[int, int, int, str, int | str, Any]
"""The cells that follow a run's key."""


def header(swept: Iterable[str]) -> list[str]:
    return [*sorted(swept), *COLUMNS]


def run_key(swept: Iterable[str], overrides: Mapping[str, Any], seed: int) -> RunKey:
    return (*(str(csv_cell(overrides.get(key, ""))) for key in sorted(swept)), str(seed))


class Curve(NamedTuple):
    """One run's points. Tasks count from 1, and `step` is the batches done within the task."""

    task: np.ndarray
    step: np.ndarray
    total_step: np.ndarray
    scores: np.ndarray
    """`[points, tasks]`"""
    diagnostics: dict[str, np.ndarray]
    split: str
    """The examples that were scored: "validation" or "test"."""


def unreadable(workdir: Path, cause: object) -> UserError:
    return UserError(
        f"Cannot read {workdir / FILENAME}: {cause}. If a spreadsheet has saved it, restore it "
        "from a copy, or move it away to go on without those curves."
    )


def _by_value(cells: Iterable[str]) -> RunKey:
    """Cells with their numbers in one spelling, since 1 and 1.0 are the same setting."""

    def spelled(cell: str) -> str:
        try:
            return str(float(cell))
        except ValueError:
            return cell

    return tuple(map(spelled, cells))


def _rows(workdir: Path, sweep: Sweep) -> Iterator[tuple[RunKey, list[str]]]:
    """Each row, after its run's key `_by_value`. A row that no run can have written is refused."""
    content, names = read_bytes(workdir / FILENAME), header(sweep)
    known = [_by_value(["", *(str(csv_cell(v)) for v in sweep[key])]) for key in sorted(sweep)]
    try:
        rows = list(csv.reader(io.StringIO(content.decode("utf-8-sig", "replace"), newline="")))
        if rows[:1] != [names]:
            raise ValueError(f"its first line must be {','.join(names)}")
        if len(rows[-1]) < len(names) and not content.endswith(b"\n"):
            rows.pop()  # A killed process has torn it, so its run is unfinished.
        for row in filter(None, rows[1:]):
            if len(row) != len(names) or not row[len(sweep)].isdigit():
                raise ValueError(f"no run wrote the row {','.join(row)}")
            key = _by_value(row[: len(sweep) + 1])
            for name, cell, values in zip(names, key, known, strict=False):
                if cell not in values:
                    raise ValueError(f"no run has {name}={cell}")
            yield key, row
    except (csv.Error, ValueError) as error:
        raise unreadable(workdir, error) from None


def keep_runs(workdir: Path, sweep: Sweep, finished: Iterable[RunRecord]) -> None:
    """Drops the rows of the sweep's unfinished runs."""
    if not exists(workdir / FILENAME):
        return
    kept = {_by_value(run_key(sweep, run["overrides"], run["seed"])) for run in finished}
    rows = [row for key, row in _rows(workdir, sweep) if key in kept]
    write_bytes(workdir / FILENAME, csv_bytes([header(sweep), *rows]))


def point_rows(
    points: Iterable[Mapping[str, np.ndarray]], run: int, metrics: Sequence[str]
) -> Iterator[Row]:
    """One run's rows, from points whose arrays lead with the run axis."""
    for point in points:
        values = {name: array[run] for name, array in point.items()}
        task, step, total = (int(values.pop(name)) for name in ("task", "step", "total_step"))
        scores = values.pop("scores")
        for name in sorted(values):
            yield task + 1, step, total, name, "", values[name]
        for tested, score in enumerate(scores):
            yield task + 1, step, total, metrics[tested], tested + 1, score


def append_rows(workdir: Path, swept: Iterable[str], runs: Mapping[RunKey, Iterable[Row]]) -> None:
    if not exists(workdir / FILENAME):
        write_bytes(workdir / FILENAME, csv_bytes([header(swept)]))
    append_bytes(workdir / FILENAME, csv_bytes((*k, *row) for k in runs for row in runs[k]))


def _curve(rows: Sequence[list[str]]) -> Curve:
    places = {int(total): (int(task), int(step)) for task, step, total, *_ in rows}
    totals = sorted(places)
    index = {total: place for place, total in enumerate(totals)}
    scores = np.full((len(totals), max(int(row[4] or 0) for row in rows)), np.nan)
    diagnostics = {name: np.full(len(totals), np.nan) for name in {r[3] for r in rows if not r[4]}}
    for _, _, total, metric, tested, value in rows:
        column = scores[:, int(tested) - 1] if tested else diagnostics[metric]
        column[index[int(total)]] = float(value or "nan")
    task, step = np.array([places[total] for total in totals]).T
    validated = any(row[4] and row[3].startswith("validation_") for row in rows)
    split = "validation" if validated else "test"
    return Curve(task, step, np.array(totals), scores, diagnostics, split)


def read_curves(workdir: Path, sweep: Sweep, runs: Iterable[RunKey]) -> dict[RunKey, Curve]:
    """The curve of each of `runs` that has one."""
    wanted, rows = {_by_value(key): key for key in runs}, collections.defaultdict(list)
    for key, row in _rows(workdir, sweep) if wanted and exists(workdir / FILENAME) else ():
        if key in wanted:
            rows[wanted[key]].append(row[len(key) :])
    try:
        return {key: _curve(own) for key, own in rows.items()}
    except ValueError as error:
        raise unreadable(workdir, error) from None
