"""Meta-experience replay."""

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.data.tasks import Batch
from bcl_jax.errors import check_count, check_range
from bcl_jax.learning.descent import TrainState
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.reservoir import Reservoir, reservoir_learner
from bcl_jax.methods.finetune import finetune_step


def _reptile(before: TrainState, after: TrainState, rate: chex.Numeric) -> TrainState:
    """θ ← θ_before + rate·(θ_after − θ_before)."""
    params = optax.incremental_update(after.weights.params, before.weights.params, rate)
    return after._replace(weights=after.weights._replace(params=params))


def mer(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = 16_000,
    rounds: int = 2,
    replay_steps: int = 2,
    within_rate: chex.Numeric = 0.6,
    across_rate: chex.Numeric = 1.0,
) -> Learner:
    """MER, Algorithm 1 of Riemer et al. 2019 (arXiv:1810.11910), on batches of any size.

        θ_A ← θ
        s times:  θ_W ← θ;  one step on the batch, then k on the memory;  θ ← θ_W + β(θ − θ_W)
        θ ← θ_A + γ(θ − θ_A)

    Every inner step takes as many examples as the batch has, so a batch size of 1 with
    `optax.sgd(α)` is the paper's algorithm. Memory examples are drawn with replacement, and in one
    round no more of them than the reservoir holds.

    Args:
        problem: what is learned.
        optimizer: takes the inner steps.
        memory_size: the reservoir's capacity.
        rounds: s.
        replay_steps: k.
        within_rate: β.
        across_rate: γ.
    """
    check_count("rounds", rounds, 1, 10_000)
    check_count("replay_steps", replay_steps, 0, 10_000)
    check_range("within_rate", within_rate, 0, 1)
    check_range("across_rate", across_rate, 0, 1)

    def step(
        train: TrainState, memory: Reservoir, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[TrainState, Info, None]:
        count = len(batch.y)

        def inner_step(
            train: TrainState, inputs: tuple[jax.Array, jax.Array]
        ) -> tuple[TrainState, Info]:
            index, (memory_key, key) = inputs[0], jax.random.split(inputs[1])
            positions = jax.random.randint(memory_key, (count,), 0, memory.size)
            wanted = (index - 1) * count + jnp.arange(count) < memory.size
            replay, _ = memory.take(positions, wanted.astype(jnp.float32), batch)
            chosen = batch.where(jnp.full(count, index == 0), replay)
            return finetune_step(problem, optimizer, train, chosen, clock, key)

        def one_round(before: TrainState, key: jax.Array) -> tuple[TrainState, jax.Array]:
            inputs = jnp.arange(replay_steps + 1), jax.random.split(key, replay_steps + 1)
            after, infos = jax.lax.scan(inner_step, before, inputs)
            return _reptile(before, after, within_rate), infos["loss"][0]

        after, losses = jax.lax.scan(one_round, train, jax.random.split(key, rounds))
        return _reptile(train, after, across_rate), {"loss": losses[0]}, None

    learner = reservoir_learner(problem, optimizer, step, memory_size=memory_size)
    return learner._replace(updates_per_batch=rounds * (replay_steps + 1))
