"""The two methods of the authors' released code (krm9c/Balanced-Continual-Learning).

Both train on naive rehearsal's mixed epochs. On the first task an update follows ∇L(b) for the
batch b. Later ones also draw a batch m, with replacement, from the memory joined with b.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import check_range
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch
from bcl_jax.game.cost import Cost
from bcl_jax.game.perturbation import clip_to_bounds
from bcl_jax.game.players import player1_step
from bcl_jax.learning.heads import hold_idle_heads
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.memory import MEMORY_SIZE, TaskMemory, rows
from bcl_jax.learning.optimizers import TrainState, descend
from bcl_jax.learning.perturbing import checked_layer, player1_inputs
from bcl_jax.learning.problem import Inputs, Problem
from bcl_jax.learning.replay import MemoryPolicy, replay_learner
from bcl_jax.methods.finetune import finetune_step
from bcl_jax.models.network import Weights

BATCH_WEIGHT = 0.99


def _draw(memory: TaskMemory, batch: Batch, key: jax.Array) -> Batch:
    """A full batch drawn with replacement from the memory and the real examples of `batch`."""
    real = jnp.cumsum(batch.weight > 0)
    positions = jax.random.randint(key, real.shape, 0, memory.size + real[-1])
    in_batch = jnp.searchsorted(real, positions - memory.size, side="right", method="compare_all")
    return rows(memory.examples, positions).where(positions < memory.size, rows(batch, in_batch))


def _released(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    memory_gradient: Callable[[Cost, PyTree, jax.Array], PyTree],
    memory_size: int,
    updates_per_batch: int,
) -> Learner:
    """Follows 0.99·∇L(b) + memory_gradient(L, θ, m) from the second task on."""
    optimizer = hold_idle_heads(problem, optimizer)

    def step(
        train: TrainState, memory: TaskMemory | None, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[TrainState, Info]:
        if memory is None:
            return finetune_step(problem, optimizer, train, batch, clock, key)
        memory_key, key = jax.random.split(key)
        drawn = _draw(memory, batch, memory_key)

        def cost(params: PyTree, x: Inputs) -> jax.Array:
            logits, _ = problem.forward(Weights(params, train.weights.stats), x, key)
            return problem.scenario.loss(logits, drawn, clock.task)

        (loss, stats), gradient = problem.gradient(train.weights, batch, clock.task, key)
        extra = memory_gradient(cost, train.weights.params, problem.inputs(drawn.x, memory_key))
        gradient = optax.tree.add_scale(extra, BATCH_WEIGHT, gradient)
        return descend(train, gradient, stats, optimizer, clock), {"loss": loss}

    policy = MemoryPolicy.per_task(problem, memory_size, mixed=True)
    return replay_learner(problem, optimizer, step, policy, updates_per_batch=updates_per_batch)


def bcl_released(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = MEMORY_SIZE,
    epsilon: chex.Numeric = 0.1,
    updates_per_batch: int = 10,
    layer: str | None = None,
) -> Learner:
    """BCL as the released code of Raghavan & Balaprakash 2021 computes it, with plain SGD.

        g = 0.99·∇L(b) − ∇L(m) + ∇L(m + ε·sign ∇_x L(m))

    b is a batch of `naive_rehearsal`, and m is drawn with replacement from the replay buffer joined
    with b. On the first task g = ∇L(b). That code also looks ahead, but on a detached copy that
    never reaches the weights, so the look-ahead is left out.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: follows g. The released code uses `optax.sgd`.
        memory_size: the replay buffer's capacity in examples, shared equally by the earlier tasks.
        epsilon: ε, the size of the sign step, in normalised inputs.
        updates_per_batch: the updates on each b, each with a fresh m. The released code's default
            is 3, whereas the authors' logs fit 10.
        layer: as in `bcl`.

    Returns:
        The learner. Its state holds a `TrainState` as `train`, and a `TaskMemory` as `memory`.
    """
    check_range("epsilon", epsilon)
    layer = checked_layer(problem, layer)

    def memory_gradient(cost: Cost, params: PyTree, inputs: jax.Array) -> PyTree:
        x, to_inputs, bounds = player1_inputs(problem, layer, inputs)

        def cost_at(params: PyTree, x: jax.Array) -> jax.Array:
            return cost(params, to_inputs(x))

        clean, ascent = jax.grad(cost_at, (0, 1))(params, x)
        delta_x = player1_step(None, ascent, rate=epsilon, radius=None, rule="sign")
        delta_x = clip_to_bounds(x, delta_x, bounds)
        return optax.tree.sub(jax.grad(cost_at)(params, x + delta_x), clean)

    return _released(problem, optimizer, memory_gradient, memory_size, updates_per_batch)


def dpmcl(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = MEMORY_SIZE,
    updates_per_batch: int = 3,
) -> Learner:
    """BCL without the game, as the released code of Raghavan & Balaprakash 2021 computes it.

        g = 0.99·∇L(b) + ∇L(m)

    The batches b and m are those of `bcl_released`. On the first task g = ∇L(b).

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: follows g. The released code uses `optax.sgd`.
        memory_size: the replay buffer's capacity in examples, shared equally by the earlier tasks.
        updates_per_batch: the updates on each b, each with a fresh m.

    Returns:
        The learner. Its state holds a `TrainState` as `train`, and a `TaskMemory` as `memory`.
    """
    return _released(
        problem,
        optimizer,
        lambda cost, params, x: jax.grad(cost)(params, x),
        memory_size,
        updates_per_batch,
    )
