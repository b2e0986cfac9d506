"""Atomic writes, checksummed msgpack, and names and cells that are safe in files."""

import csv
import hashlib
import io
import json
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize
from numpy.typing import ArrayLike

from bcl_jax.common.errors import StorageError, UserError


def user_path(path: str | os.PathLike[str], what: str) -> Path:
    """A path as a user gives it. An empty one, as from an unset variable, would stand for "."."""
    if not os.fspath(path):
        raise UserError(f"The name of {what} is empty. For the current folder, write a dot.")
    return Path(path).expanduser()


def write_bytes(path: Path, content: bytes) -> None:
    """An atomic write: it leaves the old file or the new one, whenever the process dies."""
    partial = path.with_name(f".{path.name}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise StorageError.writing(path, error) from error


def append_bytes(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        raise StorageError.writing(path, error) from error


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
