"""Theorems 1 and 2, on a logistic game whose saddle point is known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import bcl_jax as bj

pytestmark = pytest.mark.usefixtures("float64")
rng = np.random.default_rng(0)
Y = rng.choice([-1.0, 1.0], 40)
X = Y[:, None] * [0.8, 0.4] + rng.normal(size=(40, 2))
R = 0.3


def cost(theta, x):
    return jnp.mean(jax.nn.softplus(-Y * (x @ theta)))


def saddle():
    def robust(theta):
        return np.logaddexp(0, -Y * (X @ theta) + R * np.linalg.norm(theta)).mean()

    assert np.linalg.norm((Y[:, None] * X).mean(0)) > R
    theta = scipy.optimize.minimize(robust, [1, 1], method="Nelder-Mead", tol=1e-10).x
    assert (Y * (X @ theta) < 0).any()
    return theta, -Y[:, None] * R * theta / np.linalg.norm(theta)


def play(theta, delta_x, steps=20_000):
    def decaying(rate):
        return lambda step: rate / (1.0 + step.astype(float)) ** 0.3

    game = bj.Game(ascent_rate=decaying(0.5), radius=R, lookahead_steps=0)
    sgd = optax.sgd(decaying(1.0))

    def step(_, carry):
        return bj.saddle_step(cost, carry[0], X, carry[1], optimizer=sgd, game=game)[:2]

    state, delta_x = jax.lax.fori_loop(0, steps, step, (bj.saddle_init(theta, sgd), delta_x))
    return state.params, delta_x


def test_theorem_1_play_reaches_the_saddle():
    theta, delta_x = play(np.array([-1.0, 2.0]), 0 * X)
    np.testing.assert_allclose(theta, saddle()[0], atol=1e-4)
    np.testing.assert_allclose(delta_x, saddle()[1], atol=1e-3)


def test_theorem_1_neither_player_gains_alone():
    def h(theta, delta_x):
        return bj.hamiltonian(
            cost, theta, X, delta_x, beta=1.0, lookahead_steps=0, lookahead_rate=0.0
        )

    (theta, delta_x), rng = saddle(), np.random.default_rng(1)
    scales = np.geomspace(1e-3, 3, 100)
    others = jax.vmap(bj.project, (0, None))(
        delta_x + scales[:, None, None] * rng.normal(size=(100, 40, 2)), R
    )
    assert (jax.vmap(h, (None, 0))(theta, others) < h(theta, delta_x)).all()
    others = theta + scales[:, None] * rng.normal(size=(100, 2))
    assert (jax.vmap(h, (0, None))(others, delta_x) > h(theta, delta_x)).all()


def test_theorem_2_play_returns_after_a_push():
    (theta, delta_x), rng = saddle(), np.random.default_rng(2)
    pushed = theta + rng.normal(size=(5, 2)), delta_x + 0.3 * rng.normal(size=(5, 40, 2))
    thetas, deltas = jax.vmap(play)(*pushed)
    np.testing.assert_allclose(thetas, np.broadcast_to(theta, thetas.shape), atol=1e-4)
    np.testing.assert_allclose(deltas, np.broadcast_to(delta_x, deltas.shape), atol=1e-3)


def balance(theta, delta_x, **options):
    game = bj.Game(ascent_rate=0.5, radius=R, lookahead_steps=0)
    return bj.check_balance(cost, theta, X, delta_x, game=game, **options)


def test_the_balance_check_finds_the_saddle():
    found = balance(*saddle(), steps=2000)
    assert found.is_saddle
    assert max(found.player1_gain, found.player2_gain) < 1e-10
    # Eq. 28 along the plane's axes.
    assert found.plane.h[7].max() == pytest.approx(found.h) == found.plane.h[:, 7].min()
    assert found.plane.h[7, 0] < found.h < found.plane.h[0, 7]
    assert (found.gap[0], len(found.gap)) == (pytest.approx(1), 2001)
    assert found.pushed.h[0] > 1.5 * found.h
    assert max(found.gap[-1], found.pushed.distance[-1]) < 0.01
    assert found.unpushed.distance.max() < 1e-6


def test_the_balance_check_measures_each_players_gain_beside_the_saddle():
    def h(theta, delta_x):
        return np.logaddexp(0, -Y * ((X + delta_x) @ theta)).mean()

    theta, delta_x = saddle()
    theta, delta_x = theta + np.array([0.2, -0.1]), 0.9 * delta_x
    found, here = balance(theta, delta_x), h(theta, delta_x)
    highest = h(theta, -Y[:, None] * R * theta / np.linalg.norm(theta))
    lowest = scipy.optimize.minimize(h, theta, (delta_x,)).fun
    assert not found.is_saddle
    np.testing.assert_allclose(found[:3], [here, highest - here, here - lowest], rtol=1e-4)


def one_step(delta_x, step=0, **settings):
    sgd = optax.sgd(0.1)
    state = bj.saddle_init(jnp.array([0.5, -0.2]), sgd)._replace(step=jnp.int32(step))
    return bj.saddle_step(cost, state, X, delta_x, optimizer=sgd, game=bj.Game(**settings))


@pytest.mark.parametrize("start", [None, 0 * X])
@pytest.mark.parametrize("moves", [1, 3])
def test_player_1_moves_first_and_follows_its_schedule(moves, start):
    theta = np.array([0.5, -0.2])
    state, delta_x, info = one_step(
        start,
        2,
        ascent_steps=moves,
        ascent_rate=lambda step: 0.01 * step,
        rule="unit",
        radius=3.0,
        lookahead_steps=0,
    )
    expected = -Y[:, None] * moves * 0.02 * theta / np.linalg.norm(theta)
    margins = Y * ((X + expected) @ theta)
    gradient = (-Y / (1 + np.exp(margins))) @ (X + expected) / 40
    np.testing.assert_allclose(delta_x, expected, rtol=1e-6)
    np.testing.assert_allclose(state.params, theta - 0.1 * gradient)
    np.testing.assert_allclose(
        info, [np.logaddexp(0, -m).mean() for m in (Y * (X @ theta), margins)]
    )
    assert state.step == 3


@pytest.mark.parametrize("setting", ["beta", "ascent_rate", "radius", "lookahead_rate"])
def test_the_step_can_be_vmapped_and_differentiated_in_its_settings(setting):
    def result(value):
        # Only the radius under test is reached, since on the boundary the rate has no effect.
        settings = {"ascent_steps": 3, "lookahead_steps": 3, "radius": 50.0, setting: value}
        return one_step(None, **settings)[0].params.sum()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(result)))(
        0.2 + jnp.array([-1e-6, 0, 1e-6])
    )
    assert abs(slopes[1]) > 1e-5
    np.testing.assert_allclose(slopes[1], (values[2] - values[0]) / 2e-6, rtol=1e-4)


def test_a_game_is_a_pytree_of_its_real_settings():
    def result(game):
        sgd = optax.sgd(0.1)
        state = bj.saddle_init(jnp.zeros(2), sgd)
        return bj.saddle_step(cost, state, X, None, optimizer=sgd, game=game)[0].params.sum()

    slopes = jax.jit(jax.grad(lambda game: -result(game)))(bj.Game(ascent_steps=0))
    np.testing.assert_allclose(slopes.beta, -0.1 * (Y @ X).sum() / 80)
    assert (slopes.relative_radius, slopes.ascent_steps) == (0, 0)


def test_a_default_step_takes_three_passes_one_input_gradient_and_two_products_with_the_batch():
    def network(params, x):
        return jnp.mean(jnp.tanh(x @ params) ** 2)

    def step(state, x):
        return bj.saddle_step(network, state, x, None, optimizer=optax.sgd(0.1), game=bj.Game())

    x = jax.ShapeDtypeStruct((256, 256), float)
    state = bj.saddle_init(x, optax.sgd(0.1))
    products = jax.jit(step).lower(state, x).compile().cost_analysis()["flops"] / (2 * 256**3)
    assert round(products) == 3 + 3 + 1 + 2


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 1.5},
        {"beta": np.array([0.5, -3])},
        {"radius": -1},
        {"ascent_rate": float("nan")},
        {"lookahead_steps": 0.5},
        {"rule": "x"},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(bj.UserError, match=next(iter(settings))):
        bj.Game(**settings)


@pytest.mark.parametrize(
    "schedule",
    [optax.linear_schedule(0.5, 0.0, 2), jax.tree_util.Partial(lambda a, n: a / (n + 1), 0.5)],
    ids=["function", "pytree"],
)
def test_a_game_with_a_schedule_is_an_argument_of_jit(schedule):
    sgd, traces = optax.sgd(0.0), []

    @jax.jit
    def play(state, game):
        traces.append(game)
        cost = lambda w, x: jnp.sum(w * x)  # noqa: E731
        return bj.saddle_step(cost, state, jnp.zeros((1, 1)), None, optimizer=sgd, game=game)[:2]

    state, moves = bj.saddle_init(jnp.ones((1, 1)), sgd), []
    for radius in (1.0, 2.0):
        game = bj.Game(ascent_rate=schedule, rule="sign", radius=radius)
        state, delta_x = play(state, game)
        moves.append(delta_x.item())
    assert (moves, len(traces)) == ([0.5, 0.25], 1)
