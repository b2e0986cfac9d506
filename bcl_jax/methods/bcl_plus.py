"""The paper's game beside a teacher: the network as the last task left it, or its average.

The state and the update are those of `bcl`. The memory also holds the teacher (`TeacherMemory`),
and the game has another loss and a radius for each example (`plus_position`).
"""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import check_count, check_positive, check_range, is_zero
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch, Task
from bcl_jax.game.cost import Gamma
from bcl_jax.game.moves import Position
from bcl_jax.game.settings import RELATIVE_RADIUS, Game, with_fields
from bcl_jax.learning.learner import Clock, Learner
from bcl_jax.learning.losses import distillation, feature_distillation, logit_distance
from bcl_jax.learning.memory import MEMORY_SIZE, TaskMemory, rows
from bcl_jax.learning.problem import Inputs, Problem
from bcl_jax.learning.replay import (
    Average,
    AveragesMemory,
    MemoryPolicy,
    ReplayState,
    replay_learner,
    with_averages,
)
from bcl_jax.learning.scenario import Scenario
from bcl_jax.methods.bcl import (
    GameSettings,
    checked_settings,
    game_step,
    observed_position,
    position_on,
    weighted_batch,
)
from bcl_jax.models.network import Weights

PLUS_GAME = Game(relative_radius=RELATIVE_RADIUS, rule="unit", ascent_rate=100.0, lookahead_steps=0)
"""The game of `bcl_plus`. Given a `radius`, α far exceeds it, so each example moves all the way."""


class TeacherMemory(NamedTuple):
    """The memory of the finished tasks."""

    store: TaskMemory
    sizes: jax.Array
    """How many examples each task had."""
    teacher: Weights
    """The weights as the last task ended."""


def teacher_policy(problem: Problem, memory_size: int) -> MemoryPolicy:
    """The policy that starts a `TeacherMemory`, and renews it as each task ends."""
    check_count("memory_size", memory_size, problem.scenario.tasks)

    def empty(weights: Weights) -> TeacherMemory:
        store = TaskMemory.empty(problem, memory_size)
        return TeacherMemory(store, jnp.zeros_like(store.counts), weights)

    def remember(state: ReplayState, task: Task, key: jax.Array) -> TeacherMemory:
        store, sizes, _ = state.memory
        sizes = sizes.at[task.index].set(task.size)
        return TeacherMemory(store.add(task, key), sizes, state.train.weights)

    return MemoryPolicy(empty, after_task=remember)


class PlusSettings(NamedTuple):
    """The arguments of `bcl_plus` that shape its loss and radii. `features` is None if unused."""

    growth: chex.Numeric
    teaching: chex.Numeric
    temperature: chex.Numeric
    smoothing: chex.Numeric
    features: chex.Numeric | None


def thinning(
    memory: TeacherMemory | AveragesMemory | None, batch: Batch, task: jax.Array
) -> jax.Array:
    """ρ: how many examples each of a `weighted_batch` stands for. That is 1 for a new one."""
    if memory is None:
        return jnp.ones(len(batch.y))
    if isinstance(memory, TeacherMemory):
        seen, kept = (jnp.maximum(n, 1).astype(float) for n in (memory.sizes, memory.store.counts))
        return jnp.where(batch.task < task, (seen / kept)[batch.task], 1)
    store = memory.store
    seen, kept = (jnp.maximum(n, 1).astype(float) for n in (store.offered, store.size))
    return jnp.repeat(jnp.array([1.0, seen / kept]), len(batch.y) // 2)


def smoothed_losses(
    scenario: Scenario, logits: jax.Array, batch: Batch, task: jax.Array, smoothing: chex.Numeric
) -> jax.Array:
    """`scenario.losses`, with label smoothing (Szegedy et al. 2016) over the classes in use."""
    mask, losses = scenario.mask(batch.task, task), scenario.losses(logits, batch, task)
    uniform = distillation(
        logits, jnp.zeros_like(logits), mask, mask, temperature=1.0, divide_by_classes=False
    )
    return scenario.either(batch, (1 - smoothing) * losses + smoothing * uniform, lambda: losses)


def teacher_losses(
    scenario: Scenario,
    logits: jax.Array,
    targets: jax.Array,
    batch: Batch,
    task: jax.Array,
    known_task: jax.Array,
    temperature: chex.Numeric,
) -> jax.Array:
    """`distillation` from a teacher that knows the tasks up to `known_task`, or a squared gap."""
    mask, known = (scenario.mask(batch.task, t) for t in (task, known_task))
    losses = distillation(
        logits, targets, mask, known, temperature=temperature, divide_by_classes=False
    )
    return scenario.either(batch, losses, lambda: logit_distance(logits, targets, mask))


def plus_position(
    settings: GameSettings,
    plus: PlusSettings,
    problem: Problem,
    weights: Weights,
    memory: TeacherMemory | AveragesMemory | None,
    batch: Batch,
    clock: Clock,
    key: jax.Array,
) -> Position:
    """The game of one update of `bcl_plus`, whose docstring has the equations."""
    scenario, task, stored = problem.scenario, clock.task, slice(len(batch.y), None)
    memory_key, key = jax.random.split(key)
    batch = weighted_batch(settings, problem, memory and memory.store, batch, task, memory_key)
    rho = thinning(memory, batch, task)

    def losses(weights: Weights, inputs: Inputs) -> tuple[jax.Array, PyTree]:
        if memory is None:
            logits, stats = problem.forward(weights, inputs, key)
            return smoothed_losses(scenario, logits, batch, task, plus.smoothing), stats
        if isinstance(memory, TeacherMemory):
            teacher, known_task = memory.teacher, task - 1
        else:
            teacher, known_task = memory.averages[0], task
        if plus.features is None:
            logits, stats = problem.forward(weights, inputs, key)
            targets = problem.predict(teacher, inputs[stored])
        else:
            logits, stats, hidden = problem.features(weights, inputs, key)
            targets, _, taught = problem.features(teacher, inputs[stored])
        replay, trust = rows(batch, stored), rho[stored] ** -plus.teaching
        labelled = smoothed_losses(scenario, logits, batch, task, plus.smoothing)
        distilled = teacher_losses(
            scenario, logits[stored], targets, replay, task, known_task, plus.temperature
        )
        replayed = trust * labelled[stored] + (1 - trust) * distilled
        if plus.features is not None:
            own = tuple(h[stored] for h in hidden)
            replayed += plus.features * feature_distillation(own, taught, weight=replay.weight)
        return labelled.at[stored].set(replayed), stats

    for name in ("radius", "relative_radius"):
        if (radius := getattr(settings.game, name)) is not None:
            game = with_fields(settings.game, **{name: radius * rho**plus.growth})
            settings = settings._replace(game=game)
    return position_on(settings, problem, weights, losses, batch, clock, key)


def bcl_plus(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = MEMORY_SIZE,
    gamma: Gamma = "equal",
    discount: chex.Numeric = 0.9,
    updates_per_batch: int = 1,
    growth: chex.Numeric = 0.35,
    teaching: chex.Numeric = 0.35,
    temperature: chex.Numeric = 2.0,
    smoothing: chex.Numeric = 0.0,
    features: chex.Numeric = 1.0,
    task_free: bool = False,
    balanced: bool = False,
    momentum: chex.Numeric | None = None,
    layer: str | None = None,
    game: Game = PLUS_GAME,
    **fields: Any,
) -> Learner:
    """`bcl` with a teacher, a radius for each example, and other defaults. See docs/methods.md.

    A stored example stands for ρ = (its task's size)/(the number stored) examples, and a new one
    for ρ = 1. The sparser the replay buffer, the further player 1 may move it, and the less its
    label says about the place it is moved to. There the teacher, which is the network as the last
    task left it, supplies the target:

        radius = r·ρ^growth
        loss   = w·CE(label) + (1 − w)·KD + features·FD,  w = ρ^(−teaching)

    KD compares the logits with the teacher's, and FD the hidden features, both on stored examples
    alone and at the same perturbed input. The teacher's outputs are a fixed target: neither
    player's gradient passes through them.

    With `task_free` the buffer is a reservoir, as in `bcl`, and ρ = (examples offered)/(stored).
    The teacher is then a moving average of the weights. It is also the network that is tested,
    since it leans less towards the latest classes (Soutif-Cormerais et al. 2023, arXiv:2306.16817).

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: player 2's, best with a rate that falls within each task, as `default_optimizer`.
        memory_size: the replay buffer's capacity in examples, shared equally by the earlier tasks.
        gamma: the weights γ, as in `task_weights`.
        discount: the factor of the rule "discount", from 0 to 1.
        updates_per_batch: κ, the updates on each batch, each with a fresh replay batch.
        growth: from 0, which gives all examples the same radius, to 1.
        teaching: how fast w falls with ρ. 0 learns from the labels alone.
        temperature: that of KD, which is `distillation`. A regression has `logit_distance`.
        smoothing: label smoothing, the share of each label that is spread over the classes in use.
        features: the coefficient of FD, which is `feature_distillation`. A model that exposes no
            features, as for `Problem.features`, has no such term.
        task_free: uses no task boundaries, and replays from the second batch on.
        balanced: gives each class an equal share of that reservoir.
        momentum: that of the teacher's average with `task_free`, per batch. 0 turns averaging off.
            By default the average lags by a tenth of each task, and at most 100 batches.
        layer: as in `bcl`. The teacher's layer gets the same offset.
        game: as in `bcl`. By default it has no look-ahead.
        **fields: any field of `Game`, as in `bcl`.

    Returns:
        The learner. Its state's `memory` holds the replay buffer `store` and the `teacher`,
            or with `task_free` the teacher as the one entry of `averages`.

    Examples:
        >>> import bcl_jax
        >>> data = bcl_jax.load_dataset("mnist_sample")
        >>> recipe = bcl_jax.Recipe(bcl_jax.MLP(10, width=32), method=bcl_jax.bcl_plus, steps=200)
        >>> recipe.fit(bcl_jax.split_stream(data, tasks=2)).evaluate(*data.test).accuracy > 0.8
        True
    """
    settings = GameSettings(with_fields(game, **fields), layer, gamma, discount)
    settings = checked_settings(problem, settings, task_free, balanced)
    check_range("growth", growth, 0, 1)
    check_range("teaching", teaching)
    check_positive("temperature", temperature)
    check_range("smoothing", smoothing, 0, 1)
    check_range("features", features)
    check_range("momentum", momentum, 0, 1)
    has_features = not is_zero(features) and problem.has_features
    plus = PlusSettings(
        growth, teaching, temperature, smoothing, features if has_features else None
    )
    if task_free:
        reservoir = MemoryPolicy.reservoir(problem, memory_size, balanced=balanced)
        policy = with_averages(reservoir, Average(momentum))
    else:
        policy = teacher_policy(problem, memory_size)
    position = functools.partial(plus_position, settings, plus)
    step = functools.partial(game_step, position, problem, optimizer)
    learner = replay_learner(problem, optimizer, step, policy, updates_per_batch=updates_per_batch)
    if task_free:
        learner = learner._replace(weights=lambda state: state.memory.averages[0])
    return learner._replace(position=functools.partial(observed_position, position, problem))
