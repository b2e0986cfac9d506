"""`value_and_grad`, the random control, and players of one's own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bcl_jax as bj
from bcl_jax.game.moves import Position, opening_move

RANDOM = np.random.RandomState(0)
X = (RANDOM.normal(size=(40, 3)) @ RANDOM.normal(size=(3, 3))).astype(np.float32)
Y, W, KEY = np.arange(40) % 2, jnp.array([0.5, -1.0, 2.0]), jax.random.key(0)


def cost(w, x, y=Y):
    return jnp.mean(jnp.square(x @ w - y))


def shift(cost, params, x, targets, key):
    return jnp.ones_like(x)


def move(game, x=X, key=KEY, **more):
    return opening_move(Position(cost, W, x, game, targets=Y, key=key, **more))


GAMES = [
    bj.Game(),
    bj.Game(player="random", beta=0.5, lookahead_steps=2, lookahead_rate=0.01, exact=True),
    bj.Game(player=shift, radius=0.3),
]


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("scale", [1, 30], ids=["flat", "sharp"])
def test_value_and_grad_gives_j_and_the_gradient_of_h_that_saddle_step_follows(game, scale):
    def scaled(w, x):
        return cost(w, x) * scale

    @jax.jit
    def all_ways(w):
        value, gradient = bj.value_and_grad(scaled, game)(w, X, targets=Y, key=KEY)
        sgd = optax.sgd(1.0)
        state, delta_x, _ = bj.saddle_step(
            scaled, bj.saddle_init(w, sgd), X, None, optimizer=sgd, game=game, targets=Y, key=KEY
        )
        of_h = jax.grad(bj.hamiltonian, 1)(scaled, w, X, delta_x, game)
        direct = bj.params_gradient(scaled, w, X, delta_x, game=game)
        return value, gradient, (w - state.params, of_h, direct)

    value, gradient, others = all_ways(W)
    np.testing.assert_allclose(value, scaled(W, X), rtol=1e-6)
    for other in others:
        np.testing.assert_allclose(gradient, other, rtol=1e-4)
    assert not np.allclose(gradient, jax.grad(scaled)(W, X), rtol=1e-2)


def test_without_the_game_it_is_jaxs_with_further_arguments_and_aux():
    def with_aux(w, x, y, *, weight):
        return weight * cost(w, x, y), jnp.sum(x)

    ours = bj.value_and_grad(with_aux, has_aux=True, ascent_steps=0, lookahead_steps=0)
    theirs = jax.value_and_grad(with_aux, has_aux=True)
    ours, theirs = (jax.tree.leaves(f(W, X, 2.0 * Y, weight=3.0)) for f in (ours, theirs))
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(one, other)


def test_a_cost_gets_the_keywords_that_it_shares_with_the_game():
    def masked(w, x, targets, mask=None):
        return jnp.square(x @ w - targets).mean(where=mask)

    ours, mask = bj.value_and_grad(masked), np.arange(len(X)) < 10
    expected = pytest.approx(float(masked(W, X[:10], Y[:10])))
    assert float(ours(W, X, targets=Y, mask=mask)[0]) == expected
    assert float(ours(W, X, Y, targets=Y, mask=mask)[0]) == expected


def test_the_look_ahead_cannot_raise_a_clean_cost_that_a_player_hides():
    def square(w, x):
        return jnp.square(w * x).sum()

    x, game = jnp.ones((1, 1)), bj.Game(player=lambda cost, params, x, targets, key: -x)
    assert float(bj.value_and_grad(square, game)(3.0, x)[1]) == 0
    assert float(jax.grad(bj.hamiltonian, 1)(square, 3.0, x, -x, game)) == 0
    assert float(bj.params_gradient(square, 3.0, x, -x)) < 0  # The term alone leads uphill.


def test_it_runs_under_vmap_of_radii_and_scan_of_keys():
    def train(radius):
        f = bj.value_and_grad(cost, bj.Game(player="random", relative_radius=radius))
        step = lambda w, key: (w - 0.02 * f(w, X, targets=Y, key=key)[1], None)  # noqa: E731
        return jax.lax.scan(step, W, jax.random.split(KEY, 3))[0]

    still, moved = jax.jit(jax.vmap(train))(jnp.array([0.0, 0.5]))
    np.testing.assert_allclose(moved, jax.jit(train)(0.5), rtol=1e-5)
    assert not np.allclose(still, moved, rtol=1e-3)


def test_the_noise_has_the_covariance_within_classes_and_moves_a_score_as_far_as_the_ascent():
    game = bj.Game(player="random", relative_radius=0.5)
    draws = jax.jit(jax.vmap(lambda key: move(game, key=key)))(jax.random.split(KEY, 500))
    residuals = X - np.stack([X[label == Y].mean(axis=0) for label in Y])
    expected, draws = 0.25 * residuals.T @ residuals / 38, np.reshape(draws, (-1, 3))
    np.testing.assert_allclose(np.cov(draws.T), expected, atol=0.03 * expected.max())
    ascent = np.abs(move(bj.Game(relative_radius=0.5)) @ W)
    np.testing.assert_allclose(np.sqrt(np.mean(np.square(draws @ W))), ascent, rtol=0.03)


def test_the_noise_ignores_padding_and_lies_on_a_balls_surface():
    game, mask = bj.Game(player="random"), np.arange(40) < 30
    padded = np.where(mask[:, None], X, 1e3)
    np.testing.assert_array_equal(move(game, padded, mask=mask), move(game, mask=mask))
    lengths = np.linalg.norm(move(bj.Game(player="random", radius=0.7)), axis=1)
    np.testing.assert_allclose(lengths, 0.7, rtol=1e-5)


def test_an_own_move_is_held_to_a_euclidean_radius_and_the_bounds_alone():
    np.testing.assert_array_equal(move(bj.Game(player=shift)), 1)
    np.testing.assert_allclose(move(bj.Game(player=shift, radius=0.3)), 0.3 / 3**0.5, rtol=1e-6)
    moved = X + move(bj.Game(player=shift, bounds=(-np.inf, 0.5)))
    np.testing.assert_allclose(moved, np.maximum(X, np.minimum(X + 1, 0.5)), atol=1e-6)
    np.testing.assert_array_equal(move(bj.Game(player=shift, ascent_steps=0)), 0)


def test_an_own_player_gets_a_scalar_cost_the_whole_x_and_what_it_asks_for():
    seen = {}

    def player(cost, params, x, targets, key, relative_radius, mask):
        seen.update(value=cost(params, x), radius=relative_radius, rest=(targets, key, mask))
        return jax.grad(cost, 1, allow_int=True)(params, x)

    def with_aux(w, batch):
        return cost(w, batch["x"], batch["y"]), "aux"

    f, mask = bj.value_and_grad(with_aux, bj.Game(player=player), has_aux=True), Y < 2
    (value, _), _ = f(W, {"x": X, "y": Y}, targets=Y, key=KEY, mask=mask)
    assert (seen["value"], seen["radius"]) == (value, 0.2)
    assert all(a is b for a, b in zip(seen["rest"], (Y, KEY, mask), strict=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bj.Game(player="noise"), "Choose from: ascent, random"),
        (lambda: move(bj.Game(player="random"), key=None), "needs a new key"),
        (lambda: move(bj.Game(player="random", radius=None)), "radius to move by"),
        (lambda: move(bj.Game(player=lambda x: x)), r"takes \(cost, params, x, targets, key\)"),
        (lambda: move(bj.Game(player=lambda *a: X[0])), r"like x, \(40, 3\), not \(3,\)"),
        (lambda: move(bj.Game(player=lambda *a: None)), "shaped like x"),
        (lambda: bj.value_and_grad(cost, 1), "is a Game"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(bj.UserError, match=message):
        call()
