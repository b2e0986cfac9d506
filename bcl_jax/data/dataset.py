"""A labelled data set in host memory, in its stored type."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError
from bcl_jax.data.inputs import alike, clean_inputs, pad_images
from bcl_jax.data.labels import Head, Label, clean_labels, clean_targets, places, sorted_labels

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
        labels: the classes in order. By default those of `train`, sorted.
        regression: whether the labels are real values to predict.

    Attributes:
        train (Split): the training examples, in their stored dtype.
        test (Split): the test examples.
        validation (Split | None): the validation examples.
        head (Head): the classes, or the number of values to predict.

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
        inputs = {f"{n} inputs": clean_inputs(x, f"{n} inputs") for n, (x, _) in pairs.items()}
        clean = clean_targets if regression else clean_labels
        self.splits = {
            name: Split(x, clean(y, f"{name} labels"))
            for (name, (_, y)), x in zip(pairs.items(), alike(inputs), strict=True)
        }
        self.train, self.test = self.splits["training"], self.splits["test"]
        self.validation = self.splits.get("validation")
        if regression:
            self.head = Head(self.train.y.shape[1], regression=True)
        else:
            names = sorted_labels(self.train.y) if labels is None else _listed(labels)
            self.head = Head(len(names), labels=names)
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
        return Dataset(*splits, labels=self.head.labels, regression=self.head.regression)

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
        if not 0 < fraction < 1:
            raise UserError(f"The validation fraction must lie between 0 and 1, not be {fraction}.")
        if self.validation is not None:
            raise UserError("This data set has validation examples already.")
        x, y = self.train
        strata = np.zeros(len(y), int) if self.head.regression else places(y, self.head.labels)
        present, counts = np.unique(strata, return_counts=True)
        quotas = np.maximum(np.round(fraction * counts), 1)
        if (emptied := quotas >= counts).any():
            labels = self.head.labels
            whom = f"class {labels[present[emptied.argmax()]]!r}" if labels else "a task"
            raise UserError(
                f"A validation fraction of {fraction} leaves {whom} no training example."
            )
        # NumPy promises that RandomState, unlike Generator, keeps its numbers across versions.
        by_class = np.lexsort((np.random.RandomState(0).permutation(len(y)), strata))
        held = np.empty(len(y), bool)
        held[by_class] = np.arange(len(y)) < np.repeat(counts.cumsum() - counts + quotas, counts)
        return self._with(Split(x[~held], y[~held]), self.test, Split(x[held], y[held]))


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
