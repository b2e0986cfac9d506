"""CIFAR-10 and CIFAR-100 in their official binary layout (Krizhevsky 2009)."""

import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.dataset import Dataset, Split
from bcl_jax.data.readers import MAX_INFLATION, check_claim, damaged

PIXELS = 3 * 32 * 32


class Layout(NamedTuple):
    """A record is `label_bytes` labels, the finest last, then a red, a green and a blue plane."""

    archive: str
    folder: str
    train: tuple[str, ...]
    test: tuple[str, ...]
    label_bytes: int
    classes: int


_BATCHES = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
LAYOUTS = {
    "cifar10": Layout(
        "cifar-10-binary.tar.gz", "cifar-10-batches-bin", _BATCHES, ("test_batch.bin",), 1, 10
    ),
    "cifar100": Layout(
        "cifar-100-binary.tar.gz", "cifar-100-binary", ("train.bin",), ("test.bin",), 2, 100
    ),
}


def find_files(folder: Path, layout: Layout) -> Path:
    """The archive in `folder`, or the folder that it was unpacked to."""
    for place in (folder, folder / layout.folder):
        if (place / layout.test[0]).is_file():
            return place
    for archive in (folder / layout.archive, folder / layout.archive.removesuffix(".gz"), folder):
        if archive.is_file():
            return archive
    raise UserError(
        f"{folder} holds neither {layout.archive} nor its files. "
        "The Python version of CIFAR does not serve, since data files are never unpickled."
    )


def _contents(path: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    if path.is_dir():
        present = [path / name for name in names if (path / name).is_file()]
        check_claim(path, sum(file.stat().st_size for file in present))
        return {file.name: file.read_bytes() for file in present}
    contents, claimed = {}, 0
    with path.open("rb") as raw, tarfile.open(fileobj=raw) as archive:
        room = path.stat().st_size * (1 if archive.fileobj is raw else MAX_INFLATION)
        for member in archive:
            claimed += member.size
            check_claim(path, claimed, room)
            name = PurePosixPath(member.name).name
            if name in names and member.isfile() and (file := archive.extractfile(member)):
                contents[name] = file.read()
        while archive.fileobj.read(2**20):  # gzip checks its CRC only at the very end.
            pass
    return contents


def _split(
    path: Path, contents: Mapping[str, bytes], names: tuple[str, ...], layout: Layout
) -> Split:
    width = layout.label_bytes + PIXELS
    for name in names:
        if name not in contents:
            raise damaged(path, f"it lacks {name}, which {layout.archive} has")
        if not contents[name] or len(contents[name]) % width:
            raise damaged(path, f"{name} is truncated, or has no records of {width} bytes")
    records = np.frombuffer(b"".join(contents[name] for name in names), np.uint8).reshape(-1, width)
    labels = records[:, layout.label_bytes - 1].copy()
    if labels.max() >= layout.classes:
        raise damaged(path, f"it has the label {labels.max()}, but only {layout.classes} classes")
    planes = records[:, layout.label_bytes :].reshape(-1, 3, 32, 32)
    return Split(np.ascontiguousarray(planes.transpose(0, 2, 3, 1)), labels)


def read_files(path: Path, layout: Layout) -> Dataset:
    """Reads images `[N, 32, 32, 3]` from an archive, without unpacking it, or from a folder."""
    try:
        contents = _contents(path, layout.train + layout.test)
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise damaged(path, error) from None
    return Dataset(
        *(_split(path, contents, names, layout) for names in (layout.train, layout.test))
    )
