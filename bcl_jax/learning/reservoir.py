"""A memory that knows nothing of task boundaries, and a learner's shell around it."""

from typing import NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.data.tasks import Batch
from bcl_jax.errors import check_count
from bcl_jax.game.cost import PyTree
from bcl_jax.learning.descent import TrainState, start_training
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.memory import empty_batch, rows, spread
from bcl_jax.learning.problem import Problem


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
        return self.take(*spread(key, self.size, len(like.y)), like)


class ReservoirState(NamedTuple):
    train: TrainState
    memory: Reservoir


class ReservoirStep(Protocol):
    def __call__(
        self, train: TrainState, memory: Reservoir, batch: Batch, clock: Clock, key: jax.Array, /
    ) -> tuple[TrainState, Info, PyTree]:
        """One update. Also gives the extras to store beside the batch's examples, or None."""


def reservoir_learner(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    step: ReservoirStep,
    *,
    memory_size: int,
    extras: PyTree = None,
) -> Learner:
    """A learner that takes `step`, then offers the batch to a `Reservoir`, in every epoch."""
    check_count("memory_size", memory_size)

    def init(key: jax.Array) -> ReservoirState:
        train = start_training(problem.init(key), optimizer)
        return ReservoirState(train, Reservoir.empty(problem, memory_size, extras))

    def update(
        state: ReservoirState, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[ReservoirState, Info]:
        step_key, add_key = jax.random.split(key)
        train, info, extras = step(*state, batch, clock, step_key)
        memory = state.memory.add(batch, add_key, extras, after=info["loss"])
        return ReservoirState(train, memory), info

    return Learner(problem, init, update, lambda state: state.train.weights)
