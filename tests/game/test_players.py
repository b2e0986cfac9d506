import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bcl_jax as bj

G = np.array([[3.0, -4.0], [0.0, 0.0], [0.0, 12.0]], np.float32)  # ‖G‖ = 13
RULES = {"paper": G / 169, "unit": [[0.6, -0.8], [0, 0], [0, 1]], "sign": [[1, -1], [0, 0], [0, 1]]}


@pytest.mark.parametrize("rule", RULES)
def test_rules_treat_all_leaves_as_one_example(rule):
    gradient = {"a": G[:, 0], "b": G[:, 1].reshape(3, 1, 1)}
    start = jax.tree.map(jnp.ones_like, gradient)
    moved = bj.player1_step(start, gradient, rate=0.5, radius=None, rule=rule)
    flat = np.column_stack([moved["a"], moved["b"].ravel()])
    np.testing.assert_allclose(flat, 1 + 0.5 * np.array(RULES[rule]), rtol=1e-6)


@pytest.mark.parametrize("scale", [1, 1e30])
def test_projection_is_per_example(scale):
    expected = [[3, -4] if scale == 1 else [3.6, -4.8], [0, 0], [0, 6]]
    np.testing.assert_allclose(jax.jit(bj.project)(G * scale, 6.0), expected, rtol=1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_zero_gradient_gives_a_zero_step_and_finite_derivatives(rule):
    def step(gradient, rate):
        return bj.player1_step(None, gradient, rate=rate, radius=1.0, rule=rule)

    np.testing.assert_array_equal(jax.jit(step)(0 * G, 0.1), 0)
    derivatives = jax.jit(jax.grad(lambda *args: step(*args).sum(), (0, 1)))(0 * G, 0.1)
    assert all(np.isfinite(d).all() for d in derivatives)


@pytest.mark.parametrize("scale", [1e-10, 1e-20, 1e-30, 1e-37])
def test_a_tiny_gradient_reaches_the_boundary_without_overflow(scale):
    moved = jax.jit(lambda g: bj.player1_step(None, g, rate=100.0, radius=2.0))(G * scale)
    np.testing.assert_allclose(moved, 2 * np.array(RULES["unit"]), rtol=1e-5)


def network_game():
    rng = np.random.default_rng(0)
    params, x, dx = rng.normal(size=(3, 4)), rng.normal(size=(6, 3)), 0.1 * rng.normal(size=(6, 3))

    def cost(w, x):
        return jnp.mean((jnp.tanh(x @ w).sum(1) - 1) ** 2)

    return cost, params, x, dx


SETTINGS = {"beta": 0.5, "lookahead_steps": 2, "lookahead_rate": 0.05, "exact": True}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("rate", [1e-3, 1e-5, 1e-7])
def test_lemma_2_player_1_raises_h_by_its_rate(rate):
    cost, params, x, dx = network_game()
    moved = bj.player1_step(dx, bj.delta_x_gradient(cost, params, x, dx), rate=rate, radius=10.0)
    before, after = (bj.hamiltonian(cost, params, x, d, **SETTINGS) for d in (dx, moved))
    assert abs((after - before) / rate - 1) < 5 * rate


@pytest.mark.usefixtures("float64")
def test_lemma_3_player_2_does_not_raise_h():
    cost, params, x, dx = network_game()
    sgd, values = optax.sgd(0.01), []

    @jax.jit
    def step(params):
        gradient = bj.params_gradient(cost, params, x, dx, **SETTINGS)
        return bj.player2_step(params, gradient, sgd, sgd.init(params))[0], bj.hamiltonian(
            cost, params, x, dx, **SETTINGS
        )

    for _ in range(50):
        params, value = step(params)
        values.append(value)
    assert (np.diff(values) < 0).all()


def test_each_example_may_have_its_own_rate_and_radius():
    gradient = jnp.array([[3.0, 4.0], [3.0, 4.0]])
    moved = bj.player1_step(
        None, gradient, rate=jnp.array([5.0, 20.0]), radius=jnp.array([50.0, 10.0]), rule="unit"
    )
    np.testing.assert_allclose(moved, [[3, 4], [6, 8]], rtol=1e-6)
