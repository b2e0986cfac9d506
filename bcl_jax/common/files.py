"""Files on a disk or in a bucket: atomic writes, checksummed msgpack, and safe names and cells.

A bucket's path is a `UPath`. Use the functions here in place of its methods, which take an outage
for a missing file or folder, and read a name with brackets as a pattern.
"""

import contextlib
import csv
import errno
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize
from numpy.typing import ArrayLike

from bcl_jax.common.errors import StorageError, UserError, missing_extra

EXTRAS = {"gs": "gcs", "s3": "s3"}
"""The extra that each scheme of a bucket needs."""
TEMPORARY = ".bcl_jax-*.tmp"
"""The names of files that are being written, or that a killed process left."""


def in_bucket(path: object) -> bool:
    return getattr(path, "protocol", None) in EXTRAS


def user_path(path: str | os.PathLike[str], what: str) -> Path:
    """A user's local path, or the `UPath` of a URL once its bucket has answered."""
    name = str(path) if in_bucket(path) else os.fspath(path)
    if not name:  # As from an unset variable. It would stand for ".".
        raise UserError(f"The name of {what} is empty. For the current folder, write a dot.")
    if isinstance(path, Path) and name.startswith(("gs:/", "s3:/")):
        raise UserError(f"pathlib has made a local path of {what}, {name}. Give the URL as text.")
    if not (url := re.match(r"([a-zA-Z][a-zA-Z0-9+]+)://([^/]*)", name)):
        return Path(name).expanduser()
    scheme, bucket = url.groups()
    if scheme not in EXTRAS or not bucket:
        raise UserError(f"{name} is neither a local path, nor gs://BUCKET/… or s3://BUCKET/….")
    try:
        from upath import UPath

        # Other hosts write here too, so no listing may be remembered.
        remote: Any = UPath(name, use_listings_cache=False)
        reached = remote.exists() or remote.fs.exists(bucket)
    except ImportError:
        raise missing_extra(EXTRAS[scheme], name) from None
    except Exception as error:  # Each client has errors of its own, such as for no credentials.
        raise UserError(f"Cannot reach {name}: {error}.") from None
    if not reached:
        raise UserError(f"The bucket of {name} does not exist, or your credentials cannot list it.")
    return remote


@contextlib.contextmanager
def _storage_errors(verb: str, path: Path, *passed: type[Exception]) -> Iterator[None]:
    """Turns a failure of a disk or a bucket's client into a `StorageError`, but for `passed`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (StorageError, MemoryError, *passed)):
            raise
        remedy = "the bucket answers" if in_bucket(path) else "the disk has room, or is put right"
        raise StorageError(
            f"Cannot {verb} {path}: {getattr(error, 'strerror', None) or error}. "
            f"What was saved before is intact. Run it again once {remedy}."
        ) from error


def read_bytes(path: Path) -> bytes:
    """A file's content. A wrong path raises the system's error, and an outage `StorageError`."""
    with _storage_errors("read", path, FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return path.read_bytes()


def exists(path: Path) -> bool:
    with _storage_errors("read", path):
        return path.exists()


def children(folder: Any) -> list[Path]:
    """A folder's entries in order, or nothing if there is no such folder."""
    missing = contextlib.suppress(FileNotFoundError, NotADirectoryError)
    with _storage_errors("read", folder), missing:
        if not in_bucket(folder):
            return sorted(folder.iterdir())
        keys = {key.rstrip("/") for key in folder.fs.ls(folder.path, detail=False)}
        return sorted(folder / key.rpartition("/")[2] for key in keys - {folder.path.rstrip("/")})
    return []


def files_in(folder: Path) -> dict[str, Path]:
    """The files at any depth of a folder, by their names from there."""
    found: dict[str, Path] = {}
    for child in children(folder):
        with _storage_errors("read", child):
            inside = files_in(child) if child.is_dir() else {"": child}
        found |= {f"{child.name}/{name}".rstrip("/"): file for name, file in inside.items()}
    return found


def write_bytes(path: Any, *parts: bytes | memoryview) -> None:
    """An atomic write, which leaves the old file or the new one whenever the process dies.

    The parts are written in turn, and never joined in memory.
    """
    with _storage_errors("write", path):
        if in_bucket(path):
            # A bucket's open file would commit what it has so far after an error.
            with tempfile.NamedTemporaryFile() as upload:
                upload.writelines(parts)
                upload.flush()
                path.fs.put_file(upload.name, path.path)
        elif path.exists() and not path.is_file():  # A device or a pipe must stay what it is.
            with path.open("wb") as file:
                file.writelines(parts)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            _replace(path.resolve(), parts)


def _replace(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Renames a new file over `path`, with the owner and permissions of any that is there."""
    temporary = path.with_name(TEMPORARY.replace("*", uuid.uuid4().hex))
    try:
        with temporary.open("xb") as file:
            if path.exists():
                if not os.access(path, os.W_OK):
                    raise PermissionError("the file is read-only")
                shutil.copystat(path, temporary)
                with contextlib.suppress(OSError):  # Only root may give a file to another user.
                    os.chown(temporary, -1, path.stat().st_gid)
                    os.chown(temporary, path.stat().st_uid, -1)
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def append_bytes(path: Path, content: bytes) -> None:
    """Adds to a file. A bucket cannot append, so there the whole file is written again."""
    if in_bucket(path) or not exists(path):
        write_bytes(path, read_bytes(path) if exists(path) else b"", content)
    else:
        with _storage_errors("write", path), path.open("ab") as file:
            file.write(content)


def remove(path: Any) -> None:
    """Deletes a file, or a folder with all that it holds, if there is one."""
    # An S3 folder ends with its last object, unless another program has made a mark for it.
    with _storage_errors("remove", path), contextlib.suppress(FileNotFoundError, FileExistsError):
        if not in_bucket(path):
            (shutil.rmtree if path.is_dir() else os.unlink)(path)
        elif path.fs.info(path.path)["type"] == "file":
            path.fs.rm_file(path.path)
        else:
            for child in children(path):
                remove(child)
            path.fs.rmdir(path.path)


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


def valid_text(text: str) -> str:
    """`text` with a replacement character for each byte of a file's name that is not UTF-8."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def csv_cell(value: object) -> object:
    """Quotes text that a spreadsheet would run as a formula.

    >>> [csv_cell(value) for value in ("=A1", "-0.5", -1)]
    ["'=A1", '-0.5', -1]
    """
    if not isinstance(value, str):
        return value
    formula = re.match(r"\s*(?!-([\d.e+-]+|inf)$)[=+@-]", value)
    return valid_text(f"'{value}" if formula else value)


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
