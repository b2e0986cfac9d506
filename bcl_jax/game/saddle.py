"""One round of the game, as a gradient or as a step of an optimiser, and its diagnostics."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import PyTree, depends_on_first
from bcl_jax.game.cost import (
    cost_of_floats,
    delta_x_gradient,
    gradient_of_h,
    hamiltonian_terms,
    params_gradient,
)
from bcl_jax.game.moves import Position, opening_move, player1_move
from bcl_jax.game.perturbation import Bounds, floats, has_floats, perturb, with_zeros
from bcl_jax.game.players import player2_step
from bcl_jax.game.settings import Game, with_fields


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


def _play(position: Position, delta_x: PyTree, has_aux: bool) -> tuple[Any, ...]:
    """Player 1's move and what follows from it: `(∇_θ H, Δx, info, aux)`."""
    cost, params, x, game, *_ = position
    scalar = (lambda params, x: cost(params, x)[0]) if has_aux else cost
    value, inputs = cost_of_floats(scalar, x), floats(x)
    clean_pass = jax.value_and_grad(cost_of_floats(cost, x), (0, 1), has_aux=has_aux)
    output, (clean, x_gradient) = clean_pass(params, inputs)
    clean_cost, aux = output if has_aux else (output, None)
    delta = player1_move(position._replace(cost=scalar), delta_x, x_gradient)
    if delta_x is not None or game.ascent_steps:
        delta_x = with_zeros(x, delta)
    # XLA does not reliably merge equal passes of a deep network, so each is made only once.
    perturbed_cost, perturbed = (
        (clean_cost, clean)
        if delta is None
        else jax.value_and_grad(value)(params, perturb(inputs, delta))
    )
    gradient = gradient_of_h(value, params, inputs, clean, perturbed, game)
    return gradient, delta_x, SaddleInfo(clean_cost, perturbed_cost), aux


def value_and_grad(
    cost: Callable[..., Any], game: Game = Game(), has_aux: bool = False, **fields: Any
) -> Callable[..., tuple[Any, PyTree]]:
    """`jax.value_and_grad` with the game in it (Raghavan & Balaprakash 2021, Eq. 20).

        f(θ, x) = J(θ; x), ∇_θ H(Δx, θ),  where Δx is player 1's move from 0

    Args:
        cost: J, a scalar function `cost(params, x, ...)`. Player 1 moves the float leaves of `x`,
            which have a leading example axis, and leaves any further arguments alone.
        game: the hyper-parameters.
        has_aux: whether the cost returns `(value, aux)`, such as new batch statistics.
        **fields: any field of `Game`, in place of that in `game`.

    Returns:
        `f(params, x, ..., targets=None, mask=None, key=None, step=0)`, which gives `(J, ∇_θ H)`,
            or `((J, aux), ∇_θ H)` with the aux of the clean pass. `targets`, `mask` and `key` are
            as in `saddle_step`, and `step` is for a schedule in `game.ascent_rate`. The cost gets
            those of them that it has a parameter for, and all other arguments.

    Examples:
        >>> import bcl_jax, jax.numpy as jnp
        >>> cost = lambda w, x, y: jnp.mean((x @ w - y) ** 2)
        >>> w, x, y = jnp.ones(1), jnp.array([[1.0], [2.0]]), jnp.zeros(2)
        >>> f = bcl_jax.value_and_grad(cost, bcl_jax.Game(lookahead_steps=0))
        >>> value, gradient = f(w, x, y, targets=y)
        >>> float(value), round(float(gradient[0]), 2)  # Without the game it is 5.
        (2.5, 5.89)
    """
    if not isinstance(game, Game):  # JAX's takes `argnums` in this place.
        raise UserError(f"The second argument of value_and_grad is a Game, not {game!r}.")
    game = with_fields(game, **fields)

    def value_and_gradient(
        params: PyTree,
        x: PyTree,
        *args: Any,
        targets: PyTree = None,
        mask: jax.Array | None = None,
        key: jax.Array | None = None,
        step: chex.Numeric | None = None,
        **kwargs: Any,
    ) -> tuple[Any, PyTree]:
        shared = {"targets": targets, "mask": mask, "key": key, "step": step}
        unfilled = list(inspect.signature(cost).parameters)[2 + len(args) :]
        kwargs |= {name: shared[name] for name in unfilled if shared.get(name) is not None}

        def bound(params: PyTree, x: PyTree) -> Any:
            return cost(params, x, *args, **kwargs)

        position = Position(bound, params, x, game, 0 if step is None else step, targets, mask, key)
        gradient, _, info, aux = _play(position, None, has_aux)
        return (info.clean_cost, aux) if has_aux else info.clean_cost, gradient

    return value_and_gradient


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
    key: jax.Array | None = None,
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
        key: a new random key for each step, if `game.player` draws anything.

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
    if bounds is not None:
        game = dataclasses.replace(game, bounds=bounds)
    if game.lookahead_steps:
        cost = _without_frozen_gradients(cost, optimizer, state)
    position = Position(cost, state.params, x, game, state.step, targets, mask, key)
    gradient, delta_x, info, aux = _play(position, delta_x, has_aux)
    params, opt_state = player2_step(state.params, gradient, optimizer, state.opt_state)
    state = SaddleState(params, opt_state, optax.safe_increment(state.step))
    return (state, delta_x, info, aux) if has_aux else (state, delta_x, info)


def diagnose(position: Position) -> tuple[dict[str, jax.Array], PyTree]:
    """H, its terms, and the norms of Δx and both gradients after player 1's move; and that Δx."""
    cost, params, x, game, *_ = position
    # The terms need this precision, and with it throughout the compiler can share their passes.
    with jax.default_matmul_precision("highest"):
        delta_x = opening_move(position)
        terms = hamiltonian_terms(cost, params, x, delta_x, game)
        # With player 1 switched off, x may be token ids alone.
        x_gradient = delta_x_gradient(cost, params, x, delta_x) if has_floats(x) else None
        vectors = {
            "delta_x": floats(delta_x),
            "delta_x_gradient": floats(x_gradient),
            "params_gradient": params_gradient(cost, params, x, delta_x, game),
        }
    figures = {"H": terms.cost + terms.forgetting + terms.generalization}
    figures |= {f"H_{name}": term for name, term in terms._asdict().items()}
    return figures | {f"{name}_norm": optax.tree.norm(v) for name, v in vectors.items()}, delta_x
