"""Probabilities mean what they say."""

import functools

import chex
import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax.training.calibration import Confidences, twin_job
from bcl_jax.training.recipe import Group, recipe_job


def overlapping(count, seed):
    """Four normal classes of unit variance, of which at best 74% can be told apart."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(count) % 4
    return (1.7 * np.eye(4)[y] + rng.normal(size=(count, 4))).astype(np.float32), y


(X, Y), TEST = overlapping(4000, 0), overlapping(4000, 1)
TASKS = [(X[Y < 2], Y[Y < 2]), (X[Y >= 2], Y[Y >= 2])]
RANPAC = functools.partial(bj.ranpac, width=32)


def gap(trained):
    """The mean confidence less the accuracy. Sampling alone moves it by about 0.02."""
    return trained.probabilities(TEST[0]).max(axis=1).mean() - trained.evaluate(*TEST).accuracy


@pytest.mark.parametrize("method", toys.first_tier(RANPAC, bj.ncm, bj.slda, bj.icarl, bj.finetune))
def test_confidence_is_the_accuracy(method):
    trained = bj.Recipe(toys.SmallMLP, method=method).fit(TASKS)
    assert abs(gap(trained)) < 0.05
    shares = trained.probabilities(TEST[0])
    np.testing.assert_array_equal(shares.argmax(axis=1), trained.outputs(TEST[0]).argmax(axis=1))
    np.testing.assert_allclose(shares.sum(axis=1), 1)


def test_the_temperature_follows_learn_and_is_saved(tmp_path):
    first = bj.Recipe(method=bj.ncm, normalize=False).fit([(X[:8], Y[:8])])
    state, later = toys.host(first.state), first.learn([(X[8:], Y[8:])])
    assert abs(gap(later)) < 0.05
    assert first._confidences().examples == 3
    assert later._confidences().examples == pytest.approx(3 * (8 / 4000) ** 2 + 799, abs=1e-9)
    chex.assert_trees_all_equal(first.state, state)
    assert later.state.moments.counts.sum() == 4000  # The learner itself holds nothing out.
    later.save(tmp_path / "a")
    assert gap(bj.load(tmp_path / "a")) == gap(later)


def test_twins_wait_for_two_calls_and_it_changes_nothing_when_they_train():
    def confidences(eager):
        x, y = X[:200].copy(), Y[:200].copy()
        chain = [bj.Recipe(method=bj.ncm, normalize=False).fit([(x, y)])]
        for start in (200, 400):
            if eager:
                chain[-1].probabilities(x)
            x[:], y[:] = X[start : start + 200], Y[start : start + 200]  # The user's one buffer.
            chain.append(chain[-1].learn([(x, y)]))
        assert [own._confidences.waiting for own in chain] == [False, not eager, True]
        x[:] = 0 if not eager else x
        return chain[-1]._confidences()

    chex.assert_trees_all_equal(confidences(eager=False), confidences(eager=True))


@pytest.mark.parametrize(
    "fit",
    [bj.Recipe.fit, lambda recipe, tasks: recipe.sweep(tasks).trained(0)],
    ids=["fit", "sweep"],
)
def test_a_mapped_file_may_be_overwritten_once_its_learner_is_handed_out(tmp_path, fit):
    def temperature(overwrite):
        x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (1000, 4))
        x[:] = X[:1000]
        trained = fit(bj.Recipe(method=bj.ncm, normalize=False), [(x, Y[:1000])])
        if not overwrite:
            trained.probabilities(X[:1])
        x[:] = X[1000:2000]
        trained = trained.learn([(x, Y[1000:2000])])
        x[:] = 0 if overwrite else x
        return trained._confidences().temperature

    assert temperature(overwrite=True) == temperature(overwrite=False)


def test_a_mapped_file_may_be_overwritten_once_its_run_is_loaded(tmp_path):
    (tmp_path / "data").mkdir()
    x = np.lib.format.open_memmap(tmp_path / "data/x_train.npy", "w+", np.float32, (1000, 4))
    x[:] = X[:1000]
    for name, array in {"y_train": Y[:1000], "x_test": X[-100:], "y_test": Y[-100:]}.items():
        np.save(tmp_path / "data" / name, array)
    config = bj.load_config("classes:ncm")
    config.data.source, config.stream.tasks, config.figures = str(tmp_path / "data"), 2, False
    bj.run_experiment(config, tmp_path / "run")
    expected = bj.load_run(tmp_path / "run").probabilities(X[:5])
    trained = bj.load_run(tmp_path / "run")
    x[:] = X[1000:2000]
    np.testing.assert_array_equal(trained.probabilities(X[:5]), expected)


def test_a_sweep_hands_the_same_run_out_again_without_another_twin():
    outcome = bj.Recipe(method=bj.ncm).sweep([(X, Y)])
    assert outcome.trained(0) is outcome.trained(0)


def test_test_examples_do_not_move_the_temperature():
    recipe, tests = bj.Recipe(method=bj.ncm), (TEST, (TEST[0], 3 - TEST[1]))
    shares = [recipe.fit([(X, Y, *test)]).probabilities(X[:5]) for test in tests]
    np.testing.assert_array_equal(*shares)


def test_validation_examples_need_no_twin():
    data = bj.Dataset((X, Y)).with_validation(0.25)
    trained = bj.Recipe(method=bj.ncm).fit(bj.split_stream(data, 2))
    sums = trained._confidences()
    assert (sums.examples, sums.hits) == (1000, 1000 * trained.evaluate(*data.validation).accuracy)


def test_a_twin_sees_no_held_out_example_and_a_long_one_is_shortened():
    recipe, stream = bj.Recipe(toys.SmallMLP, epochs=1000), bj.task_stream(TASKS)
    job = recipe_job(recipe, recipe.problem(stream), stream, Group(), None, check=False)
    twin, held = twin_job(job, 2)
    for kept, out in zip(twin.stream._splits["training"].tasks, held.tasks, strict=True):
        assert (len(set(kept.rows)), len(set(out.rows) - set(kept.rows))) == (1600, 400)
    assert twin.counts.task_steps == (2000, 2000)


def test_the_twin_of_a_network_compiles_only_its_logits():
    trained = bj.Recipe(toys.SmallMLP, method=bj.er, steps=3).fit(TASKS)
    trained.predict(TEST[0][:500])
    with toys.compilations(clear=False) as compiled:
        trained.probabilities(TEST[0][:500])
    assert not compiled


def test_permuted_tasks_are_held_out_as_the_run_sees_them():
    stream = bj.permuted_stream(toys.blobs(), 2, permute_first=True)
    trained = bj.Recipe(method=bj.ncm, scenario="task").fit(stream, seed=1)
    assert trained._confidences()[:2] == (96, 96)


def test_the_temperature_of_a_written_out_case():
    # By Laplace's rule 8 of 10 are 3/4, which a logit that leads by 2 gives at 2/T = log 3.
    sums = Confidences().add(np.array([[2.0, 0.0]] * 10), np.arange(10) < 8)
    assert sums.temperature == pytest.approx(2 / np.log(3), rel=0.01)
    assert Confidences().add(np.ones((5, 1)), np.ones(5, bool)).temperature == 1
