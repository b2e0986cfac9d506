"""A trained learner takes further classes and tasks, for which nothing was reserved."""

import dataclasses
import functools
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import toys
from flax import nnx

import bcl_jax as bj

DATA, NAMES = toys.blobs(classes=20, features=40), np.array(list("abcdefghijklmnopqrst"))
RECIPE = bj.Recipe(
    functools.partial(bj.MLP, width=32, depth=1),
    method=functools.partial(bj.er, memory_size=200),
    optimizer=optax.adam(0.02),
    epochs=20,
    batch_size=32,
)


def pair(*classes, split=DATA.train, count=None):
    own = np.flatnonzero(np.isin(split.y, classes))[:count]
    return split.x[own], NAMES[split.y[own]]


held_out = functools.partial(pair, split=DATA.test)


def task(*classes):
    return *pair(*classes), *held_out(*classes)


@pytest.fixture(scope="module")
def grown():
    return RECIPE.fit([task(0, 1)]).learn([pair(2, 3)])


def test_new_and_known_labels_compile_nothing_after_the_first_call(grown):
    grown.predict(held_out(0, 1, 2, 3, 4, 5, 6)[0])
    with toys.compilations(clear=False) as compiled:
        later = grown.learn([pair(0, 4, 5, count=100)]).learn([pair(1)]).learn([pair(6, 2)])
        assert later.evaluate(*held_out(*range(7))).accuracy == 1
    assert not compiled
    assert (later.labels(), grown.labels()) == (tuple("abcdefg"), tuple("abcd"))


@pytest.mark.integration
def test_it_grows_again_once_its_room_is_used(grown):
    later = grown.learn([pair(*range(4, 20))])
    assert later.labels() == tuple(NAMES)
    assert later.evaluate(*held_out(*range(20))).accuracy == 1


def test_a_loaded_learner_goes_on_as_the_saved_one_does(grown, tmp_path):
    grown.save(tmp_path / "a")
    ours, theirs = (own.learn([pair(3, 4)]) for own in (grown, RECIPE.load(tmp_path / "a")))
    np.testing.assert_array_equal(ours.outputs(DATA.test.x), theirs.outputs(DATA.test.x))


def test_earlier_tests_fill_in_the_score_matrix(grown):
    np.testing.assert_array_equal(grown.scores, [[1, np.nan], [np.nan, np.nan]])
    x, y = held_out(0, 1)
    wrong = np.where(np.arange(20) < 5, "c", y)
    later = grown.learn([task(4, 5)], earlier_tests=[(x, wrong), held_out(2, 3)])
    np.testing.assert_array_equal(later.scores[1:], [[0.75, 1, np.nan], [0.75, 1, 1]])
    with pytest.raises(bj.UserError, match="for each of the 2 tasks"):
        grown.learn([task(4, 5)], earlier_tests=[(x, y)])


class Own(nnx.Module):
    def __init__(self, outputs, rngs):
        self.body, self.head = nnx.Linear(40, 32, rngs=rngs), nnx.Linear(32, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.body(x)))


@pytest.mark.integration
def test_a_users_class_grows_and_its_frozen_weights_stay():
    first = dataclasses.replace(RECIPE, model=Own, trainable="head").fit([task(0, 1)])
    later = first.learn([pair(2)])
    assert later.evaluate(*held_out(0, 1, 2)).accuracy == 1
    jax.tree.map(np.testing.assert_array_equal, *(t.weights.params["body"] for t in (first, later)))


@pytest.mark.parametrize("scenario", ["task", "domain"])
@pytest.mark.integration
def test_the_other_scenarios_grow_too(scenario):
    first = dataclasses.replace(RECIPE, scenario=scenario).fit([task(0, 1)])
    later = first.learn([task(1, 2, 3)], earlier_tests=[held_out(0, 1)])
    assert later.scores[-1].tolist() == [1, 1]


class Entangled(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs)(nn.Dense(4 * self.outputs)(x))


@pytest.mark.parametrize(
    ("model", "message"),
    [(bj.MLP(2, depth=0), "Give the Recipe its class"), (Entangled, "those that it has change")],
)
@pytest.mark.integration
def test_a_model_that_cannot_grow_says_why(model, message):
    first = dataclasses.replace(RECIPE, model=model, epochs=1).fit([task(0, 1)])
    with pytest.raises(bj.UserError, match=message):
        first.learn([pair(2)])


def test_a_grown_learner_of_format_2_opens_whole():
    recipe = bj.Recipe(functools.partial(bj.MLP, width=8, depth=1), method=bj.er)
    trained = recipe.load(Path(toys.__file__).with_name("format_2") / "grown.bcl")
    assert trained.predict([-1.0, 0.0, 1.0]).tolist() == ["low", "middle", "high"]
    assert trained.output_labels()[:4] == ("low", "middle", "high", None)
    assert (trained.scores.shape, trained.state.memory.size) == ((2, 2), 16)
