"""iCaRL: exemplars chosen by herding, distillation, and the nearest mean of their features."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch, Task
from bcl_jax.learning.dropping import compacted, kept_rows
from bcl_jax.learning.learner import Clock, Epoch, Learner
from bcl_jax.learning.losses import unit_rows
from bcl_jax.learning.memory import MEMORY_SIZE, empty_batch, rows
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.replay import (
    MemoryPolicy,
    ReplayState,
    loss_learner,
    take_with_stored,
)
from bcl_jax.learning.scenario import Scenario
from bcl_jax.models.network import Weights

_FEATURE_BATCH = 100
_UNRANKED = 2**30
# Unit vectors lie at most 2 apart, so a class without exemplars loses to any other.
_FARTHEST = 5.0


class Exemplars(NamedTuple):
    """iCaRL's memory of the finished tasks."""

    examples: Batch
    """The exemplars, followed by unused room of weight 0."""
    ranks: jax.Array
    """Each exemplar's place in the order of its class."""
    means: jax.Array
    """`[outputs, features]`: each class's mean, of length 1, or 0 if it has no exemplar."""
    teacher: Weights
    """The weights as the last task ended."""


def _features(problem: Problem, weights: Weights, inputs: jax.Array) -> jax.Array:
    """φ: what the output layer reads, scaled to length 1."""
    return unit_rows(problem.features(weights, inputs)[2][-1].reshape(len(inputs), -1))


def _in_batches(function: Callable[[jax.Array], jax.Array], count: int) -> jax.Array:
    """`function(positions)` for all positions below `count`, a few at a time."""
    size = min(_FEATURE_BATCH, count)
    positions = jnp.minimum(jnp.arange(-(-count // size) * size), count - 1)
    return jax.lax.collapse(jax.lax.map(function, positions.reshape(-1, size)), 0, 2)[:count]


def herding(
    features: jax.Array, classes: jax.Array, real: jax.Array, outputs: int, count: chex.Numeric
) -> jax.Array:
    """Orders each class so that the mean of its first k examples is near its mean μ, for every k.

        p_k = argmin over the remaining x of  ‖μ − (φ(x) + Σ_{j<k} φ(p_j))/k‖

    All classes choose at once. Returns each example's rank, from 0, if that is below `count`.
    """
    chex.assert_rank([features, classes, real], [2, 1, 1])
    places = jnp.arange(len(features))

    def by_class(chosen: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(jnp.where(chosen[:, None], features, 0), classes, outputs)

    sizes = jax.ops.segment_sum(real.astype(int), classes, outputs)
    means = by_class(real) / jnp.maximum(sizes, 1)[:, None].astype(float)

    def choose(rank: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ranks, sums = state
        wanted, left = (rank + 1).astype(float) * means - sums, real & (ranks == _UNRANKED)
        gaps = jnp.where(left, jnp.square(features - wanted[classes]).sum(axis=1), jnp.inf)
        best = left & (gaps == jax.ops.segment_min(gaps, classes, outputs)[classes])
        # A class with nothing left gets a place beyond the last, which reads 0 and writes nothing.
        chosen = jax.ops.segment_min(jnp.where(best, places, len(places)), classes, outputs)
        added = features.at[chosen].get(mode="fill", fill_value=0)
        return ranks.at[chosen].set(rank, mode="drop"), sums + added

    start = jnp.full(len(features), _UNRANKED, jnp.int32), jnp.zeros_like(means)
    return jax.lax.fori_loop(0, jnp.minimum(count, sizes.max()), choose, start)[0]


def _after_task(problem: Problem, state: ReplayState, task: Task) -> Exemplars:
    """Herds the task's classes, with any exemplars that they have, and cuts all to their share."""
    scenario, weights, (stored, ranks, _, _) = problem.scenario, state.train.weights, state.memory
    capacity, outputs = len(ranks), scenario.outputs

    def candidates(positions: jax.Array) -> Batch:
        return rows(stored, positions).where(
            positions < capacity, task.take(jnp.maximum(positions - capacity, 0))
        )

    def features_at(positions: jax.Array) -> jax.Array:
        return _features(problem, weights, problem.inputs(candidates(positions).x))

    count = capacity + len(task.rows)
    features, every = _in_batches(features_at, count), candidates(jnp.arange(count))
    classes, real = scenario.units(every), every.weight > 0
    held = jnp.zeros(outputs, bool).at[classes].max(real)
    arrived = jnp.zeros(outputs, bool).at[classes[capacity:]].max(real[capacity:])[classes]
    share = jnp.maximum(capacity // held.sum(), 1)
    herded = herding(features, classes, real & arrived, outputs, share)
    ranks = jnp.where(real, jnp.where(arrived, herded, jnp.pad(ranks, (0, len(task.rows)))), share)
    kept = jnp.argsort(ranks, stable=True)[:capacity]
    weight = (ranks[kept] < share).astype(jnp.float32)
    means = jax.ops.segment_sum(weight[:, None] * features[kept], classes[kept], outputs)
    return Exemplars(
        candidates(kept)._replace(weight=weight), ranks[kept], unit_rows(means), weights
    )


def _epoch(memory_size: int) -> Epoch:
    """The task's examples and each exemplar once."""

    def size(sizes: Sequence[int]) -> int:
        return sizes[-1] + min(memory_size, sum(sizes[:-1]))

    def take(state: ReplayState, task: Task, positions: jax.Array) -> Batch:
        stored = state.memory.examples
        count = stored.weight.sum().astype(int)
        batch = take_with_stored(task, stored, count, positions)
        return batch._replace(weight=jnp.where(positions < task.size + count, batch.weight, 0))

    return Epoch(size, take)


def _losses(
    scenario: Scenario, logits: jax.Array, taught: jax.Array, batch: Batch, task: jax.Array
) -> jax.Array:
    units, known = scenario.units(batch), jnp.asarray(scenario.owners) < task
    # A new example of a known class has something to teach that the teacher lacks.
    returning = (batch.task == task) & known[units]
    labels = jax.nn.one_hot(units, scenario.outputs)
    targets = jnp.where(known[None] & ~returning[:, None], jax.nn.sigmoid(taught), labels)
    losses = optax.sigmoid_binary_cross_entropy(logits, targets)
    return losses.mean(axis=1, where=scenario.mask(batch.task, task))


def icarl(
    problem: Problem, optimizer: optax.GradientTransformation, *, memory_size: int = MEMORY_SIZE
) -> Learner:
    """Incremental classifier and representation learning, iCaRL (Rebuffi et al. 2017).

    Each epoch has the task's examples and the exemplars. With σ the logistic function:

        loss   = the mean over outputs k of  BCE(σ(z_k), t_k)
        t_k    = σ(z_k) of the network as the last task left it, or the label if class k is new
        class  = argmin over k of  ‖φ(x) − μ_k‖

    φ is the last hidden layer and μ_k its mean on the exemplars of class k, both of length 1. As a
    task ends, herding chooses its exemplars, and each class keeps an equal share. A class that
    comes back is learned from its labels, and is herded anew. Until its first task has ended a
    class has no mean, so training curves show 0 for it.

    Args:
        problem: the network and its scenario. The model must expose features, as for
            `Problem.features`.
        optimizer: any optax optimiser.
        memory_size: the capacity in exemplars, at least one for each class.

    Returns:
        The learner, whose logits are the negated squared distances. Its state's `memory` holds the
            exemplars as `examples`, and the class `means`.

    Raises:
        UserError: if a task is a regression, or the model exposes no features.
    """
    scenario = problem.scenario
    scenario.need_classes("icarl")
    check_count("memory_size", memory_size, scenario.outputs)
    if not problem.has_features:
        raise UserError("icarl needs hidden features. docs/models.md says how a model sows them.")

    def empty(weights: Weights) -> Exemplars:
        examples = empty_batch(problem, memory_size)
        one = jax.eval_shape(lambda: _features(problem, weights, problem.inputs(examples.x[:1])))
        means = jnp.zeros((scenario.outputs, one.shape[1]), one.dtype)
        return Exemplars(examples, jnp.zeros(memory_size, jnp.int32), means, weights)

    def loss(
        weights: Weights, memory: Exemplars | None, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        inputs = problem.inputs(batch.x, key)
        logits, stats = problem.forward(weights, inputs, key)
        # In the first task no class is known, and so nothing is taught.
        taught = logits if memory is None else problem.predict(memory.teacher, inputs)
        return batch.mean(_losses(scenario, logits, taught, batch, clock.task)), stats

    def predict(state: ReplayState, inputs: jax.Array) -> jax.Array:
        means = state.memory.means
        distances = 2 - 2 * _features(problem, state.train.weights, inputs) @ means.T
        return -jnp.where(jnp.any(means != 0, axis=1)[None], distances, _FARTHEST)

    def after_drop(state: ReplayState, key: jax.Array) -> ReplayState:
        examples, ranks, means, teacher = state.memory
        kept = compacted(kept_rows(scenario, examples), examples, ranks)
        means = jnp.where(scenario.live[:, None], means, 0)
        return state._replace(memory=Exemplars(*kept, means, teacher))

    policy = MemoryPolicy(
        empty,
        after_task=lambda state, task, key: _after_task(problem, state, task),
        epoch=_epoch(memory_size),
    )
    learner = loss_learner(problem, optimizer, loss, policy)
    return learner._replace(predict=predict, after_drop=after_drop)
