"""Memories of fixed capacity. They hold examples, never indices into old tasks."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp

from bcl_jax.data.labels import target_columns
from bcl_jax.data.tasks import Batch, Task, shuffled
from bcl_jax.errors import check_count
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


def spread(key: jax.Array, size: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Draws min(`count`, `size`) different positions below `size`, each as likely as any other.

    One position comes from each of `count` equal stretches of a randomly turned ring. Unlike a
    shuffle, that costs the same for any size. Returns `count` positions and their weights, which
    are 0 for the repeats that fill the rest.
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
        positions, weight = spread(key, self.size, len(like.y))
        # An empty memory has no real example to pad with.
        batch = rows(self.examples, positions).where(jnp.full(len(like.y), self.size > 0), like)
        return batch._replace(weight=weight)
