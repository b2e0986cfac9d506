"""Keeps two jobs from writing one workdir.

A lock refuses the second. Where there are no locks, as in a bucket and on some cluster file
systems, a dead job cannot be told from a live one. There the newer takes over, and the older stops
at its next write.
"""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from bcl_jax.common.buckets import in_bucket
from bcl_jax.common.errors import StorageError, UserError
from bcl_jax.common.files import lock_if_possible, read_bytes, write_bytes


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the folder's lock, if it can have one. The system frees it however its holder dies."""
    with contextlib.ExitStack() as stack:
        try:
            if not in_bucket(folder):
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock_if_possible(folder / ".lock", blocking=False))
        except filelock.Timeout:
            raise UserError(
                f"Another process is using {folder}. Wait, or choose another workdir."
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {folder}: {error.strerror}. Choose another workdir."
            ) from None
        yield


@dataclasses.dataclass(frozen=True)
class Claim:
    """A job's random token, which the folder holds until another job claims it."""

    folder: Path
    token: bytes

    @classmethod
    def make(cls, folder: Path) -> "Claim":
        write_bytes(folder / ".owner", token := uuid.uuid4().hex.encode())
        return cls(folder, token)

    def holds(self) -> bool:
        try:
            return read_bytes(self.folder / ".owner") == self.token
        except FileNotFoundError:
            return False

    def check(self) -> None:
        if not self.holds():
            raise StorageError(
                f"Another job has taken over {self.folder}, or it was removed. This one stops."
            )
