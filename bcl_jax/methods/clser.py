"""CLS-ER: experience replay, taught by a fast and a slow average of the weights."""

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import check_count, check_range
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch
from bcl_jax.learning.averages import Average, AveragesMemory, with_averages
from bcl_jax.learning.heads import hold_idle_heads
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.losses import logit_distance
from bcl_jax.learning.memory import MEMORY_SIZE, of_size
from bcl_jax.learning.optimizers import TrainState, minimize
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.replay import MemoryPolicy, replay_learner
from bcl_jax.models.network import Weights


def clser(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = MEMORY_SIZE,
    consistency: chex.Numeric = 0.1,
    plastic_momentum: chex.Numeric | None = None,
    plastic_frequency: chex.Numeric = 1.0,
    stable_momentum: chex.Numeric | None = None,
    stable_frequency: chex.Numeric = 0.9,
    replay_size: int | None = None,
    balanced: bool = False,
    updates_per_batch: int = 1,
    every_epoch: bool = False,
) -> Learner:
    """Complementary learning systems, CLS-ER (Arani et al. 2022, arXiv:2201.12604).

        loss = L(b ∪ m) + λ·MSE(z(m), z_teacher(m))

    b is the batch, m a replay batch, and z the logits. Two moving averages of the weights teach, a
    plastic and a stable one: each example gets the one that is surer of its label. The stable one
    is the network that is tested.

    The authors' teachers keep batch statistics of their own, whereas these average the network's.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser.
        memory_size: the replay buffer's capacity in examples.
        consistency: λ. The authors take 2 for Split-MNIST, and about 0.1 for CIFAR.
        plastic_momentum: the share of the plastic average that it keeps at each move. By default
            it lags by a tenth of each task, and at most 100 batches. The authors take 0.99.
        plastic_frequency: the chance that it moves after a batch.
        stable_momentum: the share of the stable average that it keeps, with that default too.
        stable_frequency: the chance that it moves after a batch.
        replay_size: the examples in m. By default, as many as in b.
        balanced: gives each class an equal share of the buffer, as in `MemoryPolicy.reservoir`.
        updates_per_batch: the updates on each batch, each with a fresh replay batch.
        every_epoch: offers the buffer each example in every epoch, as in `MemoryPolicy.reservoir`.

    Returns:
        The learner. Its state's `memory` holds the replay buffer `store`, and the plastic and the
            stable `Weights` as `averages`.

    Raises:
        UserError: if a task is a regression.

    Examples:
        >>> import functools, bcl_jax, jax
        >>> recipe = bcl_jax.Recipe(method=functools.partial(bcl_jax.clser, memory_size=500))
        >>> stream = bcl_jax.split_stream(bcl_jax.load_dataset("mnist_sample"), tasks=5)
        >>> learner = recipe.method(recipe.problem(stream), recipe.optimizer)
        >>> plastic, stable = jax.eval_shape(learner.init, jax.random.key(0)).memory.averages
        >>> stable.params["head"]["kernel"].shape
        (10, 400)
    """
    scenario = problem.scenario
    scenario.need_classes("clser")
    check_range("consistency", consistency)
    check_range("plastic_momentum", plastic_momentum, 0, 1)
    check_range("plastic_frequency", plastic_frequency, 0, 1)
    check_range("stable_momentum", stable_momentum, 0, 1)
    check_range("stable_frequency", stable_frequency, 0, 1)
    check_count("replay_size", 1 if replay_size is None else replay_size, 1, 2**15)
    optimizer = hold_idle_heads(problem, optimizer)

    def step(
        train: TrainState, memory: AveragesMemory, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[TrainState, Info]:
        memory_key, key = jax.random.split(key)
        replay = memory.store.sample(memory_key, of_size(batch, replay_size or len(batch.y)))
        joined, stored = batch.join(replay), slice(len(batch.y), None)
        inputs = problem.inputs(joined.x, key)
        plastic, stable = (problem.predict(own, inputs[stored]) for own in memory.averages)
        doubts = [scenario.losses(logits, replay, clock.task) for logits in (plastic, stable)]
        targets = jnp.where((doubts[1] < doubts[0])[:, None], stable, plastic)
        mask = scenario.mask(replay.task, scenario.tasks - 1)

        def objective(weights: Weights) -> tuple[jax.Array, PyTree]:
            logits, stats = problem.forward(weights, inputs, key)
            distance = replay.mean(logit_distance(logits[stored], targets, mask))
            return scenario.loss(logits, joined, clock.task) + consistency * distance, stats

        return minimize(objective, train, optimizer, clock)

    policy = with_averages(
        MemoryPolicy.reservoir(problem, memory_size, balanced=balanced, every_epoch=every_epoch),
        Average(plastic_momentum, plastic_frequency),
        Average(stable_momentum, stable_frequency),
    )
    learner = replay_learner(problem, optimizer, step, policy, updates_per_batch=updates_per_batch)
    return learner._replace(weights=lambda state: state.memory.averages[1])
