"""Arrays that are memory-mapped, and must stay on disk as examples are picked from them."""

import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

_PIECE_ENTRIES = 2**20


class Rows(np.lib.mixins.NDArrayOperatorsMixin):
    """Some rows of some arrays, which are read, as `dtype`, only when they are indexed.

    Whatever else an array can do reads them all first.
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
        read = (own[:] if isinstance(own, Rows) else own for own in inputs)
        return getattr(ufunc, method)(*read, **keywords)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def is_mapped(x: object) -> bool:
    while isinstance(x, np.ndarray):
        x = x.base
    return isinstance(x, Rows | mmap.mmap)


def take_rows(x: Any, positions: np.ndarray) -> Any:
    """`x[positions]`, without reading a mapped array."""
    return Rows([x], np.arange(len(x))[positions], x.dtype) if is_mapped(x) else x[positions]


def join_rows(arrays: Sequence[Any], dtype: DTypeLike | None = None) -> Any:
    """`np.concatenate`, without reading a mapped array."""
    if not any(map(is_mapped, arrays)):
        return np.concatenate(arrays, dtype=dtype, casting="unsafe")
    return Rows(arrays, np.arange(sum(map(len, arrays))), dtype or arrays[0].dtype)


def pieces(x: Any) -> Iterator[np.ndarray]:
    """The rows in turn, a few megabytes at a time."""
    count = max(_PIECE_ENTRIES // max(math.prod(x.shape[1:]), 1), 1)
    return (np.ascontiguousarray(x[start : start + count]) for start in range(0, len(x), count))
