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

from bcl_jax.common.errors import StorageError, UserError
from bcl_jax.common.files import (
    TEMPORARY,
    in_bucket,
    lock_if_possible,
    read_bytes,
    remove,
    write_bytes,
)

# Any other may be another job's workdir. A folder of checkpoints clears itself as its runs go on.
_OWN_FOLDERS = ".", "confusion", "figures", "perturbed", "tensorboard/*"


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
class OwnerToken:
    """A job's random token, which the folder holds until another job takes it over."""

    folder: Path
    token: bytes

    @classmethod
    def make(cls, folder: Path) -> "OwnerToken":
        """Takes the folder over, and clears it of the temporary files that killed jobs left."""
        for place in () if in_bucket(folder) else _OWN_FOLDERS:
            for leftover in folder.glob(f"{place}/{TEMPORARY}"):
                remove(leftover)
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
