"""Whether a point is a saddle of H, and whether play returns to it (Theorems 1 and 2)."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from bcl_jax.common.errors import UserError, check_count, check_positive
from bcl_jax.common.pytrees import PyTree
from bcl_jax.game.cost import Cost, cost_of_floats, delta_x_gradient, hamiltonian, params_gradient
from bcl_jax.game.moves import Position, opening_move
from bcl_jax.game.perturbation import check_movable, clip_to_bounds, floats, perturb
from bcl_jax.game.players import as_rows, deviations, from_rows, nonzero, player1_step, project
from bcl_jax.game.saddle import saddle_init, saddle_step
from bcl_jax.game.settings import Game

PLANE_POINTS = 15
POWER_ITERATIONS = 8


class Plane(NamedTuple):
    """H around the point, which lies in the middle. See `Balance.plane`."""

    player1: np.ndarray
    player2: np.ndarray
    h: np.ndarray


class Play(NamedTuple):
    """Rounds of the game on fixed inputs. See `Balance.pushed`."""

    h: np.ndarray
    distance: np.ndarray


class Balance(NamedTuple):
    """The result of `check_balance`. The gains are lower bounds, from a search of limited length.

    Attributes:
        h: H at the point.
        player1_gain: how far player 1 alone can raise H.
        player2_gain: how far player 2 alone can lower it.
        tolerance: the share of |H| that counts as no gain.
        plane: H around the point. `plane.h[i, j]` is H after θ has moved by `plane.player2[i]`
            against its gradient, and Δx by `plane.player1[j]` radii along its own.
        pushed: play after the push. `pushed.h` is H and `pushed.distance` is θ's distance from
            the point in lengths of the push, at the start and after each round.
        unpushed: the same for play from the point itself.
        gap: the distance between the two plays' θ at each of their entries, in lengths of the push.
    """

    h: float
    player1_gain: float
    player2_gain: float
    tolerance: float
    plane: Plane
    pushed: Play
    unpushed: Play
    gap: np.ndarray

    @property
    def is_saddle(self) -> bool:
        """Whether neither player gains more than `tolerance`·|H| (Eq. 28)."""
        return max(self.player1_gain, self.player2_gain) <= self.tolerance * abs(self.h)


@dataclasses.dataclass(frozen=True)
class _Point:
    """A point (Δx, θ) of the game on fixed inputs, all of them floats."""

    cost: Cost
    game: Game
    params: PyTree
    x: PyTree
    delta_x: PyTree

    def h(self, params: PyTree, delta_x: PyTree) -> jax.Array:
        return hamiltonian(self.cost, params, self.x, delta_x, self.game)

    def move(self, delta_x: PyTree, direction: PyTree, length: chex.Numeric) -> PyTree:
        """Moves each example's Δx by `length` radii, then back within the radius and bounds."""
        radius: Any = self.game.radius
        moved = player1_step(delta_x, direction, rate=length * radius, radius=radius, rule="unit")
        return clip_to_bounds(self.x, moved, self.game.bounds)

    def ascent(self, delta_x: PyTree) -> Callable[[jax.Array], PyTree]:
        """Player 1's moves from `delta_x`, by their length in radii."""
        gradient = delta_x_gradient(self.cost, self.params, self.x, delta_x)
        return lambda length: self.move(delta_x, gradient, length)

    def descent(self, params: PyTree) -> Callable[[jax.Array], PyTree]:
        """Player 2's moves from `params`, by their length."""
        direction = _unit(params_gradient(self.cost, params, self.x, self.delta_x, self.game))
        return lambda length: optax.tree.add_scale(params, -length, direction)

    @property
    def scale(self) -> jax.Array:
        """‖θ‖, or 1 for weights of 0."""
        return nonzero(optax.tree.norm(self.params))


def _unit(tree: PyTree) -> PyTree:
    return optax.tree.scale(1 / nonzero(optax.tree.norm(tree)), tree)


def _gain(
    payoff: Callable[[PyTree], jax.Array],
    moves: Callable[[PyTree], Callable[[jax.Array], PyTree]],
    start: PyTree,
    length: jax.Array,
    steps: int,
) -> jax.Array:
    """The payoff's rise in a line search, which lengthens good moves and shortens bad ones."""

    def attempt(_: int, carry: PyTree) -> PyTree:
        point, best, length = carry
        moved = moves(point)(length)
        better = (value := payoff(moved)) > best
        return optax.tree.where(better, (moved, value, 1.5 * length), (point, best, length / 2))

    first = payoff(start)
    return jax.lax.fori_loop(0, steps, attempt, (start, first, length))[1] - first


def _gains(point: _Point, steps: int) -> tuple[jax.Array, jax.Array]:
    def cost(delta_x: PyTree) -> jax.Array:
        return point.cost(point.params, perturb(point.x, delta_x))

    def saving(params: PyTree) -> jax.Array:
        return -point.h(params, point.delta_x)

    return (
        _gain(cost, point.ascent, point.delta_x, jnp.full_like(point.scale, 0.5), steps),
        _gain(saving, point.descent, point.params, point.scale / 100, steps),
    )


def _length_for_rise(
    point: _Point, move: Callable[[jax.Array], PyTree], rise: chex.Numeric
) -> jax.Array:
    """The length at which a move of θ has raised H by `rise`·|H|, or else 4‖θ‖."""
    h = point.h(point.params, point.delta_x)
    lengths = point.scale * jnp.geomspace(1e-4, 4, 48, dtype=h.dtype)
    risen = jax.lax.map(lambda b: point.h(move(b), point.delta_x), lengths) > h + rise * jnp.abs(h)
    return lengths[risen.at[-1].set(True).argmax()]


def _plane(point: _Point) -> Plane:
    ascend, descend = point.ascent(point.delta_x), point.descent(point.params)
    marks = jnp.linspace(-1, 1, PLANE_POINTS, dtype=point.scale.dtype)
    # The plane reaches to where player 2 has overshot, so that any valley lies within it.
    player2 = marks * _length_for_rise(point, descend, 0.25)

    def row(length: jax.Array) -> jax.Array:
        params = descend(length)
        # Only the last term of H depends on Δx.
        rest = point.h(params, None) - point.cost(params, point.x)
        return rest + jax.lax.map(lambda a: point.cost(params, perturb(point.x, ascend(a))), marks)

    return Plane(marks, player2, jax.lax.map(row, player2))  # type: ignore[arg-type]


def _curvature(point: _Point, params: PyTree, key: jax.Array) -> jax.Array:
    """The largest eigenvalue of J's Hessian in θ, by size."""
    perturbed = perturb(point.x, point.delta_x)
    _, times_hessian = jax.vjp(lambda p: jax.grad(point.cost)(p, perturbed), params)
    start = optax.tree.random_like(key, params)
    return optax.tree.norm(
        jax.lax.fori_loop(0, POWER_ITERATIONS, lambda _, v: times_hessian(_unit(v))[0], start)
    )


def _plays(point: _Point, push: chex.Numeric, steps: int, key: jax.Array) -> tuple[Play, jax.Array]:
    """Play from the pushed point and from the point itself, along a last axis; and their gap."""
    game, keys = point.game, jax.random.split(key, 3)
    noise = _unit(optax.tree.random_like(keys[0], point.params))
    # In many dimensions a random direction is nearly flat, so the push is sized by its effect.
    length = _length_for_rise(point, lambda b: optax.tree.add_scale(point.params, b, noise), push)
    jolt = optax.tree.random_like(keys[1], point.delta_x)
    pushed = (
        optax.tree.add_scale(point.params, length, noise),
        point.move(point.delta_x, jolt, 0.25),
    )
    starts = jax.tree.map(lambda *both: jnp.stack(both), pushed, (point.params, point.delta_x))
    curvature = jax.lax.map(lambda params: _curvature(point, params, keys[2]), starts[0]).max()

    # Theorem 2 wants learning rates that fall to 0 but sum to infinity.
    def decaying(rate: optax.ScalarOrSchedule) -> optax.Schedule:
        first = rate(jnp.int32(0)) if callable(rate) else rate
        return lambda step: first / (1 + jnp.asarray(step, curvature.dtype)) ** 0.3

    sgd = optax.sgd(decaying(1 / nonzero(curvature)))
    game = dataclasses.replace(game, ascent_rate=decaying(game.ascent_rate))

    def pushes(one: PyTree, other: PyTree) -> jax.Array:
        return optax.tree.norm(optax.tree.sub(one, other)) / length

    def one_round(carry: PyTree) -> tuple[PyTree, Play]:
        state, delta_x = carry
        record = Play(point.h(state.params, delta_x), pushes(state.params, point.params))  # type: ignore[arg-type]
        played = saddle_step(point.cost, state, point.x, delta_x, optimizer=sgd, game=game)
        return played[:2], record

    def both(carry: PyTree, _: None) -> PyTree:
        gap = pushes(*(jax.tree.map(operator.itemgetter(i), carry[0].params) for i in (0, 1)))
        carry, records = jax.lax.map(one_round, carry)
        return carry, (records, gap)

    states = jax.vmap(lambda params: saddle_init(params, sgd))(starts[0])
    return jax.lax.scan(both, (states, starts[1]), length=steps + 1)[1]


def _as_ball(position: Position, delta_x: PyTree) -> tuple[Position, PyTree]:
    """The same game and Δx in coordinates a, with Δx = aE, in which the ellipsoid is a ball."""
    cost, params, x, game, _, targets, mask, _ = position
    spread, radius = deviations(x, targets, mask), game.relative_radius

    def cost_at(params: PyTree, a: jax.Array) -> jax.Array:
        moved = clip_to_bounds(floats(x), from_rows(a @ spread, floats(x)), game.bounds)
        return cost_of_floats(cost, x)(params, perturb(floats(x), moved))

    ball = dataclasses.replace(
        game, radius=radius, relative_radius=None, rule="unit", ascent_rate=radius, bounds=None
    )
    if delta_x is not None:
        delta_x = jnp.linalg.lstsq(spread.T, as_rows(floats(delta_x, like=x)).T)[0].T
    return Position(cost_at, params, jnp.zeros((len(spread),) * 2, spread.dtype), ball), delta_x


def check_balance(
    cost: Cost,
    params: PyTree,
    x: PyTree,
    delta_x: PyTree = None,
    *,
    game: Game,
    targets: PyTree = None,
    mask: jax.Array | None = None,
    steps: int = 100,
    push: float = 1.0,
    tolerance: float = 0.001,
    seed: int = 0,
) -> Balance:
    """Measures how near (Δx, θ) is to a saddle of H (Raghavan & Balaprakash 2021, Eq. 28).

        H(Δx', θ) ≤ H(Δx, θ) ≤ H(Δx, θ')  for all Δx' within the radius and bounds, and all θ'

    Each player searches alone along its gradient. Then both are pushed in random directions and
    play on, with Δx carried along and plain SGD at the inverse of J's curvature.

    Args:
        cost: J, any scalar function `cost(params, x)` of two pytrees.
        params: θ.
        x: the inputs, as in `saddle_step`.
        delta_x: Δx, which is first brought within the radius and bounds. By default, what player 1
            reaches from 0 in one `saddle_step`.
        game: the hyper-parameters, which must include a radius of either kind. Player 1 ascends,
            whatever `game.player` is, since a saddle is defined by its best move.
        targets: as in `saddle_step`.
        mask: as in `saddle_step`.
        steps: the moves in each player's search, and the rounds of play.
        push: the share of |H| by which θ's push raises H. Δx is pushed by a quarter of the radius.
        tolerance: the share of |H| that counts as no gain.
        seed: draws the push.

    Returns:
        Each player's gain, H around the point, and the play after the push.

    Raises:
        UserError: if the game has no radius, `x` has no float leaf, or H is not finite.

    Examples:
        >>> import bcl_jax, jax.numpy as jnp
        >>> cost = lambda w, x: jnp.mean((x @ w - 1) ** 2)
        >>> game = bcl_jax.Game(radius=0.1, lookahead_steps=0)
        >>> bcl_jax.check_balance(cost, jnp.zeros(2), jnp.eye(2), game=game, steps=3).is_saddle
        False
    """
    check_count("steps", steps, 1, 10**6)
    check_count("seed", seed, 0)
    check_positive("push", push)
    check_positive("tolerance", tolerance)
    if game.radius is None and game.relative_radius is None:
        raise UserError("Without a radius player 1 gains without bound. Give the game one.")
    check_movable("x", x)
    game = dataclasses.replace(game, player="ascent")

    def measure(params: PyTree, x: PyTree, delta_x: PyTree) -> PyTree:
        position = Position(cost, params, x, game, targets=targets, mask=mask)
        if game.relative_radius is not None:
            position, delta_x = _as_ball(position, delta_x)
        x, ball = position.x, position.game
        opening = opening_move(position) if delta_x is None else delta_x
        opening = project(floats(opening, like=x), ball.radius)
        opening = clip_to_bounds(floats(x), opening, ball.bounds)
        point = _Point(cost_of_floats(position.cost, x), ball, params, floats(x), opening)
        h = point.h(params, point.delta_x)
        gains = _gains(point, steps)
        return h, gains, _plane(point), *_plays(point, push, steps, jax.random.key(seed))

    with jax.default_matmul_precision("highest"):
        h, gains, plane, plays, gap = jax.device_get(jax.jit(measure)(params, x, delta_x))
    if not np.isfinite(h):
        raise UserError(f"H is {h} at this point, so there is no balance to check.")
    pushed, unpushed = map(Play, plays.h.T, plays.distance.T)
    player1, player2 = map(float, gains)
    return Balance(float(h), player1, player2, tolerance, plane, pushed, unpushed, gap)
