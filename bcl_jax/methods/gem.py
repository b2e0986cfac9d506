"""GEM and A-GEM, which project the gradient so that it does not raise the loss on the memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import check_range
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch
from bcl_jax.learning.heads import hold_idle_heads
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.memory import MEMORY_SIZE, TaskMemory, rows
from bcl_jax.learning.optimizers import TrainState, descend
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.replay import MemoryPolicy, replay_learner
from bcl_jax.models.network import Weights


class _Search(NamedTuple):
    u: jax.Array
    free: jax.Array
    """The entries of u that are not held at 0."""
    steps_left: jax.Array


def _solve_nonnegative(a: jax.Array, b: jax.Array) -> jax.Array:
    """The u ≥ 0 that minimises ½·uᵀAu + bᵀu, for a positive semi-definite A.

    This is an active-set method of the kind used for non-negative least squares. It frees one
    entry at a time, so a singular A, from repeated or zero gradients, does no harm.
    """
    chex.assert_shape(a, (len(b), len(b)))
    # With a unit diagonal, one tolerance serves gradients of any size.
    scale = jnp.where(a.diagonal() > 0, a.diagonal(), 1) ** -0.5
    a, b = scale[:, None] * a * scale[None], scale * b
    eps, identity = jnp.finfo(a.dtype).eps, jnp.eye(len(b), dtype=a.dtype)

    def step(search: _Search) -> _Search:
        u, free, steps_left = search
        system = jnp.where(free[:, None] & free[None], a + 2 * eps * identity, identity)
        best = jnp.linalg.solve(system, jnp.where(free, -b, 0))

        # Walk towards the best point for the free entries, until one of them reaches 0.
        blocked = free & (best <= 0)
        reach = jnp.where(blocked, u / jnp.where(u > best, u - best, 1), 1)
        u = jnp.maximum(u + reach.min() * (best - u), 0)
        free &= ~(blocked & (reach == reach.min()))

        # If nothing was in the way, free the entry that promises most, or stop.
        slope, rounding = a @ u + b, 4 * eps * (jnp.abs(a) @ u + jnp.abs(b))
        gain = jnp.where(free | (slope >= -rounding) | blocked.any(), 0, -slope)
        free |= (jnp.arange(len(b)) == gain.argmax()) & (gain > 0)
        going = blocked.any() | (gain > 0).any()
        return _Search(jnp.where(free, u, 0), free, jnp.where(going, steps_left - 1, 0))

    # Rounding can make the search cycle at the optimum, hence the limit.
    start = _Search(jnp.zeros_like(b), jnp.zeros(len(b), bool), jnp.int32(5 * len(b) + 5))
    with jax.default_matmul_precision("highest"):
        return scale * jax.lax.while_loop(lambda search: search.steps_left > 0, step, start).u


def gem_projection(
    gradient: PyTree, references: PyTree, *, margin: chex.Numeric = 0.5, ridge: chex.Numeric = 0.001
) -> PyTree:
    """GEM's projection of a gradient g against the gradients G of earlier tasks.

    The result is g if Gg ≥ 0, and otherwise g + Gᵀv (Lopez-Paz & Ranzato 2017), where

        v minimises ½·vᵀ(GGᵀ + ridge·I)v + (Gg)ᵀv  subject to  v ≥ margin.

    Args:
        gradient: g, a pytree.
        references: the rows of G, along the leading axis of each leaf. Zero rows have no effect.
        margin: the lower bound on v. With 0, and no ridge, this is the Euclidean projection.
        ridge: what is added to the diagonal of the quadratic program.

    Returns:
        The projected gradient, shaped like `gradient`.

    Examples:
        >>> import bcl_jax, jax, numpy as np
        >>> g, earlier = np.array([1.0, -1.0]), np.array([[0.0, 1.0]])
        >>> projected = jax.jit(bcl_jax.gem_projection)(g, earlier, margin=0.0, ridge=0.0)
        >>> np.allclose(projected, [1.0, 0.0], atol=1e-5)
        True
    """
    chex.assert_equal_shape_prefix(jax.tree.leaves(references), 1)

    def total(product: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        pairs = zip(jax.tree.leaves(references), jax.tree.leaves(gradient), strict=True)
        return jnp.asarray(sum(product(r.reshape(len(r), -1), g.ravel()) for r, g in pairs))

    with jax.default_matmul_precision("highest"):
        gram = total(lambda r, g: jnp.inner(r, r))  # On a CPU, `r @ r.T` would copy the rows.
        overlap = total(lambda r, g: r @ g)
        gram += ridge * jnp.eye(len(gram), dtype=gram.dtype)
        v = margin + _solve_nonnegative(gram, overlap + margin * gram.sum(axis=1))
        v = jnp.where((overlap < 0).any(), v, 0)
        return jax.tree.map(lambda g, r: g + jnp.tensordot(v, r, 1), gradient, references)


def _block_size(capacity: int, tasks: int, large: bool) -> int:
    """How many examples to take at once, so that slots of ⌊capacity/t⌋ need little padding."""
    # A block costs about `overhead` examples more: a CPU adds up its gradient, and a GPU launches
    # its kernels.
    overhead, most = (2000, 2048) if large else (24, 512)

    def work(size: int) -> int:
        return sum(t * -(-(capacity // t) // size) * (size + overhead) for t in range(1, tasks))

    return min(range(1, min(capacity, most) + 1), key=work)


@jax.custom_batching.custom_vmap
def _max_over_runs(counts: jax.Array) -> jax.Array:
    """The largest count, as one number for all runs under `vmap`."""
    return counts.max()


@_max_over_runs.def_vmap
def _(runs: int, batched: list[bool], counts: jax.Array) -> tuple[jax.Array, bool]:
    return _max_over_runs(counts), False


def _slot_gradients(
    problem: Problem, weights: Weights, memory: TaskMemory, task: jax.Array, key: jax.Array
) -> PyTree:
    """∇L on all stored examples of each task before `task`, stacked and padded with zero rows."""
    tasks = problem.scenario.tasks
    # Batch statistics depend on the block, so a network with them always takes a CPU's blocks.
    large = jax.default_backend() != "cpu" and not jax.tree.leaves(weights.stats)
    size = _block_size(memory.capacity, tasks, large)
    # A loop whose bound differs from run to run would copy the stacked gradients in each round.
    longest = jnp.maximum(memory.capacity // task, _max_over_runs(memory.counts))
    blocks = -(-longest // size)
    starts = jnp.cumsum(memory.counts) - memory.counts

    def add_block(index: jax.Array, stacked: PyTree) -> PyTree:
        slot, block = jnp.divmod(index, blocks)
        ranks, count = block * size + jnp.arange(size), memory.counts[slot]
        batch = rows(memory.examples, starts[slot] + ranks % jnp.maximum(count, 1))
        batch = batch._replace(weight=(ranks < count).astype(jnp.float32))
        _, gradient = problem.gradient(weights, batch, task, jax.random.fold_in(key, index))
        share = batch.weight.sum() / jnp.maximum(count, 1).astype(jnp.float32)

        def add(stack: jax.Array, g: jax.Array) -> jax.Array:
            # Checking the bounds would take two more passes over the row.
            return stack.at[slot].add(share * g, mode="promise_in_bounds")

        return jax.tree.map(add, stacked, gradient)

    zeros = jax.tree.map(
        lambda p: jnp.zeros((max(tasks - 1, 1), *p.shape), p.dtype), weights.params
    )
    return jax.lax.fori_loop(0, task * blocks, add_block, zeros)


def _with_constraint(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    constrain: Callable[[PyTree, Weights, TaskMemory, Batch, jax.Array, jax.Array], PyTree],
    memory_size: int,
    mixed: bool,
) -> Learner:
    """Follows `constrain(∇L, weights, memory, batch, task, key)` from the second task on."""
    optimizer = hold_idle_heads(problem, optimizer)

    def step(
        train: TrainState, memory: TaskMemory | None, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[TrainState, Info]:
        memory_key, key = jax.random.split(key)
        (loss, stats), gradient = problem.gradient(train.weights, batch, clock.task, key)
        if memory is not None:
            gradient = constrain(gradient, train.weights, memory, batch, clock.task, memory_key)
        return descend(train, gradient, stats, optimizer, clock), {"loss": loss}

    policy = MemoryPolicy.per_task(problem, memory_size, mixed=mixed)
    return replay_learner(problem, optimizer, step, policy)


def gem(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = MEMORY_SIZE,
    margin: chex.Numeric = 0.5,
    ridge: chex.Numeric = 0.001,
    rehearse: bool = False,
) -> Learner:
    """Gradient episodic memory (Lopez-Paz & Ranzato 2017): steps that spare the earlier tasks.

        θ ← optimizer(θ, gem_projection(∇L(batch), G))

    G has one row per earlier task: the gradient on all of that task's stored examples.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: usually plain SGD.
        memory_size: the replay buffer's capacity in examples, shared equally by the earlier tasks.
        margin: the lower bound on the dual variables, as in `gem_projection`.
        ridge: what is added to the diagonal of its quadratic program.
        rehearse: whether the batches are those of `naive_rehearsal`, as behind the figures of Hsu
            et al. 2018. If not, they are the task's own, as in the paper.

    Returns:
        The learner. Its state holds a `TrainState` as `train`, and a `TaskMemory` as `memory`.
    """
    check_range("margin", margin)
    check_range("ridge", ridge)

    def constrain(
        g: PyTree, weights: Weights, memory: TaskMemory, batch: Batch, task: Any, key: jax.Array
    ) -> PyTree:
        references = _slot_gradients(problem, weights, memory, task, key)
        return gem_projection(g, references, margin=margin, ridge=ridge)

    return _with_constraint(problem, optimizer, constrain, memory_size, mixed=rehearse)


def agem(
    problem: Problem, optimizer: optax.GradientTransformation, *, memory_size: int = MEMORY_SIZE
) -> Learner:
    """Averaged GEM (Chaudhry et al. 2019): one constraint, from one replay batch m.

        g ← g − min(g·r, 0)/(r·r)·r,  g = ∇L(batch),  r = ∇L(m)

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: follows g. It is usually plain SGD.
        memory_size: the replay buffer's capacity in examples, shared equally by the earlier tasks.

    Returns:
        The learner. Its state holds a `TrainState` as `train`, and a `TaskMemory` as `memory`.
    """

    def constrain(
        g: PyTree, weights: Weights, memory: TaskMemory, batch: Batch, task: Any, key: jax.Array
    ) -> PyTree:
        memory_key, key = jax.random.split(key)
        _, r = problem.gradient(weights, memory.sample(memory_key, batch), task, key)
        overlap, length = optax.tree.vdot(g, r), optax.tree.vdot(r, r)
        return optax.tree.add_scale(
            g, -jnp.minimum(overlap, 0) / jnp.where(length > 0, length, 1), r
        )

    return _with_constraint(problem, optimizer, constrain, memory_size, mixed=False)
