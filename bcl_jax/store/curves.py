"""The files of a workdir's training curves. docs/reports.md describes them."""

import collections
import contextlib
import csv
import decimal
import functools
import io
import operator
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import append_bytes, csv_bytes, csv_cell, digest, write_bytes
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


def _may_stand_for(cell: str, value: str) -> bool:
    """Whether a spreadsheet may save `value` as `cell`: 1.0 as 1, True as TRUE, or fewer digits.

    >>> [_may_stand_for(cell, "0.0031622776") for cell in ("0.00316", "3.162E-03", "0.00318")]
    [True, True, False]
    """
    try:
        shown, number = decimal.Decimal(cell), decimal.Decimal(value)
        return abs(shown - number) < decimal.Decimal(1).scaleb(int(shown.as_tuple().exponent))
    except (decimal.DecimalException, ValueError):
        return cell.casefold().removeprefix("'") == value.casefold().removeprefix("'")


def _swept_value(key: str, values: Sequence[Any], cell: str) -> str:
    """A cell of a swept key's column as it was written, or as it is if it fits no value."""
    written = [str(csv_cell(value)) for value in values]
    if cell in written:
        return cell
    fitting = [value for value in written if _may_stand_for(cell, value)]
    with contextlib.suppress(ValueError):  # 1 is 1.0 rather than a rounded 0.5.
        fitting = [value for value in fitting if float(value) == float(cell)] or fitting
    if len(fitting) > 1:
        raise ValueError(f"{key} is rounded to {cell}, which fits {' and '.join(fitting)}")
    return fitting[0] if fitting else cell


class Curve(NamedTuple):
    """One run's points. Tasks count from 1, and `step` is the batches done within the task."""

    task: np.ndarray
    step: np.ndarray
    total_step: np.ndarray
    scores: np.ndarray
    """`[points, tasks]`"""
    diagnostics: dict[str, np.ndarray]


def unreadable(workdir: Path, cause: object) -> UserError:
    return UserError(f"Cannot read {workdir / FILENAME}: {cause}. Repair or remove it.")


def _rows(workdir: Path, sweep: Sweep) -> Iterator[tuple[RunKey, list[str]]]:
    """Each row as its key, with the values as they were written, and its other cells."""
    path, names = workdir / FILENAME, header(sweep)
    restored = functools.cache(lambda key, cell: _swept_value(key, sweep[key], cell))
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            rows = csv.reader(file)
            if next(rows, None) != names:
                raise ValueError(f"its first line must be {','.join(names)}")
            # A process that was killed may have torn the last row, which is an unfinished run's.
            for row in (row for row in rows if len(row) >= len(names)):
                # pandas saves whole numbers as 1.0 in a column with gaps.
                seed, *cells = (cell.strip().removesuffix(".0") for cell in row[len(sweep) : -1])
                yield (*map(restored, sorted(sweep), row), seed), [*cells, row[-1]]
    except (OSError, csv.Error, ValueError) as error:
        raise unreadable(workdir, error) from None


def keep_runs(workdir: Path, sweep: Sweep, finished: Iterable[RunRecord]) -> None:
    """Drops the rows of the sweep's unfinished runs. A row that fits none of its runs stays."""
    if not (workdir / FILENAME).exists():
        return
    kept = {run_key(sweep, run["overrides"], run["seed"]) for run in finished}
    known = [{"", *(str(csv_cell(value)) for value in sweep[key])} for key in sorted(sweep)]

    def unfinished(key: RunKey) -> bool:
        return key not in kept and key[-1].isdigit() and all(map(operator.contains, known, key))

    rows = [(*key, *cells) for key, cells in _rows(workdir, sweep) if not unfinished(key)]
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
    if not (workdir / FILENAME).exists():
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
    return Curve(task, step, np.array(totals), scores, diagnostics)


def read_curves(workdir: Path, sweep: Sweep, runs: Iterable[RunKey]) -> dict[RunKey, Curve]:
    """The curves of those of the runs that have any."""
    rows, wanted = collections.defaultdict(list), set(runs)
    for key, cells in _rows(workdir, sweep) if wanted and (workdir / FILENAME).exists() else ():
        if key in wanted:
            rows[key].append(cells)
    try:
        return {key: _curve(own) for key, own in rows.items()}
    except ValueError as error:
        raise unreadable(workdir, error) from None


def _images_path(workdir: Path, overrides: Mapping[str, Any]) -> Path:
    return workdir / "perturbed" / f"{digest(overrides)}.npz"


def write_images(workdir: Path, overrides: Mapping[str, Any], images: Mapping[str, Any]) -> None:
    """Keeps some inputs of one run of a sweep's point, "clean" and "perturbed"."""
    np.savez(content := io.BytesIO(), **images)
    write_bytes(_images_path(workdir, overrides), content.getvalue())


def read_images(
    workdir: Path, overrides: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray] | None:
    """The clean and the perturbed inputs of a sweep's point, if it has any."""
    if not (path := _images_path(workdir, overrides)).exists():
        return None
    try:
        with np.load(io.BytesIO(path.read_bytes())) as images:
            return images["clean"], images["perturbed"]
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path}: {error}. Remove it.") from None
