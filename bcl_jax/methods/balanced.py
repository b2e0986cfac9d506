"""Balanced Continual Learning, as the paper's equations state it."""

import dataclasses
import functools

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
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.memory import TaskMemory
from bcl_jax.learning.optimizers import with_clock
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.rehearsal import rehearsal_learner
from bcl_jax.models.network import Weights


def _weigh(batch: Batch, shares: jax.Array) -> Batch:
    """Gives each real example an equal part of its entry in `shares`."""
    return batch._replace(weight=shares * batch.weight / jnp.maximum(batch.weight.sum(), 1))


def _replay(memory: TaskMemory, gamma: jax.Array, key: jax.Array, like: Batch) -> Batch:
    """A memory batch whose weighted loss estimates the stored tasks' Σ γ_τ ℓ_τ without bias."""
    batch = memory.sample(key, like)
    count, size = (jnp.maximum(n, 1).astype(jnp.float32) for n in (memory.counts, memory.size))
    return _weigh(batch, gamma[batch.task] / (count[batch.task] / size))


def bcl(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = 16_000,
    gamma: Gamma = "equal",
    discount: chex.Numeric = 0.9,
    updates_per_batch: int = 1,
    game: Game = Game(),
) -> Learner:
    """Balanced Continual Learning (Raghavan & Balaprakash 2021, arXiv:2109.14035).

    Each update joins the batch with as many examples from the memory into an estimate of

        J(θ; x) = Σ_τ γ_τ ℓ_τ(θ; x),

    and plays one `saddle_step` on it, starting from Δx = 0. On the first task the batch stands
    alone. The authors' released code takes another gradient: see `bcl_released`.

    Args:
        problem: what is learned.
        optimizer: player 2's. The paper's is `optax.adam(0.001)`.
        memory_size: the number of stored examples, shared equally by the earlier tasks.
        gamma, discount: the weights γ, as in `task_weights`.
        updates_per_batch: κ, the updates on each batch, each with a fresh memory batch.
        game: the settings of the game. Its `beta` may hold one value per task. A schedule in its
            `ascent_rate` sees the number of the batch within the task.
    """
    tasks = problem.scenario.tasks
    jax.eval_shape(lambda: task_weights(gamma, 0, tasks, discount=discount))  # Checks both.
    if jnp.shape(game.beta) not in ((), (tasks,)):
        raise UserError(f"beta must be one number, or {tasks} numbers, one per task.")

    def position(
        problem: Problem,
        network: Weights,
        memory: TaskMemory | None,
        batch: Batch,
        clock: Clock,
        key: jax.Array,
    ) -> tuple[Position, jax.Array]:
        """The game on a batch, and the key of its passes."""
        memory_key, key = jax.random.split(key)
        weights = task_weights(gamma, clock.task, tasks, discount=discount)
        batch = _weigh(batch, weights[clock.task])
        if memory is not None:
            # Once a task has ended the memory holds it too, and it must not count twice.
            batch = batch.join(_replay(memory, weights.at[clock.task].set(0), memory_key, batch))

        @functools.partial(jax.jit, inline=True)  # So that the game's passes share one trace.
        def cost(params: PyTree, x: jax.Array) -> jax.Array:
            logits, _ = problem.forward(Weights(params, network.stats), x, key)
            return jnp.sum(batch.weight * problem.scenario.losses(logits, batch, clock.task))

        beta = jnp.asarray(game.beta)[clock.task] if jnp.ndim(game.beta) else game.beta
        own = dataclasses.replace(game, beta=beta)
        return Position(cost, network.params, problem.inputs(batch.x, key), own, clock.step), key

    def step(
        train: TrainState, memory: TaskMemory | None, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[TrainState, Info]:
        (cost, params, x, own, _), key = position(problem, train.weights, memory, batch, clock, key)
        state = SaddleState(params, train.opt_state, clock.step)
        played, _, info = saddle_step(
            cost, state, x, None, optimizer=with_clock(optimizer, clock), game=own
        )
        # Running statistics move once per update, on the clean batch.
        _, stats = problem.forward(train.weights, x, key)
        train = TrainState(Weights(played.params, stats), played.opt_state)
        return train, {"loss": info.clean_cost, "perturbed_loss": info.perturbed_cost}

    learner = rehearsal_learner(
        problem,
        optimizer,
        step,
        memory_size=memory_size,
        mixed=False,
        updates_per_batch=updates_per_batch,
    )
    # H's terms are small differences, which bfloat16 would round away.
    precise = dataclasses.replace(problem, compute_dtype="float32")
    return learner._replace(
        position=lambda state, *rest: position(precise, state.train.weights, state.memory, *rest)[0]
    )
