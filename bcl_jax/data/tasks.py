"""Tasks and batches, as compiled code sees them."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

Transform = Callable[[jax.Array, jax.Array], jax.Array]
"""`(x, task) → x`: what each example's task does to it. A `jax.tree_util.Partial`, so a pytree."""


class Batch(NamedTuple):
    """Examples along a leading axis.

    Attributes:
        x: the inputs in their stored dtype, after the task's transform and before normalisation.
        y: the classes, counted from 0 within each example's task. If any task is a regression,
            float32 `[examples, values]` instead, with a class in the first column.
        task: each example's task, counted from 0.
        weight: 1 for an example that counts, and 0 for a real example that only pads the batch.

    Examples:
        >>> import bcl_jax, jax, numpy as np
        >>> zeros = np.zeros(3, int)
        >>> batch = bcl_jax.Batch(np.ones((3, 8)), zeros, zeros, weight=np.array([1.0, 1.0, 0.0]))
        >>> float(jax.jit(batch.mean)(np.array([2.0, 4.0, 100.0])))
        3.0
    """

    x: jax.Array
    y: jax.Array
    task: jax.Array
    weight: jax.Array

    def mean(self, values: jax.Array) -> jax.Array:
        """The weighted mean of one value per example, or 0 if the batch is all padding."""
        chex.assert_equal_shape([values, self.weight])
        total = self.weight.sum()
        return jnp.sum(self.weight * values) / jnp.where(total > 0, total, 1)

    def join(self, other: "Batch") -> "Batch":
        """This batch followed by `other`."""
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), self, other)

    def where(self, keep: jax.Array, other: "Batch") -> "Batch":
        """Row by row, this batch's example where `keep` holds, and otherwise `other`'s."""
        return jax.tree.map(
            lambda a, b: jnp.where(jnp.expand_dims(keep, range(1, a.ndim)), a, b), self, other
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task:
    """One task's examples. All tasks of a stream have the same shapes, so they share programs.

    Attributes:
        index: the task's place in the stream, counted from 0.
        size: its number of examples.
        inputs: the inputs of the whole data set, shared by all tasks and seeds. If that is
            memory-mapped or too large for the device, this task's alone.
        rows: each example's row in `inputs`, padded to the largest task.
        labels: each example's entry of `Batch.y`.
        origins: each example's task, which is `index` unless the stream was merged.
        transform: what is done to inputs as they are drawn.
        scales: `[tasks, values]`: what training has divided each task's regression targets by, or
            None without a regression.

    Examples:
        >>> import bcl_jax, jax, numpy as np
        >>> first, second = bcl_jax.task_stream(bcl_jax.sine_tasks(2, examples=3))
        >>> batch = jax.jit(bcl_jax.Task.take)(second, np.arange(4))
        >>> batch.task.tolist(), batch.weight.tolist()
        ([1, 1, 1, 1], [1.0, 1.0, 1.0, 0.0])
    """

    index: jax.Array
    size: jax.Array
    inputs: jax.Array
    rows: jax.Array
    labels: jax.Array
    origins: jax.Array
    transform: Transform
    scales: jax.Array | None = None

    def take(self, positions: jax.Array) -> Batch:
        """The examples at `positions`. Those from `size` on wrap around, with weight 0."""
        chex.assert_rank(positions, 1)
        wrapped = positions % self.size
        origins = self.origins[wrapped]
        x = self.transform(self.inputs[self.rows[wrapped]], origins)
        return Batch(x, self.labels[wrapped], origins, (positions < self.size).astype(jnp.float32))


def shuffled(key: jax.Array, size: chex.Numeric, capacity: int) -> jax.Array:
    """0 to `size` − 1 in random order, then `size` to `capacity` − 1. `size` may be traced."""
    positions = jnp.arange(capacity)
    noise = jnp.where(
        positions < size, jax.random.bits(key, (capacity,), jnp.uint32), ~jnp.uint32(0)
    )
    return jnp.argsort(noise, stable=True)


def in_arrival_order(new: chex.Numeric, size: chex.Numeric, capacity: int) -> jax.Array:
    """An epoch's order as `shuffled` gives it, but with the first `new` positions in order.

    The rest of `size`, such as stored examples that a method adds, are spread evenly among them.

    >>> in_arrival_order(new=4, size=6, capacity=8).tolist()
    [0, 1, 4, 2, 3, 5, 6, 7]
    """
    positions = jnp.arange(capacity)
    added = (positions - new + 1).astype(float) / jnp.asarray(jnp.maximum(size - new, 1), float)
    before = jnp.where(
        positions < new, positions + 1, (added * jnp.asarray(new, float)).astype(int)
    )
    return jnp.argsort(jnp.where(positions < size, before, capacity), stable=True)
