"""The files of a workdir's confusion matrices. docs/results.md describes them."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import digest, write_bytes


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


def _path(workdir: Path, overrides: Mapping[str, Any], seed: int) -> Path:
    return workdir / "confusion" / f"{digest(overrides)}-seed{seed}.npz"


def write_confusion(
    workdir: Path, overrides: Mapping[str, Any], seed: int, confusion: Confusion
) -> None:
    np.savez_compressed(content := io.BytesIO(), **confusion._asdict())
    write_bytes(_path(workdir, overrides, seed), content.getvalue())


def read_confusion(workdir: Path, overrides: Mapping[str, Any], seed: int) -> Confusion | None:
    """That of one run, if it has one."""
    if not (path := _path(workdir, overrides, seed)).exists():
        return None
    try:
        with np.load(io.BytesIO(path.read_bytes())) as arrays:
            return Confusion(*(arrays[name] for name in Confusion._fields))
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path}: {error}. Remove it.") from None
