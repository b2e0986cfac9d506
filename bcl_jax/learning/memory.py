"""Replay buffers of fixed capacity. They hold examples, never indices into old tasks."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp

from bcl_jax.common.errors import check_count
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.labels import target_columns
from bcl_jax.data.tasks import Batch, Task, shuffled
from bcl_jax.learning.problem import Problem

T = TypeVar("T")


def empty_batch(problem: Problem, size: int) -> Batch:
    """Room for `size` examples."""
    x = jnp.zeros((size, *problem.example.shape), problem.example.dtype)
    columns = target_columns(problem.scenario.heads)
    y = jnp.zeros((size, columns), jnp.float32) if columns else jnp.zeros(size, jnp.int32)
    return Batch(x, y, jnp.zeros(size, jnp.int32), jnp.zeros(size, jnp.float32))


def rows(examples: T, positions: jax.Array | slice) -> T:
    """The entries at `positions` of each leaf."""
    return jax.tree.map(lambda column: column[positions], examples)


def stratified_sample(key: jax.Array, size: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Draws min(`count`, `size`) different positions below `size`, each as likely as any other.

    This is stratified sampling: one position from each of `count` equal strata, after a random
    cyclic shift. Unlike a shuffle, that costs the same for any size. Returns `count` positions and
    their weights, which are 0 for the repeats that fill the rest.
    """
    turn_key, key = jax.random.split(key)
    ring = jnp.maximum(size, count)
    marks = jnp.arange(count + 1)
    edges = marks * (ring // count) + marks * (ring % count) // count
    positions = jax.random.randint(key, (count,), edges[:-1], edges[1:])
    turn = jax.random.randint(turn_key, (), 0, size)
    return (positions + turn) % jnp.maximum(size, 1), (positions < size).astype(jnp.float32)


class TaskMemory(NamedTuple):
    """An equal share of the capacity for each finished task (Hsu et al. 2018)."""

    examples: Batch
    """The stored examples, task after task, followed by unused room."""
    counts: jax.Array
    """How many belong to each task."""

    @classmethod
    def empty(cls, problem: Problem, capacity: int) -> "TaskMemory":
        """A memory with room for `capacity` examples, at least one for each task."""
        check_count("memory_size", capacity, problem.scenario.tasks)
        return cls(empty_batch(problem, capacity), jnp.zeros(problem.scenario.tasks, jnp.int32))

    @property
    def capacity(self) -> int:
        return len(self.examples.y)

    @property
    def size(self) -> jax.Array:
        """The number of stored examples."""
        return self.counts.sum()

    @staticmethod
    def size_after(capacity: int, task_sizes: Sequence[int]) -> int:
        """What `size` will be once tasks of these sizes have been added."""
        return sum(min(size, capacity // len(task_sizes)) for size in task_sizes)

    def add(self, task: Task, key: jax.Array) -> "TaskMemory":
        """Cuts t earlier tasks to ⌊capacity/(t + 1)⌋ examples each, and adds as many of `task`.

        New examples are drawn without replacement and kept in random order, so that a later cut
        leaves a random subset too.
        """
        share = self.capacity // (task.index + 1)
        counts = jnp.minimum(self.counts.at[task.index].set(task.size), share)
        ends, positions = jnp.cumsum(counts), jnp.arange(self.capacity)
        owner = jnp.minimum(jnp.searchsorted(ends, positions, side="right"), task.index)
        rank = positions - (ends - counts)[owner]
        old = rows(self.examples, (jnp.cumsum(self.counts) - self.counts)[owner] + rank)
        new = task.take(shuffled(key, task.size, len(task.rows))[rank])
        examples = old.where(owner < task.index, new)
        return TaskMemory(
            examples._replace(weight=(positions < ends[-1]).astype(jnp.float32)), counts
        )

    def sample(self, key: jax.Array, like: Batch) -> Batch:
        """As many different examples as `like` has, or all there are, padded with weight 0."""
        chex.assert_rank(self.counts, 1)
        positions, weight = stratified_sample(key, self.size, len(like.y))
        # An empty memory has no real example to pad with.
        batch = rows(self.examples, positions).where(jnp.full(len(like.y), self.size > 0), like)
        return batch._replace(weight=weight)


class Reservoir(NamedTuple):
    """A uniform sample of all examples offered so far (Riemer et al. 2019, arXiv:1810.11910)."""

    examples: Batch
    extras: PyTree
    """What is stored beside each example, such as its logits."""
    offered: jax.Array

    @classmethod
    def empty(cls, problem: Problem, capacity: int, extras: PyTree = None) -> "Reservoir":
        """Room for `capacity` examples, each with arrays of the shapes and types in `extras`."""
        check_count("memory_size", capacity)
        room = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), extras)
        return cls(empty_batch(problem, capacity), room, jnp.zeros((), jnp.int32))

    @property
    def capacity(self) -> int:
        return len(self.examples.y)

    @property
    def size(self) -> jax.Array:
        """The number of stored examples."""
        return jnp.minimum(self.offered, self.capacity)

    def add(
        self, batch: Batch, key: jax.Array, extras: PyTree = None, *, after: chex.Numeric = 0.0
    ) -> "Reservoir":
        """Offers the batch's real examples in turn.

        The n-th is appended while there is room, and later replaces entry j ~ U{0..n−1}, if any.

        In a step that has sampled from the reservoir, pass its loss as `after`; if that is NaN,
        nothing is offered. The write then waits for the read, and XLA makes it in place. Otherwise
        it copies the whole reservoir in each step, even across an `optimization_barrier`.
        """
        chex.assert_rank(after, 0)
        real = (batch.weight > 0) & ~jnp.isnan(after)
        n = self.offered + jnp.cumsum(real, dtype=jnp.int32)
        slot = jnp.where(n <= self.capacity, n - 1, jax.random.randint(key, n.shape, 0, n, n.dtype))
        slot = jnp.where(real, slot, self.capacity)
        # Of two examples for one slot the later must win, which a scatter does not promise.
        replaced = jnp.triu(slot[:, None] == slot[None], 1).any(axis=1)
        slot = jnp.where(replaced, self.capacity, slot)
        examples, extras = jax.tree.map(
            lambda old, new: old.at[slot].set(new, mode="drop"),
            (self.examples, self.extras),
            (batch, extras),
        )
        return Reservoir(examples, extras, n[-1])

    def take(self, positions: jax.Array, weight: jax.Array, padding: Batch) -> tuple[Batch, PyTree]:
        """The examples at `positions` with `weight`, and their extras.

        Rows of weight 0 are filled from `padding`, since an empty reservoir has no real example.
        """
        batch = rows(self.examples, positions).where(weight > 0, padding)
        return batch._replace(weight=weight), rows(self.extras, positions)

    def sample(self, key: jax.Array, like: Batch) -> Batch:
        """As many different examples as `like` has, or all there are, padded with weight 0."""
        return self.sample_with_extras(key, like)[0]

    def sample_with_extras(self, key: jax.Array, like: Batch) -> tuple[Batch, PyTree]:
        """`sample`, and what was stored beside those examples."""
        return self.take(*stratified_sample(key, self.size, len(like.y)), like)
