"""A saved learner opens with the recipe that its file holds."""

import functools
import json

import chex
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj
from bcl_jax.common.files import pack, unpack
from bcl_jax.experiment.build import make_recipe
from bcl_jax.methods.table import METHODS
from bcl_jax.training.parts import OWN, as_data, from_data

DATA = toys.blobs()
FIRST = bj.split_stream(DATA, 3).first(2)
LATER = [tuple(array[DATA.train.y >= 4] for array in DATA.train)]


def through_json(value):
    return from_data(json.loads(json.dumps(as_data(value))))


def test_a_loaded_learner_predicts_and_learns_as_the_saved_one(tmp_path):
    recipe = bj.Recipe(
        toys.SmallMLP,
        method=functools.partial(bj.bcl_plus, memory_size=40, radius=0.3, gamma="half"),
        optimizer=bj.default_optimizer(0.02),
        steps=7,
        bounds=(0, 255),
    )
    trained = recipe.fit(FIRST, seed=3)
    trained.save(tmp_path / "a")
    loaded = bj.load(tmp_path / "a")
    np.testing.assert_array_equal(*(t.probabilities(DATA.test.x) for t in (loaded, trained)))
    chex.assert_trees_all_equal(loaded.learn(LATER).state, trained.learn(LATER).state)


@pytest.mark.parametrize("name", METHODS)
def test_every_config_is_data(name):
    fields = make_recipe(bj.load_config(f"smnist_icl:{name}"))._as_data()
    assert OWN not in fields.values()
    assert {key: as_data(through_json(from_data(v))) for key, v in fields.items()} == fields


def test_modules_games_and_arrays_come_back():
    for value in bj.ConvNet(3, channels=4), bj.Game(radius=2.0, rule="unit"), (1, "a"):
        assert through_json(value) == value
    assert through_json(bj.Game(beta=np.array([0.5, 1.0]))).beta.tolist() == [0.5, 1.0]
    assert as_data(functools.partial(bj.bcl, game=bj.Game(player=lambda *_: 0))) == OWN


def test_a_run_of_a_grid_saves_its_own_point(tmp_path):
    recipe = bj.Recipe(toys.SmallMLP, method=bj.l2, optimizer=optax.adam, steps=2)
    grid = {"optimizer.learning_rate": [0.01, 0.03], "method.strength": [0.5]}
    recipe.sweep(FIRST, grid=grid).trained(1).save(tmp_path / "a")
    fields = bj.load(tmp_path / "a")._factory.recipe()
    assert fields["optimizer"]["keywords"]["learning_rate"] == 0.03
    assert fields["method"]["keywords"]["strength"] == 0.5


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    recipe = bj.Recipe(toys.Normalised, method=bj.finetune, optimizer=optax.lion(0.01), steps=2)
    trained, path = recipe.fit(FIRST), tmp_path_factory.mktemp("own") / "a"
    trained.save(path)
    return trained, path


def test_own_parts_are_asked_for_by_name(own):
    trained, path = own
    with pytest.raises(bj.UserError, match=r"own model and optimizer.*model=\.\.\., optimizer="):
        bj.load(path)
    with pytest.raises(bj.UserError, match="optimiser"):
        bj.load(path, model=toys.Normalised, optimiser=optax.lion(0.01))
    loaded = bj.load(path, model=toys.Normalised, optimizer=optax.lion(0.01))
    chex.assert_trees_all_equal(loaded.state, trained.state)


def test_a_file_can_name_only_built_in_parts(own, tmp_path):
    fields, mark = unpack(own[1].read_bytes()), tmp_path / "mark"
    about = json.loads(fields["about"])
    about["recipe"]["model"] = {"call": "open", "arguments": [str(mark), "w"], "keywords": {}}
    (tmp_path / "a").write_bytes(pack(fields | {"about": json.dumps(about)}))
    with pytest.raises(bj.UserError, match="Unknown part of a saved learner 'open'"):
        bj.load(tmp_path / "a", optimizer=optax.lion(0.01))
    assert not mark.exists()


def test_a_file_of_an_earlier_release_asks_for_its_recipe(request):
    with pytest.raises(bj.UserError, match=r"Recipe\(\.\.\.\)\.load"):
        bj.load(request.config.rootpath / "tests/f89be74/slda.bcl")
