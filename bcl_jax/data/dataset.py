"""A labelled data set in host memory, in its stored type."""

import dataclasses
import hashlib
from typing import NamedTuple

import numpy as np

from bcl_jax.errors import UserError, check_count

WHITE = 255.0
"""The brightest pixel of a uint8 image."""


class Split(NamedTuple):
    """Inputs `x[N, ...]` and their classes `y[N]`, counted from 0."""

    x: np.ndarray
    y: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Training, test and perhaps validation examples of the classes 0 to `classes` − 1."""

    train: Split
    test: Split
    validation: Split | None = None

    def __post_init__(self) -> None:
        for field, split in self._splits().items():
            x, y = map(np.asarray, split)
            object.__setattr__(self, field, Split(x, y))
            name = field.replace("train", "training")
            if y.ndim != 1 or x.ndim < 2 or len(x) != len(y) or not x.size:
                raise UserError(
                    f"The {name} data needs one label for each of at least one example, but its "
                    f"inputs have shape {x.shape} and its labels {y.shape}."
                )
            if y.dtype.kind not in "iu" or y.min() < 0:
                raise UserError(f"The {name} labels must be integers counted from 0.")
            if x.dtype.kind == "f" and not np.isfinite(x).all():
                row = np.argwhere(~np.isfinite(x))[0, 0]
                raise UserError(f"Row {row} of the {name} inputs holds NaN or infinity. Mend it.")
            if x.shape[1:] != self.train.x.shape[1:]:
                raise UserError(
                    f"Training inputs have shape {self.train.x.shape[1:]} but {name} inputs "
                    f"{x.shape[1:]}. Give both the same shape."
                )
            if len(unseen := np.setdiff1d(y, self.train.y)):
                raise UserError(
                    f"Label {unseen[0]} is in the {name} data but not in the training data."
                )

    def _splits(self) -> dict[str, Split]:
        return {name: split for name, split in vars(self).items() if split is not None}

    @property
    def nbytes(self) -> int:
        """The size of all inputs."""
        return sum(split.x.nbytes for split in self._splits().values())

    @property
    def classes(self) -> int:
        return int(self.train.y.max()) + 1

    def padded(self, border: int) -> "Dataset":
        """Adds `border` black pixels to each side of images `[N, height, width, ...]`."""
        check_count("The padding", border, 0, 64)
        if border and self.train.x.ndim < 3:
            raise UserError(f"Only images can be padded, not shape {self.train.x.shape}.")

        def pad(split: Split) -> Split:
            widths = [
                (border, border) if axis in (1, 2) else (0, 0) for axis in range(split.x.ndim)
            ]
            return Split(np.pad(split.x, widths), split.y)

        return Dataset(**{name: pad(split) for name, split in self._splits().items()})

    def with_validation(self, fraction: float) -> "Dataset":
        """Moves `fraction` of each class's training examples, and at least one, to `validation`.

        The choice is random but always the same, so all seeds and settings are scored alike.
        """
        if not 0 < fraction < 1:
            raise UserError(f"The validation fraction must lie between 0 and 1, not be {fraction}.")
        if self.validation is not None:
            raise UserError("This data set has validation examples already.")
        x, y = self.train
        labels, counts = np.unique(y, return_counts=True)
        quotas = np.maximum(np.round(fraction * counts), 1)
        if (quotas >= counts).any():
            label = labels[np.argmax(quotas >= counts)]
            raise UserError(
                f"A validation fraction of {fraction} leaves class {label} no training example."
            )
        # NumPy promises that RandomState, unlike Generator, keeps its numbers across versions.
        by_class = np.lexsort((np.random.RandomState(0).permutation(len(y)), y))
        held = np.empty(len(y), bool)
        held[by_class] = np.arange(len(y)) < np.repeat(counts.cumsum() - counts + quotas, counts)
        return Dataset(Split(x[~held], y[~held]), self.test, Split(x[held], y[held]))

    def moments(self) -> tuple[float, float]:
        """The mean and standard deviation of all training inputs' entries."""
        x = self.train.x
        # Piece by piece, since NumPy's own variance would copy all images to float64.
        pieces = np.array_split(x.reshape(-1), x.size // 2**20 + 1)
        mean = x.mean(dtype=np.float64)
        variance = sum(np.square(piece - mean).sum() for piece in pieces) / x.size
        return float(mean), float(np.sqrt(variance))

    def fingerprint(self) -> str:
        """A SHA-256 sum of the contents, which does not depend on the files they came from."""
        digest = hashlib.sha256()
        for x, y in self._splits().values():
            digest.update(f"{x.shape}{x.dtype}".encode())
            digest.update(np.ascontiguousarray(x).data)
            digest.update(y.astype("<i4").data)
        return digest.hexdigest()
