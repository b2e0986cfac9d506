"""One-hot labels, whose columns must mean the same classes wherever they appear.

A class is the number of its column in the training labels. Later frames are read by column name.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError
from bcl_jax.data.columns import (
    Columns,
    Names,
    column_names,
    is_numbered,
    listing,
    name_of,
    numbers,
)
from bcl_jax.data.labels import Head, Label, clean_labels

_REMEDY = "Give the labels themselves, as y.idxmax(axis=1) does for a one-hot frame."


def one_hot_columns(y: ArrayLike) -> Names:
    """The columns of clean one-hot labels, numbered if they have no names. () for other labels."""
    shape = np.shape(y)
    if len(shape) != 2 or shape[1] == 1:
        return ()
    names = column_names(y) or numbers(shape[1])
    if len(set(names)) < len(names):
        raise UserError(f"One-hot columns need a name each, but are {listing(names)}.")
    return names


def _meanings(heads: Sequence[Head], columns: Sequence[Columns]) -> dict[str, Label]:
    """The label that each column name stands for."""
    meanings: dict[str, Label] = {}
    for head, (_, names, *_) in zip(heads, columns, strict=True):
        meanings |= {name: place for place, name in enumerate(names)}
        meanings |= {name_of(label): label for label in head.labels if not names}
    return meanings


def _by_name(names: np.ndarray, what: str, meanings: Mapping[str, Label]) -> np.ndarray:
    distinct, inverse = np.unique(names, return_inverse=True)
    if strangers := [name for name in distinct.tolist() if name not in meanings]:
        raise UserError(
            f"Class {strangers[0]!r} is in the {what}, but is not among the known ones: "
            f"{listing(list(meanings))}."
        )
    return np.array([meanings[name] for name in distinct.tolist()])[inverse]


def _check_width(
    width: int, what: str, classes: Sequence[Label], columns: Sequence[Columns]
) -> None:
    """Without names, a missing column would shift all classes after it."""
    if all(own.labels for own in columns):
        widths = [len(own.labels) for own in columns]
        fits, known = width in widths, f"the training labels have {widths[-1]}"
    else:
        last = max((label for label in classes if isinstance(label, int)), default=0)
        fits, known = width > last, f"the classes run to {last}"
    if not fits:
        raise UserError(
            f"The {what} are one-hot rows with {width} columns, but {known}, so a column's class "
            "is in doubt. Give all the same columns, or give the labels themselves."
        )


def _check_kind(labels: np.ndarray, what: str, classes: Sequence[Label]) -> None:
    text = labels.dtype.kind == "U"
    if len(labels) and classes and all(isinstance(label, str) != text for label in classes):
        own, other = ("text", "numbers") if text else ("numbers", "text")
        raise UserError(
            f"The {what} are {own}, such as {labels[0].item()!r}, but the classes are {other}, "
            f"such as {classes[0]!r}. Give all labels as one type, with one encoding."
        )


def align_labels(
    y: ArrayLike, what: str, heads: Sequence[Head], columns: Sequence[Columns]
) -> np.ndarray:
    """Clean labels, in the terms of tasks whose own labels may have come in another form.

    Args:
        y: labels, or one-hot rows. A frame is read by its column names.
        what: what messages call them.
        heads: the tasks that the labels belong to.
        columns: those of each of these tasks.

    Returns:
        One label per example. A plain label that no task has is left for the caller to refuse.
    """
    labels, meanings = clean_labels(y, what), _meanings(heads, columns)
    classes = [label for head in heads for label in head.labels]
    named = any(own.labels and own.labels != numbers(len(own.labels)) for own in columns)
    names, frame = one_hot_columns(y), column_names(y)

    # `get_dummies` makes one column of a split with one class. pandas calls a bare column "0".
    if len(frame) == 1 and frame[0] in meanings and (labels == 1).all():
        dummies = labels.dtype == bool or any(own.labels for own in columns)
        if dummies or frame[0] != "0":
            return np.full(len(labels), meanings[frame[0]])
    if names and frame:
        texts = any(isinstance(label, str) for label in classes)
        bare = tuple(name.rpartition("_")[2] for name in names)  # As `get_dummies` prefixes them.
        if not meanings.keys() & names and len(meanings.keys() & bare) == len(names):
            names = bare
        if meanings.keys() & names or (not is_numbered(names) and (named or texts)):
            return _by_name(np.array(names)[labels], what, meanings)
    if names:
        _check_width(len(names), what, classes, columns)
    elif named and labels.dtype.kind == "U":
        return _by_name(labels, what, meanings)
    elif named and meanings.keys() >= set(map(str, np.unique(labels).tolist())):
        renamed = _by_name(labels.astype(str), what, meanings)
        if (renamed != labels).any() and set(labels.tolist()) <= set(classes):
            raise UserError(
                f"The {what} could be the names or the positions of the one-hot columns "
                f"{listing(list(meanings))}. Give them one-hot too, or all labels as numbers."
            )
        return renamed
    _check_kind(labels, what, classes)
    return labels


def _named_classes(head: Head, names: Names) -> list[tuple[Label, str]]:
    """A task's classes with their names. A text label is its own, which a column may share."""
    if is_numbered(names):
        return [(label, label) for label in head.labels if isinstance(label, str)]
    return [(label, name) for label, name in enumerate(names) if label in head.labels]


def check_one_hot_tasks(scenario: str, heads: Sequence[Head], columns: Sequence[Columns]) -> None:
    """Refuses tasks that share outputs, but number the columns of their frames differently."""
    classes: dict[str, tuple[int, Label]] = {}
    names: dict[Label, tuple[int, str]] = {}
    for task, (head, own) in enumerate(zip(heads, columns, strict=True), 1):
        for label, name in [] if scenario == "task" else _named_classes(head, own.labels):
            earlier, number = classes.setdefault(name, (task, label))
            if number != label:
                raise UserError(
                    f"The one-hot column {name!r} is class {number!r} in task {earlier}, but "
                    f"class {label!r} in task {task}. {_REMEDY}"
                )
            earlier, other = names.setdefault(label, (task, name))
            if scenario == "class" and other != name:
                raise UserError(
                    f"The one-hot columns {other!r} of task {earlier} and {name!r} of task {task} "
                    f"are both class {label}. {_REMEDY}"
                )
