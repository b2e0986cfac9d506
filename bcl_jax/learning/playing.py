"""The game on a batch and a `TaskMemory`, which the methods that follow the paper share."""

import dataclasses
import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.data.tasks import Batch
from bcl_jax.errors import UserError
from bcl_jax.game.cost import PyTree
from bcl_jax.game.gamma import Gamma, task_weights
from bcl_jax.game.position import Position
from bcl_jax.game.saddle import Game, SaddleState, saddle_step
from bcl_jax.learning.descent import TrainState
from bcl_jax.learning.learner import Clock, Info
from bcl_jax.learning.memory import TaskMemory
from bcl_jax.learning.optimizers import with_clock
from bcl_jax.learning.problem import Problem
from bcl_jax.models.network import Weights


def check_game(tasks: int, gamma: Gamma, discount: chex.Numeric, game: Game) -> None:
    """Refuses weights γ and β that do not fit `tasks` tasks."""
    jax.eval_shape(lambda: task_weights(gamma, 0, tasks, discount=discount))
    if jnp.shape(game.beta) not in ((), (tasks,)):
        raise UserError(f"beta must be one number, or {tasks} numbers, one per task.")


def _weigh(batch: Batch, shares: jax.Array) -> Batch:
    """Gives each real example an equal part of its entry in `shares`."""
    return batch._replace(weight=shares * batch.weight / jnp.maximum(batch.weight.sum(), 1))


def weighted_batch(
    batch: Batch, memory: TaskMemory | None, gamma: jax.Array, task: jax.Array, key: jax.Array
) -> Batch:
    """`batch`, then as many stored examples, weighted so that Σ weight·loss estimates Σ γ_τ ℓ_τ.

    The estimate has no bias. Without a memory the batch stands alone.
    """
    batch = _weigh(batch, gamma[task])
    if memory is None:
        return batch
    replay = memory.sample(key, batch)
    count, size = (jnp.maximum(n, 1).astype(jnp.float32) for n in (memory.counts, memory.size))
    # Once a task has ended the memory holds it too, and it must not count twice.
    gamma = gamma.at[task].set(0)
    return batch.join(_weigh(replay, gamma[replay.task] / (count[replay.task] / size)))


def position_on(
    problem: Problem,
    weights: Weights,
    batch: Batch,
    losses: Callable[[jax.Array, jax.Array], jax.Array],
    game: Game,
    clock: Clock,
    key: jax.Array,
) -> Position:
    """The game over J = Σ weight·losses(logits, inputs) on a `weighted_batch`."""

    @functools.partial(jax.jit, inline=True)  # So that the game's passes share one trace.
    def cost(params: PyTree, x: jax.Array) -> jax.Array:
        logits, _ = problem.forward(Weights(params, weights.stats), x, key)
        return jnp.sum(batch.weight * losses(logits, x))

    beta = jnp.asarray(game.beta)[clock.task] if jnp.ndim(game.beta) else game.beta
    own = dataclasses.replace(game, beta=beta)
    return Position(cost, weights.params, problem.inputs(batch.x, key), own, clock.step)


def play(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    train: TrainState,
    position: Position,
    clock: Clock,
    key: jax.Array,
) -> tuple[TrainState, Info]:
    """One `saddle_step` from Δx = 0, on the position that `position_on` made with this key."""
    cost, params, x, game, _ = position
    state = SaddleState(params, train.opt_state, clock.step)
    played, _, info = saddle_step(
        cost, state, x, None, optimizer=with_clock(optimizer, clock), game=game
    )
    # Running statistics move once per update, on the clean batch.
    _, stats = problem.forward(train.weights, x, key)
    train = TrainState(Weights(played.params, stats), played.opt_state)
    return train, {"loss": info.clean_cost, "perturbed_loss": info.perturbed_cost}


def precise(problem: Problem) -> Problem:
    """`problem` in float32, for H's terms are small differences which bfloat16 would round away."""
    return dataclasses.replace(problem, compute_dtype="float32")
