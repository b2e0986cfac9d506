"""A table as a pair `(x, y)`: which columns are its inputs and labels, and their values."""

import collections
import itertools
import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError, unknown
from bcl_jax.data.columns import EQUALS, Columns, Names, categorical, is_numbered, listing
from bcl_jax.data.labels import Label, label_key, name_of, normalize_text
from bcl_jax.sources import cells as cell_rules
from bcl_jax.sources import labels as label_rules
from bcl_jax.sources.arrays import column_names
from bcl_jax.sources.tables import Table, as_table, holds_images, import_extra, is_table, read_table

LABEL = "label"
"""The column of labels, unless another is named."""
ALL = ("*",)
"""As `inputs`, keeps row numbers too."""
_WRITTEN_INDEX = re.compile(r"Unnamed: \d+.*|__index_level_\d+__|\.\.\.1|")
_ID = re.compile(r"(?i:(.*[\W_])?(id|idx|index|no|nr|num|number)\.?|row.*|level_0|#)|.*[a-z]I[dD]")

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


class TableFiles(tuple[Path, ...]):
    """The files whose rows make one split."""


def _places(table: Table, names: Sequence[str], what: str) -> list[int]:
    """Each name's column, or else the one that differs in spaces and letter case alone."""
    exact, folded = collections.defaultdict(list), collections.defaultdict(list)
    for place, name in enumerate(table.names):
        exact[name].append(place)
        folded[normalize_text(name).casefold()].append(place)
    found = [exact[name] or folded[normalize_text(name).casefold()] for name in names]
    for name, places in zip(names, found, strict=True):
        if len(places) > 1:
            raise UserError(f"The {what} has {len(places)} columns {name!r}. Keep one.")
        if not places:
            raise UserError(f"The {what}: {unknown('column', name, table.names[:40])}")
    return [place for (place,) in found]


def _typed(table: Table, reading: Reading, labelled: bool, what: str) -> Table:
    """One file's table, with numbers for the texts that spell them. Any labels come last."""
    source, encoded = reading.columns.source, reading.columns.encoder is not None
    label, wanted = source.label or LABEL, {*source.inputs, *reading.columns.inputs}
    try:
        last = _places(table, [label], what) if labelled else []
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
    numbers = cell_rules.as_numbers_or_none(given, table.point, table.dotted)
    columns = [c if n is None or encoded else n for c, n in zip(given, numbers, strict=True)]
    if labelled:
        columns[-1] = label_rules.typed_labels(
            given[-1], numbers[-1], reading.regression, reading.known
        )
    return table._replace(names=tuple(table.names[place] for place in places), columns=columns)


def _joined(tables: Sequence[Table], files: Sequence[Path], what: str) -> Table:
    """The rows of a split's files, whose columns are matched by name."""
    first, parts, rows = tables[0], [], []
    for path, table in zip(files, tables, strict=True):
        if len(table.names) != len(first.names):
            raise UserError(f"{path} has other columns than {files[0]}.")
        parts.append([table.columns[place] for place in _places(table, first.names, what)])
        rows += [f"{row} in {path.name}" for row in table.rows]
    columns = list(map(np.concatenate, zip(*parts, strict=True)))
    return first._replace(columns=columns, rows=np.array(rows))


def _is_no_input(name: str, cells: np.ndarray, label: str, y: Sequence[Any]) -> bool:
    """Whether a column is empty, numbers the rows, or repeats the labels, as label_text does."""
    if cell_rules.holds_raw(cells):
        return False
    if all(map(cell_rules.is_gap, cells)):
        return True
    if y and label.casefold() in name.casefold():
        own, y = list(map(name_of, cells)), list(map(name_of, y))
        if own == y or len({*own}) == len({*y}) == len({*zip(own, y, strict=True)}) < len(y) / 2:
            return True
    if _ID.fullmatch(name):
        whole = cells.dtype.kind != "f" or not (cells % 1).any()
        return whole and len(set(map(str, cells))) > max(len(cells) / 2, 1)
    # Under any other name, a count matters where the table is sorted by label.
    counts = len(y) >= 20 and cells.dtype != object and cells[0] in (0, 1)
    if not counts or cells[-1] < len(y) - 1 or (np.diff(cells) != 1).any():
        return False
    return len(list(itertools.groupby(y))) == len(set(y)) < len(y) / 2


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
    if len(chosen) < len(others) and not reading.later:
        left = sorted(others.keys() - chosen)
        _log.info("The inputs leave out %s. data.inputs can list others.", listing(left))
    return chosen


def _holds_texts(cells: np.ndarray) -> bool:
    """Whether a column is text of which at most half is numbers."""
    texts = np.array([cell for cell in cells if isinstance(cell, str) and cell.strip()], object)
    words = (np.isnan(cell_rules.parse_numbers(texts, point)).mean() for point in ".,")
    return bool(len(texts)) and min(words) >= 0.5


def _cell_fault(table: Table, place: int, row: int, fault: str, what: str) -> str:
    cell, name = name_of(table.columns[place][row])[:60], table.names[place]
    return f"Row {table.rows[row]} of the {what} holds {cell!r} in {name!r}, {fault}."


def _gap_faults(table: Table, places: Sequence[int], what: str) -> list[str]:
    """A message that names the rows with an empty cell in those columns, if there are any."""

    def gaps(cells: np.ndarray) -> np.ndarray:
        if cells.dtype != object:
            return ~np.isfinite(cells)
        return np.array([c != c or not str(c).strip() if np.isscalar(c) else False for c in cells])

    found = {table.names[p]: mask for p in places if (mask := gaps(table.columns[p])).any()}
    if not found:
        return []
    (name, first), rows = next(iter(found.items())), table.rows[np.any([*found.values()], axis=0)]
    return [
        f"Row {table.rows[first.argmax()]} of the {what} has nothing in the column {name!r}. Fill "
        f"in or drop such rows, {len(rows):,} in all: {listing(rows.tolist())}."
        + f" The columns with gaps are {listing(list(found))}."
        * (len(found) > 1)
    ]


def _refuse(faults: Sequence[str]) -> None:
    if faults:
        raise UserError("\n".join(faults[:20]))


def _raw_inputs(table: Table, places: Sequence[int], what: str) -> list[Any]:
    """One column's texts, images or arrays. Several texts, such as subject and body, are joined."""
    cells = table.columns[places[0]]
    if len(places) > 1:
        texts = ([name_of(c).strip() if c == c else "" for c in table.columns[p]] for p in places)
        cells = np.array(["\n".join(filter(None, row)) for row in zip(*texts, strict=True)], object)
    name = " or ".join(table.names[place] for place in places)
    _refuse(_gap_faults(Table((name,), [cells], table.rows), [0], what))
    if cell_rules.holds_raw(cells) and (holds_images(cells) or not isinstance(cells[0], str)):
        return [cell.strip() if isinstance(cell, str) else cell for cell in cells]
    return [unicodedata.normalize("NFC", name_of(cell).strip()) for cell in cells]


def _one_hot(name: str, cells: np.ndarray, wanted: Names) -> dict[str, np.ndarray]:
    """An input for each category in `wanted`, or else in the column. A gap is all zeros."""
    codes, distinct = import_extra().factorize(cells, use_na_sentinel=False)
    keys = np.array(["" if cell_rules.is_gap(cell) else label_key(cell) for cell in distinct])
    prefix = name + EQUALS
    words = [own.removeprefix(prefix) for own in wanted if own.startswith(prefix)]
    return {prefix + word: (keys == word)[codes] for word in words or sorted({*keys} - {""})}


def _numeric_inputs(table: Table, chosen: dict[str, int], stored: Names, what: str) -> Any:
    """A frame of the chosen columns' numbers and one-hot categories. All faults come at once."""
    inputs, faults, numeric = {}, [], []
    categories, numbers = categorical(stored), set(stored)
    for name, place in chosen.items():
        cells, fault = table.columns[place], None
        if cells.dtype != object and name not in categories:
            inputs[name] = cells
            numeric.append(place)
            continue
        if cell_rules.holds_raw(cells):
            fault = 0, "which can only be the one input"
        elif name in numbers:
            fault = cell_rules.number_fault(cells)
        elif name not in categories and name not in table.categorical:
            fault = cell_rules.category_fault(cells, alone=len(chosen) == 1)
        if fault:
            faults.append(_cell_fault(table, place, *fault, what))
        else:
            inputs |= _one_hot(name, cells, stored)
    if faults and not stored:
        faults.append(
            "To leave a column out, list the others in data.inputs. To take it as categories, "
            "give a frame with .astype('category')."
        )
    _refuse(_gap_faults(table, numeric, what) + faults)
    x = np.column_stack(list(inputs.values()))
    # Whether a later file keeps small numbers as bytes says nothing of their scale.
    return import_extra().DataFrame(x.astype(float) if stored else x, columns=list(inputs))


def _read_inputs(table: Table, names: Names, reading: Reading, what: str) -> Any:
    places = _places(table, names, what)
    if reading.tokens:
        keys = "input_ids", "attention_mask"
        return {key: list(table.columns[p]) for key, p in zip(keys, places, strict=False)}
    if reading.columns.encoder or (
        len(places) == 1 and cell_rules.holds_raw(table.columns[places[0]])
    ):
        return _raw_inputs(table, places, what)
    return _numeric_inputs(
        table, dict(zip(names, places, strict=True)), reading.columns.inputs, what
    )


def _read_labels(table: Table, reading: Reading, what: str) -> Any:
    _refuse(_gap_faults(table, [-1], what))
    cells = table.columns[-1]
    if cell_rules.holds_raw(cells) and not isinstance(cells[0], str):
        return cells.tolist()
    if cells.dtype == object and label_rules.meant_as_numbers(
        cells, reading.regression, reading.known
    ):
        fault = _cell_fault(table, -1, *cell_rules.number_fault(cells), what)
        raise UserError(
            fault + " If they are classes, set data.regression=False." * (not reading.regression)
        )
    return label_rules.table_labels(cells, reading.regression, reading.known)


def _tables(data: Any, reading: Reading, what: str) -> list[Any]:
    if not isinstance(data, TableFiles):
        return [as_table(data, what)]
    source, stored = reading.columns.source, reading.columns.inputs
    inputs = (() if source.inputs == ALL else source.inputs) or stored
    keys = source.label or LABEL, *(name.partition(EQUALS)[0] for name in inputs[:1])
    return [read_table(path, keys) for path in data]


def is_tabular(data: Any) -> bool:
    return isinstance(data, TableFiles) or is_table(data)


def table_pair(data: Any, what: str, reading: Reading, labelled: bool, y: Any = None) -> Any:
    """A table as `(x, y)`, and `reading` with the columns that were chosen.

    Unless it is `labelled`, any column of labels is passed over, and `y` is the caller's.
    """
    source, tables = reading.columns.source, _tables(data, reading, what)
    if not isinstance(tables[0], Table):
        return tables[0], reading
    tables = [_typed(table, reading, labelled, what) for table in tables]
    table = tables[0] if len(tables) == 1 else _joined(tables, data, what)
    if not len(table.rows):
        raise UserError(f"The {what} has no rows.")
    if labelled:
        y = _read_labels(table, reading, what)
        table = table._replace(names=table.names[:-1], columns=table.columns[:-1])
    names = _choose_inputs(table, reading, y) if source.inputs in ((), ALL) else source.inputs
    x = _read_inputs(table, names, reading, what)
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
