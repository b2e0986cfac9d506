"""The names of a data set's columns, by which later data is aligned to it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError

Names = tuple[str, ...]
EQUALS = " == "
"""Joins a table's column and one of its categories in the name of a one-hot input."""


class ReadSettings(NamedTuple):
    """A table's columns of labels and inputs, images' size, colours and depth, a decimal mark."""

    label: str | None = None
    inputs: Names = ()
    image_size: int | None = None
    grey: bool = False
    deep: bool = False
    point: str = ""


class Columns(NamedTuple):
    """What the columns of a task's data were called, and what encoded its inputs.

    Attributes:
        inputs: the features in their stored order, or () if they came without names.
        labels: the columns of several regression targets, or of one-hot rows whose column c is
            class c. It is () for other labels.
        encoder: the `Encoder` that turned texts or images into the stored inputs, if any.
        source: how the task's table and images were read.
    """

    inputs: Names = ()
    labels: Names = ()
    encoder: Any = None
    source: ReadSettings = ReadSettings()


def source_of(columns: Sequence[Columns]) -> ReadSettings:
    """The settings of the first task that came from a table or from image files."""
    return next((own.source for own in columns if own.source != ReadSettings()), ReadSettings())


def numbered_names(count: int) -> Names:
    """The names that pandas gives the columns of a bare array."""
    return tuple(map(str, range(count)))


def is_numbered(names: Names) -> bool:
    return set(names) == set(numbered_names(len(names)))


def _all_digits(names: Names) -> bool:
    return bool(names) and all(map(str.isdigit, names))


def first_names(candidates: Iterable[Names]) -> Names:
    """The first of the candidates with real names, else the first with numbers, else ()."""
    return min(filter(None, candidates), key=_all_digits, default=())


def listing(values: Sequence[object]) -> str:
    """The first 20 values, for a message."""
    return ", ".join(map(repr, values[:20])) + (", …" if len(values) > 20 else "")


def is_reordering(names: Names, wanted: Names) -> bool:
    """Whether `names` and `wanted` are the same distinct names, in different orders."""
    return names != wanted and len(set(names)) == len(names) and sorted(names) == sorted(wanted)


def categorical(names: Names) -> set[str]:
    """The table's columns whose categories are among the inputs of these names."""
    return {name.partition(EQUALS)[0] for name in names if EQUALS in name}


def align_columns(rows: np.ndarray, what: str, names: Names, wanted: Names) -> np.ndarray:
    """`rows`, whose columns are `names`, with its columns in the order of `wanted`.

    Columns that have no names, or only pandas' numbers, are taken by position. A category that
    `wanted` lacks is dropped, and one that `names` lack is 0.

    >>> names, wanted = ("b", "a == new"), ("a == old", "b")
    >>> align_columns(np.array([[5, 1]]), "inputs", names, wanted)
    array([[0, 5]])
    """
    if names == wanted or not names:
        return rows
    own, theirs = ({name.partition(EQUALS)[0] for name in each} for each in (names, wanted))
    same = own == theirs and categorical(names) == categorical(wanted)
    if same and all(len({*each}) == len(each) for each in (names, wanted)):
        index = {name: place for place, name in enumerate(names)}
        aligned = rows.take([index.get(name, 0) for name in wanted], axis=1)
        aligned[:, [name not in index for name in wanted]] = 0
        return aligned
    # Columns 3, 1 and 0 of a numbered frame are not its first three.
    picked = _all_digits(names) and _all_digits(wanted)
    if is_numbered(names) or (is_numbered(wanted) and not picked):
        return rows
    changed = own & theirs & (categorical(names) ^ categorical(wanted))
    odd = {"lack": theirs - own, "have": own - theirs, "mix words and numbers in": changed}
    faults = [f"{verb} {listing(sorted(columns))}" for verb, columns in odd.items() if columns]
    raise UserError(
        f"The columns of the {what} differ from those of the training data: they "
        f"{' and '.join(faults) or 'repeat a name'}. Give all the same columns, in any order, or "
        "use .to_numpy() to pair them by position."
    )
