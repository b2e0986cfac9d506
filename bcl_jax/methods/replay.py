"""Experience replay from a reservoir, and two of its refinements."""

from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.data.tasks import Batch
from bcl_jax.errors import check_range
from bcl_jax.game.cost import PyTree
from bcl_jax.learning.descent import TrainState, minimize
from bcl_jax.learning.distillation import logit_distance
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.reservoir import Reservoir, reservoir_learner
from bcl_jax.learning.scenario import masked
from bcl_jax.methods.finetune import finetune_step
from bcl_jax.models.network import Weights

_Step = tuple[TrainState, Info, PyTree]


def _joint_step(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    loss: Callable[..., jax.Array],
    train: TrainState,
    batches: Sequence[Batch],
    clock: Clock,
    key: jax.Array,
) -> _Step:
    """Descends `loss(logits of each batch)` after one joint pass. Also gives the first's logits."""
    inputs = problem.inputs(jnp.concatenate([batch.x for batch in batches]), key)

    def objective(weights: Weights) -> tuple[jax.Array, PyTree]:
        logits, stats = problem.forward(weights, inputs, key)
        parts = jnp.split(logits, len(batches))
        return loss(*parts), (stats, parts[0])

    return minimize(objective, train, optimizer, clock)


def er(
    problem: Problem, optimizer: optax.GradientTransformation, *, memory_size: int = 4400
) -> Learner:
    """Experience replay (Riemer et al. 2019): L over the batch joined with a memory batch."""

    def step(
        train: TrainState, memory: Reservoir, batch: Batch, clock: Clock, key: jax.Array
    ) -> _Step:
        memory_key, key = jax.random.split(key)
        replay = memory.sample(memory_key, batch)
        return *finetune_step(problem, optimizer, train, batch.join(replay), clock, key), None

    return reservoir_learner(problem, optimizer, step, memory_size=memory_size)


def derpp(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = 4400,
    alpha: chex.Numeric = 0.2,
    beta: chex.Numeric = 0.5,
) -> Learner:
    """Dark experience replay, DER++ (Buzzega et al. 2020): L(b) + α·MSE(z(m), stored z) + β·L(m′).

    m and m′ are independent memory batches. Each example keeps the logits z of the pass that
    preceded its storing. The MSE covers all of them, or in the task scenario the example's head.
    """
    check_range("alpha", alpha)
    check_range("beta", beta)
    scenario = problem.scenario

    def step(
        train: TrainState, memory: Reservoir, batch: Batch, clock: Clock, key: jax.Array
    ) -> _Step:
        dark_key, replay_key, key = jax.random.split(key, 3)
        dark, stored = memory.sample_with_extras(dark_key, batch)
        replay = memory.sample(replay_key, batch)

        def loss(z: jax.Array, dark_z: jax.Array, replay_z: jax.Array) -> jax.Array:
            distance = logit_distance(dark_z, stored, scenario.mask(dark.task, scenario.tasks - 1))
            return (
                scenario.loss(z, batch, clock.task)
                + alpha * dark.mean(distance)
                + beta * scenario.loss(replay_z, replay, clock.task)
            )

        return _joint_step(problem, optimizer, loss, train, (batch, dark, replay), clock, key)

    logits = jax.ShapeDtypeStruct((scenario.outputs,), jnp.float32)
    return reservoir_learner(problem, optimizer, step, memory_size=memory_size, extras=logits)


def er_ace(
    problem: Problem, optimizer: optax.GradientTransformation, *, memory_size: int = 4400
) -> Learner:
    """ER with asymmetric cross-entropy (Caccia et al. 2022): L_present(b) + L(m).

    In the class scenario L_present is the cross-entropy over the classes present in b alone, so
    new examples do not push old classes down. The first task is plain training.
    """
    scenario = problem.scenario
    scenario.need_classes("er_ace")

    def step(
        train: TrainState, memory: Reservoir, batch: Batch, clock: Clock, key: jax.Array
    ) -> _Step:
        memory_key, key = jax.random.split(key)
        replay = memory.sample(memory_key, batch)
        replay = replay._replace(weight=jnp.where(clock.task > 0, replay.weight, 0))
        present = jnp.zeros(scenario.outputs, bool).at[scenario.units(batch)].max(batch.weight > 0)
        allowed = present[None] | (clock.task == 0) | (scenario.kind != "class")

        def loss(z: jax.Array, replay_z: jax.Array) -> jax.Array:
            current = scenario.loss(masked(z, allowed), batch, clock.task)
            return current + scenario.loss(replay_z, replay, clock.task)

        train, info, _ = _joint_step(problem, optimizer, loss, train, (batch, replay), clock, key)
        return train, info, None

    return reservoir_learner(problem, optimizer, step, memory_size=memory_size)
