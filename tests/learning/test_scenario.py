import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bcl_jax as bj


def batch(y, task):
    return bj.Batch(jnp.zeros((len(y), 1)), jnp.array(y), jnp.array(task), jnp.ones(len(y)))


@pytest.mark.parametrize(("kind", "task", "active"), [("class", 0, [0, 1]), ("task", 3, [6, 7])])
def test_masked_outputs_add_no_loss_and_get_no_gradient(kind, task, active):
    scenario = bj.Scenario(kind, (2,) * 5)
    loss, gradient = jax.value_and_grad(lambda z: scenario.losses(z, batch([1], [task]), task)[0])(
        jnp.zeros((1, 10))
    )
    expected = np.zeros((1, 10))
    expected[0, active] = [0.5, -0.5]
    np.testing.assert_allclose(loss, np.log(2), rtol=1e-6)
    np.testing.assert_array_equal(gradient, expected)


@pytest.mark.parametrize(
    ("kind", "probabilities", "correct"),
    [
        ("task", [2 / 3, 3 / 7], [True, False]),
        ("domain", [2 / 3, 1 / 3], [True, False]),
        ("class", [2 / 10, 3 / 10], [False, False]),
    ],
)
def test_losses_and_predictions_of_a_mixed_batch(kind, probabilities, correct):
    scenario, mixed = bj.Scenario(kind, (2, 2, 2)), batch([1, 0], [0, 1])
    logits = jnp.log(jnp.tile(jnp.arange(1.0, scenario.outputs + 1), (2, 1)))
    np.testing.assert_allclose(scenario.losses(logits, mixed, 1), -np.log(probabilities), rtol=1e-6)
    assert scenario.scores(logits, mixed, 2).tolist() == correct


@pytest.mark.parametrize(
    ("width", "classes", "kind", "count"),
    [
        (400, (2,) * 5, "class", 574_410),
        (400, (2,) * 5, "domain", 571_202),
        (1000, (10,) * 10, "task", 2_126_100),
        (1000, (10,) * 10, "domain", 2_036_010),
    ],
)
def test_parameter_counts(width, classes, kind, count):
    model = bj.MLP(bj.Scenario(kind, classes).outputs, width)
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32, 32)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == count


def test_weights_and_biases_start_uniform_within_one_over_root_fan_in():
    layer = bj.MLP(2000, depth=0).init(jax.random.key(0), jnp.zeros((1, 25)))["params"]["head"]
    for leaf in layer.values():
        np.testing.assert_allclose([np.abs(leaf).max(), leaf.std()], [0.2, 0.2 / 3**0.5], rtol=0.03)


def test_a_model_with_the_wrong_outputs_is_refused():
    problem = bj.Problem(
        bj.MLP(3), bj.Scenario("class", (2, 2)), jax.ShapeDtypeStruct((1,), "uint8")
    )
    with pytest.raises(bj.UserError, match="needs 4 outputs"):
        jax.eval_shape(problem.init, jax.random.key(0))


def test_the_winning_output_is_numpys_with_ties_and_numbers_that_are_not_finite():
    logits = np.array([[1, 3, 3], [-np.inf] * 3, [0, np.nan, np.inf], [2, np.inf, np.inf]], "f4")
    zeros = np.zeros(4, np.int32)
    batch = bj.Batch(logits, zeros, zeros, np.ones(4))
    found = bj.Scenario("class", [3]).predictions(logits, batch, 0)
    assert found.tolist() == logits.argmax(axis=1).tolist()


def test_scores_are_those_of_the_predictions_where_xla_fuses_the_whole_network():
    x = np.random.default_rng(0).normal(size=(2, 200))
    tasks = [(own, 2 * t + (own > 0)) * 2 for t, own in enumerate(x)]
    trained = bj.Recipe(lambda n: bj.MLP(n, depth=0), method=bj.finetune, epochs=30).fit(tasks)
    right = [np.mean(trained.predict(x) == y) for x, y, _, _ in tasks]
    np.testing.assert_allclose(trained.scores[-1], right, atol=1e-6)
