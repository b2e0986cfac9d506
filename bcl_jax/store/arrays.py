"""A workdir's .npz files: its runs' confusion matrices, and some inputs that player 1 perturbed."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import digest, read_bytes, write_bytes


class Confusion(NamedTuple):
    """A run's final predictions on the test data, as the matrix's cells that are not 0.

    Attributes:
        true: each cell's row, the output that stands for the examples' class.
        predicted: its column, the output that won.
        counts: its number of examples.
        labels: each output's label, as text.
        tasks: the task that brought each output into use, counted from 0.
    """

    true: np.ndarray
    predicted: np.ndarray
    counts: np.ndarray
    labels: np.ndarray
    tasks: np.ndarray


def _write(path: Path, arrays: Mapping[str, Any]) -> None:
    np.savez_compressed(content := io.BytesIO(), **arrays)
    write_bytes(path, content.getvalue())


def _read(path: Path, names: Iterable[str]) -> list[np.ndarray] | None:
    try:
        content = read_bytes(path)
    except FileNotFoundError:
        return None
    try:
        with np.load(io.BytesIO(content)) as arrays:
            return [arrays[name] for name in names]
    except Exception as error:  # NumPy, zipfile and zlib each have their own for damaged bytes.
        raise UserError(f"Cannot read {path}: {error}. Remove it.") from None


def _confusion_path(workdir: Path, overrides: Mapping[str, Any], seed: int) -> Path:
    return workdir / "confusion" / f"{digest(overrides)}-seed{seed}.npz"


def write_confusion(
    workdir: Path, overrides: Mapping[str, Any], seed: int, confusion: Confusion
) -> None:
    _write(_confusion_path(workdir, overrides, seed), confusion._asdict())


def read_confusion(workdir: Path, overrides: Mapping[str, Any], seed: int) -> Confusion | None:
    """One run's confusion matrix, if it has one."""
    arrays = _read(_confusion_path(workdir, overrides, seed), Confusion._fields)
    return Confusion(*arrays) if arrays else None


def _images_path(workdir: Path, overrides: Mapping[str, Any]) -> Path:
    return workdir / "perturbed" / f"{digest(overrides)}.npz"


def write_images(workdir: Path, overrides: Mapping[str, Any], images: Mapping[str, Any]) -> None:
    """Keeps some inputs of one run of a sweep's point, "clean" and "perturbed"."""
    _write(_images_path(workdir, overrides), images)


def read_images(
    workdir: Path, overrides: Mapping[str, Any]
) -> tuple[np.ndarray, np.ndarray] | None:
    """The clean and the perturbed inputs of a sweep's point, if it has any."""
    arrays = _read(_images_path(workdir, overrides), ("clean", "perturbed"))
    return (arrays[0], arrays[1]) if arrays else None
