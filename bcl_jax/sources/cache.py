"""The user's cache of slowly prepared arrays, and the progress bar of their preparation."""

import contextlib
import warnings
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
    with contextlib.suppress(OSError, ValueError):
        if (kept := unpack(path.read_bytes()))["stamp"] == stamp:
            return kept["x"]
    x = compute()
    try:
        write_bytes(path, pack({"stamp": stamp, "x": x}))
    except StorageError:  # A full or read-only cache is no reason to stop.
        warnings.warn(
            f"Cannot write to {path.parent}, so the next run prepares the data again.", stacklevel=1
        )
    return x
