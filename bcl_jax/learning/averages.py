"""Moving averages of the weights, kept beside a reservoir as teachers."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch
from bcl_jax.learning.learner import Clock
from bcl_jax.learning.memory import AnyReservoir
from bcl_jax.learning.replay import MemoryPolicy, ReplayState
from bcl_jax.models.network import Weights


class Average(NamedTuple):
    """An exponential moving average of the weights (Tarvainen & Valpola 2017).

    After the n-th batch, with the chance `frequency`:

        average ← m·average + (1 − m)·weights,  m = min(momentum, 1 − 1/(n + 1))

    It starts as a plain mean, so that the random first weights fade quickly. It lags by
    1/(1 − momentum) batches. Without a momentum that is a tenth of the task, and at most 100, so
    that the average has learned even a short task by its end.
    """

    momentum: chex.Numeric | None
    frequency: chex.Numeric = 1.0

    def moved(
        self, average: Weights, weights: Weights, n: jax.Array, clock: Clock, key: jax.Array
    ) -> Weights:
        lag = jnp.clip(clock.steps / 10, 1, 100)
        rate = 1 / lag if self.momentum is None else 1 - self.momentum
        rate = jnp.maximum(rate, 1 / (n + 1).astype(float))
        rate = jnp.where(jax.random.uniform(key) < self.frequency, rate, 0)

        def move(old: jax.Array, new: jax.Array) -> jax.Array:
            averaged = jnp.issubdtype(new.dtype, jnp.floating)  # A layer may keep a count.
            return old + rate.astype(old.dtype) * (new - old) if averaged else new

        return jax.tree.map(move, average, weights)


class AveragesMemory(NamedTuple):
    store: AnyReservoir
    batches: jax.Array
    averages: tuple[Weights, ...]


def with_averages(reservoir: MemoryPolicy, *averages: Average) -> MemoryPolicy:
    """Keeps these averages of the weights beside a reservoir, in an `AveragesMemory`."""

    def init(weights: Weights) -> AveragesMemory:
        copies = (weights,) * len(averages)
        return AveragesMemory(reservoir.init(weights), jnp.zeros((), jnp.int32), copies)

    def after_batch(
        state: ReplayState,
        batch: Batch,
        key: jax.Array,
        loss: jax.Array,
        extras: PyTree,
        clock: Clock,
    ) -> AveragesMemory:
        assert reservoir.after_batch is not None
        store, batches, held = state.memory
        key, *keys = jax.random.split(key, 1 + len(averages))
        moved = tuple(
            average.moved(old, state.train.weights, batches + 1, clock, own_key)
            for average, old, own_key in zip(averages, held, keys, strict=True)
        )
        store = reservoir.after_batch(state._replace(memory=store), batch, key, loss, extras, clock)
        return AveragesMemory(store, batches + 1, moved)

    return MemoryPolicy(init, after_batch)
