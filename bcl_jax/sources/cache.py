"""The user's cache of slowly prepared arrays, and the progress bar of their preparation."""

import contextlib
import warnings
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import platformdirs
import rich.progress
from rich.console import Console

from bcl_jax.common.errors import StorageError
from bcl_jax.common.files import pack, unpack, write_bytes


def track(steps: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    """Shows a bar, if there is a terminal."""
    console = Console(stderr=True)
    hidden = not console.is_interactive or total < 2
    return rich.progress.track(
        steps, description, total, console=console, transient=True, disable=hidden
    )


def cached(name: str, stamp: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """The cache's array `name`, computed anew if it is missing, damaged or has another stamp."""
    path = platformdirs.user_cache_path("bcl_jax") / name
    # The array is read and written in place, since memory may have no room for a copy.
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        about = unpack(bytes.fromhex(file.readline(1000).decode()))
        x = np.fromfile(file, about["dtype"]) if about["stamp"] == stamp else None
        if x is not None and zlib.crc32(x.data) == about["crc"]:
            return x.reshape(about["shape"])
    x = np.ascontiguousarray(compute())
    about = {"stamp": stamp, "dtype": x.dtype.str, "shape": [*x.shape], "crc": zlib.crc32(x.data)}
    try:
        write_bytes(path, f"{pack(about).hex()}\n".encode(), x.data)
    except StorageError:  # A full or read-only cache is no reason to stop.
        warnings.warn(
            f"Cannot write to {path.parent}, so the next run prepares the data again.", stacklevel=1
        )
    return x
