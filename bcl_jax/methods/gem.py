"""Methods that bend the gradient so that it does not raise the loss on the memory."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.data.tasks import Batch
from bcl_jax.errors import check_range
from bcl_jax.game.cost import PyTree
from bcl_jax.learning.descent import TrainState, descend
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.memory import TaskMemory, rows
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.projection import gem_projection
from bcl_jax.learning.rehearsal import rehearsal_learner
from bcl_jax.models.network import Weights


def _block_size(capacity: int, tasks: int) -> int:
    """How many examples to take at once, so that slots of ⌊capacity/t⌋ need little padding."""
    overhead = 24  # Adding up a block's gradient costs about as much as this many examples.

    def work(size: int) -> int:
        return sum(t * -(-(capacity // t) // size) * (size + overhead) for t in range(1, tasks))

    return min(range(1, min(capacity, 512) + 1), key=work)


def _slot_gradients(
    problem: Problem, weights: Weights, memory: TaskMemory, task: jax.Array, key: jax.Array
) -> PyTree:
    """∇L on all stored examples of each task before `task`, stacked and padded with zero rows."""
    tasks = problem.scenario.tasks
    size = _block_size(memory.capacity, tasks)
    # Loop bounds come from the clock rather than the memory, which `vmap` sees as per seed.
    blocks = -(-(memory.capacity // task) // size)
    starts = jnp.cumsum(memory.counts) - memory.counts

    def add_block(index: jax.Array, stacked: PyTree) -> PyTree:
        slot, block = jnp.divmod(index, blocks)
        ranks, count = block * size + jnp.arange(size), memory.counts[slot]
        batch = rows(memory.examples, starts[slot] + ranks % count)
        batch = batch._replace(weight=(ranks < count).astype(jnp.float32))
        _, gradient = problem.gradient(weights, batch, task, jax.random.fold_in(key, index))
        share = batch.weight.sum() / count.astype(jnp.float32)

        def add(stack: jax.Array, g: jax.Array) -> jax.Array:
            # Checking the bounds would take two more passes over the row.
            return stack.at[slot].add(share * g, mode="promise_in_bounds")

        return jax.tree.map(add, stacked, gradient)

    zeros = jax.tree.map(
        lambda p: jnp.zeros((max(tasks - 1, 1), *p.shape), p.dtype), weights.params
    )
    return jax.lax.fori_loop(0, task * blocks, add_block, zeros)


def _constrained(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    bend: Callable[[PyTree, Weights, TaskMemory, Batch, jax.Array, jax.Array], PyTree],
    memory_size: int,
    mixed: bool,
) -> Learner:
    """Follows `bend(∇L, weights, memory, batch, task, key)` from the second task on."""

    def step(
        train: TrainState, memory: TaskMemory | None, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[TrainState, Info]:
        memory_key, key = jax.random.split(key)
        (loss, stats), gradient = problem.gradient(train.weights, batch, clock.task, key)
        if memory is not None:
            gradient = bend(gradient, train.weights, memory, batch, clock.task, memory_key)
        return descend(train, gradient, stats, optimizer, clock), {"loss": loss}

    return rehearsal_learner(problem, optimizer, step, memory_size=memory_size, mixed=mixed)


def gem(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = 1100,
    margin: chex.Numeric = 0.5,
    ridge: chex.Numeric = 0.001,
    rehearse: bool = True,
) -> Learner:
    """Gradient episodic memory (Lopez-Paz & Ranzato 2017), usually run with plain SGD.

    Each step follows `gem_projection` of ∇L, with one row of G per earlier task: the gradient on
    all of that task's stored examples. With `rehearse` the batches are those of `naive_rehearsal`,
    as behind the figures of Hsu et al. 2018. Without it they are the task's own, as in the paper.
    """
    check_range("margin", margin)
    check_range("ridge", ridge)

    def bend(
        g: PyTree,
        weights: Weights,
        memory: TaskMemory,
        batch: Batch,
        task: jax.Array,
        key: jax.Array,
    ) -> PyTree:
        references = _slot_gradients(problem, weights, memory, task, key)
        return gem_projection(g, references, margin=margin, ridge=ridge)

    learner = _constrained(problem, optimizer, bend, memory_size, mixed=rehearse)
    return learner._replace(extra_gradients=problem.scenario.tasks - 1)


def agem(
    problem: Problem, optimizer: optax.GradientTransformation, *, memory_size: int = 4400
) -> Learner:
    """Averaged GEM (Chaudhry et al. 2019): g − min(g·r, 0)/(r·r)·r, with r = ∇L(memory batch)."""

    def bend(
        g: PyTree,
        weights: Weights,
        memory: TaskMemory,
        batch: Batch,
        task: jax.Array,
        key: jax.Array,
    ) -> PyTree:
        memory_key, key = jax.random.split(key)
        _, r = problem.gradient(weights, memory.sample(memory_key, batch), task, key)
        overlap, length = optax.tree.vdot(g, r), optax.tree.vdot(r, r)
        return optax.tree.add_scale(
            g, -jnp.minimum(overlap, 0) / jnp.where(length > 0, length, 1), r
        )

    return _constrained(problem, optimizer, bend, memory_size, mixed=False)
