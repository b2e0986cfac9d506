"""A run lists the corrections that can change its scores, and no others."""

import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import optax
import pytest
import toys
from flax import nnx

import bcl_jax as bj
from bcl_jax.experiment.build import config_job
from bcl_jax.experiment.config import update
from bcl_jax.report.folders import rules
from bcl_jax.training.corrections import EARLIER_FILE, corrections
from bcl_jax.training.job import make_job

STREAM = bj.split_stream(toys.blobs(), 3)
SGD = optax.sgd(0.1)


def listed(method=bj.finetune, optimizer=SGD, kind="class", stream=STREAM, model=None, **fields):
    problem = dataclasses.replace(toys.problem_for(stream, kind, model), **fields)
    learner = method(problem, optimizer)
    return corrections(make_job(lambda: learner, stream, {}, epochs=1, batch_size=8, steps=None))


@pytest.mark.parametrize(
    ("method", "sizes", "bears"),
    [
        (bj.naive_rehearsal, [6, 200, 200], True),
        (bj.bcl_plus, [200, 6, 200], True),
        (bj.naive_rehearsal, [30, 200, 200], False),
        (bj.naive_rehearsal, [6, 6, 6], False),
        (bj.naive_rehearsal, [200, 200, 6], False),
        (bj.er, [6, 200, 200], False),
    ],
)
def test_memory_shares_need_spare_places_that_are_replayed(method, sizes, bears):
    found = listed(functools.partial(method, memory_size=60), stream=toys.tagged(sizes))
    assert found == ["memory_shares"] * bears


def test_the_last_share_counts_for_a_method_that_trains_after_the_task():
    def own(problem, optimizer):
        def refit(state, task, key):
            return state._replace(train=jax.tree.map(lambda leaf: 2 * leaf, state.train))

        learner = bj.naive_rehearsal(problem, optimizer, memory_size=60)
        return learner._replace(before_evaluation=refit)

    assert listed(own, stream=toys.tagged([200, 200, 6])) == ["memory_shares"]


@pytest.mark.parametrize(
    ("optimizer", "bears"),
    [
        (optax.adam(0.1), True),
        (optax.sgd(0.1, momentum=0.9), True),
        (optax.chain(optax.add_decayed_weights(0.1), SGD), True),
        (optax.sgd(optax.linear_schedule(0.1, 0, 10)), False),
        (optax.adagrad(0.1), False),
    ],
)
def test_idle_heads_need_heads_and_an_optimiser_that_would_move_them(optimizer, bears):
    assert listed(bj.l2, optimizer, "task") == ["idle_heads"] * bears
    assert listed(bj.l2, optimizer, "domain") == []


@pytest.mark.parametrize(
    ("spec", "settings", "expected"),
    [
        ("itl:bcl", {}, ["idle_heads"]),
        ("itl:gem", {}, []),
        ("itl:adagrad", {}, []),
        ("itl:er", {"optimizer.name": "optax:adam"}, ["head_start", "idle_heads"]),
        ("itl:er,van_de_ven", {"optimizer.name": "optax:adam"}, ["idle_heads"]),
        ("itl:er", {"optimizer.name": "optax:sgd"}, []),
        ("icl:er", {"optimizer.name": "optax:adam"}, []),
        ("icl:er_ace", {}, []),
        ("idl:er_ace", {}, ["asymmetric_loss"]),
    ],
)
def test_a_config_lists_its_corrections(spec, settings, expected):
    config = bj.load_config(f"smnist_{spec},quick")
    update(config, settings)
    assert corrections(config_job(config, (toys.sample(),))) == expected


def test_a_method_built_on_er_ace_lists_its_correction():
    assert listed(functools.partial(bj.l2, base=bj.er_ace), kind="task") == ["asymmetric_loss"]


def sequence(layer):
    return lambda rngs: nnx.Sequential(layer(rngs=rngs), nnx.Linear(12, 6, rngs=rngs))


NORM = functools.partial(nnx.BatchNorm, 12)
FIXED_DROPOUT = functools.partial(nnx.Dropout, deterministic=True)


@pytest.mark.parametrize(
    ("model", "fields", "expected"),
    [
        (sequence(NORM), {}, []),
        (sequence(functools.partial(NORM, use_running_average=True)), {}, ["frozen_layers"]),
        (sequence(NORM), {"trainable": "layers/1"}, ["frozen_layers"]),
        (sequence(NORM), {"compute_dtype": "bfloat16"}, ["batch_norm_precision"]),
        (sequence(functools.partial(FIXED_DROPOUT, 0.5)), {}, ["frozen_layers"]),
        (sequence(functools.partial(FIXED_DROPOUT, 0.0)), {}, []),
        (toys.Normalised(6), {"trainable": "Dense_1"}, ["frozen_layers"]),
        (toys.Normalised(6), {"trainable": "norm", "compute_dtype": "bfloat16"}, []),
        (None, {"trainable": "head"}, []),
    ],
)
def test_a_model_lists_its_corrections(model, fields, expected):
    assert listed(model=model, **fields) == expected


@pytest.mark.parametrize(("memory_size", "expected"), [(12, ["memory_shares"]), (4, [])])
def test_seeds_with_their_own_class_orders_list_the_same(memory_size, expected, tmp_path, caplog):
    y = np.repeat([0, 1, 2], [2, 20, 20])
    np.savez(tmp_path / "data.npz", x_train=y[:, None], y_train=y, x_test=y[:, None], y_test=y)
    config = bj.load_config("smnist_icl:naive_rehearsal")
    stream = {"stream.tasks": 3, "stream.randomize": True, "seeds": 2}
    small = {"model.depth": 0, "method.memory_size": memory_size, "curves.every": 0}
    update(config, {"data.source": str(tmp_path / "data.npz"), "figures": False} | stream | small)
    runs = bj.run_experiment(config, tmp_path / "run")["runs"]
    # The small class comes last for seed 0, where its share is never replayed.
    assert [run["test_sizes"] for run in runs] == [[20, 20, 2], [2, 20, 20]]
    assert [run["corrections"] for run in runs] == [expected] * 2
    assert "earlier version" not in caplog.text


class Stop(bj.Callback):
    def on_task_end(self, event):
        event.stop_training()


def sine(**settings):
    config = bj.load_config("sine:adam")
    small = {"stream.tasks": 3, "train.steps": 2, "model.depth": 0, "data.normalize": False}
    update(config, small | {"figures": False, "curves.every": 0} | settings)
    return config


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """As version 0.1 would leave it: seed 0 has finished, and seed 1 has learned one task."""
    workdir = tmp_path_factory.mktemp("earlier")
    bj.run_experiment(sine(), workdir)
    bj.run_experiment(sine(first_seed=1), workdir, callbacks=[Stop()])
    results = bj.read_results(workdir)
    del results["request"], results["config"]["scoring"], results["config"]["data"]["normalize_by"]
    del results["runs"][0]["corrections"], results["runs"][0]["scoring"]
    (workdir / "results.json").write_text(json.dumps(results))
    return workdir


@pytest.fixture
def earlier(original, tmp_path):
    return shutil.copytree(original, tmp_path / "earlier")


def test_finished_resumed_and_added_runs_are_told_apart_across_further_stops(earlier, caplog):
    bj.run_experiment(sine(seeds=3), earlier, callbacks=[Stop()])
    runs = bj.run_experiment(sine(seeds=3), earlier)["runs"]
    expected = ["none", "partial_idle_heads", "idle_heads"]
    assert [rules(run, "task")["corrections"] for run in runs] == expected
    assert "these corrections: idle_heads, none, partial_idle_heads" in caplog.text


def test_a_run_whose_checkpoints_were_deleted_starts_under_the_new_rule(earlier):
    bj.run_experiment(sine(), earlier)
    shutil.rmtree(earlier / "checkpoints")
    bj.run_experiment(sine(seeds=2), earlier, callbacks=[Stop()])
    assert bj.run_experiment(sine(seeds=2), earlier)["runs"][1]["corrections"] == ["idle_heads"]


def test_a_run_that_lacked_only_its_record_is_uncorrected(earlier):
    bj.common.results.write_results(earlier, bj.read_results(earlier) | {"runs": []})
    assert bj.run_experiment(sine(), earlier)["runs"][0]["corrections"] == []


def test_a_damaged_note_is_refused(earlier):
    (earlier / EARLIER_FILE).write_text("[{")
    with pytest.raises(bj.UserError, match="Restore it, or delete it"):
        bj.run_experiment(sine(), earlier)


def test_a_run_that_this_version_stopped_is_not_partial(tmp_path, caplog):
    bj.run_experiment(sine(), tmp_path, callbacks=[Stop()])
    assert bj.run_experiment(sine(), tmp_path)["runs"][0]["corrections"] == ["idle_heads"]
    assert "earlier version" not in caplog.text
