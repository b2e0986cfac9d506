"""What a config can name: built-in parts, and own code as "path.py:name" or "module:name"."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import pkgutil
import re
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from bcl_jax.common.errors import UserError, check_choice, unknown
from bcl_jax.methods.settings import Setting, settings_of
from bcl_jax.methods.table import METHODS, Method
from bcl_jax.models.backbone import Backbone
from bcl_jax.models.convolutional import ConvNet, SlimResNet, WideResNet
from bcl_jax.models.mlp import MLP
from bcl_jax.models.network import is_module, mode_arguments

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):([A-Za-z_]\w*)")
_NEIGHBOURS: set[str] = set()
"""The modules that the last `run_file` imported from beside its file."""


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
    while _NEIGHBOURS:  # An earlier file's may have been edited since, or be namesakes of these.
        sys.modules.pop(_NEIGHBOURS.pop(), None)
    before, loaded = list(sys.path), set(sys.modules)
    sys.path.append(str(path.resolve().parent))
    try:
        return runpy.run_path(str(path))
    finally:
        sys.path[:] = before
        _NEIGHBOURS.update(
            name for name in sys.modules.keys() - loaded if path.with_name(f"{name}.py").is_file()
        )


@functools.lru_cache(maxsize=32)  # By content, so that a notebook sees an edit.
def _names_in(path: Path, code: bytes) -> Mapping[str, Any]:
    return run_file(path)


def _code(path: Path) -> bytes:
    """A Python file, and the files beside it that it imports, directly or through each other."""
    files = [path]
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(own.name for own in node.names)]
                beside = {path.with_name(f"{name.rpartition('.')[2]}.py") for name in names}
                files += sorted(own for own in beside - set(files) if own.is_file())
    return b"".join(map(Path.read_bytes, files))


def code_hashes(configs: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """A hash of each of the user's files and modules that some configs name. Data has its own."""
    others = "name", "origin", "data.source"
    values = {str(own[key]) for own in configs for key in own if key not in others}
    hashes: dict[str, str] = {}
    for place in sorted(value.rpartition(":")[0] for value in values if is_reference(value)):
        file = place if place.endswith(".py") else getattr(sys.modules.get(place), "__file__", None)
        installed = file != place and re.search(r"-packages|^bcl_jax\b", f"{place} {file}")
        if file and not installed:
            sha256 = hashlib.sha256(_code(Path(file).expanduser())).hexdigest()[:12]
            if hashes.setdefault(name := Path(place).name, sha256) != sha256:
                raise UserError(f"Results know a file by its name, and two are {name}. Rename one.")
    return hashes


def resolve(reference: str) -> Any:
    """The object that a reference names. A relative path starts at the working directory."""
    place, _, name = reference.rpartition(":")
    path = Path(place).expanduser()
    with blaming(path):
        if not place.endswith(".py"):
            return pkgutil.resolve_name(reference)
        names = _names_in(path, _code(path))
    check_choice(f"name in {path}", name, [key for key in names if not key.startswith("__")])
    return names[name]


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower()).replace("++", "pp").replace("+", "plus")


def check_spelling(what: str, name: str, known: Iterable[str]) -> None:
    """Refuses a known name that is spelt as in its paper, such as DER++, and gives its spelling."""
    spellings = {_letters(own): own for own in known}
    first, colon, _ = name.partition(":")
    if name in spellings.values() or _letters(first) not in spellings:
        return
    if not colon:
        raise UserError(f"Unknown {what} {name!r}. Write it as {spellings[_letters(name)]}.")
    if not importlib.util.find_spec(first):  # Or else it is the user's module:name.
        words = ",".join(spellings.get(_letters(word), word) for word in name.split(":"))
        raise UserError(f"Unknown {what} {name!r}. Separate names with commas, as in {words}.")


def look_up(what: str, name: str, known: Mapping[str, Any]) -> Any:
    """The entry of `known`, or else the user's object."""
    if name in known:
        return known[name]
    check_spelling(what, name, known)
    if not is_reference(name):
        raise UserError(f"{unknown(what, name, known)} Name your own as path.py:name.")
    return resolve(name)


MODELS = {
    "mlp": MLP,
    "convnet": ConvNet,
    "wide_resnet": WideResNet,
    "slim_resnet": SlimResNet,
    "backbone": Backbone,
}


def find_method(name: str) -> Method:
    found = look_up("method", name, METHODS)
    if not isinstance(found, Method) and not callable(found):
        raise UserError(f"{name} must be a function (problem, optimizer) → Learner.")
    return found if isinstance(found, Method) else Method(found, name)


def model_settings(name: str) -> dict[str, Setting]:
    """A model's arguments after its number of outputs."""
    model = look_up("model", name, MODELS)
    if is_module(model) or not callable(model):
        return {}
    settings = settings_of(model, skip=1)
    # A mode that defaults to None is for the library to set, at each pass.
    modes = [mode for mode in mode_arguments(settings, True) if settings[mode].default is None]
    return {k: v for k, v in settings.items() if k not in ("weights", *modes)}
