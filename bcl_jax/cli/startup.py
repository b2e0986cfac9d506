"""The settings of the command line's process. Importing the library changes none."""

import atexit
import contextlib
import gc
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import jax
import platformdirs

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import valid_text


def _drop_entries(folder: str, only_empty: bool) -> None:
    with contextlib.suppress(OSError):  # Another process may be at it too.
        for entry in Path(folder).glob("*-cache"):
            if not (only_empty and entry.stat().st_size):
                entry.unlink(missing_ok=True)


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def use_compilation_cache(several_hosts: bool = False) -> None:
    """Keeps compiled programs on disk, unless JAX's own settings have put the cache elsewhere.

    A full disk leaves entries empty or cut short, and JAX never replaces one.
    """
    # XLA dies if it cannot write its own caches there, as in a home that is read-only.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = str(platformdirs.user_cache_path("bcl_jax") / "compiled")
        # Only process 0 writes the cache. Without a shared home, it alone would then skip
        # compiling, while the others wait for its share of the autotuning.
        if several_hosts or not _is_writable(Path(folder)):
            return
        show = warnings.showwarning
        jax.config.update("jax_compilation_cache_dir", folder)
        # A run compiles several programs of under a second, which JAX would not keep.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

        def start_anew(message: Warning | str, *place: Any) -> None:
            if str(message).startswith("Error reading persistent compilation cache"):
                _drop_entries(folder, only_empty=False)  # JAX does not say which file it is.
            else:
                show(message, *place)

        warnings.showwarning = start_anew  # type: ignore[assignment]
    _drop_entries(jax.config.values["jax_compilation_cache_dir"], only_empty=True)


class _Output:
    """A standard stream that falls silent at its first error, such as a closed pipe or terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(valid_text(text))
            self._stream.flush()
        except OSError as error:
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if not isinstance(error, BrokenPipeError):
                print(f"Warning: output is lost: {error.strerror}.", file=sys.stderr)
        return len(text)


@contextlib.contextmanager
def surviving_lost_output() -> Iterator[None]:
    """Lets a run end and be saved, whatever becomes of its standard output and error."""
    out, err = (stream and _Output(stream) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


def collect_garbage_rarely() -> None:
    """Tracing and drawing make millions of lasting objects, which each collection would scan."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def join_hosts(cluster: str) -> None:
    """Starts `jax.distributed`, from "slurm", "tpu" or "HOST:PORT,PROCESSES,INDEX"."""
    given = re.fullmatch(r"(.+:\d+),(\d+),(\d+)", cluster)
    if given and int(given[3]) < int(given[2]):
        jax.distributed.initialize(
            given[1], int(given[2]), int(given[3]), cluster_detection_method="deactivate"
        )
    elif cluster in ("slurm", "tpu"):
        try:
            # JAX tells the kinds of TPU cluster apart by itself.
            jax.distributed.initialize(
                cluster_detection_method="slurm" if cluster == "slurm" else None
            )
        except (KeyError, ValueError) as error:
            raise UserError(
                f"This is no {cluster} job ({error}). See the scripts in launch/."
            ) from None
    else:
        raise UserError(
            f"--distributed takes slurm, tpu or HOST:PORT,PROCESSES,INDEX, not {cluster!r}. "
            "INDEX counts from 0."
        )
