import dataclasses

import chex
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from hypothesis import strategies as st
from jobs import job_of

import bcl_jax as bj
from bcl_jax.store.checkpoints import CheckpointFolder
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.training import memory as footprint
from bcl_jax.training.run_batch import RunBatch

STREAM = bj.permuted_stream(toys.blobs(), 2)
PROBLEM = toys.problem_for(STREAM)


def replay(rate):
    return bj.er(PROBLEM, optax.sgd(rate), memory_size=30)


@pytest.mark.integration
def test_a_grid_in_chunks_of_three_equals_the_solo_runs():
    reports = []
    grid = {"rate": [1e30, 0.1]}
    swept = bj.train(
        replay,
        STREAM,
        seeds=range(4),
        grid=grid,
        runs_at_once=3,
        callbacks=toys.hearing(reports.append),
    )
    solo = bj.train(replay(0.1), STREAM, seeds=[3])
    assert (swept.seeds[7], swept.settings[7], swept.updates) == (3, {"rate": 0.1}, solo.updates)
    chex.assert_trees_all_close(swept.state_of(7), solo.state_of(0), atol=1e-5, rtol=0)
    assert np.isnan(swept.scores[:, -1, 0]).tolist() == [True] * 4 + [False] * 4
    assert {(r.runs_done, len(r.info["loss"]), r.runs) for r in reports} == {
        (0, 3, 8),
        (3, 3, 8),
        (6, 2, 8),
    }


@pytest.mark.parametrize(
    ("learner", "grid", "message"),
    [
        (replay, {"rate": []}, "at least one number"),
        (replay, {"rate": 0.1}, "at least one number"),
        (replay, {"rate": ["0.1"]}, "at least one number"),
        (replay(0.1), {"rate": [0.1]}, "a function of rate"),
        (lambda s: bj.l2(PROBLEM, optax.sgd(0.1), strength=s), {"s": [1, -1]}, "strength must"),
    ],
)
def test_a_bad_grid_is_refused(learner, grid, message):
    with pytest.raises(bj.UserError, match=message):
        bj.train(learner, STREAM, grid=grid)


@hypothesis.given(st.integers(1, 200), st.integers(1, 50), st.integers(1, 8))
def test_batches_cover_the_runs_in_the_fewest_parts_that_fit(runs, capacity, devices):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "device_count", lambda: devices)
        parts = footprint.cut(runs, capacity)
    assert [run for part in parts for run in part] == list(range(runs))
    assert (max(map(len, parts)) <= capacity, len(parts)) == (True, -(-runs // capacity))


@pytest.mark.parametrize(
    ("cores", "width", "in_turn"), [(2, 600, True), (2, 60, False), (64, 600, False)]
)
@pytest.mark.integration
def test_large_networks_take_turns_on_few_cores(monkeypatch, cores, width, in_turn):
    monkeypatch.setattr(footprint.os, "cpu_count", lambda: cores)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    learner = bj.finetune(toys.problem_for(STREAM, width=width, depth=2), optax.sgd(0.1))
    job = job_of(learner, STREAM, 1, 8)
    assert (len(footprint.plan_batches(job, 2 * jax.device_count())) == 2) == in_turn
    assert footprint.plan_batches(dataclasses.replace(job, runs_at_once=1000), 5) == [range(5)]


def test_validation_rows_are_stratified_and_never_trained_on_or_stored():
    dataset = bj.Dataset(*[(np.arange(100), np.repeat([0, 1], [70, 30]))] * 2).with_validation(0.1)
    kept, held = set(dataset.train.x[:, 0]), set(dataset.validation.x[:, 0])
    assert (len(kept), kept | held) == (90, set(range(100)))
    assert np.bincount(dataset.validation.y).tolist() == [7, 3]
    stream = bj.split_stream(dataset, 2)
    learner = bj.naive_rehearsal(toys.problem_for(stream), optax.sgd(0.1), memory_size=200)
    outcome = bj.train(learner, stream)
    assert set(outcome.state.memory.examples.x[0, :90, 0]) == kept
    logits = learner.problem.predict(
        learner.weights(outcome.state_of(0)), learner.problem.inputs(dataset.validation.x)
    )
    right, y = logits.argmax(1) == dataset.validation.y, dataset.validation.y
    np.testing.assert_allclose(
        outcome.validation_scores, [[right[y == 0].mean(), right[y == 1].mean()]]
    )


def test_validation_examples_get_their_tasks_permutation():
    split = bj.Split(np.tile(np.arange(16, dtype=np.uint8), (4, 1)), np.array([0, 0, 1, 1]))
    stream = bj.permuted_stream(bj.Dataset(split, split).with_validation(0.5), 3)
    train, validation = (
        [task.take(jnp.arange(1)).x[0].tolist() for task in tasks]
        for tasks in (stream.train_tasks(5), stream.validation_tasks(5))
    )
    assert (train, len(set(map(tuple, train)))) == (validation, 3)


def test_keys_empty_arrays_and_half_floats_survive_a_checkpoint(tmp_path):
    def job_with(extras):
        def init(key):
            return PROBLEM.init(key), extras(key)

        learner = bj.Learner(PROBLEM, init, lambda s, *_: (s, {"loss": 0.0}), lambda s: s[0])
        return job_of(learner, STREAM, 1, 8)

    job = job_with(lambda key: (key, jnp.zeros((0, 3)), jax.random.normal(key, (2,), "bfloat16")))
    batch, series = RunBatch(job, [RunSpec(0, {})]), CheckpointFolder.of(tmp_path, [RunSpec(0, {})])
    series.save(batch.snapshot()())
    other = RunBatch(job, [RunSpec(1, {})], series.load())
    np.testing.assert_equal(other.snapshot()().leaves, batch.snapshot()().leaves)
    assert other.state()[1][0] == batch.state()[1][0]
    with pytest.raises(bj.UserError, match=r"state\[1\]\[1\] is float32\[0, 3\] there and absent"):
        RunBatch(job_with(lambda key: (key,)), [RunSpec(0, {})], series.load())
