"""Files of bare arrays: MNIST's IDX, and NumPy's .npz and .npy under Keras's names."""

import gzip
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.dataset import Split
from bcl_jax.sources.arrays import MAX_BYTES

MAX_INFLATION = 1032
"""The most that deflate, in a gzip or zip file, can expand its input."""
KERAS_NAMES = ("x_train", "y_train", "x_test", "y_test")
IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
# What zipfile and NumPy raise for damaged bytes.
_FAULTS = (
    *(OSError, EOFError, ValueError, RuntimeError, SyntaxError, TypeError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


def damage_error(path: Path, cause: object) -> UserError:
    return UserError(f"Cannot read {path}: {cause}. Replace it with a fresh copy.")


def check_header_size(source: object, claimed: int, most: float = MAX_BYTES) -> None:
    """Refuses an array of `claimed` bytes that exceeds the limit, or what its file can hold."""
    start = f"Cannot read {source}: its header claims {claimed:,} bytes"
    if claimed > MAX_BYTES:
        raise UserError(f"{start}; the limit is {MAX_BYTES:,}. Load a part of it yourself.")
    if claimed > most:
        raise UserError(f"{start}, so it is truncated. Replace it with a fresh copy.")


def _read_idx(path: Path, rank: int) -> np.ndarray:
    """Reads an array of unsigned bytes with `rank` axes."""
    try:
        with path.open("rb") as raw:
            # Browsers unpack downloads and keep the name, so the suffix cannot be trusted.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{rank + 1}I", file.read(4 * (rank + 1)))
            if magic != 0x800 + rank:
                raise damage_error(
                    path, f"it is not an IDX file of {'images' if rank > 1 else 'labels'}"
                )
            size = math.prod(shape)
            check_header_size(
                path, size, path.stat().st_size * (1 if file is raw else MAX_INFLATION)
            )
            # Asking for one byte more reaches the end, where gzip checks its CRC.
            content = file.read(size + 1)
    except (EOFError, struct.error):
        raise damage_error(path, "it is truncated") from None
    except (OSError, zlib.error) as error:
        raise damage_error(path, error) from None
    if len(content) != size:
        fault = "truncated" if len(content) < size else "too long"
        raise damage_error(path, f"it is {fault} for the {size:,} bytes that its header claims")
    return np.frombuffer(content, np.uint8).reshape(shape)


def read_idx_files(paths: Sequence[Path]) -> list[Split]:
    """The training and test splits from four files, in the order of `IDX_FILES`."""
    x, y, x_test, y_test = map(_read_idx, paths, (3, 1, 3, 1))
    return [Split(x, y), Split(x_test, y_test)]


def find_idx_files(folder: Path, subfolder: str) -> list[Path]:
    """Finds the four files in `folder`, or in torchvision's `<subfolder>/raw` below it."""
    places = (folder, folder / "raw", folder / subfolder / "raw")

    def find(place: Path, name: str) -> Path | None:
        stems = (name, name.replace("-idx", ".idx"))
        paths = (place / (stem + suffix) for suffix in ("", ".gz") for stem in stems)
        return next(filter(Path.is_file, paths), None)

    # All four come from one place, since the three data sets share their file names.
    candidates = ([find(place, name) for name in IDX_FILES] for place in places)
    found = min(candidates, key=lambda paths: paths.count(None))
    if missing := [name for name, path in zip(IDX_FILES, found, strict=True) if path is None]:
        cause = f"lacks {', '.join(missing)}" if folder.is_dir() else "is not a folder"
        raise UserError(
            f"{folder} {cause}. Point data.dir at a folder that holds the data set's four "
            f"original files, gzipped or not, directly or in {subfolder}/raw."
        )
    return [path for path in found if path]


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
    most = path.stat().st_size * (MAX_INFLATION if member.compress_type else 1)
    claimed = math.prod(shape) * max(dtype.itemsize, 1)
    check_header_size(f"{name} in {path}", claimed, min(member.file_size, most))


def read_npz(path: Path) -> list[Split]:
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
        raise damage_error(path, error) from None
    return [Split(*arrays[:2]), Split(*arrays[2:])]


def _map_npy(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except _FAULTS as error:
        raise UserError(f"Cannot map {path}: {getattr(error, 'strerror', error)}.") from None


def map_npy_files(folder: Path) -> list[Any]:
    """The training and test pairs, memory-mapped. The list is empty without an x_train.npy."""
    x, y, x_test, y_test = (folder / f"{name}.npy" for name in KERAS_NAMES)
    if not x.exists():
        return []
    return [
        (_map_npy(x), _map_npy(y)),
        (_map_npy(x_test), _map_npy(y_test)) if x_test.exists() else None,
    ]
