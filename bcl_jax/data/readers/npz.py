"""NumPy's files with Keras's names, such as x_train: in an .npz archive, or in a folder of .npy."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.dataset import KERAS_NAMES, Dataset, as_dataset
from bcl_jax.data.readers import MAX_INFLATION, check_claim, damaged

# What zipfile and NumPy raise for damaged bytes.
_FAULTS = (
    *(OSError, EOFError, ValueError, RuntimeError, SyntaxError, TypeError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


def _check_header(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    with archive.open(member) as file:
        short = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(file)
    name = member.filename.removesuffix(".npy")
    if dtype.hasobject:
        raise UserError(
            f"{name} in {path} holds Python objects, and data files are never unpickled. "
            "Save it with .astype(str) or .astype(float), or a sparse matrix with .toarray()."
        )
    room = path.stat().st_size * (MAX_INFLATION if member.compress_type else 1)
    claimed = math.prod(shape) * max(dtype.itemsize, 1)
    check_claim(f"{name} in {path}", claimed, min(member.file_size, room))


def read_npz(path: Path) -> Dataset:
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        with zipfile.ZipFile(path) as archive:
            held = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            members = {name.lower(): member for name, member in sorted(held.items())}
            if missing := [name for name in KERAS_NAMES if name not in members]:
                raise UserError(f"{path} lacks {', '.join(missing)}. It holds {list(held)[:20]}.")
            for name in KERAS_NAMES:
                _check_header(path, archive, members[name])
            arrays = [np.lib.format.read_array(archive.open(members[n])) for n in KERAS_NAMES]
    except UserError:
        raise
    except _FAULTS as error:
        raise damaged(path, error) from None
    try:
        return as_dataset(arrays)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except _FAULTS as error:
        raise UserError(f"Cannot map {path}: {getattr(error, 'strerror', error)}.") from None


def map_folder(folder: Path) -> list[Any]:
    """The training and test pairs, memory-mapped. The list is empty without an x_train.npy."""
    x, y, x_test, y_test = (folder / f"{name}.npy" for name in KERAS_NAMES)
    if not x.exists():
        return []
    return [
        (_mapped(x), _mapped(y)),
        (_mapped(x_test), _mapped(y_test)) if x_test.exists() else None,
    ]
