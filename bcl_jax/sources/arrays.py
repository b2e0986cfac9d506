"""Inputs and targets in lists, frames or any arrays, as checked arrays of a stored type."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError
from bcl_jax.data.arrays import PADDING, TOKENS, is_mapped, join_rows, row_chunks
from bcl_jax.data.columns import Columns, Names, align_columns, first_names
from bcl_jax.data.labels import name_of

MAX_BYTES = 2**33
"""The limit on an array that is read from a file or expanded from a sparse matrix."""


def column_names(table: Any) -> Names:
    """The column names of a data frame or an Arrow table, and else ()."""
    attribute = "column_names" if hasattr(type(table), "column_names") else "columns"
    return tuple(map(name_of, getattr(table, attribute, ())))


def as_dense(values: Any, what: str) -> Any:
    """Expands a SciPy sparse matrix and refuses masked entries. NumPy would misread both."""
    if np.ma.isMaskedArray(values) and np.ma.is_masked(values):
        row = np.argwhere(np.atleast_1d(values.mask))[0, 0]
        raise UserError(f"Row {row} of the {what} is masked as missing. Fill it in or drop it.")
    if not hasattr(type(values), "toarray"):
        return values
    if (size := math.prod(values.shape) * values.dtype.itemsize) > MAX_BYTES:
        raise UserError(
            f"The {what} are a sparse matrix of shape {values.shape}, and training needs it dense: "
            f"{size:,} bytes, where the limit is {MAX_BYTES:,}. Use fewer features, or float32."
        )
    return values.toarray()


def _check_finite(x: np.ndarray, what: str) -> np.ndarray:
    start = 0
    for chunk in row_chunks(x) if x.dtype.kind == "f" else ():
        if not (finite := np.isfinite(chunk)).all():
            row = start + finite.argmin() // chunk[0].size
            raise UserError(f"Row {row} of the {what} holds NaN or infinity, as float32. Fix it.")
        start += len(chunk)
    return x


def as_numbers(values: ArrayLike, what: str, keep: Sequence[type] = ()) -> np.ndarray:
    """Finite numbers of shape `[N, ...]`, as float32 unless their type is among `keep`."""
    values = as_dense(values, what)
    mapped: Any = values
    if is_mapped(mapped) and mapped.ndim > 1 and mapped.size and mapped.dtype.kind in "biuf":
        stored = mapped.dtype in (*keep, np.float32)
        return _check_finite(mapped if stored else join_rows([mapped], np.float32), what)
    try:
        array = np.asarray(values)
        if array.dtype == object and array.ndim == 1:  # A column that holds an array in each row.
            array = np.array(array.tolist())
        if array.dtype.kind in "cmM":
            raise TypeError(f"they are {array.dtype}")
        given = array
        with np.errstate(over="ignore"):  # What overflows is refused below.
            array = array if array.dtype in keep else array.astype(np.float32, copy=False)
    except (ValueError, TypeError) as error:
        hint = " For texts, name an encoder." * ("string to float" in str(error))
        raise UserError(
            f"The {what} must be real numbers, in one shape for all: {error}.{hint}"
        ) from None
    if not array.ndim or not array.size:
        raise UserError(f"The {what} need at least one example, but have shape {array.shape}.")
    _check_finite(array, what)
    if array.ndim <= 2 and given.dtype.kind in "fiu" and given.dtype != array.dtype:
        _warn_of_rounding(given[:1000], what)
    return array[:, None] if array.ndim == 1 else array


def _warn_of_rounding(rows: np.ndarray, what: str) -> None:
    """Names a column, such as a timestamp, whose variation float32 would round away."""
    error = np.abs(rows - rows.astype(np.float32).astype(np.float64)).max(axis=0)
    spread = np.ptp(rows.astype(np.float64), axis=0)
    # A smaller spread is the noise of a constant column.
    varies = spread > 1e-12 * np.abs(rows).max(axis=0)
    if (lost := np.flatnonzero(varies & (error > 0.1 * spread))).size:
        warnings.warn(
            f"Column {lost[0]} of the {what} varies too little for its size to be stored as "
            "float32. Subtract its mean first.",
            stacklevel=1,
        )


def clean_inputs(x: ArrayLike, what: str, columns: Sequence[Columns]) -> np.ndarray:
    """Inputs as bool, uint8 or float32. A frame's columns get the order that `columns` have."""
    rows = as_numbers(x, what, keep=(np.bool_, np.uint8))
    return align_columns(rows, what, column_names(x), first_names(own.inputs for own in columns))


def clean_targets(y: ArrayLike, what: str, names: Names) -> np.ndarray:
    """Regression targets as float32 `[N, values]`. A frame's columns get the order of `names`."""
    targets = as_numbers(y, what)
    return align_columns(targets.reshape(len(targets), -1), what, target_names(y), names)


def target_names(y: ArrayLike) -> Names:
    """The names of several regression targets. That of a single one orders nothing."""
    return names if len(names := column_names(y)) > 1 else ()


def clean_tokens(x: Any, what: str) -> np.ndarray:
    """Token ids `[N, length]` from an array, lists of any lengths, or a tokenizer's output.

    The last two get a final column of padding, which tells `conform` that it may pad them further.

    >>> clean_tokens([[5, 6], [7]], "inputs").tolist()
    [[5, 6, -1], [7, -1, -1]]
    """
    if is_mapped(x) and x.dtype == TOKENS:
        return x
    try:
        ids = _pad_tokens(x) if isinstance(x, Mapping | list | tuple) else np.asarray(x)
        ids = _pad_tokens(ids.tolist()) if ids.dtype == object else ids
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


def _pad_tokens(x: Any) -> np.ndarray:
    rows = [np.asarray(row) for row in (x["input_ids"] if isinstance(x, Mapping) else x)]
    if isinstance(x, Mapping) and "attention_mask" in x:
        masks = (np.asarray(mask, bool) for mask in x["attention_mask"])
        rows = [row[mask] for row, mask in zip(rows, masks, strict=True)]
    ids = np.full((len(rows), max(map(len, rows)) + 1), PADDING, np.int64)
    for padded, row in zip(ids, rows, strict=True):
        np.copyto(padded[: len(row)], row, "same_kind" if len(row) else "unsafe")
    return ids
