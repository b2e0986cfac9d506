"""Replay buffers of fixed capacity. They hold examples, never indices into old tasks."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.labels import target_columns
from bcl_jax.data.tasks import Batch, Task, shuffled
from bcl_jax.learning.problem import Problem

T = TypeVar("T")
MEMORY_SIZE = 5000
"""The default capacity of every method's replay buffer, in examples."""


def empty_batch(problem: Problem, size: int) -> Batch:
    """Room for `size` examples."""
    x = jnp.zeros((size, *problem.example.shape), problem.example.dtype)
    columns = target_columns(problem.scenario.heads)
    y = jnp.zeros((size, columns), jnp.float32) if columns else jnp.zeros(size, jnp.int32)
    return Batch(x, y, jnp.zeros(size, jnp.int32), jnp.zeros(size, jnp.float32))


def rows(examples: T, positions: jax.Array | slice) -> T:
    """The entries at `positions` of each leaf."""
    return jax.tree.map(lambda column: column[positions], examples)


def of_size(batch: Batch, size: int) -> Batch:
    """The first `size` examples, repeated if there are fewer."""
    return rows(batch, jnp.arange(size) % len(batch.y))


def stratified_sample(key: jax.Array, size: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Draws min(`count`, `size`) different positions below `size`, each as likely as any other.

    This is stratified sampling: one position from each of `count` equal strata, after a random
    cyclic shift. Unlike a shuffle, that costs the same for any size. Returns `count` positions and
    their weights, which are 0 for the repeats that fill the rest.
    """
    shift_key, key = jax.random.split(key)
    ring = jnp.maximum(size, count)
    marks = jnp.arange(count + 1)
    edges = marks * (ring // count) + marks * (ring % count) // count
    positions = jax.random.randint(key, (count,), edges[:-1], edges[1:])
    shift = jax.random.randint(shift_key, (), 0, size)
    return (positions + shift) % jnp.maximum(size, 1), (positions < size).astype(jnp.float32)


def _fair_share(capacity: int, sizes: Any, xp: ModuleType) -> Any:
    """The max-min fair share: the largest s with Σ min(size, s) ≤ capacity, or one that fits all.

    `xp` is NumPy or `jax.numpy`.
    """
    sizes = xp.sort(sizes)
    return ((capacity - (sizes.cumsum() - sizes)) // xp.arange(len(sizes), 0, -1)).max()


class TaskMemory(NamedTuple):
    """A replay buffer with an equal share of its capacity for each finished task (Hsu et al. 2018).

    With a capacity of M, each of t tasks has ⌊M/t⌋ places. A task with fewer examples keeps them
    all, and the others share the rest equally: 60 places for tasks of 6, 200 and 200 examples go
    6, 27 and 27.

    Attributes:
        examples: the stored examples, task after task, followed by unused room.
        counts: how many belong to each task.

    Examples:
        >>> import bcl_jax, jax
        >>> stream = bcl_jax.task_stream(bcl_jax.sine_tasks(3, examples=20))
        >>> problem = bcl_jax.Recipe(scenario="task").problem(stream)
        >>> memory = bcl_jax.TaskMemory.empty(problem, capacity=10)
        >>> add = jax.jit(bcl_jax.TaskMemory.add)
        >>> for task in stream:
        ...     memory = add(memory, task, jax.random.key(0))
        ...     print(memory.counts.tolist())
        [10, 0, 0]
        [5, 5, 0]
        [3, 3, 3]
    """

    examples: Batch
    counts: jax.Array

    @classmethod
    def empty(cls, problem: Problem, capacity: int) -> "TaskMemory":
        """An empty buffer with room for `capacity` examples, at least one for each task."""
        check_count("memory_size", capacity, problem.scenario.tasks)
        return cls(empty_batch(problem, capacity), jnp.zeros(problem.scenario.tasks, jnp.int32))

    @property
    def capacity(self) -> int:
        """The most examples that the buffer can hold."""
        return len(self.examples.y)

    @property
    def size(self) -> jax.Array:
        """The number of stored examples."""
        return self.counts.sum()

    @staticmethod
    def size_after(capacity: int, task_sizes: Sequence[int]) -> int:
        """The buffer's `size` once tasks of these sizes have been added."""
        if not len(sizes := np.asarray(task_sizes, np.int64)):
            return 0
        # These are the limits of `add`. Each holds on from the task at which it first applied.
        tasks, share = np.arange(1, len(sizes) + 1), _fair_share(capacity, sizes, np)
        even, full = capacity // tasks, capacity - sizes.cumsum() < tasks
        share = even.min(initial=share, where=np.minimum.accumulate(sizes) >= even)
        share = np.maximum.accumulate(sizes).min(initial=share, where=full)
        return int(np.minimum(sizes, share).sum())

    def add(self, task: Task, key: jax.Array) -> "TaskMemory":
        """The buffer once `task` has ended: all tasks so far are cut to their new share.

        New examples are drawn without replacement and kept in random order, so that a later cut
        leaves a random subset too.
        """
        sizes = self.counts.at[task.index].set(task.size)
        even = self.capacity // (task.index + 1)
        none_small = jnp.all(sizes >= even, where=jnp.arange(len(sizes)) <= task.index)
        share = jnp.where(none_small, even, _fair_share(self.capacity, sizes, jnp))
        # Tasks that were cut cannot grow again. So that the shares stay equal, the new one does not
        # get the few places that rounding left over.
        full = self.capacity - self.size < task.index
        counts = jnp.minimum(sizes, jnp.where(full, jnp.minimum(share, self.counts.max()), share))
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


def _count(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def _offered(batch: PyTree, after: chex.Numeric) -> jax.Array:
    """The examples that a reservoir considers. `Reservoir.add` explains `after`."""
    chex.assert_rank(after, 0)
    real = batch.weight > 0 if isinstance(batch, Batch) else jnp.ones(_count(batch), bool)
    return real & ~jnp.isnan(after)


def _room(example: PyTree, capacity: int) -> PyTree:
    """Zeros for `capacity` of these. A leaf may be a `jax.ShapeDtypeStruct`."""
    shapes = jax.eval_shape(lambda example: example, example)
    return jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), shapes)


def _check_fits(what: str, room: PyTree, batch: PyTree) -> None:
    """Refuses a batch that would be broadcast into the room, or lose its fractions there."""

    def described(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape[1:])}", tree)

    def fits(old: jax.Array, new: jax.Array) -> bool:
        rounds = jnp.issubdtype(new.dtype, jnp.inexact) > jnp.issubdtype(old.dtype, jnp.inexact)
        return new.ndim == old.ndim and new.shape[1:] == old.shape[1:] and not rounds

    same = jax.tree.structure(room) == jax.tree.structure(batch)  # type: ignore[operator]
    if not (same and jax.tree.all(jax.tree.map(fits, room, batch))):
        raise UserError(
            f"The reservoir has room for the {what} {described(room)}, but was given a batch of "
            f"{described(batch)}. `empty` takes one example, and `add` a batch of them."
        )
    if len(counts := {len(leaf) for leaf in jax.tree.leaves(batch)}) > 1:
        raise UserError(f"The arrays of a batch of {what} have different lengths: {counts}.")


class Reservoir(NamedTuple):
    """A replay buffer filled by reservoir sampling (Riemer et al. 2019, arXiv:1810.11910).

    It holds a uniform sample of all examples offered so far. An example is any pytree of arrays,
    and a batch the same with a leading axis. The buffer is a pytree, and works under `jit`.

    Attributes:
        examples: the stored examples, followed by unused room.
        extras: what is stored beside each example, such as its logits.
        offered: the number of examples offered so far.

    Examples:
        >>> import bcl_jax, jax, numpy as np
        >>> x, y = np.ones((32, 5)), np.arange(32)
        >>> memory = bcl_jax.Reservoir.empty((x[0], y[0]), capacity=10)
        >>> memory = memory.add((x, y), jax.random.key(0))
        >>> old_x, old_y = memory.sample(jax.random.key(1), 4)
        >>> int(memory.offered), int(memory.size), old_x.shape
        (32, 10, (4, 5))
    """

    examples: PyTree
    extras: PyTree
    offered: jax.Array

    @classmethod
    def empty(cls, example: PyTree, capacity: int, extras: PyTree = None) -> "Reservoir":
        """An empty buffer.

        Args:
            example: one example, which gives the shapes and dtypes. A `Problem` stands for its
                examples, which come as a `Batch`.
            capacity: the most examples to hold.
            extras: the shapes and dtypes of what is stored beside one example.
        """
        check_count("capacity", capacity)
        is_problem = isinstance(example, Problem)
        examples = empty_batch(example, capacity) if is_problem else _room(example, capacity)
        return cls(examples, _room(extras, capacity), jnp.zeros((), jnp.int32))

    @property
    def capacity(self) -> int:
        """The most examples that the buffer can hold."""
        return _count(self.examples)

    @property
    def size(self) -> jax.Array:
        """The number of stored examples."""
        return jnp.minimum(self.offered, self.capacity)

    def add(
        self, batch: PyTree, key: jax.Array, extras: PyTree = None, *, after: chex.Numeric = 0.0
    ) -> "Reservoir":
        """The buffer once the batch's examples have been offered, one after the other.

        The n-th is appended while there is room, and later replaces entry j ~ U{0..n−1}, if any.

        Args:
            batch: the examples. In a `Batch`, those of weight 0 are passed over.
            key: draws the entries to replace.
            extras: what to store beside them, with a leading example axis.
            after: in a step that has sampled from the reservoir, its loss. If that is NaN, nothing
                is offered. The write then waits for the read, and XLA makes it in place. Otherwise
                it copies the whole reservoir in each step, even across an `optimization_barrier`.
        """
        batch = jax.tree.map(jnp.asarray, batch)
        _check_fits("examples", self.examples, batch)
        real = _offered(batch, after)
        n = self.offered + jnp.cumsum(real, dtype=jnp.int32)
        slot = jnp.where(n <= self.capacity, n - 1, jax.random.randint(key, n.shape, 0, n, n.dtype))
        return self._write(jnp.where(real, slot, self.capacity), batch, extras, n[-1])

    def _write(
        self, slot: jax.Array, batch: PyTree, extras: PyTree, offered: jax.Array
    ) -> "Reservoir":
        """The buffer with each example in its slot, or dropped if that is beyond the capacity."""
        _check_fits("extras", self.extras, extras := jax.tree.map(jnp.asarray, extras))
        # Of two examples for one slot the later must win, which a scatter does not promise.
        order = jnp.argsort(slot, stable=True)
        replaced = slot[order[:-1]] == slot[order[1:]]
        slot = slot.at[order[:-1]].max(jnp.where(replaced, self.capacity, 0).astype(slot.dtype))
        examples, extras = jax.tree.map(
            lambda old, new: old.at[slot].set(new.astype(old.dtype), mode="drop"),
            (self.examples, self.extras),
            (batch, extras),
        )
        return Reservoir(examples, extras, offered)

    def take(self, positions: jax.Array, weight: jax.Array, padding: Batch) -> tuple[Batch, PyTree]:
        """The stored examples at `positions`, as a batch with these weights, and their extras.

        `padding` fills the rows of weight 0, since an empty reservoir has no real example.
        """
        batch = rows(self.examples, positions).where(weight > 0, padding)
        return batch._replace(weight=weight), rows(self.extras, positions)

    def sample(self, key: jax.Array, like: PyTree | int) -> PyTree:
        """A batch of stored examples, which all differ if there are enough.

        Args:
            key: draws them.
            like: a batch of the wanted size, which an empty buffer gives back. Or that size, if the
                buffer is not empty.

        Returns:
            The examples. Where there are too few they repeat, or in a `Batch` have weight 0.
        """
        return self.sample_with_extras(key, like)[0]

    def sample_with_extras(self, key: jax.Array, like: PyTree | int) -> tuple[PyTree, PyTree]:
        """`sample`, and what was stored beside those examples."""
        if isinstance(like, int | np.integer):
            check_count("The size of a sample", like)
            like = rows(self.examples, jnp.zeros(like, int))
        positions, weight = stratified_sample(key, self.size, _count(like))
        if isinstance(like, Batch):
            return self.take(positions, weight, like)
        like = jax.tree.map(jnp.asarray, like)
        _check_fits("examples", self.examples, like)
        drawn = optax.tree.where(self.size > 0, rows(self.examples, positions), like)
        return drawn, rows(self.extras, positions)


class BalancedReservoir(NamedTuple):
    """A replay buffer with as many examples of each class (Chrysakis & Moens 2020, ICML).

    It needs no task boundaries. A rare class keeps all of its examples, and the others share the
    rest equally. What it holds of a class is a uniform sample of what that class has offered.

    Attributes:
        store: the examples and their extras.
        classes: each stored example's output, as in `Scenario.units`, and −1 for unused room.
        class_offered: for each output, the number of examples offered so far.
    """

    store: Reservoir
    classes: jax.Array
    class_offered: jax.Array

    @classmethod
    def empty(cls, problem: Problem, capacity: int, extras: PyTree = None) -> "BalancedReservoir":
        """As `Reservoir.empty`."""
        store = Reservoir.empty(problem, capacity, extras)
        offered = jnp.zeros(problem.scenario.outputs, jnp.int32)
        return cls(store, jnp.full(capacity, -1, jnp.int32), offered)

    @property
    def capacity(self) -> int:
        """The most examples that the buffer can hold."""
        return self.store.capacity

    @property
    def size(self) -> jax.Array:
        """The number of stored examples."""
        return self.store.size

    @property
    def offered(self) -> jax.Array:
        """The number of examples offered so far."""
        return self.store.offered

    def add(
        self,
        batch: Batch,
        classes: jax.Array,
        key: jax.Array,
        extras: PyTree = None,
        *,
        after: chex.Numeric = 0.0,
    ) -> "BalancedReservoir":
        """Offers the batch's real examples, which are of these classes, as `Reservoir.add` does.

        Once the buffer is full, a class that has lost no example and is not the largest grows, at
        the cost of a random example of the largest. Any other class is a reservoir of its own.
        """
        chex.assert_equal_shape([classes, batch.weight])
        nowhere, places = self.capacity, jnp.arange(self.capacity)

        def offer(state: Any, example: Any) -> tuple[Any, jax.Array]:
            (held, counts, offered), (own, real, key) = state, example
            size, largest = counts.sum(), counts.argmax()
            grows = (counts[own] == offered[own]) & (counts[own] < counts[largest])
            loser = jnp.where(grows, largest, own)
            rank = jax.random.randint(key, (), 0, jnp.where(grows, counts[loser], offered[own] + 1))
            # That class's entry of this rank. If it has none, this counts up to `nowhere`.
            slot = jnp.sum(jnp.cumsum(held == loser) <= rank, dtype=jnp.int32)
            slot = jnp.where(real, jnp.where(size < nowhere, size, slot), nowhere)
            stored, evicted = slot < nowhere, (slot < nowhere) & (size == nowhere)
            counts = counts.at[own].add(stored.astype(int)).at[loser].add(-evicted.astype(int))
            held = jnp.where(places == slot, own, held)
            return (held, counts, offered.at[own].add(real.astype(int))), slot

        counts = jnp.bincount(self.classes + 1, length=len(self.class_offered) + 1)[1:]
        (held, _, offered), slots = jax.lax.scan(
            offer,
            (self.classes, counts, self.class_offered),
            (classes, _offered(batch, after), jax.random.split(key, len(classes))),
        )
        return BalancedReservoir(
            self.store._write(slots, batch, extras, offered.sum()), held, offered
        )

    def sample(self, key: jax.Array, like: Batch) -> Batch:
        """As `Reservoir.sample`."""
        return self.store.sample(key, like)

    def sample_with_extras(self, key: jax.Array, like: Batch) -> tuple[Batch, PyTree]:
        """As `Reservoir.sample_with_extras`."""
        return self.store.sample_with_extras(key, like)


AnyReservoir = Reservoir | BalancedReservoir
