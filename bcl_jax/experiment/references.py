"""The user's own code, which a config names as "path.py:name" or "module:name"."""

import contextlib
import functools
import hashlib
import pkgutil
import re
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from bcl_jax.common.errors import UserError, check_choice, unknown

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):([A-Za-z_]\w*)")


def is_reference(text: object) -> bool:
    return isinstance(text, str) and _REFERENCE.fullmatch(text) is not None


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns an error in the user's file into a `UserError` that gives its line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error


def run_file(path: Path) -> Mapping[str, Any]:
    """The names that a file defines. Like a script, it can import the files beside it."""
    before = list(sys.path)
    sys.path.append(str(path.resolve().parent))
    try:
        return runpy.run_path(str(path))
    finally:
        sys.path[:] = before


@functools.lru_cache(maxsize=32)  # By content, so that a notebook sees an edit.
def _names_in(path: Path, content: bytes) -> Mapping[str, Any]:
    return run_file(path)


def file_hashes(values: Iterable[object]) -> dict[str, str]:
    """A hash of each file that a reference among `values` names, by the file's name."""
    places = [str(value).rpartition(":")[0] for value in values if is_reference(value)]
    paths = [Path(place).expanduser() for place in places if place.endswith(".py")]
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:12] for path in paths}


def resolve(reference: str) -> Any:
    """The object that a reference names. A relative path starts at the working directory."""
    place, _, name = reference.rpartition(":")
    path = Path(place).expanduser()
    with blaming(path):
        if not place.endswith(".py"):
            return pkgutil.resolve_name(reference)
        names = _names_in(path, path.read_bytes())
    check_choice(f"name in {path}", name, [key for key in names if not key.startswith("__")])
    return names[name]


def look_up(what: str, name: str, known: Mapping[str, Any]) -> Any:
    """The entry of `known`, or else the user's object."""
    if name in known:
        return known[name]
    if not is_reference(name):
        raise UserError(f"{unknown(what, name, known)} Name your own as path.py:name.")
    return resolve(name)
