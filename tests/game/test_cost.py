"""Eq. 7 and Eq. 20, against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import bcl_jax as bj

pytestmark = pytest.mark.usefixtures("float64")
rng = np.random.default_rng(0)
X, DX, W, Y = (rng.normal(size=shape) for shape in [(5, 3), (5, 3), 3, 5])
BETA, RATE = 0.7, 0.05


def quadratic(w, x):
    return ((x @ w - Y) ** 2).sum() / 2


def slope(w, x):
    return x.T @ (x @ w - Y)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_closed_forms_on_a_quadratic(steps, exact, wrap):
    ahead = W
    for _ in range(steps):
        ahead = ahead - RATE * slope(ahead, X)
    jacobian = np.linalg.matrix_power(np.eye(3) - RATE * X.T @ X, steps if exact else 0)
    clean = quadratic(W, X)
    terms = [BETA * clean, quadratic(ahead, X) - clean, quadratic(W, X + DX) - clean]
    in_params = (BETA - 2) * slope(W, X) + jacobian @ slope(ahead, X) + slope(W, X + DX)
    in_delta = np.outer((X + DX) @ W - Y, W)
    settings = {"beta": BETA, "lookahead_steps": steps, "lookahead_rate": RATE, "exact": exact}

    def at(function):
        return lambda w, dx: function(quadratic, w, X, dx, **settings)

    np.testing.assert_allclose(wrap(at(bj.hamiltonian_terms))(W, DX), terms, atol=1e-12)
    value, gradients = wrap(jax.value_and_grad(at(bj.hamiltonian), (0, 1)))(W, DX)
    np.testing.assert_allclose(value, sum(terms))
    np.testing.assert_allclose(gradients[0], in_params)
    np.testing.assert_allclose(gradients[1], in_delta)
    np.testing.assert_allclose(wrap(at(bj.params_gradient))(W, DX), in_params)
    np.testing.assert_allclose(bj.delta_x_gradient(quadratic, W, X, DX), in_delta)


def finite_differences(function, tree):
    flat, unravel = ravel_pytree(tree)
    function = jax.jit(function)
    steps = 1e-6 * np.eye(len(flat))
    return [(function(unravel(flat + h)) - function(unravel(flat - h))) / 2e-6 for h in steps]


@pytest.mark.parametrize("exact", [False, True])
def test_finite_differences_on_pytrees(exact):
    def cost(params, x):
        return jnp.sum(jnp.tanh(x["a"] @ params["w"] + params["b"][0] * x["b"]) ** 2)

    def look_ahead(params):
        for _ in range(2):
            params = jax.tree.map(lambda p, g: p - RATE * g, params, jax.grad(cost)(params, x))
        return params

    params, x, dx = {"w": W, "b": (np.float64(0.3),)}, {"a": X, "b": Y}, {"a": DX, "b": -Y / 2}
    frozen = jax.tree.map(jnp.subtract, look_ahead(params), params)

    def h(params, dx):
        ahead = look_ahead(params) if exact else jax.tree.map(jnp.add, params, frozen)
        return (
            (BETA - 2) * cost(params, x)
            + cost(ahead, x)
            + cost(params, jax.tree.map(jnp.add, x, dx))
        )

    settings = {"beta": BETA, "lookahead_steps": 2, "lookahead_rate": RATE, "exact": exact}
    for gradient, expected in [
        (
            bj.params_gradient(cost, params, x, dx, **settings),
            finite_differences(lambda p: h(p, dx), params),
        ),
        (bj.delta_x_gradient(cost, params, x, dx), finite_differences(lambda d: h(params, d), dx)),
    ]:
        np.testing.assert_allclose(ravel_pytree(gradient)[0], expected, atol=1e-7)


@pytest.mark.parametrize("zero", [None, 0 * X])
def test_terms_vanish_without_moves(zero):
    settings = {"beta": BETA, "lookahead_steps": 0, "lookahead_rate": RATE}
    terms = bj.hamiltonian_terms(quadratic, W, X, zero, **settings)
    assert (terms.forgetting, terms.generalization) == (0, 0)
    np.testing.assert_allclose(
        bj.params_gradient(quadratic, W, X, zero, **settings), BETA * slope(W, X)
    )


def test_without_a_look_ahead_beta_of_one_leaves_the_perturbed_gradient_and_no_other_product():
    def gradient(w, beta=1.0):
        settings = {"beta": beta, "lookahead_steps": 0, "lookahead_rate": RATE}
        return bj.params_gradient(quadratic, w, X, DX, **settings)

    def products(*arguments):
        return jax.jit(gradient).lower(*arguments).as_text().count("dot_general")

    np.testing.assert_allclose(gradient(W), slope(W, X + DX))
    np.testing.assert_allclose(jax.jit(gradient)(W, 1.0), slope(W, X + DX))
    assert (products(W), products(W, 1.0)) == (2, 4)


def test_reported_terms_use_the_highest_precision():
    def terms(w):
        return bj.hamiltonian_terms(
            quadratic, w, jnp.array(X), DX, beta=1.0, lookahead_steps=1, lookahead_rate=RATE
        )

    products = [
        line for line in jax.jit(terms).lower(W).as_text().splitlines() if "dot_general" in line
    ]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_a_delta_x_that_would_broadcast_is_refused():
    with pytest.raises(AssertionError, match="shapes"):
        bj.delta_x_gradient(quadratic, W, X, DX[:1])


@pytest.mark.parametrize("function", [bj.hamiltonian, bj.params_gradient])
def test_settings_without_meaning_are_refused(function):
    with pytest.raises(bj.UserError, match="lookahead_steps"):
        function(quadratic, W, X, DX, beta=1.0, lookahead_steps=-1, lookahead_rate=RATE)
