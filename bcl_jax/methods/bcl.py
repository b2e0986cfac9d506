"""Balanced Continual Learning, as the paper's equations state it.

The state is a `ReplayState`: the network in training and a replay buffer, which `replay_learner`
starts and fills. Each `game_step` joins the batch with stored examples (`weighted_batch`), sets up
the game on their loss (`bcl_position`), and plays one round of it (`saddle_step`).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch
from bcl_jax.game.cost import Gamma, task_weights
from bcl_jax.game.moves import Position
from bcl_jax.game.saddle import SaddleState, saddle_step
from bcl_jax.game.settings import Game, with_fields
from bcl_jax.learning.heads import hold_idle_heads
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.memory import MEMORY_SIZE, AnyReservoir, TaskMemory
from bcl_jax.learning.optimizers import TrainState, with_clock
from bcl_jax.learning.perturbing import checked_layer, player1_inputs
from bcl_jax.learning.problem import Inputs, Problem
from bcl_jax.learning.replay import MemoryPolicy, ReplayState, replay_learner
from bcl_jax.models.network import Weights

PAST, PRESENT = 0, 1
"""The two periods that γ weighs where there are no task boundaries."""
PLAYER_1 = 2**31 - 1
"""Derives player 1's key. Folding in a small number gives a key that `split` gives too."""


class GameSettings(NamedTuple):
    """The arguments of `bcl` that define the game on a batch."""

    game: Game
    layer: str | None
    gamma: Gamma
    discount: chex.Numeric


def checked_settings(
    problem: Problem, settings: GameSettings, task_free: bool, balanced: bool
) -> GameSettings:
    """The settings with player 1's layer resolved, or a `UserError` if they do not fit."""
    (game, layer, gamma, discount), tasks = settings, problem.scenario.tasks
    if balanced and not task_free:
        raise UserError("balanced is for the reservoir of task_free=True. Set balanced=False too.")
    is_rule = isinstance(gamma, str) or callable(gamma)
    if task_free and (jnp.ndim(game.beta) or not (is_rule or jnp.asarray(gamma).size == 2)):
        raise UserError(
            "With task_free, beta is one number, and gamma a rule or two weights: past and present."
        )
    jax.eval_shape(lambda: task_weights(gamma, 0, 2 if task_free else tasks, discount=discount))
    if game.bounds is not None:  # They would be in normalised units, which few would expect.
        raise UserError("A method takes its bounds from the data: give them to Recipe or Problem.")
    if jnp.shape(game.beta) not in ((), (tasks,)):
        raise UserError(f"beta must be one number, or {tasks} numbers, one per task.")
    if not game.ascent_steps:
        return settings._replace(layer=None)
    return settings._replace(layer=checked_layer(problem, layer, game.relative_radius is not None))


def _weigh(batch: Batch, shares: jax.Array) -> Batch:
    """Gives each real example an equal part of its entry in `shares`."""
    return batch._replace(weight=shares * batch.weight / jnp.maximum(batch.weight.sum(), 1))


def weighted_batch(
    settings: GameSettings,
    problem: Problem,
    memory: TaskMemory | AnyReservoir | None,
    batch: Batch,
    task: jax.Array,
    key: jax.Array,
) -> Batch:
    """`batch`, then as many stored examples, weighted so that Σ weight·loss estimates Σ γ_τ ℓ_τ.

    The estimate has no bias. Without a memory the batch stands alone, and a reservoir stands for
    the past as a whole.
    """
    if isinstance(memory, AnyReservoir):
        gamma = task_weights(settings.gamma, PRESENT, 2, discount=settings.discount)
        return _weigh(batch, gamma[PRESENT]).join(_weigh(memory.sample(key, batch), gamma[PAST]))
    gamma = task_weights(settings.gamma, task, problem.scenario.tasks, discount=settings.discount)
    batch = _weigh(batch, gamma[task])
    if memory is None:
        return batch
    replay = memory.sample(key, batch)
    count, size = (jnp.maximum(n, 1).astype(jnp.float32) for n in (memory.counts, memory.size))
    # Once a task has ended the memory holds it too, and it must not count twice.
    gamma = gamma.at[task].set(0)
    return batch.join(_weigh(replay, gamma[replay.task] / (count[replay.task] / size)))


def position_on(
    settings: GameSettings,
    problem: Problem,
    weights: Weights,
    losses: Callable[[Weights, Inputs], tuple[jax.Array, PyTree]],
    batch: Batch,
    clock: Clock,
    key: jax.Array,
) -> Position:
    """The game over J = Σ weight·loss on a `weighted_batch`.

    `losses(weights, inputs)` gives each example's loss, and the new batch statistics. The cost
    passes those on beside J, for `has_aux`.
    """
    game, inputs = settings.game, problem.inputs(batch.x, key)
    measured_at = None if game.relative_radius is None else weights
    x, to_inputs, bounds = player1_inputs(problem, settings.layer, inputs, measured_at)

    @functools.partial(jax.jit, inline=True)  # So that the game's passes share one trace.
    def cost(params: PyTree, x: jax.Array) -> Any:
        each, stats = losses(Weights(params, weights.stats), to_inputs(x))
        return jnp.sum(batch.weight * each), stats

    beta = jnp.asarray(game.beta)[clock.task] if jnp.ndim(game.beta) else game.beta
    game = dataclasses.replace(game, beta=beta, bounds=bounds)
    targets, real = problem.scenario.targets(batch), batch.weight > 0
    # Every player 1 sees the same batches and dropout, so runs with one seed are paired.
    player_key = jax.random.fold_in(key, PLAYER_1)
    return Position(cost, weights.params, x, game, clock.step, targets, real, player_key)


def bcl_position(
    settings: GameSettings,
    problem: Problem,
    weights: Weights,
    memory: TaskMemory | AnyReservoir | None,
    batch: Batch,
    clock: Clock,
    key: jax.Array,
) -> Position:
    """The game of one update of `bcl`: over the scenario's loss on the batch and a replay batch."""
    memory_key, key = jax.random.split(key)
    batch = weighted_batch(settings, problem, memory, batch, clock.task, memory_key)

    def losses(weights: Weights, inputs: Inputs) -> tuple[jax.Array, PyTree]:
        logits, stats = problem.forward(weights, inputs, key)
        return problem.scenario.losses(logits, batch, clock.task), stats

    return position_on(settings, problem, weights, losses, batch, clock, key)


def game_step(
    position: Callable[..., Position],
    problem: Problem,
    optimizer: optax.GradientTransformation,
    train: TrainState,
    memory: Any,
    batch: Batch,
    clock: Clock,
    key: jax.Array,
) -> tuple[TrainState, Info]:
    """One update: a `saddle_step` from Δx = 0, in the game that `position` sets up."""
    cost, params, x, game, _, targets, mask, player_key = position(
        problem, train.weights, memory, batch, clock, key
    )
    # The batch statistics move once per update, on the clean batch.
    state, _, info, stats = saddle_step(
        cost,
        SaddleState(params, train.opt_state, clock.step),
        x,
        None,
        optimizer=with_clock(hold_idle_heads(problem, optimizer), clock),
        game=game,
        has_aux=True,
        targets=targets,
        mask=mask,
        key=player_key,
    )
    train = TrainState(Weights(state.params, stats), state.opt_state)
    return train, {"loss": info.clean_cost, "perturbed_loss": info.perturbed_cost}


def observed_position(
    position: Callable[..., Position], problem: Problem, state: ReplayState, *arguments: Any
) -> Position:
    """`Learner.position`: the game that `game_step` would play, with a cost that gives J alone."""
    # H's terms are small differences, which bfloat16 would round away.
    found: Any = position(problem.in_float32, state.train.weights, state.memory, *arguments)
    return found._replace(cost=lambda params, x: found.cost(params, x)[0])


def bcl(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = MEMORY_SIZE,
    gamma: Gamma = "equal",
    discount: chex.Numeric = 0.9,
    updates_per_batch: int = 1,
    task_free: bool = False,
    balanced: bool = False,
    layer: str | None = None,
    game: Game = Game(),
    **fields: Any,
) -> Learner:
    """Balanced Continual Learning (Raghavan & Balaprakash 2021, arXiv:2109.14035).

    Each update joins the batch with as many examples from the replay buffer into an estimate of

        J(θ; x) = Σ_τ γ_τ ℓ_τ(θ; x),

    where ℓ_τ is the mean loss on task τ, and plays one `saddle_step` on it, starting from Δx = 0.
    On the first task the batch stands alone. The authors' released code takes another gradient:
    see `bcl_released`.

    With `task_free` the buffer is a reservoir, and the sum has two terms: the stream's past, which
    the reservoir stands for, and its present, which is the batch. The rules "equal" and "half" then
    weigh each by ½, and "discount" weighs them as discount : 1.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: player 2's optimiser. The paper's is `optax.adam(0.001)`.
        memory_size: the replay buffer's capacity in examples, shared equally by the earlier tasks.
        gamma: the weights γ, as in `task_weights`: "equal", "half", "discount", or your own.
        discount: the factor of the rule "discount", from 0 to 1.
        updates_per_batch: κ, the updates on each batch, each with a fresh replay batch.
        task_free: uses no task boundaries, and replays from the second batch on.
        balanced: gives each class an equal share of that reservoir.
        layer: the path of a submodule, such as "hidden_0", whose output player 1 moves in place of
            the inputs. For token ids it is by default the first layer: their embeddings.
        game: the hyper-parameters of the game. Its `beta` may hold one value per task. A schedule
            in its `ascent_rate` sees the number of the batch within the task.
        **fields: any field of `Game`, in place of that in `game`. `ascent_steps=0` switches player
            1 off, and `player` replaces it.

    Returns:
        The learner. Its state holds a `TrainState` as `train`, and a `TaskMemory` as `memory`,
            or with `task_free` what `MemoryPolicy.reservoir` keeps.

    Raises:
        UserError: if player 1's moves could not change the network's outputs.

    Examples:
        After the digits 0 to 4 and then 5 to 9, it knows all ten:

        >>> import functools, bcl_jax
        >>> data = bcl_jax.load_dataset("mnist_sample")
        >>> method = functools.partial(bcl_jax.bcl, memory_size=500, relative_radius=0.3)
        >>> recipe = bcl_jax.Recipe(bcl_jax.MLP(10, width=32), method=method, steps=200)
        >>> recipe.fit(bcl_jax.split_stream(data, tasks=2)).evaluate(*data.test).accuracy > 0.8
        True
    """
    settings = GameSettings(with_fields(game, **fields), layer, gamma, discount)
    settings = checked_settings(problem, settings, task_free, balanced)
    if task_free:
        policy = MemoryPolicy.reservoir(problem, memory_size, balanced=balanced)
    else:
        policy = MemoryPolicy.per_task(problem, memory_size)
    position = functools.partial(bcl_position, settings)
    step = functools.partial(game_step, position, problem, optimizer)
    learner = replay_learner(problem, optimizer, step, policy, updates_per_batch=updates_per_batch)
    return learner._replace(position=functools.partial(observed_position, position, problem))
