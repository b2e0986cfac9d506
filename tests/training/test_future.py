"""What is learned of a task, and its score, do not depend on the tasks that are yet to come."""

import dataclasses
import functools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import optax
import pytest
import toys
from jobs import job_of, trained_batch

import bcl_jax as bj
from bcl_jax.methods.table import METHODS
from bcl_jax.store.snapshots import named_leaves

SMALL = {
    "memory_size": 24,
    "updates_per_batch": 1,
    "generator_width": 8,
    "latents": 2,
    "retrain_steps": 4,
    "width": 16,
    "held_out": 8,
}


def task(number, size=24, seed=0, scale=1.0):
    """Two classes, which differ in two features of their own."""
    rng = np.random.default_rng([number, seed])

    def examples(count):
        y = 2 * number + rng.permutation(count) % 2
        return np.uint8(scale * (10 * np.eye(8)[y] + 2 * rng.random((count, 8)))), y

    return *examples(size), *examples(16)


def recipe_of(name, **fields):
    settings = {key: value for key, value in SMALL.items() if key in METHODS[name].settings()}
    method = METHODS[name].bind(settings)
    return bj.Recipe(toys.SmallMLP, method=method, optimizer=optax.adam(0.02), **fields)


class TwoTasks(bj.Callback):
    def on_task_end(self, event):
        if event.task == 1:
            event.stop_training()


@pytest.mark.parametrize(
    "name", toys.first_tier("er", *(n for n in METHODS if n != "er" and not METHODS[n].merged))
)
def test_a_tasks_weights_and_scores_do_not_depend_on_later_examples(name):
    recipe, compiled = recipe_of(name), {}

    def two_tasks(*later):
        stream = bj.task_stream([task(0), task(1), *later])
        problem = recipe.problem(stream)
        learner = functools.partial(recipe.method, problem, recipe.optimizer)
        job = job_of(learner, stream, 2, 8, compiled=compiled)
        batch = trained_batch(job, [0], [TwoTasks()])
        # The programs are shared, with the first moments in them, so those are compared too.
        seen = batch.scores.test[0, :2, :2], batch.scores.initial[0, :2]
        return problem.mean, problem.std, named_leaves(batch.state()), seen

    expected = two_tasks(task(2, 12), task(3, 12))

    @hypothesis.settings(max_examples=4)
    @hypothesis.given(st.integers(1, 1000), st.integers(2, 22), st.floats(0.1, 20))
    def check(seed, size, scale):
        later = task(2, size, seed, scale), task(3, 24 - size, seed, scale)
        np.testing.assert_equal(two_tasks(*later), expected)

    check()
    assert np.isfinite(expected[-1][0]).all()


@pytest.mark.parametrize("name", ["bcl", "ewc"])
@pytest.mark.integration
def test_tasks_score_alike_whether_larger_ones_follow_or_only_their_room(name):
    recipe, tasks = recipe_of(name, batch_size=8), [task(0), task(1), task(2, 60, scale=20)]
    whole, alone = recipe.fit(tasks, callbacks=[TwoTasks()]), recipe.fit(tasks[:2], reserve=[2])
    np.testing.assert_array_equal(whole.scores, alone.scores)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-6), whole.weights, alone.weights
    )


@pytest.mark.parametrize(
    ("scoring", "expected"),
    toys.first_tier(
        ("seen", [[0.5, 0.5, 0.5], [0.0, 0.5, 0.5], [0.0, 0.0, 0.5]]),
        ("all", [[0.0, 0.0, 0.5]] * 3),
    ),
)
def test_a_network_that_prefers_later_outputs_shows_which_compete(scoring, expected, tmp_path):
    tasks = [task(0), task(1), task(2)]
    head = {"kernel": np.zeros((6, 8), np.float32), "bias": np.arange(6, dtype=np.float32)}
    recipe = bj.Recipe(
        bj.MLP(6, depth=0), method=bj.finetune, optimizer=optax.set_to_zero(), scoring=scoring
    )
    initial = bj.Weights({"head": head}, {})
    recipe.fit(tasks, initial=initial, workdir=tmp_path)
    (run,) = bj.read_results(tmp_path)["runs"]
    assert (run["scoring"], run["scores"], run["initial_scores"]) == (
        scoring,
        expected,
        expected[0],
    )
    # Each task has two steps, and its curve shows the same scores at both.
    incremental = np.mean([np.mean(row[: t + 1]) for t, row in enumerate(expected)])
    assert (run["anytime"], run["average_incremental"]) == pytest.approx((incremental,) * 2)

    later = recipe.fit(tasks[:1], reserve=[2, 2], initial=initial).learn(tasks[1:])
    np.testing.assert_array_equal(later.scores[1:, 1:], np.array(expected)[1:, 1:])
    with pytest.raises(bj.UserError, match=f"scoring: '{scoring}' there"):
        other = dataclasses.replace(recipe, scoring="all" if scoring == "seen" else "seen")
        other.fit(tasks, initial=initial, workdir=tmp_path)


@pytest.mark.parametrize(
    ("by", "given_rows", "split_rows"),
    [("first_task", 24, 24), ("all_tasks", 48, 48)],
)
def test_which_tasks_give_the_normalisation(by, given_rows, split_rows):
    tasks = [task(0), task(1, scale=20)]
    joined = [np.concatenate(parts) for parts in zip(*tasks, strict=True)]
    for stream, rows in (tasks, given_rows), (bj.split_stream(joined, 2), split_rows):
        problem = bj.Recipe(normalize_by=by).problem(stream)
        x = joined[0][:rows]
        assert (problem.mean, problem.std) == pytest.approx((x.mean(), x.std()))


def test_a_split_stream_is_scaled_by_its_first_task_alone():
    joined = [np.concatenate(parts) for parts in zip(task(0), task(1, scale=20), strict=True)]
    for x in joined[0], np.float32(joined[0]):
        stream = bj.split_stream(bj.Dataset((x, joined[1])), 2)
        whole, alone = (
            bj.Recipe().problem(tasks) for tasks in (stream, [(x[:24], joined[1][:24])])
        )
        np.testing.assert_equal((whole.mean, whole.std), (alone.mean, alone.std))


def test_given_images_in_unlike_units_get_a_warning(recwarn):
    with pytest.warns(UserWarning, match=r"differs 1\d-fold .*same units"):
        bj.Recipe().problem([task(0), task(1, scale=20)])
    bj.Recipe().problem([task(0), task(1, scale=2)])
    assert not recwarn.list
