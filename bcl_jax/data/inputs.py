"""Inputs as people have them, brought into one of the stored types: bool, uint8 or float32."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bcl_jax.common.errors import UserError, check_count

WHITE = 255.0
"""The brightest pixel of a uint8 image."""


def number_rows(values: ArrayLike, what: str, keep: Sequence[type] = ()) -> np.ndarray:
    """Finite numbers of shape `[N, ...]`, as float32 unless their type is among `keep`."""
    try:
        array = np.asarray(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"they are {array.dtype}")
        with np.errstate(over="ignore"):  # What overflows is refused below.
            array = array if array.dtype in keep else array.astype(np.float32, copy=False)
    except (ValueError, TypeError) as error:
        raise UserError(f"The {what} must be real numbers, in one shape for all: {error}") from None
    if not array.ndim or not array.size:
        raise UserError(f"The {what} need at least one example, but have shape {array.shape}.")
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        row = finite.argmin() // array[0].size
        raise UserError(f"Row {row} of the {what} holds NaN or infinity, as float32. Fix it.")
    return array[:, None] if array.ndim == 1 else array


def clean_inputs(x: ArrayLike, what: str) -> np.ndarray:
    return number_rows(x, what, keep=(np.bool_, np.uint8))


def conform(x: np.ndarray, what: str, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """`x` with examples of this shape and type, if that changes no value."""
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
    return [conform(x, what, shape, dtype) for what, x in inputs.items()]


def check_images(shape: Sequence[int], purpose: str) -> None:
    """Refuses examples that are not `[height, width]` or `[height, width, channels]`."""
    if len(shape) not in (2, 3):
        raise UserError(f"{purpose} needs images, not inputs of shape {tuple(shape)}.")
    if len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4:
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


def moments(x: np.ndarray, per_channel: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of all entries, or per last-axis index. 0 becomes 1."""
    entries = x.reshape(-1, x.shape[-1]) if per_channel else x.reshape(-1)
    # Piece by piece, since NumPy's own variance would copy all images to float64.
    pieces = np.array_split(entries, x.size // 2**20 + 1)
    mean = entries.mean(axis=0, dtype=np.float64)
    std = np.sqrt(sum(np.square(piece - mean).sum(axis=0) for piece in pieces) / len(entries))
    return mean, np.where(std > 0, std, 1.0)
