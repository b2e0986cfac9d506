"""Renaming and dropping a class."""

import functools

import chex
import jax
import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax.methods.table import METHODS

DATA, NAMES = toys.blobs(), np.array(["ant", "bee", "cat", "dog", "eel", "fox"])
X, Y = DATA.train.x, NAMES[DATA.train.y]
NCM = bj.Recipe(method=bj.ncm, normalize=False)


def task(*names):
    return X[np.isin(Y, names)], Y[np.isin(Y, names)]


TASKS = [task("ant", "bee"), task("cat"), task("dog", "eel")]


@pytest.fixture(scope="module")
def trained():
    return NCM.fit(TASKS)


def test_a_renamed_class_keeps_what_it_learned_and_goes_on(trained, tmp_path):
    trained.rename("ant", "zebra").save(tmp_path / "a")
    renamed = bj.load(tmp_path / "a")
    assert renamed.labels() == ("zebra", "bee", "cat", "dog", "eel")
    assert trained.labels()[0] == "ant"
    np.testing.assert_array_equal(renamed.probabilities(X), trained.probabilities(X))
    later = renamed.learn([(task("ant")[0], ["zebra"] * 40), (task("fox")[0], ["ant"] * 40)])
    assert later.state.moments.counts[:6].tolist() == [80, 40, 40, 40, 40, 40]
    assert later.evaluate(task("fox")[0], ["ant"] * 40).accuracy == 1


def test_ncm_without_a_class_is_ncm_that_never_had_it(trained, tmp_path):
    trained.drop("dog").save(tmp_path / "a")
    dropped, never = bj.load(tmp_path / "a"), NCM.fit([*TASKS[:2], task("eel")])
    assert dropped.labels() == never.labels()
    np.testing.assert_allclose(dropped.outputs(X)[:, [0, 1, 2, 4]], never.outputs(X), atol=1e-6)
    assert dropped.output_labels()[3] is None
    again = dropped.learn([(task("fox")[0], ["dog"] * 40)])
    assert again.labels() == ("ant", "bee", "cat", "eel", "dog")
    assert b"dog" not in (tmp_path / "a").read_bytes()
    np.testing.assert_allclose(again.state.moments.means[5], task("fox")[0].mean(0) / 255, 1e-5)


def test_a_new_class_on_a_dropped_output_does_not_bring_the_old_one_back():
    recipe = bj.Recipe(method=bj.ncm, scenario="domain")
    for reserve in [], [2]:
        first = recipe.fit([task("ant", "bee", "cat")], reserve=reserve)
        later = first.drop("ant").learn([task("dog", "eel") * 2])
        assert (later.labels(0), later.labels(1)) == (("bee", "cat"), ("dog", "eel"))
        assert later.scores[1, 1] == 1


def test_a_class_in_reserved_outputs_is_dropped():
    later = NCM.fit(TASKS[:1], reserve=[3]).learn(TASKS[2:]).drop("dog")
    assert later.learner.problem.scenario.live.tolist() == [True, True, False, True, True]


def test_numbers_in_a_later_file_are_still_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,label\n" + "1,0,1\n0,1,2\n1,1,3\n" * 3)
    later = NCM.fit([tmp_path / "a.csv"]).drop(2).learn([tmp_path / "a.csv"])
    assert later.predict([[1, 0], [0, 1]]).tolist() == [1, 2]


def test_a_class_can_take_the_label_of_a_dropped_one(trained):
    mended = trained.drop("ant").rename("bee", "ant")
    assert mended.labels() == ("ant", "cat", "dog", "eel")
    assert set(mended.predict(task("bee")[0])) == {"ant"}


@pytest.mark.parametrize("method", [bj.slda, functools.partial(bj.ranpac, width=24, ridge=1.0)])
def test_of_a_dropped_class_only_its_scatter_remains(method):
    recipe = bj.Recipe(method=method, normalize=False)
    dropped = recipe.fit(TASKS).drop("eel")
    never, alone = (recipe.fit(own) for own in ([*TASKS[:2], task("dog")], [task("eel")]))
    counts, means, scatter = dropped.state.moments
    np.testing.assert_allclose(means, np.pad(never.state.moments.means, ((0, 1), (0, 0))), 1e-5)
    whole = never.state.moments.scatter + alone.state.moments.scatter
    np.testing.assert_allclose(scatter, 0.8 * whole, atol=1e-4)
    assert counts.tolist() == [40, 40, 40, 40, 0]
    known = task("ant", "bee", "cat", "dog")[0]
    np.testing.assert_array_equal(dropped.predict(known), never.predict(known))


def stored(state):
    """Every input that the state holds anywhere, unused room included."""
    leaves = [leaf for leaf in jax.tree.leaves(state) if leaf.dtype == np.uint8]
    return {bytes(row) for leaf in leaves for row in np.asarray(leaf)}


SMALL = {"memory_size": 50, "width": 24, "held_out": 50, "retrain_steps": 60, "replay_size": 32}
STORING = [name for name, m in METHODS.items() if {"memory_size", "held_out"} & m.settings().keys()]


@pytest.mark.parametrize(
    ("name", "settings"),
    toys.first_tier(("er", {"balanced": True}), *((name, {}) for name in STORING)),
)
def test_a_dropped_class_leaves_no_example_and_learning_goes_on(name, settings):
    small = {key: value for key, value in SMALL.items() if key in METHODS[name].settings()}
    method, optimizer = METHODS[name].bind(small | settings), bj.default_optimizer(0.02)
    trained = bj.Recipe(toys.SmallMLP, method=method, optimizer=optimizer, steps=30).fit(TASKS)
    cats, before = set(map(bytes, task("cat")[0])), toys.host(trained.state)
    dropped = trained.drop("cat")  # It was all of its task.
    chex.assert_trees_all_equal(trained.state, before)
    assert stored(before) & cats
    assert not stored(dropped.state) & cats
    assert stored(dropped.state) >= stored(before) - cats - unused(before)
    later = dropped.learn([task("fox")])
    assert later.labels() == ("ant", "bee", "dog", "eel", "fox")
    assert not stored(later.state) & cats
    assert stored(later.state) & set(map(bytes, task("fox")[0]))
    assert np.isfinite(later.probabilities(X)).all()


def unused(state):
    batches = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, bj.Batch))
    return {bytes(x) for b in batches if isinstance(b, bj.Batch) for x in b.x[b.weight == 0]}


def test_a_dropped_class_does_not_compete_in_later_scores():
    recipe = bj.Recipe(toys.SmallMLP, method=bj.finetune, optimizer=bj.default_optimizer(0.02))
    dropped = recipe.fit([task("ant", "bee")]).drop("ant")
    wrong = task("ant")[0], ["bee"] * 40
    assert dropped.learn([(*task("bee"), *wrong)]).scores[-1, -1] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop("gnu"), "no class 'gnu'"),
        (lambda t: t.drop(["ant"]), "no class"),
        (lambda t: t.drop("ant").drop("ant"), "no class 'ant'"),
        (lambda t: t.drop("cat").predict(X, task=1), "have been dropped"),
        (lambda t: t.rename("ant", "Bee"), "a class 'bee' already"),
        (lambda t: t.rename("ant", None), "a text or a number"),
        (lambda t: NCM.fit([task("ant")]).drop("ant"), "last class"),
        (lambda t: bj.Recipe(method=bj.ncm, scenario="task").fit(TASKS).drop("cat"), "last class"),
        (lambda t: bj.Recipe(method=bj.ncm, scenario="domain").fit(TASKS).drop("cat"), "shares"),
    ],
)
def test_a_bad_correction_is_refused(trained, change, message):
    with pytest.raises(bj.UserError, match=message):
        change(trained)
