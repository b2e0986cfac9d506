"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009): the official binary and Python forms, or images."""

import io
import pickle
import tarfile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.dataset import Split
from bcl_jax.sources.array_files import MAX_INFLATION, check_header_size, damage_errors
from bcl_jax.sources.folders import list_images
from bcl_jax.sources.images import decode_splits

PIXELS = 3 * 32 * 32


class CifarFiles(NamedTuple):
    """The names of a data set's files in the binary form. Those of the Python form lack ".bin".

    A binary record is `label_bytes` labels, the finest last, then a red, a green and a blue plane.
    """

    classes: int
    label_bytes: int
    train: tuple[str, ...]
    test: tuple[str, ...]
    folder: str
    python_folder: str

    @property
    def archive(self) -> str:
        return f"cifar-{self.classes}-binary.tar.gz"


_BATCHES = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
VERSIONS = {
    "cifar10": CifarFiles(
        10, 1, _BATCHES, ("test_batch.bin",), "cifar-10-batches-bin", "cifar-10-batches-py"
    ),
    "cifar100": CifarFiles(
        100, 2, ("train.bin",), ("test.bin",), "cifar-100-binary", "cifar-100-python"
    ),
}


def find_files(folder: Path, version: CifarFiles) -> Path | None:
    """The archive in `folder`, or the folder that it was unpacked to."""
    python, test = version.python_folder, version.test[0]
    # The last is where Keras 3 unpacks it.
    for place in ("", version.folder, python, f"{python}-target/{python}"):
        if any((folder / place / name).is_file() for name in (test, test.removesuffix(".bin"))):
            return folder / place
    archives = version.archive, version.archive.replace("binary", "python"), f"{python}.tar.gz"
    names = *archives, *(name.removesuffix(".gz") for name in archives), ""
    return next(filter(Path.is_file, (folder / name for name in names)), None)


def _read_members(path: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    if path.is_dir():
        present = [path / name for name in names if (path / name).is_file()]
        check_header_size(path, sum(file.stat().st_size for file in present))
        return {file.name: file.read_bytes() for file in present}
    contents, claimed = {}, 0
    with path.open("rb") as raw, tarfile.open(fileobj=raw) as archive:
        most = path.stat().st_size * (1 if archive.fileobj is raw else MAX_INFLATION)
        for member in archive:
            claimed += member.size
            check_header_size(path, claimed, most)
            name = PurePosixPath(member.name).name
            if name in names and member.isfile() and (file := archive.extractfile(member)):
                contents[name] = file.read()
        while archive.fileobj.read(2**20):  # gzip checks its CRC only at the very end.
            pass
    return contents


class _RecordedCall:
    """Stands in for one of NumPy's constructors in a pickle, and only notes what it is given.

    The real ones would build an array of objects from any bytes, which is as good as running code.
    """

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    _CONSTRUCTORS = (
        "numpy.core.multiarray._reconstruct",
        "numpy._core.multiarray._reconstruct",
        "numpy.ndarray",
        "numpy.dtype",
    )

    def find_class(self, module: str, name: str) -> type:
        if f"{module}.{name}" not in self._CONSTRUCTORS:
            raise pickle.UnpicklingError(f"it names {f'{module}.{name}'!r}, and not only arrays")
        # A new class each time, since a pickle can change one.
        return type(name, (_RecordedCall,), {})


def _unpickle(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The pixels `[N, PIXELS]` and the labels in a file of the Python form."""
    loaded = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    fields = {key.decode() if isinstance(key, bytes) else key: v for key, v in loaded.items()}
    _, shape, dtype, fortran_order, raw = fields["data"].state
    labels = fields["fine_labels"] if "fine_labels" in fields else fields["labels"]
    if dtype.arguments[0] not in ("u1", b"u1") or fortran_order or shape != (len(labels), PIXELS):
        raise ValueError(f"it has no row of {PIXELS} bytes for each label")
    return np.frombuffer(raw, np.uint8).reshape(shape), np.frombuffer(bytes(labels), np.uint8)


def _read_batch(contents: dict[str, bytes], name: str, label_bytes: int) -> tuple[Any, Any]:
    """The pixels `[N, PIXELS]` and the labels in one file of either form."""
    if name in contents:
        width = label_bytes + PIXELS
        if not contents[name] or len(contents[name]) % width:
            raise ValueError(f"{name} is truncated, or has no records of {width} bytes")
        records = np.frombuffer(contents[name], np.uint8).reshape(-1, width)
        return records[:, label_bytes:], records[:, label_bytes - 1]
    if (pickled := name.removesuffix(".bin")) not in contents:
        raise ValueError(f"it lacks {name}, or {pickled} in the Python form")
    try:
        return _unpickle(contents[pickled])
    except Exception as error:  # A damaged pickle can raise nearly any.
        raise ValueError(f"in {pickled}, {str(error) or type(error).__name__}") from None


def read_files(path: Path, version: CifarFiles) -> list[Split]:
    """Reads images `[N, 32, 32, 3]` from an archive, without unpacking it, or from a folder."""
    names, splits = version.train + version.test, []
    with damage_errors(path):
        contents = _read_members(path, (*names, *(name.removesuffix(".bin") for name in names)))
        for own in version.train, version.test:
            batches = [_read_batch(contents, name, version.label_bytes) for name in own]
            pixels, labels = map(np.concatenate, zip(*batches, strict=True))
            if (last := labels.max(initial=0)) >= version.classes:
                raise ValueError(f"it has the label {last}, but only {version.classes} classes")
            splits.append(Split(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy(), labels))
    return splits


def read_folder(folder: Path, version: CifarFiles) -> list[Split]:
    """Reads whichever form `folder` holds. Sorted, the classes' names give the official labels."""
    if path := find_files(folder, version):
        return read_files(path, version)
    if not all((folder / split).is_dir() for split in ("train", "test")):
        raise UserError(
            f"{folder} holds neither {version.archive} nor its files, nor {version.python_folder}, "
            "nor folders train and test of images."
        )
    paths, names = zip(*list_images(folder).values(), strict=True)
    xs, classes = decode_splits(paths, None)[0], np.unique(np.concatenate(names))
    if (len(classes), xs[0].shape[1:]) != (version.classes, (32, 32, 3)):
        raise UserError(
            f"{folder} is not CIFAR-{version.classes}: it has {len(classes)} classes of images of "
            f"shape {xs[0].shape[1:]}. To learn from it, give it as data.source."
        )
    return [Split(x, np.searchsorted(classes, own)) for x, own in zip(xs, names, strict=True)]
