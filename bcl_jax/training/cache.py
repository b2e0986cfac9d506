"""Keeps the library's compiled programs on disk, and leaves the user's JAX settings as they are."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

MOST_BYTES = 2**30
_SETTINGS: dict[str, Any] = {
    "jax_persistent_cache_min_compile_time_secs": 0.0,  # Most programs take under JAX's second.
    "jax_persistent_cache_enable_xla_caches": "none",  # XLA dies if it cannot write those.
}
_DAMAGED = "Error reading persistent compilation cache"
_LOCK = threading.RLock()


def prune(folder: Path, most_bytes: int) -> None:
    """Deletes the empty entries, which a full disk leaves, and the oldest beyond a total size."""
    with contextlib.suppress(OSError):  # Another process may be at it too.
        entries = {entry: entry.stat() for entry in folder.glob("*-cache")}
        for entry in sorted(entries, key=lambda entry: -entries[entry].st_mtime):
            most_bytes -= entries[entry].st_size
            if most_bytes < 0 or not entries[entry].st_size:
                entry.unlink()


@functools.cache
def _is_usable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # Programs hold the data's moments.
    prune(folder, MOST_BYTES)
    return os.access(folder, os.W_OK)


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()  # JAX reads them only once.


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """Turns JAX's cache on for the block, unless the user has named a folder or turned it off."""
    folder, show = platformdirs.user_cache_path("bcl_jax") / "compiled", warnings.showwarning

    def start_anew(message: Warning | str, *place: Any) -> None:
        if str(message).startswith(_DAMAGED):
            prune(folder, 0)  # JAX never replaces a damaged entry, nor says which it is.
        else:
            show(message, *place)

    with _LOCK, contextlib.ExitStack() as stack:
        own = jax.config.values
        unset = own["jax_enable_compilation_cache"] and own["jax_compilation_cache_dir"] is None
        # Only process 0 writes the cache. Without a shared home, it alone would then skip
        # compiling, while the others wait for its share of the autotuning.
        if unset and jax.process_count() == 1 and _is_usable(folder):
            settings = {k: v for k, v in _SETTINGS.items() if k.upper() not in os.environ}
            settings["jax_compilation_cache_dir"] = str(folder)
            stack.callback(_configure, {name: own[name] for name in settings})
            _configure(settings)
            # The user has not asked for this cache, so its failures must never stop them.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
            warnings.filterwarnings("always", _DAMAGED)
            warnings.showwarning = start_anew  # type: ignore[assignment]
        yield
