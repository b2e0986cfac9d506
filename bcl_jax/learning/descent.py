"""A network in training, and one step of it."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import optax

from bcl_jax.game.cost import PyTree
from bcl_jax.game.players import player2_step
from bcl_jax.learning.learner import Clock, Info
from bcl_jax.learning.optimizers import with_clock
from bcl_jax.models.network import Weights

T = TypeVar("T")


class TrainState(NamedTuple):
    """A network in training. One optimiser state lasts the whole run."""

    weights: Weights
    opt_state: optax.OptState


def start_training(weights: Weights, optimizer: optax.GradientTransformation) -> TrainState:
    """The state before the first step."""
    return TrainState(weights, optimizer.init(weights.params))


def descend(
    state: TrainState,
    gradient: PyTree,
    stats: PyTree,
    optimizer: optax.GradientTransformation,
    clock: Clock,
) -> TrainState:
    """Takes one optimiser step along `gradient`, and adopts the statistics `stats`."""
    params, opt_state = player2_step(
        state.weights.params, gradient, with_clock(optimizer, clock), state.opt_state
    )
    return TrainState(Weights(params, stats), opt_state)


def minimize(
    objective: Callable[[Weights], tuple[jax.Array, tuple[PyTree, T]]],
    state: TrainState,
    optimizer: optax.GradientTransformation,
    clock: Clock,
) -> tuple[TrainState, Info, T]:
    """Descends `objective(weights) → loss, (statistics, extra)`, and passes the extra on."""
    (loss, (stats, extra)), gradient = jax.value_and_grad(
        lambda params: objective(state.weights._replace(params=params)), has_aux=True
    )(state.weights.params)
    return descend(state, gradient, stats, optimizer, clock), {"loss": loss}, extra
