"""Labels and regression targets as people have them."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError
from bcl_jax.data.inputs import dense, number_rows

Label = int | str
_REGRESSION = "If they are values to predict, use Dataset(..., regression=True)."
_MISSING = "Give that example a label, or drop it."


class Head(NamedTuple):
    """What a task asks of the network.

    Attributes:
        size: the number of classes, or of values to predict.
        regression: whether the task is a regression.
        labels: the user's label for each class, once the task is known.

    Examples:
        >>> import bcl_jax
        >>> heads = [bcl_jax.Head(2), bcl_jax.Head(3, regression=True)]
        >>> [head.metric for head in heads], bcl_jax.Scenario("task", heads).outputs
        (['accuracy', 'mse'], 5)
    """

    size: int
    regression: bool = False
    labels: tuple[Label, ...] = ()

    @property
    def metric(self) -> str:
        """The name of the task's score."""
        return "mse" if self.regression else "accuracy"

    def __str__(self) -> str:
        return f"{self.size} {'values to predict' if self.regression else 'classes'}"


def _check_class_names(frame: ArrayLike, labels: np.ndarray, what: str) -> None:
    """`get_dummies` gives missing labels a column of their own."""
    # As text, since comparing pandas' NA raises an error.
    for place, name in enumerate(getattr(frame, "columns", ())):
        absent = () if isinstance(name, str) else ("nan", "None", "<NA>")
        if str(name).strip() in ("", *absent) and (own := labels == place).any():
            raise UserError(
                f"Row {own.argmax()} of the {what} is in the column {name!r}: missing. {_MISSING}"
            )


def clean_labels(y: ArrayLike, what: str) -> np.ndarray:
    """One whole number, bool or string per example.

    >>> clean_labels([[0, 1], [1, 0]], "labels"), clean_labels([[-1.0], [7.0]], "labels")
    (array([1, 0]), array([-1,  7]))
    """
    y = dense(y, what)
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
        hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
        if not hot.all():
            raise UserError(f"Row {hot.argmin()} of the {what} is not one-hot. {_REGRESSION}")
        labels = labels.argmax(axis=1)
        _check_class_names(y, labels, what)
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


def clean_targets(y: ArrayLike, what: str) -> np.ndarray:
    """`[N, values]` in float32, so that no shape `[N]` is left to broadcast against outputs."""
    targets = number_rows(y, what)
    return targets.reshape(len(targets), -1)


def sorted_labels(y: np.ndarray) -> tuple[Label, ...]:
    """The distinct labels in order. Numbers that were read as text sort as numbers do.

    >>> sorted_labels(np.array(["10", "9", "10"]))
    ('9', '10')
    """
    labels = np.unique(y).tolist()
    numbers = all(re.fullmatch(r"-?\d{1,18}", str(label)) for label in labels)
    return tuple(sorted(labels, key=int) if numbers else labels)


def places(y: np.ndarray, labels: Sequence[Label]) -> np.ndarray:
    """Each example's index in `labels`."""
    index = {label: place for place, label in enumerate(labels)}
    distinct, inverse = np.unique(y, return_inverse=True)
    return np.array([index[label] for label in distinct.tolist()], np.int32)[inverse]


def target_columns(heads: Iterable[Head]) -> int:
    """The width of `Batch.y` in a stream with these heads, or 0 if it has no second axis."""
    return max((head.size for head in heads if head.regression), default=0)


RECURRING_REMEDY = (
    "this scenario gives each task outputs of its own. Make it with shared_labels=True, or by "
    "Recipe.problem, so that one label is one output."
)


def labels_recur(heads: Sequence[Head]) -> bool:
    """Whether any label is in more than one task."""
    labels = [label for head in heads for label in head.labels]
    return len(set(labels)) < len(labels)


def check_recurring_labels(scenario: str, heads: Sequence[Head]) -> None:
    """Refuses a label that comes back in a later task, where its meaning would be in doubt."""
    first: dict[Label, tuple[int, int]] = {}
    for task, head in enumerate(heads):
        for place, label in enumerate(head.labels):
            earlier, output = first.setdefault(label, (task, place))
            both = f"Label {label!r} is in task {earlier + 1} and in task {task + 1}"
            if scenario == "domain" and output != place:
                raise UserError(
                    f"{both}, but on different outputs of their shared head. "
                    "Give every task the list of all classes, as in Dataset(..., labels=[...])."
                )
            if scenario == "class" and heads[earlier] is not head and heads[earlier] != head:
                raise UserError(f"{both}, but {RECURRING_REMEDY}")
