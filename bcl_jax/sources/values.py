"""The chosen columns of a table as inputs and labels, or a refusal that names the cell."""

import logging
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.columns import EQUALS, Names, categorical, listing
from bcl_jax.data.labels import Label, label_key, name_of
from bcl_jax.sources import cells as cell_rules
from bcl_jax.sources import labels as label_rules
from bcl_jax.sources.tables import Table, holds_images, import_extra

_log = logging.getLogger(__name__)


def _cell_fault(table: Table, place: int, row: int, fault: str, what: str) -> str:
    cell, name = name_of(table.columns[place][row])[:60], table.names[place]
    return f"Row {table.rows[row]} of the {what} holds {cell!r} in {name!r}, {fault}."


def _gap_faults(table: Table, places: Sequence[int], what: str) -> list[str]:
    """A message that names the rows with an empty cell in those columns, if there are any."""

    def gaps(cells: np.ndarray) -> np.ndarray:
        if cells.dtype != object:
            return ~np.isfinite(cells)
        return np.array(
            [isinstance(c, (str, float)) and (c != c or not str(c).strip()) for c in cells]
        )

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


def raw_inputs(table: Table, places: Sequence[int], what: str) -> list[Any]:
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
    keys = ("" if cell_rules.is_gap(cell) else label_key(cell) for cell in distinct)
    own = np.array([f"{name}{EQUALS}{k if len(k) == 1 else k.casefold()}" for k in keys])
    found, known = (
        set(own.tolist()) - {name + EQUALS},
        [n for n in wanted if n.startswith(name + EQUALS)],
    )
    if known and (new := sorted(found - set(known))):
        _log.warning("Warning: categories that are new count as gaps: %s.", listing(new))
    if len(found) > cell_rules.MAX_CATEGORIES and not known:
        raise UserError(f"The column {name!r} has over {cell_rules.MAX_CATEGORIES:,} categories.")
    return {input_name: (own == input_name)[codes] for input_name in known or sorted(found)}


def numeric_inputs(table: Table, chosen: dict[str, int], stored: Names, what: str) -> Any:
    """A frame of the chosen columns' numbers and one-hot categories. All faults come at once."""
    inputs, faults, numeric = {}, [], []
    categories, numbers = categorical(stored), set(stored)
    for name, place in chosen.items():
        cells, fault = table.columns[place], None
        declared = name in categories or (name in table.categorical and not stored)
        if cells.dtype != object and not declared:
            inputs[name] = cells
            numeric.append(place)
            continue
        if cell_rules.holds_raw(cells):
            fault = 0, "which can only be the one input"
        elif name in numbers:
            fault = cell_rules.number_fault(cells)
        elif not declared:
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


def table_labels(
    table: Table, numbers: Any, regression: bool | None, known: Sequence[Label], what: str
) -> Any:
    """The labels in a table's last column, whose cells spell these `numbers` or None."""
    if cell_rules.holds_raw(cells := table.columns[-1]) and not isinstance(cells[0], str):
        return cells.tolist()
    _refuse(
        _gap_faults(table._replace(columns=[cells if numbers is None else numbers]), [-1], what)
    )
    if numbers is None and label_rules.meant_as_numbers(cells, regression, known):
        advice = "" if regression else " If they are classes, set data.regression=False."
        raise UserError(_cell_fault(table, -1, *cell_rules.number_fault(cells), what) + advice)
    typed = None if numbers is None else label_rules.as_typed(cells, numbers, regression, known)
    return label_rules.as_text(cells, known) if typed is None else typed
