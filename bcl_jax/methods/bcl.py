"""Balanced Continual Learning, as the paper's equations state it.

An update weighs a batch and a draw from the memory (`joined_batch`), sets the game up on them
(`set_up`), and plays one round of it (`game_learner`).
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
from bcl_jax.game.saddle import Game, Position, SaddleState, saddle_step, with_fields
from bcl_jax.learning.heads import hold_idle_heads
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.memory import MEMORY_SIZE, AnyReservoir, TaskMemory
from bcl_jax.learning.optimizers import TrainState, with_clock
from bcl_jax.learning.perturbing import check_measurable, checked_layer, target
from bcl_jax.learning.problem import Inputs, Problem
from bcl_jax.learning.replay import MemoryPolicy, ReplayState, replay_learner
from bcl_jax.models.network import Weights

PAST, PRESENT = 0, 1
"""The two periods that γ weighs where there are no task boundaries."""


def check_game(
    tasks: int, gamma: Gamma, discount: chex.Numeric, game: Game, task_free: bool, balanced: bool
) -> None:
    """Refuses weights γ and β that do not fit `tasks` tasks, or a stream without boundaries."""
    if balanced and not task_free:
        raise UserError("balanced is for the reservoir of task_free=True. Set balanced=False too.")
    is_rule = isinstance(gamma, str) or callable(gamma)
    if task_free and (jnp.ndim(game.beta) or not (is_rule or jnp.asarray(gamma).size == 2)):
        raise UserError(
            "With task_free, beta is one number, and gamma a rule or two weights: past and present."
        )
    periods = 2 if task_free else tasks
    jax.eval_shape(lambda: task_weights(gamma, 0, periods, discount=discount))
    if game.bounds is not None:  # They would be in normalised units, which few would expect.
        raise UserError("A method takes its bounds from the data: give them to Recipe or Problem.")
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


def joined_batch(
    batch: Batch,
    memory: TaskMemory | AnyReservoir | None,
    gamma: Gamma,
    discount: chex.Numeric,
    clock: Clock,
    tasks: int,
    key: jax.Array,
) -> Batch:
    """The `weighted_batch` of this task. A reservoir stands for the past as a whole."""
    if memory is None or isinstance(memory, TaskMemory):
        gammas = task_weights(gamma, clock.task, tasks, discount=discount)
        return weighted_batch(batch, memory, gammas, clock.task, key)
    gammas = task_weights(gamma, PRESENT, 2, discount=discount)
    return _weigh(batch, gammas[PRESENT]).join(_weigh(memory.sample(key, batch), gammas[PAST]))


def player1_layer(problem: Problem, game: Game, layer: str | None) -> str | None:
    """The layer that player 1 plays on, or None for the inputs, or if it is switched off."""
    layer = checked_layer(problem, layer) if game.ascent_steps else None
    if layer is not None and game.relative_radius is not None:
        check_measurable(problem, layer)
    return layer


class Setup(NamedTuple):
    position: Position
    cost_and_stats: Callable[[PyTree, jax.Array], tuple[jax.Array, PyTree]]
    """Its cost, with the running statistics that the same pass leaves."""


def set_up(
    problem: Problem,
    weights: Weights,
    batch: Batch,
    losses: Callable[[Weights, Inputs], tuple[jax.Array, PyTree]],
    game: Game,
    layer: str | None,
    clock: Clock,
    key: jax.Array,
    widening: chex.Numeric | None = None,
) -> Setup:
    """The game over J = Σ weight·loss on a `weighted_batch`.

    `losses(weights, inputs)` gives each example's loss, and the new running statistics. `widening`
    multiplies each example's radius.
    """
    moved = target(problem, layer, problem.inputs(batch.x, key))
    if game.relative_radius is not None:
        moved = moved.at_outputs(weights)
    for name in ("radius", "relative_radius"):
        if widening is not None and (radius := getattr(game, name)) is not None:
            game = with_fields(game, **{name: radius * widening})

    @functools.partial(jax.jit, inline=True)  # So that the game's passes share one trace.
    def cost_and_stats(params: PyTree, x: jax.Array) -> tuple[jax.Array, PyTree]:
        each, stats = losses(Weights(params, weights.stats), moved.fed(x))
        return jnp.sum(batch.weight * each), stats

    def cost(params: PyTree, x: jax.Array) -> jax.Array:
        return cost_and_stats(params, x)[0]

    beta = jnp.asarray(game.beta)[clock.task] if jnp.ndim(game.beta) else game.beta
    own = dataclasses.replace(game, beta=beta, bounds=moved.bounds)
    targets = problem.scenario.targets(batch)
    position = Position(cost, weights.params, moved.x, own, clock.step, targets, batch.weight > 0)
    return Setup(position, cost_and_stats)


def game_learner(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    setup: Callable[[Problem, Weights, Any, Batch, Clock, jax.Array, jax.Array], Setup],
    policy: MemoryPolicy,
    updates_per_batch: int,
) -> Learner:
    """A method whose update is one `saddle_step` from Δx = 0.

    `setup(problem, weights, memory, batch, clock, memory_key, key)` sets the game up.
    """
    holding = hold_idle_heads(problem, optimizer)

    def step(
        train: TrainState, memory: Any, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[TrainState, Info]:
        memory_key, key = jax.random.split(key)
        (_, params, x, game, _, targets, mask), cost = setup(
            problem, train.weights, memory, batch, clock, memory_key, key
        )
        state = SaddleState(params, train.opt_state, clock.step)
        # Running statistics move once per update, on the clean batch.
        played, _, info, stats = saddle_step(
            cost,
            state,
            x,
            None,
            optimizer=with_clock(holding, clock),
            game=game,
            has_aux=True,
            targets=targets,
            mask=mask,
        )
        train = TrainState(Weights(played.params, stats), played.opt_state)
        return train, {"loss": info.clean_cost, "perturbed_loss": info.perturbed_cost}

    def observe(state: ReplayState, batch: Batch, clock: Clock, key: jax.Array) -> Position:
        # H's terms are small differences, which bfloat16 would round away.
        precise, keys = problem.in_float32, jax.random.split(key)
        return setup(precise, state.train.weights, state.memory, batch, clock, *keys).position

    learner = replay_learner(problem, optimizer, step, policy, updates_per_batch=updates_per_batch)
    return learner._replace(position=observe)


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
        optimizer: player 2's. The paper's is `optax.adam(0.001)`.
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
            1 off.

    Returns:
        The learner. Its state holds a `TrainState` as `train`, and a `TaskMemory` as `memory`,
            or with `task_free` what `MemoryPolicy.reservoir` keeps.

    Raises:
        UserError: if player 1's moves could not change the network's outputs.

    Examples:
        >>> import functools, bcl_jax, jax
        >>> method = functools.partial(bcl_jax.bcl, memory_size=200, relative_radius=0.3)
        >>> recipe = bcl_jax.Recipe(method=method)
        >>> stream = bcl_jax.split_stream(bcl_jax.load_dataset("mnist_sample"), tasks=5)
        >>> learner = recipe.method(recipe.problem(stream), recipe.optimizer)
        >>> state = jax.eval_shape(learner.init, jax.random.key(0))
        >>> state.memory.examples.x.shape, state.memory.counts.shape
        ((200, 28, 28), (5,))
    """
    scenario, game = problem.scenario, with_fields(game, **fields)
    check_game(scenario.tasks, gamma, discount, game, task_free, balanced)
    layer = player1_layer(problem, game, layer)

    def setup(
        problem: Problem,
        weights: Weights,
        memory: TaskMemory | AnyReservoir | None,
        batch: Batch,
        clock: Clock,
        memory_key: jax.Array,
        key: jax.Array,
    ) -> Setup:
        batch = joined_batch(batch, memory, gamma, discount, clock, scenario.tasks, memory_key)

        def losses(weights: Weights, inputs: Inputs) -> tuple[jax.Array, PyTree]:
            logits, stats = problem.forward(weights, inputs, key)
            return scenario.losses(logits, batch, clock.task), stats

        return set_up(problem, weights, batch, losses, game, layer, clock, key)

    if task_free:
        policy = MemoryPolicy.reservoir(problem, memory_size, balanced=balanced)
    else:
        policy = MemoryPolicy.per_task(problem, memory_size)
    return game_learner(problem, optimizer, setup, policy, updates_per_batch)
