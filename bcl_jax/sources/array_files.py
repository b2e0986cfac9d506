"""Files of bare arrays: MNIST's IDX, and NumPy's .npz and .npy under Keras's names."""

import contextlib
import gzip
import math
import re
import struct
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.dataset import Split
from bcl_jax.sources.arrays import MAX_BYTES
from bcl_jax.sources.folders import data_files, in_split_order, named_split

MAX_INFLATION = 1032
"""The most that deflate, in a gzip or zip file, can expand its input."""
KERAS_NAMES = ("x_train", "y_train", "x_test", "y_test")
IDX_FILES = (
    *("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    *("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
)
# What the readers of archives and NumPy raise for damaged bytes.
_FAULTS = (
    *(OSError, EOFError, ValueError, RuntimeError, SyntaxError, TypeError),
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, struct.error, tokenize.TokenError),
)


@contextlib.contextmanager
def damage_errors(path: Path) -> Iterator[None]:
    """Reports a reader's error as damage to the file."""
    try:
        yield
    except UserError:
        raise
    except _FAULTS as error:
        cause = "it is truncated" if isinstance(error, EOFError | struct.error) else error
        raise UserError(f"Cannot read {path}: {cause}. Replace it with a fresh copy.") from None


def check_header_size(source: object, claimed: int, most: float = MAX_BYTES) -> None:
    """Refuses an array of `claimed` bytes that exceeds the limit, or what its file can hold."""
    start = f"Cannot read {source}: its header claims {claimed:,} bytes"
    if claimed > MAX_BYTES:
        raise UserError(f"{start}; the limit is {MAX_BYTES:,}. Load a part of it yourself.")
    if claimed > most:
        raise UserError(f"{start}, so it is truncated. Replace it with a fresh copy.")


def _read_idx(path: Path, rank: int) -> np.ndarray:
    """Reads an array of unsigned bytes with `rank` axes."""
    with damage_errors(path), path.open("rb") as raw:
        # Browsers unpack downloads and keep the name, so the suffix cannot be trusted.
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        magic, *shape = struct.unpack(f">{rank + 1}I", file.read(4 * (rank + 1)))
        if magic != 0x800 + rank:
            raise ValueError(f"it is not an IDX file of {'images' if rank > 1 else 'labels'}")
        size = math.prod(shape)
        check_header_size(path, size, path.stat().st_size * (1 if file is raw else MAX_INFLATION))
        # Asking for one byte more reaches the end, where gzip checks its CRC.
        if len(content := file.read(size + 1)) != size:
            fault = "truncated" if len(content) < size else "too long"
            raise ValueError(f"it is {fault} for the {size:,} bytes that its header claims")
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


def _read_splits(source: Path, names: list[str], read: Callable[[str], np.ndarray]) -> list[Split]:
    """The training, test and validation splits, from arrays with names such as x_val.npy."""
    found: dict[str, list[str]] = {}
    for name in sorted(names, key=str.lower):
        if re.fullmatch(r"[xy]_\w+\.npy", name.lower()) and (split := named_split(name)):
            found.setdefault(split, []).append(name)
    if not found or any([name[0].lower() for name in own] != ["x", "y"] for own in found.values()):
        raise UserError(
            f"{source} needs x_train and y_train, and at most one such pair each for test and val. "
            f"It holds {[name.removesuffix('.npy') for name in names[:20]]}."
        )
    return [Split(*map(read, pair)) for pair in in_split_order(source, found, names).values()]


def read_npz(path: Path) -> list[Split]:
    if not path.is_file():
        raise UserError(f"There is no file {path}.")

    def read(name: str) -> np.ndarray:
        member, what, npy = archive.getinfo(name), f"{name[:-4]} in {path}", np.lib.format
        with archive.open(member) as file:
            short = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise UserError(
                f"{what} holds Python objects, and data files are never unpickled. "
                "Save it with .astype(str) or .astype(float), or a sparse matrix with .toarray()."
            )
        most = path.stat().st_size * (MAX_INFLATION if member.compress_type else 1)
        claimed = math.prod(shape) * max(dtype.itemsize, 1)
        check_header_size(what, claimed, min(member.file_size, most))
        return npy.read_array(archive.open(member))

    with damage_errors(path), zipfile.ZipFile(path) as archive:
        return _read_splits(path, archive.namelist(), read)


def map_npy_files(folder: Path) -> list[Split]:
    """The splits, memory-mapped. The list is empty without an x_train.npy."""

    def read(name: str) -> np.ndarray:
        with damage_errors(folder / name):
            return np.lib.format.open_memmap(folder / name, "r")

    if not any(path.name.lower() == "x_train.npy" for path in folder.glob("*")):
        return []  # Without a walk through what may be a million images.
    return _read_splits(folder, data_files(folder), read)
