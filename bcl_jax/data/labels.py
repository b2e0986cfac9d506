"""The classes or regression targets of a task, and labels that come back in later tasks."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError

Label = int | float | str
DROPPED = "\0dropped "
"""With a number after it, the label of a dropped class, which stays so that no output moves."""
RECURRING_REMEDY = (
    "this scenario gives each task outputs of its own. Make it with shared_labels=True, or by "
    "Recipe.problem, so that one label is one output."
)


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


def is_dropped(label: Label) -> bool:
    return isinstance(label, str) and label.startswith(DROPPED)


def name_of(column: object) -> str:
    """A column or label as text. `get_dummies` calls class 2 "2.0" if the labels were floats."""
    if isinstance(column, bytes):
        return column.decode("utf-8", "replace")
    whole = isinstance(column, float | np.floating) and column.is_integer()
    return str(int(column) if whole else column)  # type: ignore[call-overload]


def normalize_text(text: object) -> str:
    """A label or name without stray spaces, and with one spelling of letters such as é."""
    return " ".join(unicodedata.normalize("NFC", name_of(text)).split())


def column_key(name: object) -> str:
    """What the spellings of a column's name share."""
    return normalize_text(name).casefold()


def spelling_key(label: object) -> str:
    """What the spellings of a label share. One or two letters keep their case, as a and A do.

    >>> [spelling_key(label) for label in (" Old  Hen", "A", "2.0", "+2", "1,50", "007")]
    ['old hen', 'A', '2', '2', '1.50', '007']
    """
    text = normalize_text(label)
    text = text if len(text) <= 2 else unicodedata.normalize("NFKC", text).casefold()
    if not re.fullmatch(r"[-+]?\d+([.,]\d+)?", text):
        return text
    return re.sub(r"^\+|\.0{1,2}$", "", text.replace(",", "."))


def label_key(label: object) -> str:
    """`spelling_key`, less the zeros that a spreadsheet or another type would drop.

    >>> [label_key(label) for label in (7.0, "007", "1.50", True, "TRUE")]
    ['7', '7', '1.5', '1', '1']
    """
    text = spelling_key(label)
    if number := re.fullmatch(r"(-?)(\d+)(?:\.(\d+))?", text):
        sign, whole, decimals = number.groups("")
        return f"{sign}{whole.lstrip('0') or 0}.{decimals}".rstrip("0").rstrip(".")
    return {"true": "1", "false": "0"}.get(text, text)


def match_label(label: Label, near: Sequence[Label]) -> Label:
    """`label` as the known one that it is, or that alone has its spelling or its key.

    `near` are the known labels that have its `label_key`.
    """
    if label in near or not near:
        return label
    alike = [own for own in near if spelling_key(own) == spelling_key(label)]
    if isinstance(label, str) and "." in label_key(label):  # As texts, 1.1 and 1.10 are two codes.
        near = [own for own in near if not isinstance(own, str)]
    return found[0] if len(found := alike or near) == 1 else label


def match_labels(labels: Sequence[Label], known: Iterable[Label]) -> list[Label]:
    """`match_label` of each label, among all that are known."""
    known = dict.fromkeys(known)
    if all(label in known for label in labels):
        return list(labels)
    by_key = collections.defaultdict(list)
    for label in known:
        by_key[label_key(label)].append(label)
    return [match_label(label, by_key[label_key(label)]) for label in labels]


def sorted_labels(y: np.ndarray) -> tuple[Label, ...]:
    """The distinct labels in order. Numbers that were read as text sort as numbers do.

    >>> sorted_labels(np.array(["10", "9", "10"]))
    ('9', '10')
    """
    labels = np.unique(y).tolist()
    numbers = all(re.fullmatch(r"-?\d{1,18}", str(label)) for label in labels)
    return tuple(sorted(labels, key=int) if numbers else labels)


def label_indices(y: np.ndarray, labels: Sequence[Label]) -> np.ndarray:
    """Each example's index in `labels`."""
    index = {label: place for place, label in enumerate(labels)}
    distinct, inverse = np.unique(y, return_inverse=True)
    return np.array([index[label] for label in distinct.tolist()], np.int32)[inverse]


def target_columns(heads: Iterable[Head]) -> int:
    """The width of `Batch.y` in a stream with these heads, or 0 if it has no second axis."""
    return max((head.size for head in heads if head.regression), default=0)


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
