"""The saddle-point step, in which player 1 moves and then player 2, and its diagnostics."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import UserError, check_choice, check_count, check_range
from bcl_jax.common.pytrees import PyTree, depends_on_first
from bcl_jax.game.cost import (
    Cost,
    check_settings,
    cost_of_floats,
    delta_x_gradient,
    gradient_of_h,
    hamiltonian_terms,
    params_gradient,
    repeat,
)
from bcl_jax.game.perturbation import (
    Bounds,
    check_bounds,
    check_movable,
    clip_to_bounds,
    floats,
    has_floats,
    perturb,
    with_zeros,
)
from bcl_jax.game.players import RULES, deviations, ellipsoid_step, player1_step, player2_step

_REAL = ("beta", "ascent_rate", "radius", "relative_radius", "lookahead_rate", "bounds")
_STATIC = ("ascent_steps", "rule", "lookahead_steps", "exact")
_UNSET: Any = object()  # None is a radius too: that of no limit.
RELATIVE_RADIUS = 0.2
LOOKAHEAD_RATE, LOOKAHEAD_LIMIT = 0.001, 0.1
NEEDS_RADIUS = "rule and ascent_rate act only in a Euclidean ball. Give a radius too, such as 3.0."


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Game:
    """The hyper-parameters of the game: a pytree whose leaves are the real-valued ones.

    Player 1 perturbs the inputs and player 2 moves the weights (Raghavan & Balaprakash 2021):

        min over θ  max over Δx in Ω_x  of  H(Δx, θ)

    By default Ω_x is in the data's own units. With Σ the covariance of the batch's inputs given
    their targets, and g an example's gradient, player 1 moves it by

        Δx = r·Σg/√(gᵀΣg),  the worst point of the ellipsoid ΔxᵀΣ⁺Δx ≤ r²

    With a `radius`, Ω_x is the Euclidean ball ‖Δx‖ ≤ r, in which player 1 steps by its `rule`.

    Attributes:
        beta: β, the weight of J in H.
        ascent_steps: ζ_x, player 1's moves in one step. 0 switches player 1 off.
        relative_radius: r of the ellipsoid, in standard deviations: 0.2 unless a `radius` is
            given in its place. An array gives each example its own.
        radius: r of the ball, in the units of x, or None for no limit. An array gives each example
            its own.
        ascent_rate: α, player 1's step size in the ball, or an optax schedule of the number of
            steps played. A schedule is static under `jit`, so each new one compiles anew.
        rule: player 1's rule in the ball, as in `player1_step`.
        lookahead_steps: ζ_θ, as in `hamiltonian`. 0 drops the forgetting term.
        lookahead_rate: the look-ahead's learning rate, as in `hamiltonian`. By default it is 0.001,
            and lower wherever the forgetting term would change ∇J by more than a tenth.
        exact: whether player 2 differentiates through the look-ahead.
        bounds: `(low, high)`, the range of x + Δx as in `saddle_step`, or None for any value.

    Examples:
        >>> import bcl_jax, jax
        >>> jax.tree.leaves(bcl_jax.Game(radius=0.5, bounds=(0.0, 1.0)))
        [1.0, 0.1, 0.5, 0.0, 1.0]
    """

    beta: chex.Numeric = 1.0
    ascent_steps: int = 1
    ascent_rate: optax.ScalarOrSchedule = 0.1
    radius: chex.Numeric | None = _UNSET
    relative_radius: chex.Numeric | None = _UNSET
    rule: str = "paper"
    lookahead_steps: int = 1
    lookahead_rate: chex.Numeric | None = None
    exact: bool = False
    bounds: Bounds | None = None

    def __post_init__(self) -> None:
        radius, relative = self.radius, self.relative_radius
        if radius is _UNSET:
            radius = None
            if relative is _UNSET or relative is None:
                relative = RELATIVE_RADIUS
                if self.rule != Game.rule or self.ascent_rate is not Game.ascent_rate:
                    raise UserError(NEEDS_RADIUS)
        # `dataclasses.replace(game, radius=...)` brings the default along, as this very object.
        elif relative is _UNSET or (radius is not None and relative is RELATIVE_RADIUS):
            relative = None
        if radius is not None and relative is not None:
            raise UserError("Give radius or relative_radius, and set the other to None.")
        vars(self).update(radius=radius, relative_radius=relative)
        check_settings(self.beta, self.lookahead_steps, settings_of_h(self)["lookahead_rate"])
        check_count("ascent_steps", self.ascent_steps, 0)
        check_range("ascent_rate", self.ascent_rate)
        check_range("radius", self.radius)
        check_range("relative_radius", self.relative_radius)
        check_choice("rule", self.rule, RULES)
        check_bounds(self.bounds)

    def tree_flatten(self) -> tuple[list[PyTree], tuple[object, ...]]:
        """For JAX: the real-valued hyper-parameters as leaves, and the static ones."""
        real = {name: getattr(self, name) for name in _REAL}
        # A function cannot be traced. A callable pytree, such as `jax.tree_util.Partial`, can.
        is_function = callable(self.ascent_rate) and jax.tree_util.all_leaves([self.ascent_rate])
        schedule = self.ascent_rate if is_function else None
        if is_function:
            real["ascent_rate"] = None
        return list(real.values()), (schedule, *(getattr(self, name) for name in _STATIC))

    @classmethod
    def tree_unflatten(cls, static: tuple[object, ...], real: list[PyTree]) -> "Game":
        """For JAX: the inverse of `tree_flatten`."""
        # This skips the checks, since JAX also builds trees of gradients and of placeholders.
        game, (schedule, *others) = object.__new__(cls), static
        vars(game).update(zip(_STATIC + _REAL, (*others, *real), strict=True))
        if schedule is not None:
            vars(game)["ascent_rate"] = schedule
        return game


GAME_FIELDS = tuple(field.name for field in dataclasses.fields(Game))


def with_fields(game: Game, **fields: Any) -> Game:
    """A copy of `game` with these fields, as the keywords of `bcl` and the config keys give them.

    A radius of either kind replaces the game's. If `fields` has both, the relative one counts.
    """
    for name in fields:
        check_choice("setting", name, GAME_FIELDS)
    relative = fields.get("relative_radius", game.relative_radius)
    if relative is not None and "radius" not in fields and fields.keys() & {"rule", "ascent_rate"}:
        raise UserError(NEEDS_RADIUS)
    if fields.get("relative_radius") is not None:
        fields["radius"] = None
    elif "radius" in fields:
        fields["relative_radius"] = None
    else:
        fields.pop("relative_radius", None)
    return dataclasses.replace(game, **fields)


def settings_of_h(game: Game) -> dict[str, Any]:
    """The game's keyword arguments for `hamiltonian`."""
    settings = {name: getattr(game, name) for name in ("beta", "lookahead_steps", "exact")}
    rate = LOOKAHEAD_RATE if game.lookahead_rate is None else game.lookahead_rate
    return settings | {"lookahead_rate": rate}


class SaddleState(NamedTuple):
    """The state that one `saddle_step` hands to the next.

    Attributes:
        params: θ, player 2's weights.
        opt_state: the state of its optimiser.
        step: the number of steps played, which a schedule in `Game.ascent_rate` sees.
    """

    params: PyTree
    opt_state: optax.OptState
    step: jax.Array


class SaddleInfo(NamedTuple):
    """The diagnostics of one `saddle_step`, taken before player 2's move.

    Attributes:
        clean_cost: J(θ; x).
        perturbed_cost: J(θ; x + Δx), after player 1's moves.
    """

    clean_cost: jax.Array
    perturbed_cost: jax.Array


def saddle_init(params: PyTree, optimizer: optax.GradientTransformation) -> SaddleState:
    """The state before the first `saddle_step`.

    Args:
        params: the initial weights θ, a pytree of floats.
        optimizer: player 2's optax optimiser.

    Returns:
        The weights, a fresh optimiser state and a step count of 0.

    Examples:
        >>> import bcl_jax, jax.numpy as jnp, optax
        >>> state = bcl_jax.saddle_init(jnp.zeros(2), optax.adam(0.001))
        >>> state.params.tolist(), int(state.step)
        ([0.0, 0.0], 0)
    """
    return SaddleState(params, optimizer.init(params), jnp.zeros((), jnp.int32))


def _without_frozen_gradients(
    cost: Callable[[PyTree, PyTree], Any],
    optimizer: optax.GradientTransformation,
    state: SaddleState,
) -> Callable[[PyTree, PyTree], Any]:
    """`cost` with no gradient in the weights that the optimiser holds still.

    The look-ahead would else move them, which can turn the sign of the other weights' gradient.
    """
    params = state.params
    moves = depends_on_first(lambda g: optimizer.update(g, state.opt_state, params)[0], params)
    if all(moves):
        return cost
    moves = jax.tree.unflatten(jax.tree.structure(params), moves)

    def hold(moving: bool, leaf: jax.Array) -> jax.Array:
        return leaf if moving else jax.lax.stop_gradient(leaf)

    return lambda params, x: cost(jax.tree.map(hold, moves, params), x)


def saddle_step(
    cost: Callable[[PyTree, PyTree], Any],
    state: SaddleState,
    x: PyTree,
    delta_x: PyTree,
    *,
    optimizer: optax.GradientTransformation,
    game: Game,
    has_aux: bool = False,
    bounds: Bounds | None = None,
    targets: PyTree = None,
    mask: jax.Array | None = None,
) -> tuple[Any, ...]:
    """One round of the game over H (Raghavan & Balaprakash 2021, Theorem 2).

        ζ_x times:  Δx moves up g = ∇_Δx H(Δx, θ) within Ω_x, as `Game` describes
        once:       θ ← optimizer(θ, ∇_θ H(Δx, θ))

    Args:
        cost: J, any scalar function `cost(params, x)` of two pytrees.
        state: from `saddle_init` or the last step.
        x: the inputs. Player 1 moves the float leaves, which have a leading example axis. Integer,
            boolean and PRNG key leaves of any shape reach the cost unmoved.
        delta_x: the last step's Δx, to play on a fixed batch. On a fresh one pass None, to start
            from 0. One pass then serves the cost, the first ascent step and the first look-ahead
            step.
        optimizer: player 2's optax optimiser. What it freezes stays still in the look-ahead too.
        game: the hyper-parameters.
        has_aux: whether the cost returns `(value, aux)`, such as new batch statistics.
        bounds: `(low, high)`, in place of `game.bounds`. A Δx that is passed in, and each move
            once it is within Ω_x, is clipped so that low ≤ x + Δx ≤ high. The limits
            are numbers or arrays, and may be traced or infinite. The same pair holds for every
            float leaf, and must broadcast against each. An entry of `x` that is outside already
            is not moved further out.
        targets: each example's class, as integers or booleans, or its values, as floats. A relative
            radius then measures how examples with the same target differ, and without them how
            all differ.
        mask: which examples are real. Padding then takes no part in that measure.

    Returns:
        `(state, delta_x, info)`, and with `has_aux` the aux of the clean pass J(θ; x) as a fourth
            result. Δx is shaped like `x`, with zeros of the leaf's own dtype where that is not a
            float. None stays None if `game.ascent_steps` is 0.

    Raises:
        UserError: if player 1 is to move and `x` has no float leaf, or the bounds are malformed.

    Examples:
        >>> import bcl_jax, jax.numpy as jnp, optax
        >>> cost = lambda w, x: jnp.mean((x @ w - 1) ** 2)
        >>> x, sgd = jnp.array([[0.0, 1.0], [0.5, 0.2], [0.9, 0.8]]), optax.sgd(0.1)
        >>> state = bcl_jax.saddle_init(jnp.array([0.5, 2.0]), sgd)
        >>> state, delta_x, info = bcl_jax.saddle_step(
        ...     cost, state, x, None, optimizer=sgd, game=bcl_jax.Game(), bounds=(0, 1)
        ... )
        >>> bool(info.perturbed_cost > info.clean_cost), float((x + delta_x).max())
        (True, 1.0)
    """
    check_bounds(bounds)
    bounds = game.bounds if bounds is None else bounds
    if game.ascent_steps or has_floats(delta_x):
        check_movable("x", x)
    params, inputs = state.params, floats(x)
    rate = game.ascent_rate(state.step) if callable(game.ascent_rate) else game.ascent_rate
    if game.lookahead_steps:
        cost = _without_frozen_gradients(cost, optimizer, state)
    full_cost = cost_of_floats(cost, x)
    relative = game.ascent_steps and game.relative_radius is not None
    spread = deviations(x, targets, mask) if relative else None

    def value(params: PyTree, inputs: PyTree) -> jax.Array:
        return full_cost(params, inputs)[0] if has_aux else full_cost(params, inputs)

    def move(delta: PyTree, gradient: PyTree) -> PyTree:
        if spread is None:
            moved = player1_step(delta, gradient, rate=rate, radius=game.radius, rule=game.rule)
        else:
            assert game.relative_radius is not None
            moved = ellipsoid_step(delta, gradient, spread, game.relative_radius)
        return clip_to_bounds(inputs, moved, bounds)

    clean_pass = jax.value_and_grad(full_cost, (0, 1), has_aux=has_aux)
    output, (clean, x_gradient) = clean_pass(params, inputs)
    clean_cost, aux = output if has_aux else (output, None)

    delta, moves = None, game.ascent_steps
    if delta_x is not None:
        delta = clip_to_bounds(inputs, floats(delta_x, like=x), bounds)
    elif moves:
        delta, moves = move(None, x_gradient), moves - 1
    delta = repeat(lambda d: move(d, delta_x_gradient(value, params, inputs, d)), delta, moves)
    if delta_x is not None or game.ascent_steps:
        delta_x = with_zeros(x, delta)

    # XLA does not reliably merge equal passes of a deep network, so each is made only once.
    perturbed_cost, perturbed = (
        (clean_cost, clean)
        if delta is None
        else jax.value_and_grad(value)(params, perturb(inputs, delta))
    )
    limit = LOOKAHEAD_LIMIT if game.lookahead_rate is None else None
    gradient = gradient_of_h(
        value, params, inputs, clean, perturbed, limit=limit, **settings_of_h(game)
    )
    info = SaddleInfo(clean_cost, perturbed_cost)
    params, opt_state = player2_step(params, gradient, optimizer, state.opt_state)
    state = SaddleState(params, opt_state, optax.safe_increment(state.step))
    return (state, delta_x, info, aux) if has_aux else (state, delta_x, info)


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
    """

    cost: Cost
    params: PyTree
    x: PyTree
    game: Game
    step: chex.Numeric = 0
    targets: PyTree = None
    mask: jax.Array | None = None


def opening_move(position: Position) -> PyTree:
    """The Δx that player 1 reaches from 0 in one `saddle_step`."""
    cost, params, x, game, step, targets, mask = position
    idle = optax.set_to_zero()
    state = SaddleState(params, idle.init(params), jnp.asarray(step))
    _, delta_x, _ = saddle_step(
        cost, state, x, None, optimizer=idle, game=game, targets=targets, mask=mask
    )
    return with_zeros(x, optax.tree.zeros_like(floats(x))) if delta_x is None else delta_x


def diagnose(position: Position) -> tuple[dict[str, jax.Array], PyTree]:
    """H, its terms, and the norms of Δx and both gradients after player 1's move; and that Δx."""
    cost, params, x, game, *_ = position
    # The terms need this precision, and with it throughout the compiler can share their passes.
    with jax.default_matmul_precision("highest"):
        delta_x, settings = opening_move(position), settings_of_h(game)
        terms = hamiltonian_terms(cost, params, x, delta_x, **settings)
        # With player 1 switched off, x may be token ids alone.
        x_gradient = delta_x_gradient(cost, params, x, delta_x) if has_floats(x) else None
        vectors = {
            "delta_x": floats(delta_x),
            "delta_x_gradient": floats(x_gradient),
            "params_gradient": params_gradient(cost, params, x, delta_x, **settings),
        }
    figures = {"H": terms.cost + terms.forgetting + terms.generalization}
    figures |= {f"H_{name}": term for name, term in terms._asdict().items()}
    return figures | {f"{name}_norm": optax.tree.norm(v) for name, v in vectors.items()}, delta_x
