"""The settings of the command line's process. Importing the library changes none."""

import atexit
import contextlib
import ctypes
import gc
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import jax

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import valid_text

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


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


def keep_freed_memory() -> None:
    """glibc would give each program's scratch space back to the system, and map it anew."""
    # A single arena would keep larger blocks too, but its lock makes compiling half as slow again.
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, 2**30), (_M_TOP_PAD, 2**26):
            ctypes.CDLL(None).mallopt(*setting)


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
