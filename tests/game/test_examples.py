"""The examples of the game in other libraries' code learn several tasks, and stay short."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, capsys):
    """Each task's final accuracy as the example prints it, and the example's names."""
    names = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    *lines, _ = capsys.readouterr().out.splitlines()
    scores = list(map(float, lines[-1].partition(":")[2].split()))
    assert len(scores) == len(lines) > 2
    return scores, names


@pytest.mark.parametrize("name", ["own_loop", "game_nnx", "game_equinox", "game_text"])
def test_an_example_has_under_50_lines(name):
    assert len((EXAMPLES / f"{name}.py").read_bytes().splitlines()) < 50


def test_the_own_player_has_under_30_lines():
    assert len((EXAMPLES / "own_player.py").read_bytes().splitlines()) < 30


@pytest.mark.integration
def test_the_own_loop_remembers(capsys):
    assert min(run("own_loop", capsys)[0]) > 0.4  # Without replay, all but the last are near 0.


@pytest.mark.integration
def test_nnx_remembers_and_its_state_advances_once_per_step(capsys):
    scores, names = run("game_nnx", capsys)
    _, norm, _, dropout, _ = names["model"].layers
    assert min(scores) > 0.65
    assert norm.mean[...].all()
    assert dropout.rngs.count[...] == names["optimizer"].step[...] == 400


def test_equinox_remembers(capsys):
    assert min(run("game_equinox", capsys)[0]) > 0.95


def test_text_remembers_and_trains_its_embedding_table(capsys):
    scores, names = run("game_text", capsys)
    assert min(scores) > 0.95
    assert abs(names["state"].params["table"] - names["params"]["table"]).max() > 0.1
