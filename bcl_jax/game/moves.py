"""Player 1's whole move in one round: by ascent, at random, or by a function of one's own."""

import inspect
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import PyTree
from bcl_jax.game.cost import Cost, cost_of_floats, delta_x_gradient, repeat
from bcl_jax.game.perturbation import check_movable, clip_to_bounds, floats, has_floats, with_zeros
from bcl_jax.game.players import (
    deviations,
    ellipsoid_noise,
    ellipsoid_step,
    player1_step,
    project,
    sphere_noise,
)
from bcl_jax.game.settings import Game, Player


class Position(NamedTuple):
    """The arguments of one `saddle_step`, for diagnostics and the balance check.

    Attributes:
        cost: J, a scalar function `cost(params, x)`.
        params: θ.
        x: the inputs.
        game: the hyper-parameters, with any bounds on x + Δx.
        step: what a schedule in `game.ascent_rate` sees.
        targets: as in `saddle_step`.
        mask: as in `saddle_step`.
        key: as in `saddle_step`.
    """

    cost: Cost
    params: PyTree
    x: PyTree
    game: Game
    step: chex.Numeric = 0
    targets: PyTree = None
    mask: jax.Array | None = None
    key: jax.Array | None = None


def _ascend(position: Position, delta: PyTree, x_gradient: PyTree) -> PyTree:
    """ζ_x steps up ∇_Δx H, each held to Ω_x and the bounds."""
    cost, params, x, game, step, targets, mask, _ = position
    inputs, value, steps = floats(x), cost_of_floats(cost, x), game.ascent_steps
    rate = game.ascent_rate(jnp.asarray(step)) if callable(game.ascent_rate) else game.ascent_rate
    spread = None if game.relative_radius is None else deviations(x, targets, mask)

    def move(delta: PyTree, gradient: PyTree) -> PyTree:
        if spread is None:
            moved = player1_step(delta, gradient, rate=rate, radius=game.radius, rule=game.rule)
        else:
            assert game.relative_radius is not None
            moved = ellipsoid_step(delta, gradient, spread, game.relative_radius)
        return clip_to_bounds(inputs, moved, game.bounds)

    if delta is None:
        gradient = jax.grad(value, 1)(params, inputs) if x_gradient is None else x_gradient
        delta, steps = move(None, gradient), steps - 1
    return repeat(lambda d: move(d, delta_x_gradient(value, params, inputs, d)), delta, steps)


def _noise(position: Position) -> PyTree:
    _, _, x, game, _, targets, mask, key = position
    if key is None:
        raise UserError('The player "random" needs a new key in each step. Give it as key=.')
    if game.relative_radius is not None:
        return ellipsoid_noise(key, floats(x), deviations(x, targets, mask), game.relative_radius)
    if game.radius is None:
        raise UserError('The player "random" needs a relative_radius or a radius to move by.')
    return sphere_noise(key, floats(x), game.radius)


def _own_move(player: Player, position: Position) -> PyTree:
    """The Δx of a user's player, checked against x and held to a Euclidean radius."""
    cost, params, x, game, _, targets, mask, key = position
    if (radius := game.relative_radius) is not None and jnp.ndim(radius):  # One for each example.
        radius = jnp.expand_dims(radius, range(1, jax.tree.leaves(floats(x))[0].ndim))
    offered = {"relative_radius": radius, "mask": mask}
    signature = inspect.signature(player)
    keywords = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(cost, params, x, targets, key, **keywords)
    except TypeError as error:
        raise UserError(f"A player takes (cost, params, x, targets, key): {error}.") from None
    delta = player(cost, params, x, targets, key, **keywords)
    try:
        delta = floats(delta, like=x)
        chex.assert_trees_all_equal_shapes(*jax.tree.map(jnp.asarray, (delta, floats(x))))
    except (AssertionError, ValueError):
        wanted, given = (jax.tree.map(jnp.shape, tree) for tree in (x, delta))
        raise UserError(
            f"The player must return a Δx shaped like x, {wanted}, not {given}."
        ) from None
    delta = jax.tree.map(lambda d, leaf: jnp.asarray(d, jnp.result_type(leaf)), delta, floats(x))
    return delta if game.radius is None else project(delta, game.radius)


def player1_move(position: Position, delta_x: PyTree = None, x_gradient: PyTree = None) -> PyTree:
    """The float leaves of Δx after player 1's move from `delta_x`. None stands for Δx = 0.

    Only the ascent goes on from `delta_x`. `x_gradient` is ∇_x J(θ; x), which saves it a pass.
    """
    x, game = position.x, position.game
    if game.ascent_steps or has_floats(delta_x):
        check_movable("x", x)
    if delta_x is not None:
        delta_x = clip_to_bounds(floats(x), floats(delta_x, like=x), game.bounds)
    if not game.ascent_steps:
        return delta_x
    if game.player == "ascent":
        return _ascend(position, delta_x, x_gradient)
    delta = _own_move(game.player, position) if callable(game.player) else _noise(position)
    return clip_to_bounds(floats(x), delta, game.bounds)


def opening_move(position: Position) -> PyTree:
    """The Δx that player 1 reaches from 0 in one `saddle_step`, shaped like x."""
    delta, x = player1_move(position), position.x
    return with_zeros(x, optax.tree.zeros_like(floats(x)) if delta is None else delta)
