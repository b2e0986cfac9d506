"""Folders in a bucket, as `gs://name/folder` or `s3://name/folder`, through fsspec.

Such a path is a `UPath`, which has the methods of `pathlib.Path`. A bucket writes whole objects
atomically, and can neither append, nor rename a folder, nor lock.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bcl_jax.common.errors import StorageError, UserError

EXTRAS = {"gs": "gcs", "s3": "s3"}
"""The extra that each scheme needs."""


def is_url(name: str) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", name))


def in_bucket(path: object) -> bool:
    return getattr(path, "protocol", None) in EXTRAS


def bucket_path(url: str) -> Path:
    """The folder at `url`, once its bucket has answered."""
    scheme, _, rest = url.partition("://")
    if scheme not in EXTRAS or not rest.partition("/")[0]:
        raise UserError(f"{url} is neither a local path, nor gs://BUCKET/… or s3://BUCKET/….")
    try:
        from upath import UPath

        # Other hosts write here too, so no listing may be remembered.
        path: Any = UPath(url, use_listings_cache=False)
        reached = path.exists() or path.fs.exists(rest.partition("/")[0])
    except ImportError:
        raise UserError(f'{url} needs an extra: pip install ".[{EXTRAS[scheme]}]".') from None
    except Exception as error:  # Each client has errors of its own, such as for no credentials.
        raise UserError(f"Cannot reach {url}: {error}.") from None
    if not reached:
        raise UserError(f"The bucket of {url} does not exist, or your credentials cannot list it.")
    return path


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure of the disk, or any of a bucket's client, into a `StorageError`."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        if not (isinstance(error, OSError) or in_bucket(path)):
            raise
        raise StorageError.writing(path, error) from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure of a bucket's client into a `StorageError`. A missing object is none."""
    try:
        yield
    except (StorageError, FileNotFoundError):
        raise
    except Exception as error:
        if not in_bucket(path):
            raise
        raise StorageError(
            f"Cannot read {path}: {error}. What was saved is intact. Run it again once the bucket "
            "answers."
        ) from error


def list_objects(folder: Any) -> list[Path]:
    """As `iterdir`, which would take a request that fails for a folder that is not there."""
    with reading(folder):
        keys = {key.rstrip("/") for key in folder.fs.ls(folder.path, detail=False)}
    return [folder / key.rpartition("/")[2] for key in keys - {folder.path.rstrip("/")}]


def remove_object(path: Any) -> None:
    """As `unlink`, which would read the name as a glob pattern."""
    with contextlib.suppress(FileNotFoundError):
        path.fs.rm_file(path.path)
