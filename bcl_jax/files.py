"""Files that are whole, or known not to be."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from flax.serialization import msgpack_restore, msgpack_serialize

from bcl_jax.errors import StorageError


def write_bytes(path: Path, content: bytes) -> None:
    """Leaves the old file or the new one, whenever the process dies."""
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
