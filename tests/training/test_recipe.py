import dataclasses
import functools
import subprocess
import sys
from pathlib import Path

import chex
import numpy as np
import optax
import pandas as pd
import pytest
import toys

import bcl_jax as bj
from bcl_jax.common.files import pack
from bcl_jax.store import learner_file

REHEARSAL = functools.partial(bj.naive_rehearsal, memory_size=30)
RECIPE = bj.Recipe(toys.SmallMLP, method=REHEARSAL, optimizer=optax.adam(0.05), epochs=20)
SAVED = Path(toys.__file__).with_name("format_1") / "learner.bcl"


def tasks(labels):
    """Three unequal tasks of two classes, all smaller than a batch."""
    (x, y), (test_x, test_y), labels = toys.blobs().train, toys.blobs().test, np.array(labels)
    for task, size in enumerate([80, 9, 40]):
        own, test = np.flatnonzero(y // 2 == task)[:size], test_y // 2 == task
        yield x[own], labels[y[own]], test_x[test], labels[test_y[test]]


@pytest.mark.parametrize("labels", [[-1, 3, 7, 42, 43, 99], list("abcdef")])
def test_predictions_are_in_the_users_labels(labels):
    trained, (x, y) = RECIPE.fit(tasks(labels)), toys.blobs().test
    assert trained.predict(x).tolist() == [labels[index] for index in y]
    assert (trained.outputs(x).shape, trained.scores[-1].tolist()) == ((60, 6), [1, 1, 1])
    assert set(trained.predict(x, task=1)) == set(labels[2:4])
    with pytest.raises(bj.UserError, match="same type and scale"):
        trained.predict(x / 255)


@pytest.mark.integration
def test_a_task_taught_in_a_new_process_equals_one_that_was_there_all_along(tmp_path):
    *known, later = tasks(range(6))
    first = RECIPE.fit(known, reserve=[2], seed=3)
    assert set(first.predict(later[0])) <= {0, 1, 2, 3}
    first.save(tmp_path / "a")
    program = f"""
import runpy
names = runpy.run_path({__file__!r})
names["RECIPE"].load("a").learn(list(names["tasks"](range(6)))[2:]).save("b")
"""
    path = f"import sys; sys.path.append({str(Path(toys.__file__).parent)!r})"
    subprocess.run([sys.executable, "-c", path + program], cwd=tmp_path, check=True)
    taught = RECIPE.load(tmp_path / "b")
    whole = bj.train(first.learner, bj.task_stream([*known, later]), seeds=[3], epochs=20)
    np.testing.assert_equal(toys.host(taught.state.memory), toys.host(whole.state_of(0).memory))
    ours, theirs = (s.train.weights.params["head"]["kernel"] for s in (taught.state, whole.state))
    np.testing.assert_allclose(ours, theirs[0], atol=1e-3)
    np.testing.assert_array_equal(taught.scores[2], [np.nan, np.nan, 1])


@pytest.mark.integration
def test_a_regression_can_follow_classes_that_were_learned_without_it():
    first, x = next(tasks(range(6))), toys.blobs().train.x
    values = bj.Dataset(*[(x, x[:, 0] / 250)] * 2, regression=True)
    recipe = dataclasses.replace(RECIPE, scenario="task", optimizer=optax.adam(0.02), epochs=60)
    trained = recipe.fit([first], reserve=[bj.Head(1, regression=True)]).learn([values])
    assert trained.metrics == ("accuracy", "mse")
    assert trained.scores[1, 1] < 0.1 * values.test.y.var()
    assert (trained.predict(first[2], task=0) == first[3]).all()
    with pytest.raises(bj.UserError, match="task=0 to 1"):
        trained.predict(x)


def test_uint8_is_refused_after_floats_and_normalisation_can_be_left_out():
    x, y, test_x, test_y = next(tasks(range(6)))
    recipe = dataclasses.replace(RECIPE, normalize=False)
    trained = recipe.fit([(x / 255, y, test_x / 255, test_y)], reserve=[2])
    assert (trained.learner.problem.mean, trained.learner.problem.std) == (0, 1)
    with pytest.raises(bj.UserError, match="same type and scale"):
        trained.predict(test_x)
    with pytest.raises(bj.UserError, match="same type and scale"):
        trained.learn([(x, y + 2, test_x, test_y + 2)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": lambda hidden=2, classes=2: bj.MLP(classes, hidden)}, "needs none"),
        ({"model": lambda inputs, outputs, rngs: None}, "needs inputs, outputs"),
        ({"optimizer": optax.adam}, r"like optax\.adam\(0\.001\)"),
        ({"optimizer": optax.polyak_sgd()}, "not the loss"),
        ({"optimizer": optax.lookahead(optax.sgd(0.1), 5, 0.5)}, "optax.lookahead needs"),
        ({"optimizer": optax.contrib.sophia(0.1)}, "optimiser failed: obj_fn"),
        ({"optimizer": optax.masked(optax.adam(0.1), {"other": True})}, "optimiser failed"),
    ],
)
def test_a_recipe_that_would_go_wrong_says_why(changes, message):
    with pytest.raises(bj.UserError, match=message):
        dataclasses.replace(RECIPE, **changes).fit([next(tasks(range(6)))])


def test_a_learner_of_format_1_opens_whole():
    model = functools.partial(bj.MLP, width=8, depth=1)
    recipe = bj.Recipe(model, scenario="task", method=functools.partial(bj.er, memory_size=8))
    trained = recipe.load(SAVED)
    assert trained.predict([-1, 1], task=0).tolist() == ["down", "up"]
    frames = pd.DataFrame({"any name": [-1, 1]}), pd.get_dummies(["down", "up"])[["up", "down"]]
    assert trained.evaluate(*frames, task=0).accuracy == 1
    np.testing.assert_allclose(trained.predict([-1, 1], task=1), [0, 2], atol=0.1)
    assert (trained.scores.shape, trained.state.memory.size) == ((2, 2), 8)
    assert trained.learn([([-1, 1], [5, 6]) * 2]).metrics == ("accuracy", "mse", "accuracy")


@pytest.mark.parametrize(
    ("content", "scenario", "message"),
    [
        (SAVED.read_bytes(), "task", "does not fit the method: state"),
        (SAVED.read_bytes(), "class", "scenario='task'"),
        (SAVED.read_bytes()[:-1], "task", "is damaged"),
        (b"", "task", "is damaged"),
        (pack({"format": learner_file.FORMAT + 1}), "task", "needs a newer bcl_jax"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_loaded_says_why(tmp_path, content, scenario, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(bj.UserError, match=message):
        dataclasses.replace(RECIPE, scenario=scenario).load(tmp_path / "a")


def test_an_evaluation_worked_by_hand():
    """The outputs are the inputs themselves, and the third head is only reserved."""
    identity = {"head": {"kernel": np.eye(6, dtype="f"), "bias": np.zeros(6, "f")}}
    pets, numbers = (np.eye(6)[:2], ["cat", "dog"]) * 2, (np.eye(6)[2:4], [7, 8]) * 2
    recipe = bj.Recipe(
        bj.MLP(6, depth=0), method=bj.finetune, optimizer=optax.sgd(0), normalize=False
    )
    trained = recipe.fit([pets, numbers], reserve=[2], initial=bj.Weights(identity, {}))
    assert trained.output_labels() == ("cat", "dog", 7, 8, None, None)
    assert (trained.labels(), trained.labels(task=1)) == (("cat", "dog", 7, 8), (7, 8))
    x = np.log([[4, 2, 1, 1, 9, 9], [1, 1, 5, 1, 9, 9], [1, 5, 1, 1, 9, 9], [1, 1, 3, 3.1, 9, 9]])
    np.testing.assert_allclose(trained.probabilities(x)[0], [1 / 2, 1 / 4, 1 / 8, 1 / 8], 1e-6)
    np.testing.assert_allclose(trained.probabilities(x, task=0)[0], [2 / 3, 1 / 3], 1e-6)
    found = trained.evaluate(x, ["cat", "cat", "dog", 8])
    assert found.confusion.tolist() == [[1, 0, 1, 0], [0, 1, 0, 0], [0] * 4, [0, 0, 0, 1]]
    assert (found.accuracy, found.labels) == (0.75, trained.labels())
    np.testing.assert_array_equal(found.per_class, [0.5, 1, np.nan, 1])
    assert trained.evaluate(x, [7, 7, 7, 8], task=1).accuracy == 1
    with pytest.raises(bj.UserError, match="'cow' is in the labels, but is not among"):
        trained.evaluate(x, ["cow"] * 4)
    with pytest.raises(bj.UserError, match="4 inputs, but 1 labels"):
        trained.evaluate(x, ["cat"])


@pytest.mark.integration
def test_a_point_of_a_recipes_sweep_equals_its_own_fit():
    method = functools.partial(bj.bcl, memory_size=30, game=bj.Game(lookahead_steps=0))
    recipe = dataclasses.replace(RECIPE, method=method, optimizer=optax.sgd, epochs=1)
    grid = {"optimizer.learning_rate": [1e30, 0.1], "method.radius": [0.1, 0.5]}
    outcome = recipe.sweep(tasks(range(6)), seeds=[4], grid=grid)
    game = bj.Game(lookahead_steps=0, radius=0.5)
    alone = dataclasses.replace(
        recipe, method=functools.partial(method, game=game), optimizer=optax.sgd(0.1)
    ).fit(tasks(range(6)), seed=4)
    chex.assert_trees_all_close(outcome.trained(3).state, alone.state, atol=1e-5)
    with pytest.raises(bj.UserError, match="diverged"):
        outcome.trained(0)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"rate": [0.1]}, 'start with "method."'),
        ({"optimizer.learning_rate": [0.1]}, "such as optax.adam itself"),
        ({"method.memory": [0.1]}, "Did you mean memory_size"),
        ({"method.memory_size": [10, 20]}, "no grid can vary it"),
    ],
)
def test_a_grid_that_a_recipe_cannot_sweep_is_refused(grid, message):
    with pytest.raises(bj.UserError, match=message):
        RECIPE.sweep(tasks(range(6)), grid=grid)
