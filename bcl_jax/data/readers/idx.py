"""The IDX files in which MNIST, Fashion-MNIST and KMNIST are published."""

import gzip
import math
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.dataset import Dataset, Split
from bcl_jax.data.readers import MAX_INFLATION, check_claim, damaged

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


def read_idx(path: Path, rank: int) -> np.ndarray:
    """Reads an array of unsigned bytes with `rank` axes."""
    try:
        with path.open("rb") as raw:
            # Browsers unpack downloads and keep the name, so the suffix cannot be trusted.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{rank + 1}I", file.read(4 * (rank + 1)))
            if magic != 0x800 + rank:
                raise damaged(
                    path, f"it is not an IDX file of {'images' if rank > 1 else 'labels'}"
                )
            size = math.prod(shape)
            check_claim(path, size, path.stat().st_size * (1 if file is raw else MAX_INFLATION))
            # Asking for one byte more reaches the end, where gzip checks its CRC.
            content = file.read(size + 1)
    except (EOFError, struct.error):
        raise damaged(path, "it is truncated") from None
    except (OSError, zlib.error) as error:
        raise damaged(path, error) from None
    if len(content) != size:
        fault = "truncated" if len(content) < size else "too long"
        raise damaged(path, f"it is {fault} for the {size:,} bytes that its header claims")
    return np.frombuffer(content, np.uint8).reshape(shape)


def read_files(paths: Sequence[Path]) -> Dataset:
    """Reads a data set from its four files, in the order of `FILES`."""
    x, y, test_x, test_y = map(read_idx, paths, (3, 1, 3, 1))
    try:
        return Dataset(Split(x, y), Split(test_x, test_y))
    except UserError as error:
        raise UserError(f"The files in {paths[0].parent} do not belong together. {error}") from None


def find_files(folder: Path, subfolder: str) -> list[Path]:
    """Finds the four files in `folder`, or in torchvision's `<subfolder>/raw` below it."""
    places = (folder, folder / "raw", folder / subfolder / "raw")

    def find(place: Path, name: str) -> Path | None:
        stems = (name, name.replace("-idx", ".idx"))
        paths = (place / (stem + suffix) for suffix in ("", ".gz") for stem in stems)
        return next(filter(Path.is_file, paths), None)

    # All four come from one place, since the three data sets share their file names.
    found = max(([find(place, name) for name in FILES] for place in places), key=_count)
    if missing := [name for name, path in zip(FILES, found, strict=True) if path is None]:
        cause = f"lacks {', '.join(missing)}" if folder.is_dir() else "is not a folder"
        raise UserError(
            f"{folder} {cause}. Point data.dir at a folder that holds the data set's four "
            f"original files, gzipped or not, directly or in {subfolder}/raw."
        )
    return [path for path in found if path]


def _count(paths: Sequence[Path | None]) -> int:
    return sum(path is not None for path in paths)
