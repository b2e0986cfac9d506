"""Player 1 in the data's own units, against NumPy with the explicit covariance."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bcl_jax as bj
from bcl_jax.game.moves import Position, opening_move
from bcl_jax.game.settings import with_fields

pytestmark = pytest.mark.usefixtures("float64")
rng = np.random.default_rng(0)
CLASSES, VALUES = np.arange(12) % 3, rng.normal(size=(12, 2))
X = rng.normal(size=(12, 4)) @ rng.normal(size=(4, 4)) + 3 * CLASSES[:, None] + VALUES[:, :1]
G = rng.normal(size=(12, 4))
ONE_HOT, ONES = np.eye(3)[CLASSES], np.ones((12, 1))


@jax.jit
def linear_move(x, g, game, targets, mask):
    cost = lambda _, x: optax.tree.vdot(g, x)  # noqa: E731
    return opening_move(Position(cost, 0.0, x, game, targets=targets, mask=mask))


def move(x=X, g=G, targets=None, mask=None, **fields):
    """Player 1's Δx under a linear cost, whose gradient is g."""
    return jax.device_get(linear_move(x, g, bj.Game(**fields), targets, mask))


def covariance(x, design):
    residuals = x - design @ np.linalg.lstsq(design, x)[0]
    return residuals.T @ residuals / (len(x) - np.linalg.matrix_rank(design))


def worst_point(sigma, g=G, radius=0.2):
    return radius * g @ sigma / np.sqrt(np.einsum("ni,ij,nj->n", g, sigma, g))[:, None]


@pytest.mark.parametrize(
    ("targets", "design"),
    [
        (None, ONES),
        (CLASSES, ONE_HOT),
        (CLASSES.tolist(), ONE_HOT),
        (ONE_HOT, ONE_HOT),
        (ONE_HOT.astype(bool), ONE_HOT),
        (VALUES, np.hstack([ONES, VALUES])),
        (1e6 + VALUES * [1e-3, 1e5], np.hstack([ONES, VALUES])),
        ((CLASSES, VALUES[:, 0]), np.hstack([ONE_HOT, VALUES[:, :1]])),
        (np.zeros(12, int), ONES),  # One class.
        (np.full(12, 0.1), ONES),  # A constant target.
        (np.arange(12), ONES),  # No two examples of a class.
        (np.eye(12), ONES),  # As many targets as examples.
    ],
)
def test_the_default_move_is_the_ellipsoids_worst_point(targets, design):
    expected = worst_point(covariance(X, design))
    np.testing.assert_allclose(move(targets=targets), expected, rtol=1e-5)


@pytest.mark.parametrize("targets", [None, CLASSES, VALUES])
@pytest.mark.parametrize("mixing", [np.diag([1e-4, 1, 50, 1e6]), rng.normal(size=(4, 4))])
def test_rescaled_or_mixed_columns_change_the_move_alike(mixing, targets):
    mixed = move(X @ mixing + 7, G @ np.linalg.inv(mixing).T, targets)
    np.testing.assert_allclose(mixed, move(targets=targets) @ mixing, rtol=1e-6)


@pytest.mark.parametrize("targets", [CLASSES, VALUES, np.arange(12)])
@pytest.mark.parametrize("mask", [np.arange(12) >= 3, np.arange(12) < 9])
def test_padding_does_not_count(targets, mask):
    padded = move(np.where(mask[:, None], X, 1e9), targets=targets, mask=mask)
    np.testing.assert_allclose(padded[mask], move(X[mask], G[mask], targets[mask]), rtol=1e-6)
    assert np.isfinite(padded).all()


@pytest.mark.parametrize(
    "case",
    [
        {"mask": np.arange(12) == 5},
        {"mask": np.zeros(12, bool), "targets": VALUES},
        {"x": np.full((12, 4), 0.1)},
        {"g": np.zeros((12, 4))},
        {"x": X[:1], "g": G[:1], "targets": VALUES[:1]},
    ],
)
def test_with_nothing_to_measure_or_gain_nothing_moves(case):
    assert not move(**case).any()


def test_leaves_move_as_one_vector_and_tiny_gradients_as_far():
    def split(a):
        return {"a": a[:, 0].astype("f4"), "b": a[:, 1:, None].astype("f4")}

    moved = move(split(X), split(1e-30 * G), CLASSES, relative_radius=np.arange(12.0))
    expected = worst_point(covariance(X, ONE_HOT), radius=np.arange(12)[:, None])
    np.testing.assert_allclose(np.c_[moved["a"], moved["b"][..., 0]], expected, atol=1e-4)


def test_further_steps_stay_in_the_ellipsoid_and_raise_the_cost():
    def cost(_, x):
        return jnp.sum(jnp.square(x - X + 0.1 * G))

    moves = [
        jax.jit(lambda game: opening_move(Position(cost, 0.0, X, game, targets=CLASSES)))(game)
        for game in (bj.Game(ascent_steps=steps) for steps in (1, 2, 8))
    ]
    inverse = np.linalg.inv(covariance(X, ONE_HOT))
    assert max(np.einsum("ni,ij,nj->n", d, inverse, d).max() for d in moves) <= 0.2**2 + 1e-12
    assert (np.diff([cost(0, X + delta) for delta in moves]) > 0).all()


def test_the_balance_check_searches_the_ellipsoid():
    def cost(w, x):
        return jnp.sum(G * x) + w**2

    sigma = covariance(X, ONE_HOT)
    best = worst_point(sigma)
    check = functools.partial(bj.check_balance, cost, 0.0, X, game=bj.Game(), targets=CLASSES)
    assert check(best / 4, steps=20).player1_gain == pytest.approx(0.75 * np.sum(G * best), 1e-4)
    assert check(steps=3).is_saddle


def test_a_radius_that_is_given_is_euclidean():
    plus = functools.partial(dataclasses.replace, bj.PLUS_GAME)
    games = bj.Game(), bj.Game(radius=2.0), bj.Game(radius=None), plus(radius=2.0), plus(beta=0.5)
    games += with_fields(games[1], relative_radius=0.1), with_fields(plus(), relative_radius=None)
    radii = [(None, 0.2), (2, None), (None, None), (2, None), (None, 0.2), (None, 0.1), (None, 0.2)]
    assert [(game.radius, game.relative_radius) for game in games] == radii
    lengths = np.linalg.norm(move(radius=2.0, rule="unit", ascent_rate=9.0), axis=1)
    np.testing.assert_allclose(lengths, 2)
    for make in bj.Game, functools.partial(with_fields, bj.PLUS_GAME):
        with pytest.raises(bj.UserError, match="Give a radius too"):
            make(rule="sign")
    with pytest.raises(bj.UserError, match="set the other to None"):
        dataclasses.replace(games[1], relative_radius=0.2)


def test_targets_of_another_length_are_refused():
    with pytest.raises(bj.UserError, match="leading axis of 12"):
        move(targets=CLASSES[:5])


def test_the_look_ahead_leaves_what_the_optimiser_freezes():
    def cost(params, x):
        return (params["a"] * params["b"] - 1) ** 2

    optimizer = optax.chain(optax.sgd(1.0), optax.freeze({"a": False, "b": True}))
    state = bj.saddle_init({"a": 2.0, "b": 1.0}, optimizer)
    game = bj.Game(ascent_steps=0, lookahead_rate=0.25)
    params = bj.saddle_step(cost, state, None, None, optimizer=optimizer, game=game)[0].params
    # The look-ahead takes a to 1.5, where its gradient is 1. With b at 0 too, it would be 0.
    assert params == {"a": 1.0, "b": 1.0}


@pytest.mark.parametrize(
    ("curvature", "rate", "expected"), [(1, None, 0.999), (5000, None, 0.9), (5000, 0.001, -4)]
)
def test_the_default_look_ahead_never_turns_the_gradient_uphill(curvature, rate, expected):
    sgd, game = optax.sgd(1 / curvature), bj.Game(ascent_steps=0, lookahead_rate=rate)
    state = bj.saddle_init(1.0, sgd)
    step = functools.partial(bj.saddle_step, optimizer=sgd, game=game)
    params = step(lambda w, _: curvature * w**2 / 2, state, None, None)[0].params
    assert 1 - params == pytest.approx(expected)
