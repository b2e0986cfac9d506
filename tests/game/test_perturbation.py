"""Aux, leaves that are not floats, and bounds, on a linear cost whose gradients are plain."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bcl_jax as bj
from bcl_jax.game.saddle import diagnose

W = np.float32([3, -4])
PIXELS = np.float32([[0.5, 0.5], [0.9, 0.1], [0.25, 0.75]])
X = {
    "pixels": PIXELS,
    "mask": np.array([True, True, False]),
    "ids": np.array([1, 0], np.int64),
    "scale": jnp.uint8(2),
    "key": jax.random.key(1),
    "raw_key": jax.random.PRNGKey(1),
}
UNIT = np.outer(X["mask"], [0.6, -0.8])  # Each example's gradient is 10 times this.
SGD = optax.sgd(0.1)
H = {"beta": 1.0, "lookahead_steps": 1, "lookahead_rate": 0.1}


def cost(w, x):
    assert x["mask"].dtype == bool
    assert x["key"].dtype == X["key"].dtype
    return x["scale"] * jnp.sum(x["mask"] * (x["pixels"] @ w)) * x["ids"][0]


def slope(delta):
    return 2 * (PIXELS + delta)[:2].sum(0)


def linear(w, x):
    return jnp.sum(x @ w)


def step(cost, x, delta_x=None, *, game, w=W, **options):
    state = bj.saddle_init(w, SGD)
    return bj.saddle_step(cost, state, x, delta_x, optimizer=SGD, game=game, **options)


def assert_moves_only_pixels(delta_x, expected):
    like = jax.eval_shape(lambda: X)  # As `jit` returns it, with int32 for int64.
    assert delta_x.keys() == like.keys()
    np.testing.assert_allclose(delta_x["pixels"], expected, rtol=1e-6)
    for name in like.keys() - {"pixels"}:
        leaf = delta_x[name]
        assert (leaf.dtype, leaf.shape) == (like[name].dtype, like[name].shape)
        assert not np.any(jax.random.key_data(leaf) if name == "key" else leaf)


def test_aux_is_that_of_the_clean_pass():
    def with_mean(w, x):
        return linear(w, x), {"mean": x.mean(0), "w": w}

    game = bj.Game(radius=3.0, rule="sign", ascent_rate=0.25, ascent_steps=2)
    state, _, info, aux = jax.jit(lambda x: step(with_mean, x, game=game, has_aux=True))(PIXELS)
    np.testing.assert_allclose(aux["mean"], [0.55, 0.45], rtol=1e-6)
    np.testing.assert_array_equal(aux["w"], W)
    np.testing.assert_allclose(info, [-0.45, 10.05], atol=1e-6)
    np.testing.assert_allclose(state.params, W - 0.1 * np.array([3.15, -0.15]), rtol=1e-6)


def test_aux_takes_no_extra_pass():
    def network(w, x):
        hidden = jnp.tanh(x @ w)
        return jnp.mean(hidden**2), hidden.mean(0)

    def play(w, x):
        return step(network, x, game=bj.Game(radius=3.0), w=w, has_aux=True, bounds=(0, 1))

    ones = jnp.ones((512, 512))
    flops = jax.jit(play).lower(ones, ones).compile().cost_analysis()["flops"]
    assert round(flops / (2 * 512**3)) == 3 + 3 + 1


def test_other_leaves_pass_through_steps_and_a_scan():
    game = bj.Game(rule="unit", ascent_rate=0.1, ascent_steps=2, radius=0.5)
    state, delta_x, _ = jax.jit(lambda: step(cost, X, game=game))()
    assert_moves_only_pixels(delta_x, 0.2 * UNIT)
    np.testing.assert_allclose(state.params, W - 0.1 * slope(0.2 * UNIT), rtol=1e-6)

    def again(delta_x, _):
        return step(cost, X, delta_x, game=game)[1], None

    carried, _ = jax.lax.scan(again, delta_x, length=2)
    assert_moves_only_pixels(carried, 0.5 * UNIT)


def test_other_leaves_pass_through_each_part_of_the_game():
    gradient = jax.jit(lambda: bj.delta_x_gradient(cost, W, X, None))()
    assert_moves_only_pixels(gradient, 10 * UNIT)
    ascend = jax.jit(functools.partial(bj.player1_step, rate=20.0, radius=9.0))
    delta_x = ascend(None, gradient)
    assert_moves_only_pixels(delta_x, UNIT)
    assert_moves_only_pixels(jax.jit(bj.project)(X | {"pixels": UNIT}, 0.5), 0.5 * UNIT)

    clean = slope(0) @ W
    terms = [clean, -0.1 * slope(0) @ slope(0), 20]
    found = jax.jit(lambda: bj.hamiltonian_terms(cost, W, X, delta_x, **H))()
    np.testing.assert_allclose(found, terms, atol=1e-5)
    h = functools.partial(bj.hamiltonian, cost, **H)
    in_w, in_delta = jax.jit(jax.grad(h, (0, 2), allow_int=True))(W, X, delta_x)
    for found in in_w, jax.jit(lambda: bj.params_gradient(cost, W, X, delta_x, **H))():
        np.testing.assert_allclose(found, slope(UNIT), rtol=1e-6)
    assert_moves_only_pixels(ascend(delta_x, in_delta), 2 * UNIT)


def test_a_numpy_leaf_keeps_its_64_bits_outside_jit():
    _, gradient = bj.delta_x_gradient(lambda w, x: x[0], W, (1.0, X["ids"]), None)
    np.testing.assert_array_equal(gradient, np.zeros(2, np.int64), strict=True)


def test_diagnostics_obey_the_bounds_and_count_only_floats():
    game = bj.Game(radius=3.0, rule="unit", ascent_rate=0.5, bounds=(0, 1))
    figures, delta_x = jax.jit(lambda x: diagnose(bj.Position(cost, W, x, game)))(X)
    expected = [[0.3, -0.4], [0.1, -0.1], [0, 0]]
    assert_moves_only_pixels(delta_x, expected)
    np.testing.assert_allclose(figures["delta_x_norm"], np.linalg.norm(expected), rtol=1e-6)
    np.testing.assert_allclose(figures["delta_x_gradient_norm"], 200**0.5, rtol=1e-6)


def test_the_balance_check_obeys_the_bounds_and_moves_only_floats():
    game = bj.Game(radius=5.0, lookahead_steps=0, bounds=(0, 1))
    start = X | {"pixels": np.float32([[9, 0], [0, 0], [0, 0]])}
    found = bj.check_balance(cost, W, X, start, game=game, steps=5)
    # The first pixel is clipped to 1, and the best of the box is (1, 0) for both examples.
    np.testing.assert_allclose([found.h, found.player1_gain], [6.6, 12 - 6.6], rtol=1e-5)
    np.testing.assert_allclose(found.plane.h[7].max(), 12, rtol=1e-5)


def lookup(table, ids):
    return jnp.take(table, ids).sum()


@pytest.mark.parametrize(
    "play",
    [
        lambda ids: step(lookup, ids, game=bj.Game()),
        lambda ids: bj.delta_x_gradient(lookup, W, ids, None),
        lambda ids: bj.check_balance(lookup, W, ids, ids, game=bj.Game()),
    ],
)
def test_token_ids_alone_cannot_be_perturbed(play):
    with pytest.raises(bj.UserError, match="perturb the embeddings instead"):
        jax.eval_shape(play, np.array([0, 1, 1]))


def test_numbers_that_are_written_as_integers_still_move():
    whole, cost = jnp.array([[3, 4]]), lambda w, x: w * (x**2).sum()
    np.testing.assert_allclose(bj.project(whole, 1.0), [[0.6, 0.8]], rtol=1e-6)
    assert bj.player1_step(None, whole, rate=0.5, radius=None, rule="sign").tolist() == [[0.5, 0.5]]
    assert bj.delta_x_gradient(cost, 1.0, whole, jnp.full((1, 2), 0.5)).tolist() == [[7, 9]]


def test_token_ids_alone_train_without_player_1():
    ids, game = jnp.array([0, 1, 1]), bj.Game(ascent_steps=0, bounds=(0, 1))
    for start in None, 0 * ids:
        state, delta_x, _ = jax.jit(lambda d: step(lookup, ids, d, game=game))(start)
        np.testing.assert_allclose(state.params, [2.9, -4.2], rtol=1e-6)
        np.testing.assert_array_equal(delta_x, start)
    figures, _ = jax.jit(lambda w: diagnose(bj.Position(lookup, w, ids, game)))(W)
    assert figures["delta_x_norm"] == figures["delta_x_gradient_norm"] == 0


@pytest.mark.parametrize("bounds", [None, (np.float32(0), jnp.ones(2))])
def test_bfloat16_keeps_its_dtype_beside_float32(bounds):
    def both(w, x):
        assert x[0].dtype == jnp.bfloat16
        return linear(w, x[0]) + linear(w, x[1])

    x = jnp.asarray(PIXELS, jnp.bfloat16), PIXELS
    game = bj.Game(ascent_steps=2, ascent_rate=jnp.float32(0.1), radius=jnp.ones(3))
    delta_x = jax.eval_shape(lambda: step(both, x, game=game, bounds=bounds)[1])
    assert [leaf.dtype for leaf in delta_x] == [jnp.bfloat16, jnp.float32]


def test_each_move_is_projected_on_the_ball_and_then_clipped():
    expected = np.zeros((3, 2))
    for _ in range(3):
        expected += [0.6, -0.8]
        expected *= 0.5 / np.linalg.norm(expected, axis=1, keepdims=True)
        expected = np.clip(PIXELS + expected, [0, -np.inf], [1, 2]) - PIXELS

    # The argument takes the place of the game's own bounds.
    game = bj.Game(rule="unit", ascent_rate=1.0, ascent_steps=3, radius=0.5, bounds=(0.4, 0.6))
    play = jax.jit(lambda bounds: step(linear, PIXELS, game=game, bounds=bounds))
    state, delta_x, _ = play((np.array([0, -np.inf]), np.array([1, 2])))
    np.testing.assert_allclose(delta_x, expected, rtol=1e-6)
    np.testing.assert_allclose(state.params, W - 0.1 * (PIXELS + expected).sum(0), rtol=1e-6)


def clipped(x, delta_x, bounds):
    return step(lambda w, x: w.sum(), x, delta_x, game=bj.Game(ascent_steps=0), bounds=bounds)[1]


def test_every_float_leaf_is_bounded_and_none_moves_further_out():
    x = {"above": np.float32([2, 2, 2]), "below": np.float32([[-1, -1, -1]])}
    delta_x = {"above": np.float32([1, -0.5, -9]), "below": np.float32([[-1, 0.5, 9]])}
    found = jax.jit(clipped)(x, delta_x, (0, 1))
    np.testing.assert_allclose(found["above"], [0, -0.5, -2], rtol=1e-6)
    np.testing.assert_allclose(found["below"], [[0, 0.5, 2]], rtol=1e-6)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_bounds_hold_exactly(dtype, traced):
    rng = np.random.default_rng(0)
    low, high = rng.uniform(-3, -1, 50), rng.uniform(1, 3, 50)
    x, push = (rng.uniform(-s, s, (200, 50)).astype(dtype) for s in (1, 20))
    if traced:
        low, high = np.float32(low), np.float32(high)
        delta_x = jax.jit(clipped)(x, push, (low, high))
    else:
        delta_x = jax.jit(lambda x: clipped(x, push, (low, high)))(x)
    moved = np.float64(x + np.asarray(delta_x))
    assert ((low <= moved) & (moved <= high)).all()
    expected = np.clip(np.float64(x) + np.float64(push), low, high)
    np.testing.assert_allclose(moved, expected, atol=12 * float(jnp.finfo(dtype).eps))


def test_a_games_bounds_can_be_vmapped_and_differentiated():
    def rise(high):
        game = bj.Game(radius=3.0, rule="sign", ascent_rate=0.5, bounds=(-np.inf, high))
        return step(linear, PIXELS, game=game)[1][:, 0].sum()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(rise)))(jnp.array([0.7, 1.2, np.inf]))
    np.testing.assert_allclose(values, [0.65, 1.3, 1.5], rtol=1e-6)
    np.testing.assert_allclose(slopes, [2, 1, 0], rtol=1e-6)


@pytest.mark.parametrize(
    "bounds",
    [
        1.0,
        (0, 1, 2),
        (None, 1),
        ("0", "1"),
        (1, 0),
        (np.array([0, 2]), 1),
        (np.nan, 1),
        (np.zeros(2), np.ones(3)),
    ],
)
def test_bad_bounds_are_named(bounds):
    with pytest.raises(bj.UserError, match="bounds"):
        bj.Game(bounds=bounds)
    with pytest.raises(bj.UserError, match="bounds"):
        step(linear, PIXELS, game=bj.Game(), bounds=bounds)


@pytest.mark.parametrize("shape", [(3,), (1, 3, 2)])
def test_bounds_that_do_not_fit_a_leaf_are_refused(shape):
    with pytest.raises(bj.UserError, match=r"bounds must broadcast .* a leaf \(3, 2\)"):
        jax.eval_shape(clipped, PIXELS, PIXELS, (np.zeros(shape), 1))
