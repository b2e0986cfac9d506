"""The game as it stands on one batch, and what can be read off it."""

from typing import NamedTuple

import chex
import jax
import optax

from bcl_jax.game.cost import Cost, PyTree, delta_x_gradient, hamiltonian_terms, params_gradient
from bcl_jax.game.saddle import Game, SaddleState, saddle_step


class Position(NamedTuple):
    """All that one `saddle_step` plays on."""

    cost: Cost
    params: PyTree
    x: PyTree
    game: Game
    step: chex.Numeric = 0
    """What a schedule in `game.ascent_rate` sees."""


def settings_of_h(game: Game) -> dict[str, PyTree]:
    """The keyword arguments of `hamiltonian`."""
    return {k: getattr(game, k) for k in ("beta", "lookahead_steps", "lookahead_rate", "exact")}


def opening_move(position: Position) -> PyTree:
    """The Δx that player 1 reaches from 0 in one `saddle_step`."""
    cost, params, x, game, step = position
    idle = optax.set_to_zero()
    state = SaddleState(params, idle.init(params), jax.numpy.asarray(step))
    _, delta_x, _ = saddle_step(cost, state, x, None, optimizer=idle, game=game)
    return optax.tree.zeros_like(x) if delta_x is None else delta_x


def diagnose(position: Position) -> tuple[dict[str, jax.Array], PyTree]:
    """H, its terms, and the norms of Δx and both gradients after player 1's move; and that Δx."""
    cost, params, x, game, _ = position
    # The terms need this precision, and with it throughout the compiler can share their passes.
    with jax.default_matmul_precision("highest"):
        delta_x, settings = opening_move(position), settings_of_h(game)
        terms = hamiltonian_terms(cost, params, x, delta_x, **settings)
        vectors = {
            "delta_x": delta_x,
            "delta_x_gradient": delta_x_gradient(cost, params, x, delta_x),
            "params_gradient": params_gradient(cost, params, x, delta_x, **settings),
        }
    figures = {"H": terms.cost + terms.forgetting + terms.generalization}
    figures |= {f"H_{name}": term for name, term in terms._asdict().items()}
    return figures | {f"{name}_norm": optax.tree.norm(v) for name, v in vectors.items()}, delta_x
