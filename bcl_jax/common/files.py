"""Atomic writes, checksummed msgpack, and names and cells that are safe in files."""

import contextlib
import csv
import errno
import hashlib
import io
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize
from numpy.typing import ArrayLike

from bcl_jax.common.buckets import (
    bucket_path,
    in_bucket,
    is_url,
    list_objects,
    reading,
    remove_object,
    writing,
)
from bcl_jax.common.errors import UserError


def user_path(path: str | os.PathLike[str], what: str) -> Path:
    """A path or a bucket's URL as a user gives it.

    An empty one, as from an unset variable, would stand for ".".
    """
    name = str(path) if in_bucket(path) else os.fspath(path)
    if not name:
        raise UserError(f"The name of {what} is empty. For the current folder, write a dot.")
    if isinstance(path, Path) and name.startswith(("gs:/", "s3:/")):
        raise UserError(f"pathlib has made a local path of {what}, {name}. Give the URL as text.")
    return bucket_path(name) if is_url(name) else Path(name).expanduser()


def write_bytes(path: Path, content: bytes) -> None:
    """An atomic write: it leaves the old file or the new one, whenever the process dies."""
    with writing(path):
        if in_bucket(path):
            path.write_bytes(content)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with (partial := path.with_name(f".{path.name}.tmp")).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def append_bytes(path: Path, content: bytes) -> None:
    """In a bucket this writes the whole file again."""
    with writing(path):
        if in_bucket(path):
            path.write_bytes((path.read_bytes() if path.exists() else b"") + content)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(content)


def children(folder: Path) -> list[Path]:
    """What a folder holds, in order, or nothing if there is no such folder."""
    try:
        return sorted(list_objects(folder) if in_bucket(folder) else folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove(path: Path) -> None:
    """Deletes a file, or a folder with all that it holds, if there is one."""
    with writing(path):
        if in_bucket(path):
            for child in (held := children(path)):
                remove(child)
            if not held:
                remove_object(path)
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def read_bytes(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def copy_tree(source: Path, target: Path) -> None:
    """Copies a folder into a bucket, out of one or within one."""
    for child in children(source):
        if children(child):
            copy_tree(child, target / child.name)
        elif not child.is_dir():
            write_bytes(target / child.name, read_bytes(child))


@contextlib.contextmanager
def lock_if_possible(path: Path, *, blocking: bool) -> Iterator[None]:
    """Holds the system's lock on a file, or none on a file system without locks.

    filelock would there make a file stand for the lock, which a killed job leaves behind for ever.
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, blocking=blocking, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield


def digest(value: object) -> str:
    """Eight hexadecimal digits that stand for a JSON value in a file's name."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def slug(text: str, length: int = 60) -> str:
    """The start of `text`, fit for a file's name."""
    return re.sub(r"[^\w-]", "_", text[:length])


def csv_cell(value: object) -> object:
    """Quotes text that a spreadsheet would run as a formula.

    >>> [csv_cell(value) for value in ("=A1", "-0.5", -1)]
    ["'=A1", '-0.5', -1]
    """
    formula = isinstance(value, str) and re.match(r"\s*(?!-([\d.e+-]+|inf)$)[=+@-]", value)
    return f"'{value}" if formula else value


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(map(csv_cell, row) for row in rows)
    return text.getvalue().encode()


def plain_numbers(values: ArrayLike) -> Any:
    """Python floats for JSON, with None for those that are not finite."""
    array = np.asarray(values)
    return np.where(np.isfinite(array), array.astype(object), None).tolist()  # type: ignore[call-overload]


def write_json(path: Path, value: object) -> None:
    write_bytes(path, f"{json.dumps(value, allow_nan=False)}\n".encode())


def pack(fields: dict[str, Any]) -> bytes:
    """Dicts of numbers, text and arrays in msgpack, after a CRC-32."""
    data = msgpack_serialize(fields)
    return zlib.crc32(data).to_bytes(4) + data


def unpack(content: bytes | memoryview) -> dict[str, Any]:
    """The inverse of `pack`. Raises a `ValueError` for damaged bytes."""
    checksum, data = bytes(content[:4]), memoryview(content)[4:]
    if not data or checksum != zlib.crc32(data).to_bytes(4):
        raise ValueError("The checksum differs.")
    return msgpack_restore(data)  # type: ignore[arg-type]
