"""Periods and players in configs, sweeps and resumed runs, and the figure of the trade-off."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax.experiment.config import update
from bcl_jax.experiment.run import make_experiment

EXAMPLE = f"{Path(__file__).parents[2]}/examples/own_player.py:towards_rival"
SMALL = {"model.width": 8, "model.depth": 1, "train.steps": 20, "stream.tasks": 3}
SMALL |= {"curves.every": 0, "figures": False}


def small(spec="weather:quick", **settings):
    update(config := bj.load_config(spec), SMALL | settings)
    return config


def test_a_config_takes_its_number_of_tasks_from_the_files(tmp_path):
    for number in range(1, 8):
        (tmp_path / f"b{number}.csv").write_text("x,rain\n" + "0.5,0\n1.5,1\n" * 10)
    settings = {"data.source": str(tmp_path), "validation.fraction": 0.25}
    experiment = make_experiment(small(**settings, **{"stream.tasks": 5}))
    assert experiment.config.stream.tasks == len(experiment.data) == 7
    assert [len(split.y) for split in experiment.data[0].splits.values()] == [12, 4, 4]
    with pytest.raises(bj.UserError, match=r"7 periods, so set stream\.tasks=7"):
        make_experiment(small(**settings))


def test_a_dated_table_of_numbers_needs_only_its_label(tmp_path):
    rows = (f"2024-{1 + n // 20:02}-{1 + n % 20:02},{n % 7},{n / 8}" for n in range(60))
    (table := tmp_path / "log.csv").write_text("\n".join(["day,x,load", *rows]))
    settings = {"data.source": str(table), "data.label": "load", "stream.every": "month"}
    update(config := bj.load_config("periods"), settings | {"sweep": {"method": ["bcl", "er"]}})
    groups = make_experiment(config).groups
    assert [(own.scenario, own.stream.tasks) for own, _ in groups] == [("domain", 3)] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method.player": "randon"}, "Did you mean random"),
        ({"method.player": "bcl_jax:project"}, "A player takes"),
        ({"sweep": {"stream.tasks": [2, 3]}}, "its own workdir"),
        ({"data.hold_out": "content"}, "tested on its end"),
        ({"stream.kind": "split", "stream.every": "week"}, "set stream.kind=periods"),
    ],
)
def test_mistakes_are_refused_before_training(settings, message):
    with pytest.raises(bj.UserError, match=message):
        make_experiment(small(**settings))


@pytest.mark.parametrize("method", [bj.bcl, bj.bcl_plus])
def test_a_player_gets_the_labels_and_a_new_key_and_changes_no_other_draw(method):
    keys = []

    def still(cost, params, x, targets, key, relative_radius):
        assert targets.shape == x.shape[:1]
        jax.debug.callback(lambda data: keys.append(tuple(data.tolist())), jax.random.key_data(key))
        return 0 * relative_radius * x

    def weights(**fields):
        own = functools.partial(method, memory_size=20, **fields)
        recipe = bj.Recipe(functools.partial(bj.MLP, width=4, depth=1), method=own, steps=3)
        return jax.tree.leaves(recipe.sweep(bj.split_stream(toys.blobs(), 2)).state.train)

    for one, other in zip(weights(player=still), weights(ascent_steps=0), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)
    assert len(set(keys)) == len(keys) == 6


@pytest.mark.integration
def test_one_sweep_draws_the_trade_off_and_goes_on_from_its_workdir(tmp_path):
    sweep = {"method.player": ["ascent", "random", EXAMPLE], "method.relative_radius": [0.0, 0.5]}
    config = small(sweep=sweep | {"method": ["bcl", "er"]}, figures=True)
    runs = bj.run_experiment(config, tmp_path)["runs"]
    assert (tmp_path / "figures/tradeoff.pdf").exists()
    for run in runs:
        assert run["generalization"] == pytest.approx(np.diagonal(run["scores"], 1).mean())
    assert bj.run_experiment(config, tmp_path)["runs"] == runs
    text = bj.write_report(tmp_path, tmp_path / "out")
    assert "Generalization" in text
    assert "BCL (player towards_rival, relative radius 0.5)" in text
    assert "tradeoff" in (tmp_path / "out/figures.tex").read_text("utf-8")


@pytest.mark.integration
@pytest.mark.parametrize("player", ["random", EXAMPLE])
def test_a_stopped_run_ends_as_an_unbroken_one(player, tmp_path):
    class Crash(bj.Callback):
        def on_task_end(self, event):
            if event.task == 1:
                raise KeyboardInterrupt

    config = small("weather:quick,bcl_plus", **{"method.player": player})
    config.checkpoint.seconds = 0.0
    with pytest.raises(KeyboardInterrupt):
        bj.run_experiment(config, tmp_path / "broken", callbacks=[Crash()])
    assert list((tmp_path / "broken/checkpoints").iterdir())
    resumed, whole = (bj.run_experiment(config, tmp_path / name) for name in ("broken", "whole"))
    assert resumed["runs"][0]["scores"] == whole["runs"][0]["scores"]


def test_results_without_generalization_gain_it_as_they_are_read():
    folder = Path(__file__).parents[2] / "benchmarks/reproduction/smnist_idl-adam"
    stored = json.loads((folder / "results.json").read_bytes())["runs"][0]
    assert "generalization" not in stored
    read = bj.read_results(folder)["runs"][0]["generalization"]
    assert read == pytest.approx(np.diagonal(stored["scores"], 1).mean())
