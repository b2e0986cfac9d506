"""Token ids. They are stored as int32, and their mask lies in them: padding is −1."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.mapped import is_mapped

TOKENS = np.dtype(np.int32)
PADDING = -1


def clean_tokens(x: Any, what: str) -> np.ndarray:
    """`[N, length]` from an array, from lists of any lengths, or from a tokenizer's output.

    The last two get one column of padding more than they need, by which `with_length` knows them.

    >>> clean_tokens([[5, 6], [7]], "inputs").tolist()
    [[5, 6, -1], [7, -1, -1]]
    """
    if is_mapped(x) and x.dtype == TOKENS:
        return x
    try:
        ids = _padded(x) if isinstance(x, Mapping | list | tuple) else np.asarray(x)
        ids = _padded(ids.tolist()) if ids.dtype == object else ids
    except (KeyError, TypeError, ValueError, IndexError):
        ids = np.zeros(0)
    if ids.dtype.kind not in "iu" or ids.ndim != 2 or not ids.size:
        raise UserError(
            f"The {what} must be token ids: a row of integers for each example, or a dict with "
            "input_ids and attention_mask. For texts, name an encoder."
        )
    if ids.min() < PADDING or ids.max() > np.iinfo(TOKENS).max:
        raise UserError(f"The {what} run from {ids.min()} to {ids.max()}, so they are no ids.")
    if (empty := (ids == PADDING).all(axis=1)).any():
        raise UserError(f"Row {empty.argmax()} of the {what} has no token.")
    return ids.astype(TOKENS, copy=False)


def _padded(x: Any) -> np.ndarray:
    rows = [np.asarray(row) for row in (x["input_ids"] if isinstance(x, Mapping) else x)]
    if isinstance(x, Mapping) and "attention_mask" in x:
        masks = (np.asarray(mask, bool) for mask in x["attention_mask"])
        rows = [row[mask] for row, mask in zip(rows, masks, strict=True)]
    ids = np.full((len(rows), max(map(len, rows)) + 1), PADDING, np.int64)
    for padded, row in zip(ids, rows, strict=True):
        np.copyto(padded[: len(row)], row, "same_kind" if len(row) else "unsafe")
    return ids


def with_length(ids: np.ndarray, length: int, what: str) -> np.ndarray:
    """Adds or drops padding. Ids that end in none stay as they are, as their padding is unknown."""
    if ids.shape[1] == length or (ids[:, -1] != PADDING).any():
        return ids
    if (long := (ids[:, length:] != PADDING).any(axis=1)).any():
        raise UserError(
            f"Row {long.argmax()} of the {what} has more than {length} tokens, which is all that "
            "the learner has room for. Truncate it."
        )
    added = max(length - ids.shape[1], 0)
    return np.pad(ids[:, :length], ((0, 0), (0, added)), constant_values=PADDING)
