"""A labelled data set on the host: its splits, its columns' names, and its held-out examples."""

import copy
import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.arrays import pad_images, row_chunks, take_rows
from bcl_jax.data.labels import Head, label_indices

SPLIT_NAMES = "training", "test", "validation"
TEST_FRACTION = 0.2
Names = tuple[str, ...]

_log = logging.getLogger(__name__)


class Split(NamedTuple):
    """The examples of one split of a `Dataset`, such as its training set.

    Attributes:
        x: the inputs, `[N, ...]`.
        y: their labels `[N]`, or their regression targets `[N, values]`.
    """

    x: np.ndarray
    y: np.ndarray


class ReadSettings(NamedTuple):
    """A table's columns of labels and inputs, and the size and colours of decoded images."""

    label: str | None = None
    inputs: Names = ()
    image_size: int | None = None
    grey: bool = False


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


class ArrayDataset:
    """Splits of checked arrays. Its subclass `Dataset` makes them from the forms that users have.

    `raw_digest` is a hash of what an encoder was given, if there was one.
    """

    def __init__(
        self, splits: Mapping[str, Split], head: Head, columns: Columns, raw_digest: str = ""
    ) -> None:
        self.splits, self.head, self.columns = dict(splits), head, columns
        self._raw_digest = raw_digest

    @property
    def train(self) -> Split:
        """The training examples, in their stored dtype."""
        return self.splits["training"]

    @property
    def validation(self) -> Split | None:
        """The validation examples, if there are any."""
        return self.splits.get("validation")

    @property
    def test(self) -> Split:
        """The test examples. It raises a `UserError` if there are none."""
        if "test" not in self.splits:
            raise UserError(
                "This data set has no test examples. To hold some out, give test_fraction=0.2."
            )
        return self.splits["test"]

    def padded(self, border: int) -> Self:
        """A copy with `border` black pixels on each side of images `[N, height, width, ...]`."""
        padded = {name: Split(pad_images(x, border), y) for name, (x, y) in self.splits.items()}
        return self._replace(**padded)

    def with_test(self, fraction: float) -> Self:
        """Holds out a stratified test set, unless there is one. The choice is always the same.

        Args:
            fraction: the share of each class's training examples to hold out.

        Returns:
            A data set with test examples.
        """
        if "test" in self.splits:
            return self
        dataset = self._hold_out("test", fraction)
        _log.info("There is no test split: %g%% of the examples are held out.", 100 * fraction)
        return dataset

    def with_validation(self, fraction: float) -> Self:
        """Holds out a stratified validation set.

        The choice is random but always the same, so all seeds and settings are scored alike.

        Args:
            fraction: the share of each class's training examples to hold out, at least one.

        Returns:
            A data set with those examples moved from `train` to `validation`.
        """
        if self.validation is not None:
            raise UserError("This data set has validation examples already. Hold out no more.")
        return self._hold_out("validation", fraction)

    def _hold_out(self, name: str, fraction: float) -> Self:
        x, y = self.train
        held = _held_out_mask(y, self.head, fraction, name)
        masks = {"training": ~held, name: held}
        return self._replace(**{n: Split(take_rows(x, mask), y[mask]) for n, mask in masks.items()})

    def _replace(self, **changes: Split) -> Self:
        dataset, splits = copy.copy(self), self.splits | changes
        dataset.splits = {name: splits[name] for name in SPLIT_NAMES if name in splits}
        return dataset


def check_fraction(split: str, fraction: float) -> None:
    if not 0 < fraction < 1:
        raise UserError(f"The {split} fraction must lie between 0 and 1, not be {fraction}.")


def _held_out_mask(y: np.ndarray, head: Head, fraction: float, split: str) -> np.ndarray:
    """A mask of `fraction` of each class's examples, and of at least one."""
    check_fraction(split, fraction)
    classes = np.zeros(len(y), int) if head.regression else label_indices(y, head.labels)
    present, counts = np.unique(classes, return_counts=True)
    quotas = np.maximum(np.round(fraction * counts), 1)
    if split == "test" and (single := counts == 1).any() and not single.all():
        rare = listing([head.labels[index] for index in present[single]])
        _log.warning("Warning: classes with one example are trained on, and not tested: %s.", rare)
        quotas[single] = 0
    if (emptied := quotas >= counts).any():
        whom = "a task" if head.regression else f"class {head.labels[present[emptied.argmax()]]!r}"
        raise UserError(f"A {split} fraction of {fraction} leaves {whom} no training example.")
    return stratified_mask(classes, quotas)


def stratified_mask(classes: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """A mask of `quotas[i]` examples of the i-th class present. The draw is always the same."""
    counts = np.unique(classes, return_counts=True)[1]
    # NumPy promises that RandomState, unlike Generator, keeps its numbers across versions.
    by_class = np.lexsort((np.random.RandomState(0).permutation(len(classes)), classes))
    held = np.empty(len(classes), bool)
    held[by_class] = np.arange(len(held)) < np.repeat(counts.cumsum() - counts + quotas, counts)
    return held


def with_stand_in_test(dataset: ArrayDataset) -> ArrayDataset:
    """`dataset` with a test split: if it has none, the first training example of each class.

    Those show whether the outputs are finite. Their scores are never reported.
    """
    if "test" in dataset.splits:
        return dataset
    x, y = dataset.train
    firsts = [0] if dataset.head.regression else np.unique(y, return_index=True)[1]
    return dataset._replace(test=Split(x[firsts], y[firsts]))


def fingerprint(*datasets: ArrayDataset) -> str:
    """A SHA-256 sum of the contents, which does not depend on the files they came from."""
    digest = hashlib.sha256()
    for dataset in datasets:
        size, regression, labels = dataset.head
        if labels != tuple(range(size)):
            digest.update(ascii(labels).encode())
        for x, y in dataset.splits.values():
            digest.update(f"{x.shape}{x.dtype}".encode())
            # Other hardware rounds features otherwise, so those go by what was encoded.
            digest.update(dataset._raw_digest.encode())
            for chunk in () if dataset._raw_digest else row_chunks(x):
                digest.update(chunk.data)
            digest.update(
                y.tobytes() if regression else label_indices(y, labels).astype("<i4").data
            )
    return digest.hexdigest()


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


def align_columns(rows: np.ndarray, what: str, names: Names, wanted: Names) -> np.ndarray:
    """`rows`, whose columns are `names`, with its columns in the order of `wanted`.

    Columns that have no names, or only pandas' numbers, are taken by position.

    >>> align_columns(np.array([[1, 2]]), "inputs", ("b", "a"), ("a", "b"))
    array([[2, 1]])
    """
    if is_reordering(names, wanted):
        index = {name: place for place, name in enumerate(names)}
        return rows.take([index[name] for name in wanted], axis=1)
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
