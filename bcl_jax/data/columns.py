"""How a task's data was read, such as its columns' names, by which later data is read alike."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError

if TYPE_CHECKING:
    from bcl_jax.data.encoders import Encoder

Names = tuple[str, ...]


class Source(NamedTuple):
    """Where a task's examples stood in its table, and how the files of its images were decoded."""

    label: str | None = None
    inputs: Names = ()
    image_size: int | None = None
    grey: bool = False


class Columns(NamedTuple):
    """What the columns of a task's data were called, and what encoded its inputs.

    Attributes:
        inputs: the features in their stored order, or () if they came without names.
        labels: the columns of one-hot labels, so that `labels[c]` names class c, or those of
            several regression targets. It is () if each example had a single label.
        encoder: what turned texts or images into the stored inputs, if anything did.
        source: how its table and its images were read.
    """

    inputs: Names = ()
    labels: Names = ()
    encoder: "Encoder | None" = None
    source: Source = Source()


def source_of(columns: Sequence[Columns]) -> Source:
    """That of the first task that has one."""
    return next((own.source for own in columns if own.source != Source()), Source())


def name_of(column: object) -> str:
    """A column or label as text. `get_dummies` calls class 2 "2.0" if the labels were floats."""
    whole = isinstance(column, float | np.floating) and column.is_integer()
    return str(int(column) if whole else column)  # type: ignore[call-overload]


def column_names(table: Any) -> Names:
    """Those of a pandas or Polars frame or of an Arrow table, and () for anything else."""
    attribute = "column_names" if hasattr(type(table), "column_names") else "columns"
    return tuple(map(name_of, getattr(table, attribute, ())))


def numbers(count: int) -> Names:
    """The names that pandas gives the columns of a bare array."""
    return tuple(map(str, range(count)))


def is_numbered(names: Names) -> bool:
    return set(names) == set(numbers(len(names)))


def _all_digits(names: Names) -> bool:
    return bool(names) and all(map(str.isdigit, names))


def first_names(candidates: Iterable[Names]) -> Names:
    """The first names that somebody chose, else the first numbers, else ()."""
    return min(filter(None, candidates), key=_all_digits, default=())


def listing(values: Sequence[object]) -> str:
    """The first 20 values, for a message."""
    return ", ".join(map(repr, values[:20])) + (", …" if len(values) > 20 else "")


def is_reordering(names: Names, wanted: Names) -> bool:
    """Whether these are the same distinct names in another order."""
    distinct = len(set(names)) == len(names)
    return names != wanted and distinct and sorted(names) == sorted(wanted)


def positions(names: Names, wanted: Names) -> np.ndarray:
    """Where each of `wanted` stands in `names`."""
    index = {name: place for place, name in enumerate(names)}
    return np.array([index[name] for name in wanted], np.int32)


def in_order(rows: np.ndarray, what: str, names: Names, wanted: Names) -> np.ndarray:
    """`rows`, whose columns are `names`, with the columns `wanted`.

    Columns that have no names, or only pandas' numbers, are taken by position.

    >>> in_order(np.array([[1, 2]]), "inputs", ("b", "a"), ("a", "b"))
    array([[2, 1]])
    """
    if is_reordering(names, wanted):
        return rows.take(positions(names, wanted), axis=1)
    # Columns 3, 1 and 0 of a numbered frame are not its first three.
    picked = _all_digits(names) and _all_digits(wanted)
    if names == wanted or is_numbered(names) or (is_numbered(wanted) and not picked):
        return rows
    faults = [
        f"{verb} {listing(sorted(odd))}"
        for verb, odd in (("lack", {*wanted} - {*names}), ("have", {*names} - {*wanted}))
        if odd
    ]
    raise UserError(
        f"The columns of the {what} differ from those of the training data: they "
        f"{' and '.join(faults) or 'repeat a name'}. Give all the same columns, in any order, or "
        "use .to_numpy() to pair them by position."
    )
