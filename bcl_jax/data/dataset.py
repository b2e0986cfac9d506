"""A labelled data set on the host: its splits, and a hash of them."""

import copy
import hashlib
import logging
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from bcl_jax.common.errors import UserError, check_choice
from bcl_jax.data.arrays import pad_images, row_chunks, take_rows
from bcl_jax.data.columns import Columns
from bcl_jax.data.hold_out import DRAWS, content_ranks, held_out_mask, position_ranks
from bcl_jax.data.labels import Head, label_indices

SPLIT_NAMES = "training", "test", "validation"

_log = logging.getLogger(__name__)


class Split(NamedTuple):
    """The examples of one split of a `Dataset`, such as its training set.

    Attributes:
        x: the inputs, `[N, ...]`.
        y: their labels `[N]`, or their regression targets `[N, values]`.
    """

    x: np.ndarray
    y: np.ndarray


class ArrayDataset:
    """Splits of checked arrays. Its subclass `Dataset` makes them from the forms that users have.

    Features depend on rounding, so with an encoder `raw_digest` is a hash of all that it was given,
    and `raw_ranks` are the `hash_ranks` of the training examples' texts or images.
    """

    def __init__(
        self,
        splits: Mapping[str, Split],
        head: Head,
        columns: Columns,
        raw_digest: str = "",
        raw_ranks: np.ndarray | None = None,
    ) -> None:
        self.splits, self.head, self.columns = dict(splits), head, columns
        self._raw_digest, self._raw_ranks = raw_digest, raw_ranks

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

    def with_test(self, fraction: float, by: str = "content") -> Self:
        """Holds out a stratified test set, unless there is one. The choice is always the same.

        Args:
            fraction: the share of each class's training examples to hold out.
            by: "content" draws by a hash of the inputs, so copies stay on one side, and examples
                keep their side when others are added or reordered. "position" draws row numbers,
                for data whose equal inputs are separate observations.

        Returns:
            A data set with test examples.
        """
        if "test" in self.splits:
            return self
        dataset = self._hold_out("test", fraction, by)
        _log.info("There is no test split: %g%% of the examples are held out.", 100 * fraction)
        return dataset

    def with_validation(self, fraction: float, by: str = "content") -> Self:
        """Holds out a stratified validation set.

        The choice is random but always the same, so all seeds and settings are scored alike.

        Args:
            fraction: the share of each class's training examples to hold out, at least one.
            by: as in `with_test`.

        Returns:
            A data set with those examples moved from `train` to `validation`.
        """
        if self.validation is not None:
            raise UserError("This data set has validation examples already. Hold out no more.")
        return self._hold_out("validation", fraction, by)

    def _hold_out(self, name: str, fraction: float, by: str) -> Self:
        check_choice("draw of held-out examples", by, DRAWS)
        x, y = self.train
        ranks = position_ranks(len(y)) if by == "position" else self._raw_ranks
        ranks = content_ranks(x, self.columns.inputs) if ranks is None else ranks
        held = held_out_mask(y, ranks, self.head, fraction, name)
        masks = {"training": ~held, name: held}
        dataset = self._replace(**{n: Split(take_rows(x, m), y[m]) for n, m in masks.items()})
        dataset._raw_ranks = None if self._raw_ranks is None else self._raw_ranks[~held]
        return dataset

    def _replace(self, **changes: Split) -> Self:
        dataset, splits = copy.copy(self), self.splits | changes
        dataset.splits = {name: splits[name] for name in SPLIT_NAMES if name in splits}
        return dataset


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
