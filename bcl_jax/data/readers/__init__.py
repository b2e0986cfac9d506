"""One reader per file format, and what they share: limits, and the names of splits."""

import re
from pathlib import Path

from bcl_jax.common.errors import UserError
from bcl_jax.data.inputs import MAX_BYTES

MAX_INFLATION = 1032
"""The most that deflate, in a gzip or zip file, can expand its input."""
_SPLITS = {
    **dict.fromkeys(("train", "training"), "training"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "eval"), "validation"),
}


def named_split(name: str) -> str | None:
    """The split that a word of the name stands for, as in seg_train or test1."""
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def is_stray(name: str) -> bool:
    """Whether a file is a system's or a spreadsheet's own."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir")


def damaged(path: Path, cause: object) -> UserError:
    return UserError(f"Cannot read {path}: {cause}. Replace it with a fresh copy.")


def check_claim(source: object, claimed: int, room: float = MAX_BYTES) -> None:
    """Refuses an array of `claimed` bytes that exceeds the limit, or what its file has room for."""
    start = f"Cannot read {source}: its header claims {claimed:,} bytes"
    if claimed > MAX_BYTES:
        raise UserError(f"{start}; the limit is {MAX_BYTES:,}. Load a part of it yourself.")
    if claimed > room:
        raise UserError(f"{start}, so it is truncated. Replace it with a fresh copy.")
