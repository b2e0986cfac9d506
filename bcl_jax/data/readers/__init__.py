"""One reader per file format, and the limits that each checks before it allocates anything."""

from pathlib import Path

from bcl_jax.common.errors import UserError
from bcl_jax.data.inputs import MAX_BYTES

MAX_INFLATION = 1032
"""The most that deflate, in a gzip or zip file, can expand its input."""


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"Cannot read {path}: {cause}. Replace it with a fresh copy.")


def check_claim(source: object, claimed: int, room: float = MAX_BYTES) -> None:
    """Refuses an array of `claimed` bytes that exceeds the limit, or what its file has room for."""
    start = f"Cannot read {source}: its header claims {claimed:,} bytes"
    if claimed > MAX_BYTES:
        raise UserError(f"{start}; the limit is {MAX_BYTES:,}. Load a part of it yourself.")
    if claimed > room:
        raise UserError(f"{start}, so it is truncated. Replace it with a fresh copy.")
