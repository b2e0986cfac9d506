"""How settings reach a method, and the fields of its game."""

import functools
import runpy

import pytest

import bcl_jax as bj
from bcl_jax.methods.settings import Setting, settings_of
from bcl_jax.methods.table import Method


def own(problem, optimizer, *, size: int = 3, game=bj.PLUS_GAME, **fields):
    assert not fields
    return size, game.radius, game.relative_radius


@pytest.mark.parametrize(
    ("keywords", "settings", "expected"),
    [
        ({}, {"size": 4}, (4, None, 0.2)),
        ({}, {"radius": 2.0}, (3, 2.0, None)),
        ({}, {"radius": 2.0, "relative_radius": 0.3}, (3, None, 0.3)),
        ({"radius": 5.0}, {}, (3, 5.0, None)),
        ({"radius": 5.0}, {"relative_radius": 0.3}, (3, None, 0.3)),
        ({"relative_radius": 0.3}, {"radius": 2.0}, (3, 2.0, None)),
    ],
)
def test_a_radius_reaches_the_game_in_place_of_a_partials(keywords, settings, expected):
    factory = functools.partial(own, **keywords)
    assert Method(factory).bind(settings)(None, None) == expected
    assert factory.keywords == keywords


def test_a_type_that_is_for_checkers_alone_spoils_no_other_annotation(tmp_path):
    (tmp_path / "own.py").write_text(
        "from __future__ import annotations\n"
        "from collections.abc import Sequence\n"
        "from flax import nnx\n"
        "class Net(nnx.Module):\n"
        "    def __init__(self, n: Absent, sizes: Sequence[float] = (1,), a: Absent = None): ...\n"
    )
    assert settings_of(runpy.run_path(str(tmp_path / "own.py"))["Net"], skip=1) == {
        "sizes": Setting((1.0,), tuple, False, float),
        "a": Setting(None, object, True),
    }
