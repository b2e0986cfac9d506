"""A labelled data set in host memory, in its stored type."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError
from bcl_jax.data.columns import Columns, Names, column_names, first_names, in_order
from bcl_jax.data.inputs import align_inputs, alike, pad_images
from bcl_jax.data.labels import Head, Label, clean_labels, clean_targets, places, sorted_labels
from bcl_jax.data.one_hot import align_labels, one_hot_columns

KERAS_NAMES = ("x_train", "y_train", "x_test", "y_test")
Pair = tuple[ArrayLike, ArrayLike]


class Split(NamedTuple):
    """The examples of one split of a `Dataset`, such as its training set.

    Attributes:
        x: the inputs, `[N, ...]`.
        y: their labels `[N]`, or their regression targets `[N, values]`.
    """

    x: np.ndarray
    y: np.ndarray


class Dataset:
    """Training, test and perhaps validation examples. docs/data.md lists the forms they may take.

    Args:
        train: the training inputs and their labels, as a pair `(x, y)`.
        test: the test inputs and their labels.
        validation: the validation inputs and their labels, if there are any.
        labels: the classes in order. By default those of `train`, sorted. The classes of one-hot
            labels are their columns' numbers, unless this lists a frame's column names.
        regression: whether the labels are real values to predict.

    Attributes:
        train (Split): the training examples, in their stored dtype.
        test (Split): the test examples.
        validation (Split | None): the validation examples.
        head (Head): the classes, or the number of values to predict.
        columns (Columns): the column names of data frames: `.inputs`, and `.labels` for one-hot
            labels or several regression targets. Later frames are aligned to them.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.Dataset(([0.5, 1.5], ["dog", "cat"]), ([1.0], ["cat"])).head
        Head(size=2, regression=False, labels=('cat', 'dog'))
    """

    def __init__(
        self,
        train: Pair,
        test: Pair,
        validation: Pair | None = None,
        *,
        labels: Sequence[Label] | None = None,
        regression: bool = False,
    ) -> None:
        pairs = {"training": train, "test": test}
        if validation is not None:
            pairs["validation"] = validation
        if any(not isinstance(pair, Sequence) or len(pair) != 2 for pair in pairs.values()):
            raise UserError("Give pairs, as in Dataset((x_train, y_train), (x_test, y_test)).")
        features = first_names(column_names(x) for x, _ in pairs.values())
        inputs = {
            f"{name} inputs": align_inputs(x, f"{name} inputs", [Columns(features)])
            for name, (x, _) in pairs.items()
        }
        given = {f"{name} labels": y for name, (_, y) in pairs.items()}
        self.head, names, targets = _targets(given) if regression else _classes(given, labels)
        self.columns = Columns(features, names)
        self.splits = dict(zip(pairs, map(Split, alike(inputs), targets), strict=True))
        self.train, self.test = self.splits["training"], self.splits["test"]
        self.validation = self.splits.get("validation")
        for name, split in self.splits.items():
            self._check(name, split, "the training data" if labels is None else "`labels`")

    def _check(self, name: str, split: Split, source: str) -> None:
        x, y = split
        if len(x) != len(y) or y.shape[1:] != self.train.y.shape[1:]:
            raise UserError(
                f"The {name} data needs one label for each example, shaped like the training "
                f"labels, but its inputs have shape {x.shape} and its labels {y.shape}."
            )
        known = set(self.head.labels)
        for label in () if self.head.regression else sorted_labels(y):
            if label not in known:
                raise UserError(f"Label {label!r} is in the {name} data but not in {source}.")

    def _with(self, *splits: Split) -> "Dataset":
        dataset = Dataset(*splits, labels=self.head.labels, regression=self.head.regression)
        dataset.columns = self.columns
        return dataset

    def padded(self, border: int) -> "Dataset":
        """A copy with `border` black pixels on each side of images `[N, height, width, ...]`."""
        return self._with(*(Split(pad_images(x, border), y) for x, y in self.splits.values()))

    def with_validation(self, fraction: float) -> "Dataset":
        """Holds out a stratified validation set.

        The choice is random but always the same, so all seeds and settings are scored alike.

        Args:
            fraction: the share of each class's training examples to hold out, at least one.

        Returns:
            A data set with those examples moved from `train` to `validation`.
        """
        if self.validation is not None:
            raise UserError("This data set has validation examples already. Hold out no more.")
        x, y = self.train
        strata = np.zeros(len(y), int) if self.head.regression else places(y, self.head.labels)
        held = held_out(strata, self.head.labels, fraction, "validation")
        return self._with(Split(x[~held], y[~held]), self.test, Split(x[held], y[held]))


def held_out(
    classes: np.ndarray, labels: Sequence[Label], fraction: float, what: str
) -> np.ndarray:
    """Marks that share of each class's examples, and at least one."""
    if not 0 < fraction < 1:
        raise UserError(f"The {what} fraction must lie between 0 and 1, not be {fraction}.")
    present, counts = np.unique(classes, return_counts=True)
    quotas = np.maximum(np.round(fraction * counts), 1)
    if (emptied := quotas >= counts).any():
        whom = f"class {labels[present[emptied.argmax()]]!r}" if labels else "a task"
        raise UserError(f"A {what} fraction of {fraction} leaves {whom} no training example.")
    return drawn_from_each(classes, quotas)


def drawn_from_each(classes: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Marks a quota of the examples of each class that is present. The draw is always the same."""
    counts = np.unique(classes, return_counts=True)[1]
    # NumPy promises that RandomState, unlike Generator, keeps its numbers across versions.
    by_class = np.lexsort((np.random.RandomState(0).permutation(len(classes)), classes))
    held = np.empty(len(classes), bool)
    held[by_class] = np.arange(len(held)) < np.repeat(counts.cumsum() - counts + quotas, counts)
    return held


def _targets(given: Mapping[str, ArrayLike]) -> tuple[Head, Names, list[np.ndarray]]:
    """A regression's head, the names of its targets, and each split's targets in that order."""
    # The name of a single column orders nothing, so it may differ.
    names = {what: own if len(own := column_names(y)) > 1 else () for what, y in given.items()}
    wanted = first_names(names.values())
    targets = [in_order(clean_targets(y, w), w, names[w], wanted) for w, y in given.items()]
    return Head(targets[0].shape[1], regression=True), wanted, targets


def _classes(
    given: Mapping[str, ArrayLike], labels: Sequence[Label] | None
) -> tuple[Head, Names, list[np.ndarray]]:
    """The head, the one-hot columns if there are any, and each split's labels in those terms."""
    what, train = next(iter(given.items()))
    found, names = clean_labels(train, what), one_hot_columns(train)
    classes = sorted_labels(found) if labels is None else _listed(labels)
    if names and not set(found.tolist()) <= set(classes):  # `labels` lists the columns' names.
        names = ()
    head, columns = Head(len(classes), labels=classes), Columns(labels=names)
    return head, names, [align_labels(y, what, [head], [columns]) for what, y in given.items()]


def _listed(labels: Sequence[Label]) -> tuple[Label, ...]:
    names = tuple(clean_labels(list(labels), "list of labels").tolist())
    if len(set(names)) < len(names):
        raise UserError("`labels` must name each class once.")
    return names


def fingerprint(*datasets: Dataset) -> str:
    """A SHA-256 sum of the contents, which does not depend on the files they came from."""
    digest = hashlib.sha256()
    for dataset in datasets:
        size, regression, labels = dataset.head
        if labels != tuple(range(size)):
            digest.update(ascii(labels).encode())
        for x, y in dataset.splits.values():
            digest.update(f"{x.shape}{x.dtype}".encode())
            digest.update(np.ascontiguousarray(x).data)
            digest.update(y.tobytes() if regression else places(y, labels).astype("<i4").data)
    return digest.hexdigest()


def as_dataset(data: Any) -> Dataset:
    """A `Dataset` from one, from its pairs, or from four arrays in a tuple or by `KERAS_NAMES`."""
    if isinstance(data, Mapping) and all(name in data for name in KERAS_NAMES):
        data = [data[name] for name in KERAS_NAMES]
    if isinstance(data, Dataset):
        return data
    if isinstance(data, Sequence) and len(data) == 4:
        return Dataset(tuple(data[:2]), tuple(data[2:]))
    if isinstance(data, Sequence) and len(data) == 2 and isinstance(data[1], tuple):
        return Dataset(*data)
    raise UserError(
        f"Give training and test examples: a Dataset, ({', '.join(KERAS_NAMES)}), "
        "a dict with those keys, or ((x_train, y_train), (x_test, y_test))."
    )


def is_pair(data: Any) -> bool:
    """Whether it is `(x, y)`, and not two such pairs."""
    if not isinstance(data, Sequence) or len(data) != 2:
        return False
    y = data[1]
    return not (isinstance(y, tuple) and len(y) == 2 and not np.isscalar(y[0]))


def with_stand_in_test(train: Pair, regression: bool) -> Dataset:
    """A data set whose test split is its first training example."""
    dataset = Dataset(train, train, regression=regression)
    dataset.test = dataset.splits["test"] = Split(*(column[:1] for column in dataset.train))
    return dataset
