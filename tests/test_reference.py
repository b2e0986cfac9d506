"""The API reference is complete, and each public name has the docstring that it needs."""

import ast
import dataclasses
import doctest
import functools
import inspect
import re
from pathlib import Path

import pytest

import bcl_jax

PUBLIC = {name: getattr(bcl_jax, name) for name in bcl_jax.__all__}
FUNCTIONS = [name for name, value in PUBLIC.items() if inspect.isfunction(value)]
CLASSES = [name for name, value in PUBLIC.items() if inspect.isclass(value)]
# Results and states that the library hands out. They need their fields described, but no example.
RESULTS = {
    *("Balance", "Position", "SaddleInfo", "SaddleState", "Terms"),
    *("Clock", "PenaltyState", "Split", "TrainState"),
    *("Evaluation", "Event", "Outcome", "Progress", "Trained"),
}


def section(value, title):
    """The text of one Google-style section of a docstring, or "" if there is none."""
    found = re.search(rf"^{title}:\n((?:    .*\n?|\n)+)", inspect.getdoc(value) or "", re.MULTILINE)
    return found[1] if found else ""


def entries(value, title):
    """The names that a section describes. A joined entry, such as "a, b: ...", stays one name."""
    return re.findall(r"^    \**(\S.*?)(?: \(.*?\))?:", section(value, title), re.MULTILINE)


def arguments(function):
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


def check_example(name):
    examples = doctest.DocTestParser().get_examples(section(PUBLIC[name], "Examples"))
    assert examples, f"{name} needs a section Examples with a doctest"
    assert re.match(r"import .*\bbcl_jax\b", examples[0].source), "It must import what it uses"
    assert not any(example.options.get(doctest.SKIP) for example in examples)


def undescribed_fields(cls):
    body = ast.parse(inspect.getsource(cls)).body[0].body
    return [
        field.target.id
        for field, following in zip(body, [*body[1:], None], strict=True)
        if isinstance(field, ast.AnnAssign)
        and not field.target.id.startswith("_")
        and field.target.id not in entries(cls, "Attributes")
        and not isinstance(following, ast.Expr)  # The field's own docstring.
    ]


def test_the_reference_has_every_public_name_once():
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text(encoding="utf-8")
    names = [*PUBLIC, "sklearn.ContinualClassifier", "sklearn.ContinualRegressor"]
    assert sorted(re.findall(r"^::: bcl_jax\.(\S+)$", page, re.MULTILINE)) == sorted(names)


def test_the_exempt_names_are_public_classes():
    assert RESULTS.issubset(CLASSES)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_its_arguments_its_result_and_an_example(name):
    function = PUBLIC[name]
    assert entries(function, "Args") == arguments(function)
    returns = inspect.signature(function).return_annotation is not None
    assert bool(section(function, "Returns")) == returns
    # Every method is used in the same way, which the reference shows once.
    if not function.__module__.startswith("bcl_jax.methods.") or section(function, "Examples"):
        check_example(name)


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_has_its_fields_and_an_example(name):
    cls = PUBLIC[name]
    assert cls.__doc__
    assert undescribed_fields(cls) == []
    if name in RESULTS or issubclass(cls, Exception):
        return
    if "__init__" in vars(cls) and not dataclasses.is_dataclass(cls):
        assert entries(cls, "Args") == arguments(cls.__init__)
    check_example(name)


@pytest.mark.parametrize("name", CLASSES)
def test_public_methods_have_docstrings_that_fit_their_arguments(name):
    cls = PUBLIC[name]
    kinds = classmethod, staticmethod, property, functools.cached_property
    for key, member in vars(cls).items():
        if key.startswith("_") or not (inspect.isfunction(member) or isinstance(member, kinds)):
            continue
        method = getattr(cls, key)
        assert inspect.getdoc(method), f"{name}.{key} needs a docstring"
        if described := entries(method, "Args"):
            assert described == arguments(method), f"{name}.{key}"
