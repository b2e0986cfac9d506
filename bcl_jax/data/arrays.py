"""Inputs in their stored types: bool, uint8, float32 or token ids, in memory or memory-mapped."""

import math
import mmap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bcl_jax.common.errors import UserError, check_count

WHITE = 255.0
"""The brightest pixel of a uint8 image."""
TOKENS = np.dtype(np.int32)
"""The type of token ids, and of no other inputs."""
PADDING = -1
"""The id of padding, so that token ids carry their own mask."""
_CHUNK_ENTRIES = 2**20


class LazyRows(np.lib.mixins.NDArrayOperatorsMixin):
    """`np.concatenate(arrays, dtype=dtype)[index]`, whose rows are read only when indexed.

    Any other operation reads all rows first.
    """

    def __init__(self, arrays: Sequence[Any], index: np.ndarray, dtype: DTypeLike) -> None:
        self._arrays, self._index = arrays, index
        self._ends = np.cumsum([len(array) for array in arrays])
        self.shape, self.dtype = (len(index), *arrays[0].shape[1:]), np.dtype(dtype)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, positions: Any) -> np.ndarray:
        if isinstance(positions, tuple):
            return self[:][positions]
        rows = self._index[positions]
        flat = rows.ravel()
        owners = np.searchsorted(self._ends, flat, side="right")
        read = np.empty((len(flat), *self.shape[1:]), self.dtype)
        for owner in np.unique(owners):
            array, own = self._arrays[owner], owners == owner
            read[own] = array[flat[own] - (self._ends[owner] - len(array))]
        return read.reshape(*rows.shape, *self.shape[1:])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[:], name)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **keywords: Any) -> Any:
        read = (own[:] if isinstance(own, LazyRows) else own for own in inputs)
        return getattr(ufunc, method)(*read, **keywords)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def is_mapped(x: object) -> bool:
    while isinstance(x, np.ndarray):
        x = x.base
    return isinstance(x, LazyRows | mmap.mmap)


def take_rows(x: Any, positions: np.ndarray) -> Any:
    """`x[positions]`, without reading a mapped array."""
    return LazyRows([x], np.arange(len(x))[positions], x.dtype) if is_mapped(x) else x[positions]


def join_rows(arrays: Sequence[Any], dtype: DTypeLike | None = None) -> Any:
    """`np.concatenate`, without reading a mapped array."""
    if not any(map(is_mapped, arrays)):
        return np.concatenate(arrays, dtype=dtype, casting="unsafe")
    return LazyRows(arrays, np.arange(sum(map(len, arrays))), dtype or arrays[0].dtype)


def padded_rows(x: np.ndarray, size: int) -> np.ndarray:
    """`x` with its last row repeated until there are `size` rows."""
    return x if size == len(x) else take_rows(x, np.arange(size).clip(max=len(x) - 1))


def row_chunks(x: Any) -> Iterator[np.ndarray]:
    """The rows of `x` in order, a few megabytes at a time."""
    count = max(_CHUNK_ENTRIES // max(math.prod(x.shape[1:]), 1), 1)
    return (np.ascontiguousarray(x[start : start + count]) for start in range(0, len(x), count))


def _with_length(ids: np.ndarray, length: int, what: str) -> np.ndarray:
    """Token ids with padding added or dropped. Ids whose last column is not all padding stay."""
    if ids.shape[1] == length or (ids[:, -1] != PADDING).any():
        return ids
    if (long := (ids[:, length:] != PADDING).any(axis=1)).any():
        raise UserError(
            f"Row {long.argmax()} of the {what} has more than {length} tokens, which is all that "
            "the learner has room for. Truncate it."
        )
    added = max(length - ids.shape[1], 0)
    return np.pad(ids[:, :length], ((0, 0), (0, added)), constant_values=PADDING)


def conform(x: np.ndarray, what: str, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """`x` with examples of this shape and type, if that changes no value."""
    if x.shape[1:] == tuple(shape) and x.dtype == dtype:
        return x
    x = np.asarray(x)
    if x.dtype == dtype == TOKENS:
        x = _with_length(x, shape[0], what)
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


def conform_all(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """All inputs in one type and in the first one's shape. Messages call them by their keys."""
    # The narrow type wins, so that images of which only some were divided by 255 are refused.
    narrow = [x.dtype for x in inputs.values() if x.dtype != np.float32]
    dtype = np.result_type(*narrow) if narrow else np.dtype(np.float32)
    shapes = [x.shape[1:] for x in inputs.values()]
    shape = max(shapes) if dtype == TOKENS else shapes[0]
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
