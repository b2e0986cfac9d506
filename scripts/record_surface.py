"""Records the public surface of a release, which tests/test_surface.py holds later ones to.

python -m scripts.record_surface tests/released/COMMIT.json
"""

import contextlib
import importlib
import inspect
import io
import json
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

import bcl_jax
from bcl_jax import cli


def _default(value: object) -> str:
    if value is inspect.Parameter.empty:
        return "required"
    if isinstance(value, bcl_jax.Game):
        return repr({name: v for name, v in vars(value).items() if v is not None})
    plain = isinstance(value, int | float | str | None) or value in ((), (0,))
    return repr(value) if plain else "optional"


def _arguments(name: str, function: Any) -> Iterator[tuple[str, str]]:
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if argument.kind is argument.KEYWORD_ONLY else f"place {place}"
        if not argument.name.startswith("_"):
            yield f"{name}({argument.name})", f"{where}, {_default(argument.default)}"


def _names() -> Iterator[tuple[str, str]]:
    for name in bcl_jax.__all__:
        value = getattr(bcl_jax, name)
        yield name, "class" if isinstance(value, type) else type(value).__name__
        if isinstance(value, type) and issubclass(value, Exception):
            yield f"{name} base", value.__base__.__name__  # type: ignore[union-attr]
            continue
        if callable(value):
            yield from _arguments(name, value)
        if not isinstance(value, type):
            continue
        if hasattr(value, "_fields"):
            yield f"{name} length", str(len(value._fields))
        for member in (member for member in dir(value) if not member.startswith("_")):
            yield f"{name}.{member}", "member"
            if inspect.isfunction(method := getattr(value, member)) or inspect.ismethod(method):
                yield from _arguments(f"{name}.{member}", method)


def _keys(label: str, spec: str, model: str = "mlp") -> Iterator[tuple[str, str]]:
    config = bcl_jax.make_config(spec, {"model.name": model})
    for key, value in flatten_dict(config.to_dict(), sep=".").items():
        if key.startswith(label):
            yield f"key {key} of {spec} on {model}", type(value).__name__


def _configs() -> Iterator[tuple[str, str]]:
    package = importlib.import_module("bcl_jax.configs")
    for _, name, _ in pkgutil.iter_modules(package.__path__):
        module = importlib.import_module(f"bcl_jax.configs.{name}")
        for member, value in vars(module).items():
            if member.isupper() or getattr(value, "__module__", None) == module.__name__:
                yield f"configs.{name}.{member}", type(value).__name__
        for option in getattr(module, "OPTIONS", {}):
            yield f"configs.{name}:{option}", "option"
    yield from _keys("", "bcl")
    for method in re.findall(r"(?m)^  ([a-z]\w*)  ", _output("methods")):
        yield from _keys("method.", method)
    for model in ("convnet", "wide_resnet"):
        yield from _keys("model.", "bcl", model)


def _output(*arguments: str) -> str:
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
        cli.main(arguments)
    return text.getvalue()


def _flags() -> Iterator[tuple[str, str]]:
    for command in re.findall(r"(?m)^    ([a-z]+)", _output("--help")):
        yield f"bcl-jax {command}", "command"
        for flag in re.findall(r"(?m)^  (--[\w-]+|[a-zA-Z]+)", _output(command, "--help")):
            yield f"bcl-jax {command} {flag}", "flag"


def surface() -> dict[str, str]:
    """Each name, argument, member, tuple length, config key and flag, with what must stay of it."""
    return dict(sorted([*_names(), *_configs(), *_flags()]))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(surface(), indent=0) + "\n", "utf-8")
