"""Class labels as people have them: of any type, one-hot, or in several spellings."""

import collections
import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError
from bcl_jax.data.columns import Columns, Names, is_numbered, listing, numbered_names
from bcl_jax.data.labels import Label, match_labels, name_of, normalize_text, spelling_key
from bcl_jax.sources.arrays import as_dense, column_names
from bcl_jax.sources.cells import quantities

MAX_FRACTIONS = 10
"""The most classes that labels with fractions are taken for, such as ratings from 0.5 to 5."""
_MISSING = "Give that example a label, or drop it."
_MULTI_LABEL = "Multi-label data is not supported: give each example one class."

_log = logging.getLogger(__name__)


def clean_labels(y: ArrayLike, what: str) -> np.ndarray:
    """One number, bool or string per example. A one-hot frame gives its columns' names.

    >>> clean_labels([[0, 1], [1, 0]], "labels"), clean_labels([[-1.0], [7.0]], "labels")
    (array([1, 0]), array([-1,  7]))
    """
    y = as_dense(y, what)
    # As objects, since NumPy would turn a NaN among strings into the label "nan".
    labels = np.asarray(y, object if isinstance(y, list | tuple) else None)
    if labels.dtype.kind in "OT":
        for index, value in enumerate(labels.flat):
            if isinstance(value, list | tuple | set | np.ndarray):
                raise UserError(f"Entry {index} of the {what} is a list. {_MULTI_LABEL}")
            if not isinstance(value, str | bytes | int | float | np.generic) or value != value:
                raise UserError(
                    f"Entry {index} of the {what} is {value!r}, so it is missing or no label. "
                    "Give each example one number or string."
                )
        mixed = {isinstance(value, str) for value in labels.flat} == {True, False}
        labels = np.array((np.frompyfunc(name_of, 1, 1)(labels) if mixed else labels).tolist())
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
        if (missing := ~np.isfinite(labels)).any():
            row = missing.argmax()
            raise UserError(f"Row {row} of the {what} is {labels[row]}: missing. {_MISSING}")
        if ((labels == np.round(labels)) & (np.abs(labels) < np.float64(2**63))).all():
            return labels.astype(np.int64)
        # By way of text, so that float32's 0.1 is float64's.
        return labels if labels.dtype == float else labels.astype(str).astype(float)
    labels = np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind == "U" and (blank := np.char.strip(labels) == "").any():
        raise UserError(f"Row {blank.argmax()} of the {what} is blank: missing. {_MISSING}")
    return labels


def _from_one_hot(y: Any, rows: np.ndarray, what: str) -> np.ndarray:
    ones, nonzero = (rows == 1).sum(axis=1), (rows != 0).sum(axis=1)
    if (ones == nonzero).all() and (ones > 1).any():
        raise UserError(f"Row {(ones > 1).argmax()} of the {what} has several ones. {_MULTI_LABEL}")
    if not (hot := (ones == 1) & (nonzero == 1)).all():
        raise UserError(
            f"Row {hot.argmin()} of the {what} is not one-hot. If they are values to predict, "
            "give regression=True."
        )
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
    y: ArrayLike, what: str, classes: Sequence[Label], columns: Sequence[Columns]
) -> np.ndarray:
    """Each label's index in `classes`, whose tasks may have had their labels in another form."""
    labels, names, width = clean_labels(y, what), column_names(y), _one_hot_width(y)
    # A saved learner's classes may be the numbers of one-hot columns that had names.
    named = (own.labels for own in columns if not is_numbered(own.labels))
    numbers = {name: c for own in named for c, name in enumerate(own)}
    index: dict[Label, int] = {label: place for place, label in enumerate(classes)}
    index |= {name: index[c] for name, c in numbers.items() if c in index}
    # `get_dummies` makes one column of a split with one class. pandas calls a bare column "0".
    lone_dummy = len(names) == 1 and match_labels(names, index)[0] in index and (labels == 1).all()
    if lone_dummy and (names[0] != "0" or labels.dtype == bool or any(c.labels for c in columns)):
        labels = np.full(len(labels), names[0])
    elif width and not names:
        _check_width(width, what, classes, columns)
    distinct, inverse = np.unique(labels, return_inverse=True)
    own = match_labels(distinct.tolist(), index)
    if width and names and index.keys().isdisjoint(own):  # Less a prefix such as y_.
        bare = match_labels([name_of(label).rpartition("_")[2] for label in own], index)
        own = bare if len(index.keys() & bare) == len(own) else own
    if strangers := [label for label in own if label not in index]:
        advice = " Give all labels as one type, with one encoding."
        other_type = all(isinstance(c, str) != isinstance(strangers[0], str) for c in classes)
        raise UserError(
            f"Label {strangers[0]!r} is in the {what}, but is not among the known classes: "
            f"{listing(classes)}.{advice * other_type}"
        )
    return np.array([index[label] for label in own], int)[inverse]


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


def usual_spellings(labels: np.ndarray) -> np.ndarray:
    """Each label in the most common of its spellings that have one `spelling_key`."""
    if labels.dtype.kind != "U":
        return labels
    counts, usual = collections.Counter(labels.tolist()), dict[str, str]()
    spelling = {own: usual.setdefault(spelling_key(own), own) for own, _ in counts.most_common()}
    if odd := [f"{own!r} as {label!r}" for own, label in spelling.items() if own != label]:
        _log.warning("Warning: labels differ in spelling. Reading %s.", ", ".join(odd[:20]))
    return np.array([spelling[label] for label in labels.tolist()]) if odd else labels


def is_measurement(y: Any, known: Sequence[Label]) -> bool:
    """Whether labels are numbers with fractions, in more values than classes would have."""
    y = np.asarray(y, object if isinstance(y, list | tuple) else None)
    if y.dtype == object and all(isinstance(value, int | float | np.number) for value in y.flat):
        y = y.astype(float)
    if y.dtype.kind != "f" or y.shape[1:] not in ((), (1,)):
        return False
    new = np.setdiff1d(y[np.isfinite(y)], [c for c in known if not isinstance(c, str)])
    if sum(bool(re.fullmatch(r"-?\d+[.,]\d+", str(c))) for c in known) > MAX_FRACTIONS:
        return False  # The user has said that such numbers are codes.
    most = MAX_FRACTIONS if known else min(MAX_FRACTIONS, max(len(y) / 2, 3))
    return bool((new % 1).any() and len(new) > most)


def check_whole_classes(labels: np.ndarray) -> None:
    """Refuses whole numbers that look like prices or counts: many, and each rare or far apart."""
    values, counts = np.unique(labels, return_counts=True)
    if labels.dtype.kind not in "iu" or len(values) <= 50:
        return
    scattered = counts.min() == 1 and values[-1] - float(values[0]) > 2 * len(values)
    if scattered or len(values) > len(labels) / 3:
        raise UserError(
            f"The {len(labels):,} training labels are whole numbers with {len(values):,} values. "
            "Set regression=True to predict a number, or regression=False if they are classes."
        )


def as_typed(
    cells: np.ndarray, numbers: np.ndarray, regression: bool | None, known: Sequence[Label]
) -> np.ndarray | None:
    """A table's labels as the numbers or bools that they spell, or None if they may be codes."""
    if regression or (regression is None and is_measurement(numbers, known)):
        return numbers
    if _all_text(known):
        return None
    if cells.dtype != object:
        return cells
    spelled = set(zip(cells.tolist(), numbers.tolist(), strict=True))
    texts = {normalize_text(cell).replace(",", "."): number for cell, number in spelled}
    if any(re.match(r"-?0\d|\+|\d{19}|\d+[eE]\d+$", text) for text in texts):
        return None
    if all(re.fullmatch(r"-?\d+", text) for text in texts):
        return cells.astype(np.int64)  # Exact, which a float is only up to 2⁵³.
    bools = set(map(str.lower, texts)) <= {"true", "false"}
    if regression is not None and (bools or (numbers % 1).any()):
        return None
    first: dict[float, str] = {}
    for text, number in sorted(texts.items()):
        if number % 1 and first.setdefault(number, text) != text:
            raise UserError(
                f"The labels {first[number]!r} and {text!r} could be one class or two. Spell them "
                "alike, or set regression=False to keep both."
            )
    return numbers.astype(bool) if bools else numbers


def _all_text(known: Sequence[Label]) -> bool:
    return bool(known) and all(isinstance(label, str) for label in known)


def meant_as_numbers(cells: np.ndarray, regression: bool | None, known: Sequence[Label]) -> bool:
    """Whether labels that did not all parse are a measurement with a unit or a stray word."""
    if regression is not None or _all_text(known):
        return bool(regression)
    texts = {text for cell in set(cells) if not re.match(r"0\d", text := normalize_text(cell))}
    numbers = quantities(texts)
    many = MAX_FRACTIONS if any(re.search(r"\d[.,]\d", text) for text in numbers) else 50
    return len(numbers) > max(many, len(texts) / 2, len(cells) / 3 if many == 50 else 0)


def as_text(cells: np.ndarray, known: Sequence[Label]) -> np.ndarray:
    """A table's labels as text."""
    texts = {cell: normalize_text(cell) for cell in set(cells.tolist())}
    if listed := [text for text in texts.values() if re.fullmatch(r"\[.*,.*\]", text)]:
        raise UserError(f"The label {min(listed)[:60]!r} is a list. {_MULTI_LABEL}")
    folded = {str(label).casefold(): label for label in known}
    for text in sorted(set(texts.values()) - set(known)):
        if len(text) <= 2 and str(other := folded.setdefault(text.casefold(), text)) != text:
            raise UserError(
                f"The labels {other!r} and {text!r} could be one class or two. Spell them alike, "
                "or rename one."
            )
    return np.array([texts[cell] for cell in cells.tolist()])
