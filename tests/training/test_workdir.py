"""Workdirs that `train` and recipes fill."""

import csv
import dataclasses
import functools
import pickle
import shutil
import signal
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pytest
import toys
from jobs import job_of

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.report import writing
from bcl_jax.training import description

STREAM = bj.split_stream(toys.blobs(), 3)
REPLAY = functools.partial(bj.er, memory_size=20)
RECIPE = bj.Recipe(
    toys.SmallMLP, method=REPLAY, optimizer=optax.adam(0.05), epochs=2, batch_size=32
)


class Watcher(bj.Callback):
    """Notes and records each task's end, and meets its fate in the second task."""

    def __init__(self, fate=None):
        self.tasks, self.fate = [], fate

    def on_epoch_end(self, event):
        if event.task == 0:
            event.stop_task()
        elif self.fate == "signal":
            signal.raise_signal(signal.SIGTERM)

    def on_task_end(self, event):
        self.tasks.append(event.task)
        event.record("twice", [2 * event.task])
        if self.fate == "error":
            raise RuntimeError


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("fit") / "whole"
    return workdir, RECIPE.fit(STREAM, workdir=workdir, callbacks=[Watcher()])


@pytest.mark.integration
def test_a_fit_that_fails_and_is_stopped_goes_on_to_the_same_end(fitted, tmp_path):
    (whole, unbroken), watchers = fitted, [Watcher("error"), Watcher("signal"), Watcher()]
    for watcher, error in zip(watchers, (RuntimeError, bj.Stopped), strict=False):
        with pytest.raises(error):
            RECIPE.fit(STREAM, workdir=tmp_path, callbacks=[watcher])
    for _ in range(2):  # The second call finds the run finished.
        trained = RECIPE.fit(STREAM, workdir=tmp_path, callbacks=[watchers[2]])
        chex.assert_trees_all_equal(trained.state, unbroken.state)
    assert [watcher.tasks for watcher in watchers] == [[0], [], [1, 2]]
    (run,) = bj.read_results(tmp_path)["runs"]
    assert run == bj.read_results(whole)["runs"][0]
    assert (run["recorded"], run["updates"]) == ({"twice": [0, 2, 4]}, 3 + 6 + 6)
    assert run["scores"] == trained.scores.tolist()
    assert (tmp_path / "curves.csv").read_bytes() == (whole / "curves.csv").read_bytes()


@pytest.mark.parametrize(
    ("changes", "stream", "message"),
    [
        ({"optimizer": optax.adam(0.05001)}, STREAM, "another computation"),
        ({"normalize": False}, STREAM, "data.normalize_by: 'first_task' there"),
        ({"shuffle": False}, STREAM, "train.shuffle: True there, False here"),
        ({"softmax": "all"}, STREAM, "softmax: 'seen' there, 'all' here"),
        ({"scoring": "all"}, STREAM, "scoring: 'seen' there, 'all' here"),
        ({"compute_dtype": "bfloat16"}, STREAM, "compute_dtype: 'float32' there"),
        ({"epochs": 3}, STREAM, "train.epochs: 2 there, 3 here"),
        ({"method": functools.partial(bj.er, memory_size=9)}, STREAM, "20 there, 9 here"),
        ({}, bj.split_stream(toys.blobs(), 3, order_seed=0), "on other data"),
    ],
)
def test_anything_else_is_refused_and_the_folder_left_alone(fitted, changes, stream, message):
    before = (fitted[0] / "results.json").read_bytes()
    with pytest.raises(bj.UserError, match=message):
        dataclasses.replace(RECIPE, **changes).fit(stream, workdir=fitted[0])
    assert (fitted[0] / "results.json").read_bytes() == before


def test_after_an_upgrade_and_a_move_a_workdir_goes_on_if_told_to(fitted, tmp_path, monkeypatch):
    moved = shutil.copytree(fitted[0], tmp_path / "moved")
    monkeypatch.setattr(description, "_program_hash", lambda job: "traced otherwise")
    with pytest.raises(bj.UserError, match="go on with same_code=True"):
        RECIPE.fit(STREAM, seed=1, workdir=moved)
    with pytest.raises(bj.UserError, match="epochs: 2 there"):
        dataclasses.replace(RECIPE, epochs=3).fit(STREAM, workdir=moved, same_code=True)
    for same_code in True, False:  # Once is enough.
        trained = RECIPE.fit(STREAM, workdir=moved, same_code=same_code)
        chex.assert_trees_all_equal(trained.state, fitted[1].state)


def test_another_precision_is_refused(fitted):
    with jax.default_matmul_precision("highest"), pytest.raises(bj.UserError, match="precision"):
        RECIPE.fit(STREAM, workdir=fitted[0])


@pytest.mark.parametrize("sample", toys.first_tier("format_3", "format_2"))
def test_a_saved_workdir_goes_on_as_if_never_stopped(sample, tmp_path, caplog):
    x = np.arange(16) / 8
    tasks = [bj.Dataset(*[(x, slope * x)] * 2, regression=True) for slope in (1, -1)]
    model = functools.partial(bj.MLP, width=8, depth=1)
    recipe = bj.Recipe(model, scenario="task", method=functools.partial(bj.er, memory_size=8))
    recipe = dataclasses.replace(recipe, steps=10, trainable="head")
    saved = shutil.copytree(Path(toys.__file__).with_name(sample) / "fit", tmp_path / "fit")
    watcher = Watcher()
    watcher.on_epoch_end = lambda event: None
    with pytest.raises(bj.UserError, match=r"(?s)data\.robust: False there.*default_optimizer"):
        recipe.fit(tasks, workdir=saved)
    recipe = dataclasses.replace(
        recipe,
        method=functools.partial(recipe.method, every_epoch=True),
        optimizer=optax.adam(0.001),
        head_start="first_task",
        epochs=2,
        batch_size=128,
        robust=False,
        scale_targets=False,
        normalize_by="all_tasks" if sample == "format_2" else "first_task",
    )
    resumed = recipe.fit(tasks, workdir=saved, callbacks=[watcher], same_code=True)
    assert watcher.tasks == [1]
    chex.assert_trees_all_close(resumed.state, recipe.fit(tasks).state, atol=1e-5)
    assert not [record for record in caplog.get_records("call") if record.name == "absl"]


def test_commands_that_need_a_config_say_so(fitted, capsys):
    assert [cli.main([command, str(fitted[0])]) for command in ("resume", "balance")] == [2, 2]
    assert capsys.readouterr().err.count("started from Python") == 2
    with pytest.raises(bj.UserError, match="started from Python"):
        bj.run_experiment(bj.load_config("sine:adam"), fitted[0])


def test_a_report_pools_seeds_and_tells_optimisers_apart(fitted, tmp_path, monkeypatch):
    RECIPE.fit(STREAM, seed=1, workdir=tmp_path / "more", callbacks=[bj.Curves(every=0)])
    slow = dataclasses.replace(RECIPE, optimizer=optax.adam(1e-4))
    slow.fit(STREAM, seed=2, workdir=tmp_path / "slow", callbacks=[bj.Curves(every=0)])
    assert not (tmp_path / "slow/curves.csv").exists()
    monkeypatch.setattr(writing, "column_figures", lambda *args: ())
    bj.write_report([fitted[0], tmp_path], tmp_path / "report")
    rows = csv.DictReader((tmp_path / "report/tables.csv").read_text("utf-8").splitlines())
    assert [(row["method"], row["n"], row["stored_examples"]) for row in rows] == [
        ("er (whole)", "2", "20"),
        ("er (slow)", "1", "20"),
    ]


@pytest.mark.integration
def test_train_adds_seeds_and_values_in_order_and_is_reported(tmp_path):
    stream = bj.split_stream(toys.blobs().with_validation(0.2), 2)
    problem, workdir = RECIPE.problem(stream), tmp_path / "plain"

    def run(seeds, rates):
        def learner(rate):
            return bj.finetune(problem, optax.sgd(rate))

        return bj.train(learner, stream, seeds=seeds, grid={"rate": rates}, workdir=workdir)

    first, second = run([1], [0.3, 1e-5]), run([0, 1], [1e-5, 0.3])
    np.testing.assert_array_equal(second.scores[[3, 1]], first.scores)
    assert second.settings[3] == {"rate": 0.3}
    tables = bj.write_report(workdir, tmp_path / "report")
    assert "| plain | Class-IL | rate | 0.3 " in " ".join(tables.split())
    assert (tmp_path / "report/figures/training.png").exists()
    copy = pickle.loads(pickle.dumps(second))
    np.testing.assert_array_equal(copy.scores, second.scores)
    with pytest.raises(bj.UserError, match="holds no method"):
        copy.trained(0)


def test_the_hash_sees_weights_inside_a_jit_and_not_the_type_of_a_count():
    def digest(scale, batch_size):
        shift = jax.jit(lambda key, x: x + np.full((1, 12), scale, np.uint8))
        learner = REPLAY(dataclasses.replace(RECIPE, augment=shift).problem(STREAM), optax.sgd(0.1))
        job = job_of(learner, STREAM, 1, batch_size)
        return description._program_hash(job)

    assert digest(1, 16) == digest(1, np.int64(16)) != digest(2, 16)


@pytest.mark.integration
def test_a_users_function_is_not_reported_as_its_built_in_namesake(tmp_path):
    def ewc(problem, optimizer):
        return bj.finetune(problem, optimizer)

    task = ([0.0, 1.0], [0, 1]) * 2
    bj.Recipe(bj.MLP(2, depth=0), method=ewc).fit([task], workdir=tmp_path / "run")
    tables = bj.write_report(tmp_path / "run", tmp_path / "report")
    assert "| ewc " in tables and "EWC" not in tables
