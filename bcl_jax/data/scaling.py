"""The statistics that bring inputs and a regression's targets to unit scale."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.arrays import WHITE, check_channels_last, row_chunks

_SAMPLE_ENTRIES = 2**24
_PEAK_RATIO = 20
"""The ratio of two columns' largest values beyond which square inputs are not images."""
_DECILES_APART = 2.563
"""The distance between a normal distribution's first and last deciles, in standard deviations."""


def _are_pixels(x: np.ndarray) -> bool:
    return bool(np.abs(x).max() <= 1 or np.array_equal(x, x.round().clip(0, WHITE)))


def has_columns(x: np.ndarray, named: bool) -> bool:
    """Whether the last axis of `x` holds columns that may each have their own unit.

    Vectors of floats do, and any with `named` columns. So do windows `[time, columns]`, which
    differ from grey images in not being made of pixels' values and, if they are square, in the
    unlike sizes of their columns.
    """
    if x.dtype != np.float32 or x.ndim != 3:
        return x.ndim == 2 and (named or x.dtype == np.float32)
    if all(map(_are_pixels, row_chunks(x))):
        return False
    if x.shape[1] != x.shape[2]:
        return True
    peaks = np.max([np.abs(chunk).max(axis=(0, 1)) for chunk in row_chunks(x)], axis=0)
    return bool(peaks.max() > _PEAK_RATIO * peaks[peaks > 0].min())


def _channels(x: np.ndarray) -> int:
    """The number of channels or features, which lie along the last axis."""
    shape = x.shape[1:]
    check_channels_last(shape, "per_channel")
    if len(shape) == 2 and x.dtype == np.uint8 and shape[1] > 4:
        return 1  # Grey images, whose last axis is their width.
    if len(shape) == 2 and shape[0] == shape[1] > 4:
        raise UserError(
            f"per_channel cannot tell whether inputs of shape {shape} are grey images or sequences "
            "of features. Give images as x[..., None], and sequences as x[:, :, None]."
        )
    return shape[-1]


def moments(x: np.ndarray, per_channel: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of all entries, or per channel or feature. 0 becomes 1."""
    kept = (_channels(x),) if per_channel else ()

    def average(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        # Chunk by chunk, since NumPy's own variance would copy all images to float64.
        sums = (function(chunk.reshape(-1, *kept)).sum(0, np.float64) for chunk in row_chunks(x))
        return np.asarray(sum(sums) / (x.size // math.prod(kept)))[()]

    mean = average(lambda entries: entries)
    std = np.sqrt(average(lambda entries: np.square(entries - mean)))
    return mean, np.where(std > 0, std, 1.0)


def robust_moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and a standard deviation that a few wild values do not move.

    That comes from the distance between the first and last deciles. Where they coincide, as for a
    rare category, it is the mean distance of the other values, and for a constant column 1.

    >>> robust_moments(np.array([[0.0, 7.0]] * 19 + [[5.0, 7.0]]))
    (array([0., 7.]), array([5., 1.]))
    """
    count = min(len(x), max(_SAMPLE_ENTRIES // x[0].size, 100))
    rows = x[np.sort(np.random.RandomState(0).permutation(len(x))[:count])]
    rows = rows.reshape(-1, x.shape[-1]).astype(np.float64)
    low, median, high = np.quantile(rows, [0.1, 0.5, 0.9], axis=0)
    gaps, rounding = np.abs(rows - median), 4 * np.finfo(np.float32).eps * np.abs(median)
    others = gaps > rounding
    rare = np.where(others.any(0), gaps.sum(0, where=others) / np.maximum(others.sum(0), 1), 1)
    return median, np.where(high - low > rounding, (high - low) / _DECILES_APART, rare)


class LateScale(NamedTuple):
    """Scales columns that come in parts. One that is constant so far has a `std` of 0.

    Its values so far are 0 in any unit, so the first part in which it varies can still set that.
    """

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, mean: np.ndarray, std: np.ndarray) -> "LateScale":
        varies = np.ptp(x, axis=0) > 0
        return cls(np.where(varies, mean, x[0]), np.where(varies, std, 0))

    def after(self, x: np.ndarray) -> "LateScale":
        gaps = np.abs(x - self.mean)
        spread = gaps.sum(axis=0) / np.maximum(np.count_nonzero(gaps, axis=0), 1)
        return self._replace(std=np.where(self.std > 0, self.std, spread))

    def scaled(self, x: np.ndarray) -> np.ndarray:
        z = (x - self.mean) / np.where(self.std > 0, self.std, np.inf)
        return z.clip(-1e30, 1e30).astype(np.float32)


class TargetScale(NamedTuple):
    """A head's standardisation of its targets, (y − mean) / std. The empty one leaves y."""

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @classmethod
    def of(cls, targets: np.ndarray) -> "TargetScale":
        mean, std = moments(targets.reshape(len(targets), -1), per_channel=True)
        return cls(tuple(mean.tolist()), tuple(std.tolist()))

    def scaled(self, targets: np.ndarray) -> np.ndarray:
        return (targets - self.mean) / self.std if self.std else targets

    def unscaled(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * self.std + self.mean if self.std else outputs
