"""A table as a pair `(x, y)`: which columns are its inputs and labels, and their values."""

import collections
import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError, unknown
from bcl_jax.data.columns import EQUALS, Columns, Names, categorical, is_numbered, listing
from bcl_jax.data.labels import Label, column_key, name_of
from bcl_jax.sources import cells as cell_rules
from bcl_jax.sources.arrays import column_names
from bcl_jax.sources.tables import Table, as_table, holds_images, is_table, read_table
from bcl_jax.sources.values import numeric_inputs, raw_inputs, table_labels

LABEL = "label"
"""The column of labels, unless another is named."""
ALL = ("*",)
"""As `inputs`, keeps row numbers too."""
_WRITTEN_INDEX = re.compile(r"Unnamed: \d+.*|__index_level_\d+__|\.\.\.1|")
_ROW_NAMES = "index", "idx", "level_0", "row", "rownumber", "row_number", "no.", "nr", "#", "uid"

_log = logging.getLogger(__name__)


class Reading(NamedTuple):
    """How data is to be read: as a caller says, or as earlier data was.

    Attributes:
        columns: the names of the stored inputs so far, the encoder, and the other settings.
        tokens: whether the inputs are token ids.
        regression: whether the labels are values to predict. None leaves it to them.
        known: the classes so far.
        later: whether tasks came before.
    """

    columns: Columns = Columns()
    tokens: bool = False
    regression: bool | None = None
    known: tuple[Label, ...] = ()
    later: bool = False


class TableFiles(tuple[Path | Table, ...]):
    """The files whose rows make one split, or their tables if those are read already."""


def column_places(table: Table, names: Sequence[str], what: str) -> list[int]:
    """Each name's column, or else the one that differs in spaces and letter case alone."""
    exact, folded = collections.defaultdict(list), collections.defaultdict(list)
    for place, name in enumerate(table.names):
        exact[name].append(place)
        folded[column_key(name)].append(place)
    found = [exact[name] or folded[column_key(name)] for name in names]
    for name, places in zip(names, found, strict=True):
        if len(places) > 1:
            raise UserError(f"The {what} has {len(places)} columns {name!r}. Keep one.")
        if not places:
            raise UserError(f"The {what}: {unknown('column', name, table.names[:40])}")
    return [place for (place,) in found]


def _typed(table: Table, reading: Reading, labelled: bool, what: str) -> tuple[Table, Any]:
    """One file's table with its inputs' numbers parsed and any labels last, and their numbers."""
    source, encoded = reading.columns.source, reading.columns.encoder is not None
    label, wanted = source.label or LABEL, {*source.inputs, *reading.columns.inputs}
    try:
        last = column_places(table, [label], what) if labelled else []
    except UserError as error:
        raise UserError(f"{error}\ndata.label names the column of labels.") from None
    if labelled and label.casefold() in map(str.casefold, source.inputs):
        raise UserError(f"The column {label!r} cannot be both an input and the label.")
    places = [
        place
        for place, name in enumerate(table.names)
        if place not in last
        and (
            not wanted.isdisjoint((name, *ALL))
            or not (_WRITTEN_INDEX.fullmatch(name) or (reading.later and name == label))
        )
    ] + last
    given = [table.columns[place] for place in places]
    numbers, point = cell_rules.parse_columns(given, table.point, source.point, table.dotted)
    columns = [c if n is None or encoded else n for c, n in zip(given, numbers, strict=True)]
    columns = columns[:-1] + given[-1:] if labelled else columns
    names = tuple(table.names[place] for place in places)
    return table._replace(names=names, columns=columns, point=point), numbers[-1] if last else None


def _joined(tables: Sequence[Table], what: str) -> Table:
    """The rows of a split's files, whose columns are matched by name."""
    first, parts, rows = tables[0], [], []
    for table in tables:
        if len(table.names) != len(first.names):
            raise UserError(f"{table.file} has other columns than {first.file}.")
        parts.append([table.columns[place] for place in column_places(table, first.names, what)])
        rows += [f"{row} in {Path(table.file).name}" for row in table.rows]
    columns = list(map(np.concatenate, zip(*parts, strict=True)))
    return first._replace(columns=columns, rows=np.array(rows))


def _is_no_input(name: str, cells: np.ndarray, label: str, y: Sequence[Any]) -> bool:
    """Whether a column is empty, repeats the labels as label_text does, or numbers the rows."""
    if cell_rules.holds_raw(cells) or name.isdigit():
        return False
    if all(map(cell_rules.is_gap, cells)):
        return True
    related = not _words(name).isdisjoint(_words(label))
    if y and (related or cells.dtype == object) and _repeats(cells.tolist(), y):
        if related:
            return True
        _log.warning("Warning: the input %r tells the label exactly. See data.inputs.", name)
    if cells.dtype.kind == "f" and (cells[0] % 1 or (cells % 1).any()):
        return False
    if "id" in _words(name) or name.lower() in _ROW_NAMES:
        return len(set(cells.tolist())) > min(max(len(cells) / 2, 1), 50)
    # Under any other name, a count matters where it leads through one class after another.
    if len(y) < 20 or cells.dtype.kind not in "iuf" or not len(y) - 2 < np.ptp(cells) < 3 * len(y):
        return False
    runs = len(list(itertools.groupby(y[row] for row in np.argsort(cells))))
    return len(np.unique(cells)) == len(y) and 1 < runs == len(set(y)) < len(y) / 2


def _repeats(cells: Sequence[Any], y: Sequence[Any]) -> bool:
    """Whether a column is the labels, or has a value of its own for each class."""
    paired = (count := len(set(cells))) == len(set(y)) < len(y) / 2
    return cells == y or (paired and len(set(zip(cells, y, strict=True))) == count)


def _words(name: str) -> set[str]:
    """The words of a name such as PassengerId or label_text."""
    return set(map(str.casefold, re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])", name)))


def _choose_inputs(table: Table, reading: Reading, y: Any) -> Names:
    """The columns of inputs, where none are named."""
    if reading.tokens:
        return "input_ids", *(["attention_mask"] if "attention_mask" in table.names else [])
    stored, source = reading.columns.inputs, reading.columns.source
    label = name_of(getattr(y, "name", None) or source.label or LABEL)
    y = np.asarray(y, object if isinstance(y, list) else None)
    flat = y.shape == table.rows.shape and np.isscalar(y[0])
    labels, wanted = y.tolist() if flat else [], {*stored, *categorical(stored)}
    others = dict(zip(table.names, table.columns, strict=True))
    inputs = {
        name: cells
        for name, cells in others.items()
        if source.inputs or name in wanted or not _is_no_input(name, cells, label, labels)
    } or others
    raw = [name for name, cells in inputs.items() if holds_images(cells)]
    if encoded := reading.columns.encoder is not None:
        raw += [name for name, cells in inputs.items() if name not in raw and _holds_texts(cells)]
    if (raw or encoded) and len(raw) != 1:
        raise UserError(
            f"One column must hold the texts or images, but of {listing(list(others))} "
            f"{len(raw)} could. Name it in data.inputs."
        )
    if not (chosen := tuple(raw or inputs)):
        raise UserError(f"The table has no column of inputs beside {label!r}.")
    if len(chosen) < len(others) and not reading.later and not encoded:
        left = sorted(others.keys() - chosen)
        _log.warning(
            "Warning: the inputs leave out %s. data.inputs can list others.", listing(left)
        )
    return chosen


def _holds_texts(cells: np.ndarray) -> bool:
    """Whether a column is text of which at most half is numbers."""
    texts = np.array([cell for cell in cells if isinstance(cell, str) and cell.strip()], object)
    words = (np.isnan(cell_rules.parse_numbers(texts, point)).mean() for point in ".,")
    return bool(len(texts)) and min(words) >= 0.5


def _table_inputs(table: Table, names: Names, reading: Reading, what: str) -> Any:
    places = column_places(table, names, what)
    if reading.tokens:
        keys = "input_ids", "attention_mask"
        return {key: list(table.columns[p]) for key, p in zip(keys, places, strict=False)}
    raw = len(places) == 1 and cell_rules.holds_raw(table.columns[places[0]])
    if raw or reading.columns.encoder:
        return raw_inputs(table, places, what)
    chosen = dict(zip(names, places, strict=True))
    return numeric_inputs(table, chosen, reading.columns.inputs, what)


def _tables(data: Any, reading: Reading, what: str) -> list[Any]:
    if not isinstance(data, TableFiles):
        return [as_table(data, what)]
    source, stored = reading.columns.source, reading.columns.inputs
    inputs = (() if source.inputs == ALL else source.inputs) or stored
    keys = source.label or LABEL, *(name.partition(EQUALS)[0] for name in inputs[:1])
    return [own if isinstance(own, Table) else read_table(own, keys) for own in data]


def is_tabular(data: Any) -> bool:
    return isinstance(data, TableFiles) or is_table(data)


def table_pair(data: Any, what: str, reading: Reading, labelled: bool, y: Any = None) -> Any:
    """A table as `(x, y)`, and `reading` with the columns that were chosen.

    Unless it is `labelled`, any column of labels is passed over, and `y` is the caller's.
    """
    source, tables = reading.columns.source, _tables(data, reading, what)
    if not isinstance(tables[0], Table):
        return tables[0], reading
    parts, numbers = zip(*(_typed(table, reading, labelled, what) for table in tables), strict=True)
    table = parts[0] if len(parts) == 1 else _joined(parts, what)
    if not len(table.rows):
        raise UserError(f"The {what} has no rows.")
    if labelled:
        parsed = None if any(own is None for own in numbers) else np.concatenate(numbers)
        y = table_labels(table, parsed, reading.regression, reading.known, what)
        table = table._replace(names=table.names[:-1], columns=table.columns[:-1])
    names = _choose_inputs(table, reading, y) if source.inputs in ((), ALL) else source.inputs
    x = _table_inputs(table, names, reading, what)
    source = source._replace(point=source.point or table.point.strip("?"))
    # A frame of inputs alone leaves no column out, so a later one with more of them is refused.
    if labelled or len(names) < len(table.names):
        source = source._replace(label=source.label or (LABEL if labelled else None), inputs=names)
    columns = reading.columns._replace(inputs=reading.columns.inputs or column_names(x))
    return (x, y), reading._replace(columns=columns._replace(source=source))


def is_array_like(x: Any, reading: Reading) -> bool:
    """Whether a frame of inputs is taken as it is: it has no names to go by, or is one-hot."""
    names, stored = column_names(x), reading.columns.inputs
    unnamed = bool(names and stored) and is_numbered(names) and not categorical(stored)
    return unnamed or len(set(names)) < len(names) or bool(categorical(names))
