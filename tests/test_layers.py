"""Imports run one way."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "bcl_jax"
LAYERS = [
    *("common", "game", "data", "sources", "models", "learning", "methods"),
    *("store", "training", "report", "experiment", "cli"),
]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_above_it(layer):
    above = LAYERS[: LAYERS.index(layer) + 1]
    allowed = {"common", "game", "store", "report"} if layer == "report" else set(above)
    paths = list(PACKAGE.glob(f"{layer}/**/*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("bcl_jax"):
                assert node.module.split(".")[1] in allowed, path


def imported(path):
    """The package's files that a file imports, also inside a function or for a type checker."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("bcl_jax."):
            module = PACKAGE.parent.joinpath(*node.module.split("."))
            files = [module / alias.name for alias in node.names] if module.is_dir() else [module]
            yield from (file.with_suffix(".py") for file in files)


def test_no_files_import_each_other_in_a_circle():
    graph = {path: set(imported(path)) for path in PACKAGE.rglob("*.py")}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


def test_data_knows_arrays_alone():
    text = "".join(path.read_text("utf-8") for path in PACKAGE.glob("data/*.py"))
    assert re.findall(r"(?:import|from) (pandas|PIL|torch|tensorflow_datasets)", text) == []
