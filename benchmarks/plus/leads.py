"""`bcl_plus` with further ideas as options, for the search alone. Player 1 plays in a ball."""

import dataclasses
import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

import bcl_jax
from bcl_jax.common.errors import check_choice, is_zero
from bcl_jax.common.pytrees import PyTree
from bcl_jax.learning.memory import rows
from bcl_jax.methods.bcl import (
    GameSettings,
    game_step,
    observed_position,
    position_on,
    weighted_batch,
)
from bcl_jax.methods.bcl_plus import (
    TeacherMemory,
    smoothed_losses,
    teacher_losses,
    teacher_policy,
    thinning,
)

BALL = dataclasses.replace(bcl_jax.PLUS_GAME, radius=2.0, lookahead_rate=0.001)


def _spacing(x: jax.Array, task: jax.Array) -> jax.Array:
    """Each example's distance to the nearest other one of its task, over the batch's mean of it."""
    x = x.reshape(len(x), -1)
    squares = jnp.square(x).sum(axis=1)
    distances = squares[:, None] + squares[None] - 2 * x @ x.T
    others = (task[:, None] == task[None]) & ~jnp.eye(len(x), dtype=bool)
    nearest = jnp.sqrt(jnp.maximum(distances.min(axis=1, where=others, initial=distances.max()), 0))
    return nearest / nearest.mean()


def _averaged(decay: chex.Numeric) -> optax.GradientTransformationExtraArgs:
    """Keeps a moving average of the weights, and moves to it with each task's last batch."""

    def update(
        updates: Any, average: Any, params: Any = None, *, clock: bcl_jax.Clock, **_: Any
    ) -> tuple[Any, Any]:
        average = optax.incremental_update(average, optax.apply_updates(params, updates), decay)
        jump = optax.tree.sub(average, params)
        return optax.tree.where(clock.step == clock.steps - 1, jump, updates), average

    return optax.GradientTransformationExtraArgs(
        lambda params: jax.tree.map(jnp.copy, params), update
    )


def leads(
    problem: bcl_jax.Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = 16_000,
    gamma: str = "equal",
    updates_per_batch: int = 3,
    growth: chex.Numeric = 0.35,
    teaching: chex.Numeric = 0.35,
    temperature: chex.Numeric = 2.0,
    smoothing: chex.Numeric = 0.1,
    features: chex.Numeric = 0.0,
    moves: str = "all",
    through_teacher: bool = False,
    by_spacing: bool = False,
    first_layer: chex.Numeric = 1.0,
    last_layer: chex.Numeric = 1.0,
    fall: chex.Numeric = 0.0,
    shrink: chex.Numeric = 0.0,
    centred: bool = False,
    averaging: chex.Numeric = 0.0,
    game: bcl_jax.Game = BALL,
) -> bcl_jax.Learner:
    """The arguments up to `features` are those of `bcl_plus`.

    Args:
        moves: the examples that player 1 moves: "all", "new" or "stored".
        through_teacher: player 1's gradient of the feature term passes through the teacher too, so
            it seeks where the two networks differ most.
        by_spacing: the radius follows each example's distance to its nearest neighbour.
        first_layer: a factor on the feature term of the first hidden layer.
        last_layer: that of the last.
        fall: the feature term is weighted by 1 + fall·(1 − 2p) at a task's progress p.
        shrink: the radius is weighted likewise, by 1 + shrink·(1 − 2p).
        centred: each unit's update sums to 0 over its inputs, by `optax.centralize`. An update
            that lowers all the weights of a unit at once can leave it dead.
        averaging: if not 0, a task ends on a moving average of the weights with this decay.
    """
    check_choice("moves", moves, ("all", "new", "stored"))
    scenario = problem.scenario
    if centred:
        optimizer = optax.chain(optimizer, optax.centralize())
    if not is_zero(averaging):
        optimizer = optax.chain(optimizer, _averaged(averaging))

    settings = GameSettings(game, None, gamma, discount=0.9)

    def position(
        problem: bcl_jax.Problem,
        weights: bcl_jax.Weights,
        memory: TeacherMemory | None,
        batch: bcl_jax.Batch,
        clock: bcl_jax.Clock,
        key: jax.Array,
    ) -> bcl_jax.Position:
        stored = slice(len(batch.y), None)
        memory_key, key = jax.random.split(key)
        store = memory and memory.store
        batch = weighted_batch(settings, problem, store, batch, clock.task, memory_key)
        rho = thinning(memory, batch, clock.task)
        replay, early = rows(batch, stored), 1 - 2 * clock.step / clock.steps

        def mismatch(hidden: jax.Array, taught: jax.Array) -> jax.Array:
            fixed = jax.lax.stop_gradient(taught)
            own = hidden[stored] - (taught - fixed) if through_teacher else hidden[stored]
            return bcl_jax.feature_distillation(own, fixed, weight=replay.weight)

        def losses(weights: bcl_jax.Weights, inputs: Any) -> tuple[jax.Array, PyTree]:
            logits, stats, hidden = problem.features(weights, inputs, key)
            labelled = smoothed_losses(scenario, logits, batch, clock.task, smoothing)
            if memory is None:
                return labelled, stats
            targets, _, taught = problem.features(memory.teacher, inputs[stored])
            distilled = teacher_losses(
                scenario, logits[stored], targets, replay, clock.task, clock.task - 1, temperature
            )
            trust = rho[stored] ** -teaching
            replayed = trust * labelled[stored] + (1 - trust) * distilled
            if not is_zero(features):
                first, last = map(mismatch, hidden, taught)
                now = features * (1 + fall * early)
                replayed += now * (first_layer * first + last_layer * last)
            return labelled.at[stored].set(replayed), stats

        radius = jnp.asarray(game.radius) * rho**growth * (1 + shrink * early)
        if by_spacing:
            radius *= _spacing(problem.inputs(batch.x), batch.task)
        if moves != "all":
            radius *= (batch.task < clock.task) == (moves == "stored")
        own = settings._replace(game=dataclasses.replace(game, radius=radius))
        return position_on(own, problem, weights, losses, batch, clock, key)

    step = functools.partial(game_step, position, problem, optimizer)
    policy = teacher_policy(problem, memory_size)
    learner = bcl_jax.replay_learner(
        problem, optimizer, step, policy, updates_per_batch=updates_per_batch
    )
    return learner._replace(position=functools.partial(observed_position, position, problem))
