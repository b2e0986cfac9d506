"""Balanced Continual Learning, as the paper's equations state it."""

import chex
import jax
import optax

from bcl_jax.data.tasks import Batch
from bcl_jax.game.gamma import Gamma, task_weights
from bcl_jax.game.position import Position
from bcl_jax.game.saddle import Game
from bcl_jax.learning.descent import TrainState
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.memory import TaskMemory
from bcl_jax.learning.playing import check_game, play, position_on, precise, weighted_batch
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.rehearsal import rehearsal_learner
from bcl_jax.models.network import Weights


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
    scenario = problem.scenario
    check_game(scenario.tasks, gamma, discount, game)

    def position(
        problem: Problem,
        weights: Weights,
        memory: TaskMemory | None,
        batch: Batch,
        clock: Clock,
        key: jax.Array,
    ) -> tuple[Position, jax.Array]:
        """The game on a batch, and the key of its passes."""
        memory_key, key = jax.random.split(key)
        gammas = task_weights(gamma, clock.task, scenario.tasks, discount=discount)
        batch = weighted_batch(batch, memory, gammas, clock.task, memory_key)

        def losses(logits: jax.Array, inputs: jax.Array) -> jax.Array:
            return scenario.losses(logits, batch, clock.task)

        return position_on(problem, weights, batch, losses, game, clock, key), key

    def step(
        train: TrainState, memory: TaskMemory | None, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[TrainState, Info]:
        now, key = position(problem, train.weights, memory, batch, clock, key)
        return play(problem, optimizer, train, now, clock, key)

    learner = rehearsal_learner(
        problem,
        optimizer,
        step,
        memory_size=memory_size,
        mixed=False,
        updates_per_batch=updates_per_batch,
    )
    exact = precise(problem)
    return learner._replace(
        position=lambda state, *rest: position(exact, state.train.weights, state.memory, *rest)[0]
    )
