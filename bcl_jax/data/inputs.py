"""Inputs as people have them, brought into a stored type: bool, uint8 or float32, or token ids."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.data.columns import Columns, column_names, first_names, in_order
from bcl_jax.data.mapped import is_mapped, join_rows, pieces
from bcl_jax.data.tokens import TOKENS, with_length

MAX_BYTES = 2**33
"""The limit on an array that is read from a file or expanded from a sparse matrix."""
WHITE = 255.0
"""The brightest pixel of a uint8 image."""


def dense(values: Any, what: str) -> Any:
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


def _check_cells(table: np.ndarray, what: str, names: Sequence[str]) -> None:
    """Names the first cell of a data frame that is no number."""
    for name, column in zip(names, table.T, strict=False):
        for row, value in enumerate(column):
            try:
                float(value)
            except (ValueError, TypeError):
                raise UserError(
                    f"Row {row} of the {what} holds {value!r} in column {name!r}, which is no "
                    "number. Fill in what is missing, and encode text, as pd.get_dummies does."
                ) from None


def _finite(x: np.ndarray, what: str) -> np.ndarray:
    start = 0
    for piece in pieces(x) if x.dtype.kind == "f" else ():
        if not (finite := np.isfinite(piece)).all():
            row = start + finite.argmin() // piece[0].size
            raise UserError(f"Row {row} of the {what} holds NaN or infinity, as float32. Fix it.")
        start += len(piece)
    return x


def number_rows(values: ArrayLike, what: str, keep: Sequence[type] = ()) -> np.ndarray:
    """Finite numbers of shape `[N, ...]`, as float32 unless their type is among `keep`."""
    values = dense(values, what)
    mapped: Any = values
    if is_mapped(mapped) and mapped.ndim > 1 and mapped.size and mapped.dtype.kind in "biuf":
        stored = mapped.dtype in (*keep, np.float32)
        return _finite(mapped if stored else join_rows([mapped], np.float32), what)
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
        if (names := column_names(values)) and array.dtype == object:
            _check_cells(array, what, names)
        hint = " For texts, name an encoder." * ("string to float" in str(error))
        raise UserError(
            f"The {what} must be real numbers, in one shape for all: {error}.{hint}"
        ) from None
    if not array.ndim or not array.size:
        raise UserError(f"The {what} need at least one example, but have shape {array.shape}.")
    _finite(array, what)
    if array.ndim <= 2 and given.dtype.kind in "fiu" and given.dtype != array.dtype:
        _warn_of_rounding(given[:1000], what)
    return array[:, None] if array.ndim == 1 else array


def _warn_of_rounding(rows: np.ndarray, what: str) -> None:
    """float32 has seven digits, which a timestamp spends on what all rows share."""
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


def clean_inputs(x: ArrayLike, what: str) -> np.ndarray:
    return number_rows(x, what, keep=(np.bool_, np.uint8))


def align_inputs(x: ArrayLike, what: str, columns: Sequence[Columns]) -> np.ndarray:
    """Clean inputs. A frame's columns are put in the order that the tasks with `columns` have."""
    wanted = first_names(own.inputs for own in columns)
    return in_order(clean_inputs(x, what), what, column_names(x), wanted)


def conform(x: np.ndarray, what: str, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """`x` with examples of this shape and type, if that changes no value."""
    if x.shape[1:] == tuple(shape) and x.dtype == dtype:
        return x
    x = np.asarray(x)
    if x.dtype == dtype == TOKENS:
        x = with_length(x, shape[0], what)
    if [n for n in x.shape[1:] if n > 1] != [n for n in shape if n > 1]:
        raise UserError(
            f"The {what} have shape {x.shape[1:]} each, but the training inputs {tuple(shape)}. "
            "Give all the same shape, after a leading axis of examples."
        )
    with np.errstate(invalid="ignore"):
        converted = x.astype(dtype, copy=False)
    # uint8 fits into floats, but nothing says that those ran to 255 as well.
    widened = x.dtype == np.uint8 and converted.dtype == np.float32
    if widened or (converted is not x and not np.array_equal(converted, x)):
        raise UserError(
            f"The {what} are {x.dtype} from {x.min():g} to {x.max():g}, but other inputs are "
            f"{np.dtype(dtype)}. Give all the same type and scale."
        )
    return converted.reshape(len(x), *shape)


def alike(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Clean inputs, by what to call them, in the shape of the first and in one type."""
    # The narrow type wins, so that images of which only some were divided by 255 are refused.
    narrow = [x.dtype for x in inputs.values() if x.dtype != np.float32]
    shape, dtype = (
        next(iter(inputs.values())).shape[1:],
        np.result_type(*narrow or [np.dtype("float32")]),
    )
    if dtype == TOKENS:
        shape = max(x.shape[1:] for x in inputs.values())
    return [conform(x, what, shape, dtype) for what, x in inputs.items()]


def check_images(shape: Sequence[int], purpose: str) -> None:
    """Refuses examples that are not `[height, width]` or `[height, width, channels]`."""
    if len(shape) not in (2, 3):
        raise UserError(f"{purpose} needs images, not inputs of shape {tuple(shape)}.")
    check_channels_last(shape, purpose)


def check_channels_last(shape: Sequence[int], purpose: str) -> None:
    if len(shape) != 3:
        return
    # Feature maps such as (3, 3, 512) are square in front, and multispectral images at the back.
    first, middle, last = shape
    if last > 4 and first != middle and (first in (1, 3) or first < middle == last):
        raise UserError(
            f"{purpose} needs the channels last, but images of shape {tuple(shape)} have them "
            "first. Use np.moveaxis(x, 1, -1)."
        )


def pad_images(x: np.ndarray, border: int) -> np.ndarray:
    """Adds `border` black pixels to each side."""
    check_count("The padding", border, 0, 64)
    if not border:
        return x
    check_images(x.shape[1:], "Padding")
    return np.pad(x, [(border, border) if axis in (1, 2) else (0, 0) for axis in range(x.ndim)])
