"""Slow preparation of data: its progress bar, and the user's cache of its results."""

import contextlib
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np
import platformdirs
import rich.progress
from rich.console import Console

from bcl_jax.common.errors import StorageError
from bcl_jax.common.files import pack, unpack, write_bytes

T = TypeVar("T")

_log = logging.getLogger(__name__)


def track(steps: Iterable[T], description: str, total: int) -> Iterable[T]:
    """Shows a bar, if there is a terminal."""
    console = Console(stderr=True)
    hidden = not console.is_interactive or total < 2
    return rich.progress.track(
        steps, description, total, console=console, transient=True, disable=hidden
    )


def cache_path(*names: str) -> Path:
    return platformdirs.user_cache_path("bcl_jax").joinpath(*names)


def read_cached(path: Path, stamp: str) -> np.ndarray | None:
    """The array, unless it is missing, damaged or has another stamp."""
    with contextlib.suppress(OSError, ValueError):
        if (kept := unpack(path.read_bytes()))["stamp"] == stamp:
            return kept["x"]
    return None


def write_cached(path: Path, stamp: str, x: np.ndarray) -> bool:
    """Whether it could. A full or read-only cache is no reason to stop."""
    try:
        write_bytes(path, pack({"stamp": stamp, "x": x}))
    except StorageError:
        _log.warning("Warning: cannot write %s, so the next run prepares the data again.", path)
        return False
    return True
