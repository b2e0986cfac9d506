"""Which examples are held out for testing or validation."""

import hashlib
import itertools
import logging
from collections.abc import Iterable

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.arrays import PADDING, TOKENS, row_chunks
from bcl_jax.data.columns import EQUALS, Names, listing
from bcl_jax.data.labels import Head, label_indices

TEST_FRACTION = 0.2
DRAWS = "content", "position"

_log = logging.getLogger(__name__)


def check_fraction(split: str, fraction: float) -> None:
    if not 0 < fraction < 1:
        raise UserError(f"The {split} fraction must lie between 0 and 1, not be {fraction}.")


def hash_ranks(contents: Iterable[bytes]) -> np.ndarray:
    """A random number for each example, which depends on its content alone."""
    digests = (hashlib.blake2b(content, digest_size=8).digest() for content in contents)
    return np.frombuffer(b"".join(digests), "<u8")


def content_ranks(x: np.ndarray, names: Names) -> np.ndarray:
    """`hash_ranks` of stored inputs, less the padding and categories that other rows bring."""
    rows = itertools.chain.from_iterable(row_chunks(x))
    if x.dtype == TOKENS:
        return hash_ranks(row[row != PADDING].tobytes() for row in rows)
    if not (hot := np.array([EQUALS in name for name in names], bool)).any():
        return hash_ranks((row + row.dtype.type(0)).tobytes() for row in rows)  # −0 becomes 0.
    words = np.array(names, object)[hot]
    return hash_ranks(
        (row[~hot] + 0).tobytes() + ascii(words[row[hot] > 0].tolist()).encode() for row in rows
    )


def position_ranks(count: int) -> np.ndarray:
    """A random number for each position, which is the same for the same `count`."""
    # NumPy promises that RandomState, unlike Generator, keeps its numbers across versions.
    return np.random.RandomState(0).permutation(count)


def stratified_mask(classes: np.ndarray, quotas: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """A mask of the `quotas[i]` examples of lowest rank in the i-th class present."""
    counts = np.unique(classes, return_counts=True)[1]
    held = np.empty(len(classes), bool)
    ends = np.repeat(counts.cumsum() - counts + quotas, counts)
    held[np.lexsort((ranks, classes))] = np.arange(len(held)) < ends
    return held


def held_out_mask(
    y: np.ndarray, ranks: np.ndarray, head: Head, fraction: float, split: str
) -> np.ndarray:
    """A mask of `fraction` of each class's examples, and of at least one.

    Examples of one class and rank are copies. They count as one, and stay on one side.
    """
    check_fraction(split, fraction)
    classes = np.zeros(len(y), int) if head.regression else label_indices(y, head.labels)
    pairs = np.column_stack([classes.astype(np.uint64), ranks.astype(np.uint64)])
    distinct, copies = np.unique(pairs, axis=0, return_inverse=True)
    present, counts = np.unique(distinct[:, 0], return_counts=True)
    if len(distinct) == len(present) < len(y):  # No class has anything but copies to test on.
        return held_out_mask(y, position_ranks(len(y)), head, fraction, split)
    quotas, single = np.maximum(np.round(fraction * counts), 1), counts == 1
    if split != "test":  # A rare class is refused, since it would be missed in choosing a setting.
        single &= np.bincount(classes)[present] > 1
    if single.any() and not single.all():
        rare = listing([head.labels[index] for index in present[single]])
        _log.warning("Warning: classes with one example are trained on, and not tested: %s.", rare)
        quotas[single] = 0
    if (emptied := quotas >= counts).any():
        whom = "a task" if head.regression else f"class {head.labels[present[emptied.argmax()]]!r}"
        raise UserError(f"A {split} fraction of {fraction} leaves {whom} no training example.")
    return stratified_mask(distinct[:, 0], quotas, distinct[:, 1])[copies.ravel()]
