"""The examples of the game in other libraries' code learn, and stay short."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, capsys):
    names = runpy.run_path(str(EXAMPLES / f"game_{name}.py"), run_name="__main__")
    return float(capsys.readouterr().out.removeprefix("Accuracy: ")), names


@pytest.mark.parametrize("name", ["nnx", "equinox", "text"])
def test_an_example_has_under_40_lines(name):
    assert len((EXAMPLES / f"game_{name}.py").read_bytes().splitlines()) < 40


@pytest.mark.integration
def test_nnx_learns_and_its_state_advances_once_per_step(capsys):
    accuracy, names = run("nnx", capsys)
    _, norm, _, dropout, _ = names["model"].layers
    assert accuracy > 0.88
    assert norm.mean[...].all()
    assert dropout.rngs.count[...] == names["state"].step


def test_equinox_learns(capsys):
    assert run("equinox", capsys)[0] > 0.95


def test_text_learns_and_trains_its_embedding_table(capsys):
    accuracy, names = run("text", capsys)
    assert accuracy > 0.95
    assert abs(names["state"].params["table"] - names["params"]["table"]).max() > 0.1
    assert names["info"].perturbed_cost > names["info"].clean_cost
