"""Imports run one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "bcl_jax"
LAYERS = "common game data sources models learning methods store training report experiment cli"
LAYERS = LAYERS.split()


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
