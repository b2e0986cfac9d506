"""Class labels as people have them: of any type, one-hot, or in several spellings."""

import collections
import logging
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError
from bcl_jax.data.dataset import Columns, Names, is_numbered, listing, numbered_names
from bcl_jax.data.labels import Head, Label
from bcl_jax.sources.arrays import as_dense, column_names, name_of

_REGRESSION = "If they are values to predict, use Dataset(..., regression=True)."
_MISSING = "Give that example a label, or drop it."
_SHORT = 2
"""Labels of up to this many letters may differ in case alone, as the classes a and A do."""

_log = logging.getLogger(__name__)


def clean_labels(y: ArrayLike, what: str) -> np.ndarray:
    """One whole number, bool or string per example. A one-hot frame gives its columns' names.

    >>> clean_labels([[0, 1], [1, 0]], "labels"), clean_labels([[-1.0], [7.0]], "labels")
    (array([1, 0]), array([-1,  7]))
    """
    y = as_dense(y, what)
    # As objects, since NumPy would turn a NaN among strings into the label "nan".
    labels = np.asarray(y, object if isinstance(y, list | tuple) else None)
    if labels.dtype.kind in "OT":
        for index, value in enumerate(labels.flat):
            if not isinstance(value, str | bytes | int | float | np.generic) or value != value:
                raise UserError(
                    f"Entry {index} of the {what} is {value!r}, so it is missing or no label. "
                    "Give each example one whole number or string."
                )
        labels = np.array(labels.tolist())
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf":
        return _from_one_hot(y, labels, what)
    if labels.ndim != 1 or labels.dtype.kind not in "biufSU":
        raise UserError(
            f"The {what} must be one number or string per example, or one-hot rows, "
            f"not {labels.dtype} of shape {labels.shape}."
        )
    if labels.dtype.kind == "f":
        if (missing := np.isnan(labels)).any():
            raise UserError(f"Row {missing.argmax()} of the {what} is nan: missing. {_MISSING}")
        whole = (labels == np.round(labels)) & (np.abs(labels) < np.float64(2**63))
        if not whole.all():
            row = whole.argmin()
            raise UserError(f"Row {row} of the {what} is {labels[row]}, no class. {_REGRESSION}")
        return labels.astype(np.int64)
    labels = np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind == "U" and (blank := np.char.strip(labels) == "").any():
        raise UserError(f"Row {blank.argmax()} of the {what} is blank: missing. {_MISSING}")
    return labels


def _from_one_hot(y: Any, rows: np.ndarray, what: str) -> np.ndarray:
    hot = ((rows == 1).sum(axis=1) == 1) & ((rows != 0).sum(axis=1) == 1)
    if not hot.all():
        raise UserError(f"Row {hot.argmin()} of the {what} is not one-hot. {_REGRESSION}")
    if not (names := column_names(y)):
        return rows.argmax(axis=1)
    if len(set(names)) < len(names):
        raise UserError(f"One-hot columns need a name each, but are {listing(names)}.")
    typed = names if hasattr(type(y), "column_names") else y.columns  # Arrow's names are text.
    classes = list(map(int, names) if is_numbered(names) else typed)
    return clean_labels([classes[column] for column in rows.argmax(axis=1)], what)


def _one_hot_width(y: ArrayLike) -> int:
    """The number of columns of one-hot labels, and 0 for other labels."""
    shape = np.shape(y)
    return shape[1] if len(shape) == 2 and shape[1] > 1 else 0


def one_hot_columns(y: ArrayLike) -> Names:
    """The numbers of the columns of one-hot labels without names, and () for other labels."""
    names = numbered_names(_one_hot_width(y))
    return names if column_names(y) in ((), names) else ()


def align_labels(
    y: ArrayLike, what: str, heads: Sequence[Head], columns: Sequence[Columns]
) -> np.ndarray:
    """Clean labels, in the terms of tasks whose own labels may have come in another form.

    A plain label that none of the tasks has is left for the caller to refuse.
    """
    labels, names, width = clean_labels(y, what), column_names(y), _one_hot_width(y)
    classes = [label for head in heads for label in head.labels]
    numbers = {name: c for own in columns for c, name in enumerate(own.labels)}
    by_name: dict[str, Label] = {name_of(label): label for label in classes} | numbers
    # `get_dummies` makes one column of a split with one class. pandas calls a bare column "0".
    lone_dummy = len(names) == 1 and names[0] in by_name and (labels == 1).all()
    if lone_dummy and (names[0] != "0" or labels.dtype == bool or numbers):
        return np.full(len(labels), by_name[names[0]])
    if (width and names) or (labels.dtype.kind == "U" and not is_numbered(tuple(numbers))):
        return _look_up(labels, what, by_name)
    if width:
        _check_width(width, what, classes, columns)
    _check_kind(labels, what, classes)
    return labels


def _look_up(labels: np.ndarray, what: str, classes: Mapping[str, Label]) -> np.ndarray:
    """The class that each label names, less a prefix such as `get_dummies` adds."""
    distinct, inverse = np.unique(labels, return_inverse=True)
    names = list(map(name_of, distinct.tolist()))
    bare = [name.rpartition("_")[2] for name in names]
    if not classes.keys() & names and len(classes.keys() & bare) == len(names):
        names = bare
    if strangers := [name for name in names if name not in classes]:
        raise UserError(
            f"Class {strangers[0]!r} is in the {what}, but is not among the known ones: "
            f"{listing(list(classes))}."
        )
    return np.array([classes[name] for name in names])[inverse]


def _check_width(
    width: int, what: str, classes: Sequence[Label], columns: Sequence[Columns]
) -> None:
    """Refuses one-hot rows of another width, since a missing column shifts the later classes."""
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


def normalize_text(text: object) -> str:
    """A label or name without stray spaces, and with one spelling of letters such as é."""
    return " ".join(unicodedata.normalize("NFC", name_of(text)).split())


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Each label's most common spelling among those that differ in letter case alone."""
    spellings, chosen = collections.Counter(labels), dict[str, str]()
    for label, _ in spellings.most_common():
        usual = chosen.setdefault(label.casefold(), label)
        if usual != label and len(label) <= _SHORT:
            raise UserError(
                f"The labels {usual!r} and {label!r} could be one class or two. Spell them alike, "
                "or rename one."
            )
    merged = {label: chosen[label.casefold()] for label in spellings}
    if odd := [f"{label!r} as {usual!r}" for label, usual in merged.items() if label != usual]:
        _log.warning("Warning: labels differ in letter case. Reading %s.", ", ".join(odd[:20]))
    return merged


def respell_as_known(labels: Iterable[Any], known: Sequence[Label]) -> list[Any]:
    """A later table's labels, with the spelling and the type of those that are known."""
    names = {normalize_text(label): label for label in known}
    folded = {name.casefold(): label for name, label in names.items() if len(name) > _SHORT}
    texts = all(isinstance(label, str) for label in known)

    def spelled(label: Any) -> Any:
        name = normalize_text(label)
        return names.get(name, folded.get(name.casefold(), name if texts else label))

    return list(map(spelled, labels))


def warn_of_near_labels(past: Sequence[Head], heads: Sequence[Head]) -> None:
    """Warns of a new label that differs from a known one only in spaces, letter case or type."""
    known = {label for head in past for label in head.labels}
    spellings = {normalize_text(label).casefold(): label for label in known}
    for label in (label for head in heads for label in head.labels if label not in known):
        if (near := spellings.get(normalize_text(label).casefold())) is not None:
            warnings.warn(
                f"The label {label!r} becomes a new class beside {near!r}. If they are one, give "
                "them one spelling and type.",
                stacklevel=1,
            )
