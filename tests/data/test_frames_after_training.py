"""A learner reads data frames by the column names that it was trained on."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import optax
import pandas as pd
import pytest
import toys

import bcl_jax as bj

WORDS = np.array(["ant", "bee", "cat", "dog"])
BLOBS = toys.blobs(classes=4, features=8)
X, Y = pd.DataFrame(BLOBS.train.x, columns=list("abcdefgh")), BLOBS.train.y
HOT = pd.get_dummies(WORDS[Y])
REHEARSAL = functools.partial(bj.naive_rehearsal, memory_size=30)
RECIPE = bj.Recipe(toys.SmallMLP, method=REHEARSAL, optimizer=optax.adam(0.05), epochs=20)
EARLY, LATE = (X[Y < 2], HOT[Y < 2]), (X[Y >= 2], HOT[Y >= 2])


def backwards(frame):
    return frame.iloc[:, ::-1]


def alone(task):
    """With dummies made of this task's labels only, so that its columns count from 0."""
    return task[0], pd.get_dummies(task[1].idxmax(axis=1))


@pytest.fixture(scope="module")
def first():
    return RECIPE.fit([EARLY * 2], reserve=[2])


@pytest.fixture(scope="module", params=["fit", "learn", "load", "load and learn", "load_run"])
def trained(request, first, tmp_path_factory):
    """A learner of all four classes, by each way that there is to one."""
    folder, later = tmp_path_factory.mktemp("frames"), tuple(map(backwards, LATE)) * 2
    if request.param == "fit":
        return RECIPE.fit([EARLY * 2, later])
    if request.param == "learn":
        return first.learn([later])
    if request.param == "load":
        first.learn([later]).save(folder / "a")
        return RECIPE.load(folder / "a")
    if request.param == "load and learn":
        first.save(folder / "a")
        return RECIPE.load(folder / "a").learn([later])
    bj.run_experiment(config_of("SHUFFLED"), folder)
    return bj.load_run(folder)


SHUFFLED = X, HOT, backwards(X), backwards(HOT)
SEPARATE = [alone(EARLY) * 2, alone(LATE) * 2]


def config_of(data):
    settings = {
        "data.source": f"{__file__}:{data}",
        "stream.tasks": 2,
        "model.width": 16,
        "model.depth": 1,
        "train.epochs": 20,
        "optimizer.learning_rate": 0.05,
        "curves.every": 0,
        "figures": False,
    }
    return bj.make_config("naive_rehearsal", settings)


@pytest.mark.integration
def test_inputs_are_aligned(trained):
    assert trained.scores[-1, -1] == 1
    for x in (X, backwards(X), X.to_numpy()):
        np.testing.assert_array_equal(trained.predict(x), WORDS[Y])
        np.testing.assert_array_equal(trained.probabilities(x), trained.probabilities(X))
    with pytest.raises(bj.UserError, match="they lack 'a' and have 'z'"):
        trained.predict(X.rename(columns={"a": "z"}))


def test_labels_are_aligned(trained):
    x, y = backwards(X)[Y != 1], Y[Y != 1]
    for labels in (backwards(pd.get_dummies(WORDS[y])), WORDS[y]):
        assert trained.evaluate(x, labels).confusion.tolist() == np.diag([40, 0, 40, 40]).tolist()
    assert trained.evaluate(*alone(LATE), task=1).accuracy == 1
    with pytest.raises(bj.UserError, match=r"Label 0 is in the labels.* as one type"):
        trained.evaluate(x, pd.get_dummies(y).to_numpy())
    with pytest.raises(bj.UserError, match="Label 'eel' is in the labels"):
        trained.evaluate(X[:2], pd.get_dummies(["ant", "eel"]))


def test_dummies_are_read_by_a_learner_of_plain_labels():
    trained = RECIPE.fit(bj.split_stream((X, WORDS[Y]) * 2, 2))
    found = trained.evaluate(X[Y > 1], backwards(pd.get_dummies(WORDS[Y[Y > 1]])))
    assert (found.accuracy, found.labels) == (1, tuple(WORDS))


def test_a_later_task_with_other_features_is_refused(first):
    with pytest.raises(bj.UserError, match="they lack 'a' and have 'z'"):
        first.learn([(LATE[0].rename(columns={"a": "z"}), LATE[1]) * 2])


def test_each_task_may_have_its_own_dummies(first):
    for trained in RECIPE.fit(SEPARATE), first.learn(SEPARATE[1:]):
        np.testing.assert_array_equal(trained.predict(X), WORDS[Y])


@pytest.mark.parametrize("scenario", ["task", "domain"])
@pytest.mark.integration
def test_each_task_is_evaluated_by_its_own_dummies_outside_the_class_scenario(scenario):
    trained = dataclasses.replace(RECIPE, scenario=scenario).fit(SEPARATE)
    for task, (x, y, *_) in enumerate(SEPARATE):
        assert trained.evaluate(x, backwards(y), task).accuracy == 1


def test_a_class_may_be_a_column_in_one_task_and_a_label_in_another():
    plain = X[Y % 3 > 0], WORDS[Y[Y % 3 > 0]]
    assert RECIPE.problem([EARLY * 2, plain * 2]).scenario.outputs == 3


def test_a_saved_learner_whose_classes_are_column_numbers_keeps_them():
    recipe = bj.Recipe(toys.SmallMLP, method=bj.ncm)  # Its fit([EARLY * 2]) at f89be74 is saved.
    early = recipe.load(Path(__file__).with_name("numbered_columns.bcl"))
    np.testing.assert_array_equal(early.predict(backwards(EARLY[0])), Y[Y < 2])
    trained = early.learn([tuple(map(backwards, LATE))])
    np.testing.assert_array_equal(trained.predict(X), Y)
    for labels in backwards(HOT), WORDS[Y], Y, np.eye(4)[Y]:
        assert trained.evaluate(X, labels).accuracy == 1
    assert trained.evaluate(*alone(LATE), task=1).accuracy == 1
