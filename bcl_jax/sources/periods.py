"""Tables or files as periods of time: `period_stream`."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError, check_choice
from bcl_jax.data import periods
from bcl_jax.data.columns import listing
from bcl_jax.data.dataset import ArrayDataset, Split
from bcl_jax.data.hold_out import TEST_FRACTION, check_fraction
from bcl_jax.data.labels import column_key, name_of
from bcl_jax.data.streams import Stream
from bcl_jax.sources.cells import holds_dates
from bcl_jax.sources.dataset import Dataset, as_dataset
from bcl_jax.sources.dates import PERIODS, are_years, ends_in_years, joined, read_times
from bcl_jax.sources.folders import is_table_file, tables_below
from bcl_jax.sources.loading import TABLE_SAMPLE, TABLE_SAMPLE_FILE, TABLE_SAMPLE_LABEL, is_path
from bcl_jax.sources.pairs import LABEL, TableFiles, column_places
from bcl_jax.sources.streams import task_stream
from bcl_jax.sources.tables import Table, as_table, is_table, read_table

TASKS = 5
"""The equal periods of one table, unless it is told how to cut it."""
_TIME_NAMES = "date", "datetime", "timestamp"


def natural_order(paths: Sequence[Path]) -> list[Path] | None:
    """Files by the numbers in their names, 2 before 10. None if those do not tell their order.

    >>> [path.name for path in natural_order([Path("batch10.csv"), Path("batch2.csv")])]
    ['batch2.csv', 'batch10.csv']
    >>> natural_order([Path("jan.csv"), Path("feb.csv")])
    """
    # Words and numbers alternate, so the numbers have the odd places.
    keys = {
        path: [int(p) if n % 2 else p for n, p in enumerate(re.split(r"(\d+)", str(path).lower()))]
        for path in paths
    }
    ordered = sorted(paths, key=keys.__getitem__)
    for one, other in itertools.pairwise(map(keys.__getitem__, ordered)):
        changes = [a for a, b in zip(one, other, strict=False) if a != b]
        if not changes or isinstance(changes[0], str):
            return None
    # Several numbers, as in 12-23 and 01-24, may be a date in any order, unless a year leads.
    numbers = list(zip(*(key[1::2] for key in keys.values()), strict=False))
    varying = [place for place, own in enumerate(numbers) if len(set(own)) > 1]
    if len(varying) > 1 and not any(map(are_years, numbers[: varying[0] + 1])):
        return None
    return None if any(ends_in_years(numbers[place]) for place in varying) else ordered


def _parts(source: Any) -> tuple[list[Any], bool]:
    """The files or frames of a source, and whether their order is known without dates."""
    if is_path(source) and os.fspath(source) == TABLE_SAMPLE:
        return [TABLE_SAMPLE_FILE], True
    if is_path(source) and (folder := Path(source).expanduser()).is_dir():
        if not (files := tables_below(folder)):
            raise UserError(f"{folder} holds no .csv, .tsv, .xlsx or .parquet file.")
        ordered = natural_order(files)
        return ordered or files, ordered is not None
    parts = [source] if is_path(source) or is_table(source) else list(source)
    if not parts or not all(is_table(p) or (is_path(p) and is_table_file(p)) for p in parts):
        raise UserError(
            "Periods come from a table, such as a .csv file or a frame, from a list or a folder "
            f"of tables, or from a pair (x, y). {str(source)[:80]!r} is none of those."
        )
    parts = [Path(part).expanduser() if is_path(part) else part for part in parts]
    return (natural_order(parts) if all(map(is_path, parts)) else None) or parts, True


def _read(part: Any, number: int, label: str) -> Table:
    if is_path(part):
        return read_table(part, (label,))
    index: Any = getattr(part, "index", None)
    dated = hasattr(index, "year") and index.name not in part.columns
    if not isinstance(table := as_table(part.reset_index() if dated else part, "table"), Table):
        raise UserError("Periods come from tables with named columns, or from a pair (x, y).")
    return table._replace(file=f"table {number}")


def _time_columns(table: Table, time: str | Sequence[str] | None, label: str) -> list[str]:
    """The columns that `time` names, or else the one column of dates, if there is one."""
    if time is not None:
        return [time] if isinstance(time, str) else list(map(name_of, time))
    columns = zip(table.names, table.columns, strict=True)
    found = [n for n, cells in columns if holds_dates(cells) and column_key(n) != column_key(label)]
    found = found or [name for name in table.names if name.lower() in _TIME_NAMES and name != label]
    if len(found) > 1:
        raise UserError(
            f"The columns {listing(found)} all hold dates or times. Name one as `time`, or a "
            "date and its time of day."
        )
    return found


def _split_off_times(table: Table, names: Sequence[str]) -> tuple[Table, np.ndarray]:
    """The table without these columns, and their cells joined."""
    places = column_places(table, names, f"table {table.file}")
    cells = joined([table.columns[place] for place in places])
    kept = [place for place in range(len(table.names)) if place not in places]
    others = tuple(table.names[place] for place in kept)
    return table._replace(names=others, columns=[table.columns[place] for place in kept]), cells


def _labels_alone(tables: Sequence[Table], options: dict[str, Any]) -> ArrayDataset:
    """A series whose only inputs will be its own past. The reader needs one, so it gets zeros."""
    tables = [
        table._replace(
            names=(*table.names, "zero"), columns=[*table.columns, np.zeros(len(table.rows))]
        )
        for table in tables
    ]
    options = options | {"regression": True}
    dataset = Dataset(TableFiles(tables), **options)
    (x, y), columns = dataset.train, dataset.columns._replace(inputs=())
    return ArrayDataset({"training": Split(x[:, :0], y)}, dataset.head, columns)


def _read_tables(
    source: Any, time: Any, every: str | None, forecast: bool, options: dict[str, Any]
) -> tuple[ArrayDataset, np.ndarray | None, np.ndarray | None, np.ndarray]:
    """All rows as one data set, and each row's time, calendar period and file."""
    parts, ordered = _parts(source)
    if parts[0] is TABLE_SAMPLE_FILE:
        options = options | {"label": options.get("label") or TABLE_SAMPLE_LABEL}
    label = name_of(options.get("label") or LABEL)
    tables = [_read(part, number, label) for number, part in enumerate(parts, 1)]
    files = np.repeat(np.arange(len(tables)), [len(table.rows) for table in tables])
    times = calendar = None
    if not len(files):
        raise UserError("The table has no rows.")
    if names := _time_columns(next(t for t in tables if len(t.rows)), time, label):
        tables, cells = map(list, zip(*(_split_off_times(t, names) for t in tables), strict=True))
        rows = np.array([f"{row} of {table.file}" for table in tables for row in table.rows])
        times, calendar = read_times(np.concatenate(cells), rows, " ".join(names), every)
    elif not ordered:
        raise UserError(
            f"The names {listing([path.name for path in parts])} do not tell the files' order. "
            "Number them, with any year first, or name their column of dates as `time`. In "
            "Python, a list of such files keeps its order."
        )
    alone = forecast and len(tables[0].names) == 1
    dataset = _labels_alone(tables, options) if alone else Dataset(TableFiles(tables), **options)
    return dataset, times, calendar, files


def read_periods(
    source: Any,
    *,
    time: str | Sequence[str] | None = None,
    every: str | None = None,
    tasks: int | None = None,
    usual_tasks: int = TASKS,
    history: int = 1,
    horizon: int = 0,
    test_fraction: float = TEST_FRACTION,
    validation_fraction: float = 0.0,
    **options: Any,
) -> list[ArrayDataset]:
    """The data sets of `period_stream`. `usual_tasks` cuts one table where nothing else does."""
    if every is not None:
        check_choice("period", every, PERIODS)
        if tasks is not None:
            raise UserError("Give `every` or a number of tasks, not both.")
    fractions = {"test": test_fraction}
    fractions |= {"validation": validation_fraction} if validation_fraction else {}
    for name, fraction in fractions.items():
        check_fraction(name, fraction)
    in_memory = isinstance(source, tuple) and not any(map(is_path, source))
    if in_memory or isinstance(source, ArrayDataset):
        dataset, times, calendar = as_dataset(source, **options), None, None
        files = np.zeros(len(dataset.train.y), int)
        if len(dataset.splits) > 1 or time is not None:
            raise UserError("Give all examples as one pair (x, y) in order of time, or as a table.")
    else:
        dataset, times, calendar, files = _read_tables(source, time, every, horizon != 0, options)
    if every and times is None:
        raise UserError(f"To cut by {every}, name the table's column of dates as `time`.")
    dated, times = times is not None, np.zeros_like(files) if times is None else times
    if (windowed := (history, horizon) != (1, 0)) and dated and times.max() < len(times):
        raise UserError("history and horizon count rows, so no two rows may have one time.")
    order = periods.time_order(dataset, times)
    if windowed:
        dataset = periods.windows(dataset, order, history, horizon)
        kept, order = order[history + horizon - 1 :], np.arange(len(dataset.train.y))
        # Windows overlap, so they are in order of time even where they have no dates.
        times, files, calendar = order, files[kept], None if calendar is None else calendar[kept]
    if calendar is not None:
        starts = periods.period_starts(calendar[order])
    elif tasks is not None or files.min() == files.max():
        starts = periods.equal_starts(times[order], usual_tasks if tasks is None else tasks)
    else:
        order, starts = periods.by_file(order, files, times)
    rows = np.split(order, starts)
    return periods.cut_periods(dataset, rows, times, fractions, max(horizon - 1, 0))


def period_stream(
    source: Any,
    label: str | None = None,
    time: str | Sequence[str] | None = None,
    every: str | None = None,
    *,
    tasks: int | None = None,
    history: int = 1,
    horizon: int = 0,
    test_fraction: float = TEST_FRACTION,
    validation_fraction: float = 0.0,
    **options: Any,
) -> Stream:
    """Data that drifts, as one task for each period of time. See docs/drift.md.

    Each period is tested on its end, so that nothing is trained on what comes after its tests.
    Without `every` or `tasks`, each file is a period, and a single table is cut into five.

    Args:
        source: a table, a list or a folder of tables, the bundled "weather_sample", or `(x, y)`.
            Files go by their dates, or else by the numbers in their names.
        label: the column of classes, or of numbers to predict.
        time: the column of dates or times, in any order, or the columns of their parts.
            By default it is the table's column of dates. Without one, the rows are in order.
        every: "day", "week", "month", "quarter" or "year".
        tasks: cuts all rows into this many equal periods instead.
        history: gives each example the inputs of this many consecutive rows.
        horizon: predicts the label this many rows after those. A number to predict is then an
            input too.
        test_fraction: the share of each period to test on.
        validation_fraction: the share of the rest to validate on, again from its end.
        **options: `inputs`, `regression`, `encoder` or `image_size`, as in `Dataset`.

    Returns:
        The stream.

    Raises:
        UserError: if a date is ambiguous, or the files' order is.

    Examples:
        >>> import bcl_jax
        >>> stream = bcl_jax.period_stream("weather_sample", tasks=2)
        >>> stream.sizes, stream.test_sizes
        ((1460, 1460), (365, 365))
    """
    datasets = read_periods(
        source,
        time=time,
        every=every,
        tasks=tasks,
        history=history,
        horizon=horizon,
        test_fraction=test_fraction,
        validation_fraction=validation_fraction,
        label=label,
        **options,
    )
    return task_stream(datasets)
