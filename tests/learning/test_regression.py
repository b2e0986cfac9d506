import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj
from bcl_jax.methods.table import METHODS

X = np.linspace(-1, 1, 10)
PAIRS = (X, np.arange(10) // 2), (X, np.stack([X, -X], axis=1)), (X, np.sin(X))
MIXED = bj.task_stream(bj.Dataset(p, p, regression=t > 0) for t, p in enumerate(PAIRS))


def test_each_example_of_a_mixed_batch_has_its_own_head_and_loss():
    scenario, (a, b, c) = bj.Scenario("task", MIXED.heads), (t.take(jnp.array([9])) for t in MIXED)
    outputs = jnp.tile(jnp.array([0, 0, 0, 0, np.log(4), 3, 0, 1]), (3, 1))
    batch, errors = a.join(b).join(c), [(2**2 + 1**2) / 2, (1 - np.sin(1)) ** 2]
    np.testing.assert_allclose(scenario.losses(outputs, batch, 2), [np.log(2), *errors], rtol=1e-5)
    np.testing.assert_allclose(scenario.scores(outputs, batch, 2), [1, *errors], rtol=1e-5)
    gradient = jax.grad(scenario.loss)(outputs, batch, 2)
    np.testing.assert_array_equal(gradient != 0, scenario.owners == np.arange(3)[:, None])


def test_targets_of_either_shape_give_the_error_that_numpy_does():
    for shape in (-1,), (-1, 1):
        pairs = [(task.train.x, task.train.y.reshape(shape)) for task in bj.sine_tasks(3)]
        tasks = [bj.Dataset(pair, pair, regression=True) for pair in pairs]
        recipe = bj.Recipe(toys.SmallMLP, scenario="task", method=bj.finetune, epochs=1)
        trained = recipe.fit(tasks)
        errors = [
            np.mean((trained.predict(x, t) - y.ravel()) ** 2) for t, (x, y) in enumerate(pairs)
        ]
        np.testing.assert_allclose(trained.scores[-1], errors, rtol=1e-4)


def test_a_rising_error_is_forgetting():
    scores, metrics = [[0.1, 3.0], [0.5, 0.2]], ["mse", "mse"]
    assert bj.forgetting(scores, metrics) == -bj.backward_transfer(scores, metrics) == 0.4
    assert bj.forward_transfer(scores, [9.0, 4.0], metrics) == 1


@pytest.mark.parametrize("name", METHODS)
def test_a_method_takes_regression_or_says_that_it_needs_classes(name):
    def check():
        bj.check_learner(
            METHODS[name].factory(toys.problem_for(MIXED, "task"), optax.sgd(1)), MIXED
        )

    of_classes = "lwf", "dgr", "dgr_distill", "rtf", "er_ace", "clser", "gdumb", "icarl"
    if name in (*of_classes, *toys.WITHOUT_GRADIENTS):
        with pytest.raises(bj.UserError, match="needs classes, but task 2 is a regression"):
            check()
    else:
        check()


@pytest.mark.parametrize("kind", ["class", "domain"])
def test_only_the_task_scenario_mixes_losses(kind):
    with pytest.raises(bj.UserError, match='scenario "task"'):
        bj.Scenario(kind, MIXED.heads)


def test_the_fisher_of_a_line_is_that_of_unit_noise():
    # With y = z + ε, the gradient of (z − y)² is −2ε·x for the slope and −2ε for the bias.
    pair = np.full(4000, 3.0), np.zeros(4000)
    stream = bj.task_stream([bj.Dataset(pair, pair, regression=True)])
    problem = bj.Problem(bj.MLP(1, depth=0), bj.Scenario("task", stream.heads), stream.example)
    key = jax.random.key(0)
    head = bj.fisher(problem, problem.init(key), next(iter(stream)), key)["head"]
    np.testing.assert_allclose([head["kernel"][0, 0], head["bias"][0]], [36, 4], rtol=0.1)
