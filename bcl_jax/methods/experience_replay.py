"""Experience replay from a reservoir, and its refinements DER++, ER-ACE, CLS-ER and MER."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import check_count, check_range
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.losses import logit_distance
from bcl_jax.learning.memory import (
    MEMORY_SIZE,
    AnyReservoir,
    BalancedReservoir,
    Reservoir,
    of_size,
    stratified_sample,
)
from bcl_jax.learning.optimizers import TrainState
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.replay import (
    Average,
    AveragesMemory,
    MemoryPolicy,
    ReplayState,
    loss_learner,
    replay_learner,
    with_averages,
)
from bcl_jax.learning.scenario import masked
from bcl_jax.methods.finetune import finetune_step
from bcl_jax.models.network import Weights


def _forward_each(
    problem: Problem, weights: Weights, batches: Sequence[Batch], key: jax.Array, separate: bool
) -> tuple[Sequence[jax.Array], PyTree]:
    """Each batch's logits and the new statistics, from one joint pass or from `separate` ones."""
    inputs = problem.inputs(jnp.concatenate([batch.x for batch in batches]), key)
    if not separate:
        logits, stats = problem.forward(weights, inputs, key)
        return jnp.split(logits, len(batches)), stats
    parts, stats = [], weights.stats
    for index, own in enumerate(jnp.split(inputs, len(batches))):
        own_key = jax.random.fold_in(key, index)
        logits, stats = problem.forward(Weights(weights.params, stats), own, own_key)
        parts.append(logits)
    return parts, stats


def er(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = MEMORY_SIZE,
    balanced: bool = False,
    updates_per_batch: int = 1,
    every_epoch: bool = False,
) -> Learner:
    """Experience replay (Riemer et al. 2019, arXiv:1810.11910), with reservoir sampling.

    Each batch b is joined with a batch m of the same size from the replay buffer:

        loss = L(b ∪ m)

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser.
        memory_size: the replay buffer's capacity in examples.
        balanced: gives each class an equal share of the buffer, as in `MemoryPolicy.reservoir`.
        updates_per_batch: the updates on each batch, each with a fresh replay batch.
        every_epoch: offers the buffer each example in every epoch, as in `MemoryPolicy.reservoir`.

    Returns:
        The learner. Its state holds a `TrainState` as `train`, and a `Reservoir` as `memory`.

    Examples:
        After the digits 0 to 4 and then 5 to 9, it knows all ten:

        >>> import bcl_jax
        >>> data = bcl_jax.load_dataset("mnist_sample")
        >>> recipe = bcl_jax.Recipe(bcl_jax.MLP(10, width=32), method=bcl_jax.er, steps=200)
        >>> recipe.fit(bcl_jax.split_stream(data, tasks=2)).evaluate(*data.test).accuracy > 0.8
        True
    """

    def loss(
        weights: Weights, memory: AnyReservoir, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        memory_key, key = jax.random.split(key)
        return problem.loss(*weights, batch.join(memory.sample(memory_key, batch)), clock.task, key)

    policy = MemoryPolicy.reservoir(
        problem, memory_size, balanced=balanced, every_epoch=every_epoch
    )
    return loss_learner(problem, optimizer, loss, policy, updates_per_batch=updates_per_batch)


def _store(memory: AnyReservoir) -> Reservoir:
    return memory.store if isinstance(memory, BalancedReservoir) else memory


def derpp(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = MEMORY_SIZE,
    alpha: chex.Numeric = 0.2,
    beta: chex.Numeric = 0.5,
    separate_passes: bool = False,
    balanced: bool = False,
    updates_per_batch: int = 1,
    every_epoch: bool = False,
) -> Learner:
    """Dark experience replay, DER++ (Buzzega et al. 2020): it replays logits as well as labels.

        loss = L(b) + α·MSE(z(m), stored z) + β·L(m′)

    b is the batch, and m and m′ are independent replay batches. Each example keeps the logits z of
    the pass that preceded its storing. The MSE covers all of them, or in the task scenario the
    example's head. Later epochs store nothing, and renew the logits of the current task's examples
    in m, which would else be those of a network that had hardly begun the task.

    The authors' code, which is Mammoth, differs in two ways. It passes b, m and m′ through the
    network one by one, which matters under batch norm. And its L has all outputs in the softmax,
    whereas here it has those of the `Scenario`.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser.
        memory_size: the replay buffer's capacity in examples.
        alpha: α, the weight of the stored logits.
        beta: β, the weight of the stored labels.
        separate_passes: makes three forward passes, as Mammoth does, in place of a joint one. Each
            has its own batch statistics, and moves the running ones.
        balanced: gives each class an equal share of the buffer, as in `MemoryPolicy.reservoir`.
        updates_per_batch: the updates on each batch, each with a fresh replay batch.
        every_epoch: offers the buffer each example in every epoch, as in `MemoryPolicy.reservoir`.

    Returns:
        The learner. Its state's `memory` is a `Reservoir` with the logits as its `extras`.
    """
    check_range("alpha", alpha)
    check_range("beta", beta)
    scenario = problem.scenario

    def loss(
        weights: Weights, memory: AnyReservoir, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[jax.Array, PyTree, PyTree]:
        dark_key, replay_key, key = jax.random.split(key, 3)
        places, weight = stratified_sample(dark_key, memory.size, len(batch.y))
        dark, stored = _store(memory).take(places, weight, batch)
        stale = (dark.task == clock.task) & (weight > 0) & (clock.epoch > 0) & (not every_epoch)
        replay = memory.sample(replay_key, batch)
        (z, dark_z, replay_z), stats = _forward_each(
            problem, weights, (batch, dark, replay), key, separate_passes
        )
        distance = logit_distance(dark_z, stored, scenario.mask(dark.task, scenario.tasks - 1))
        total = scenario.loss(z, batch, clock.task) + alpha * dark.mean(distance * ~stale)
        total += beta * scenario.loss(replay_z, replay, clock.task)
        return total, stats, (z, jnp.where(stale, places, memory_size), dark_z)

    def renew_and_offer(
        state: ReplayState, batch: Batch, key: jax.Array, loss: Any, extras: PyTree, clock: Clock
    ) -> AnyReservoir:
        assert reservoir.after_batch is not None
        z, places, dark_z = extras
        store = _store(state.memory)
        places = places + memory_size * jnp.isnan(loss)  # As `after` in `Reservoir.add`.
        store = store._replace(extras=store.extras.at[places].set(dark_z, mode="drop"))
        memory = state.memory._replace(store=store) if balanced else store
        return reservoir.after_batch(state._replace(memory=memory), batch, key, loss, z, clock)

    logits = jax.ShapeDtypeStruct((scenario.outputs,), jnp.float32)
    reservoir = MemoryPolicy.reservoir(
        problem, memory_size, extras=logits, balanced=balanced, every_epoch=every_epoch
    )
    policy = reservoir._replace(after_batch=renew_and_offer)
    return loss_learner(problem, optimizer, loss, policy, updates_per_batch=updates_per_batch)


def er_ace(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = MEMORY_SIZE,
    task_free: bool = False,
    separate_passes: bool = False,
    balanced: bool = False,
    updates_per_batch: int = 1,
    every_epoch: bool = False,
) -> Learner:
    """Experience replay with asymmetric cross-entropy, ER-ACE (Caccia et al. 2022).

        loss = L_present(b) + L(m)

    b is the batch and m a replay batch. L_present is the cross-entropy over the classes present in
    b alone, so new examples do not push the logits of absent classes down. The first task is plain
    training. In the domain and task scenarios a large batch seldom lacks a class of its head, and
    where it lacks none the loss is L(b) + L(m), twice that of `er`.

    The authors' code (pclucas14/AML) and Mammoth differ from this. Both keep the outputs from the
    highest label seen upwards in L_present, and all outputs in L(m), whereas here later tasks'
    outputs are in no softmax. Both pass b and m through the network one by one, and end it in a
    cosine classifier. The authors also mask and replay from the first task on.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser.
        memory_size: the replay buffer's capacity in examples.
        task_free: masks and replays on the first task too, as the authors' code does.
        separate_passes: makes two forward passes in place of a joint one, as in `derpp`.
        balanced: gives each class an equal share of the buffer, as in `MemoryPolicy.reservoir`.
        updates_per_batch: the updates on each batch, each with a fresh replay batch.
        every_epoch: offers the buffer each example in every epoch, as in `MemoryPolicy.reservoir`.

    Returns:
        The learner. Its state holds a `TrainState` as `train`, and a `Reservoir` as `memory`.

    Raises:
        UserError: if a task is a regression.
    """
    scenario = problem.scenario
    scenario.need_classes("er_ace")

    def loss(
        weights: Weights, memory: AnyReservoir, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        memory_key, key = jax.random.split(key)
        replay = memory.sample(memory_key, batch)
        plain = (clock.task == 0) & (not task_free)
        replay = replay._replace(weight=jnp.where(plain, 0, replay.weight))
        present = jnp.zeros(scenario.outputs, bool).at[scenario.units(batch)].max(batch.weight > 0)
        batches = batch, replay
        (z, replay_z), stats = _forward_each(problem, weights, batches, key, separate_passes)
        current = scenario.loss(masked(z, present[None] | plain), batch, clock.task)
        return current + scenario.loss(replay_z, replay, clock.task), stats

    policy = MemoryPolicy.reservoir(
        problem, memory_size, balanced=balanced, every_epoch=every_epoch
    )
    return loss_learner(problem, optimizer, loss, policy, updates_per_batch=updates_per_batch)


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
    """
    scenario = problem.scenario
    scenario.need_classes("clser")
    check_range("consistency", consistency)
    check_range("plastic_momentum", plastic_momentum, 0, 1)
    check_range("plastic_frequency", plastic_frequency, 0, 1)
    check_range("stable_momentum", stable_momentum, 0, 1)
    check_range("stable_frequency", stable_frequency, 0, 1)
    check_count("replay_size", 1 if replay_size is None else replay_size, 1, 2**15)

    def loss(
        weights: Weights, memory: AveragesMemory, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        memory_key, key = jax.random.split(key)
        replay = memory.store.sample(memory_key, of_size(batch, replay_size or len(batch.y)))
        joined, stored = batch.join(replay), slice(len(batch.y), None)
        inputs = problem.inputs(joined.x, key)
        plastic, stable = (problem.predict(own, inputs[stored]) for own in memory.averages)
        errors = [scenario.losses(logits, replay, clock.task) for logits in (plastic, stable)]
        targets = jnp.where((errors[1] < errors[0])[:, None], stable, plastic)
        mask = scenario.mask(replay.task, scenario.tasks - 1)
        logits, stats = problem.forward(weights, inputs, key)
        distance = replay.mean(logit_distance(logits[stored], targets, mask))
        return scenario.loss(logits, joined, clock.task) + consistency * distance, stats

    policy = with_averages(
        MemoryPolicy.reservoir(problem, memory_size, balanced=balanced, every_epoch=every_epoch),
        Average(plastic_momentum, plastic_frequency),
        Average(stable_momentum, stable_frequency),
    )
    learner = loss_learner(problem, optimizer, loss, policy, updates_per_batch=updates_per_batch)
    return learner._replace(weights=lambda state: state.memory.averages[1])


def _reptile(before: TrainState, after: TrainState, rate: chex.Numeric) -> TrainState:
    """θ ← θ_before + rate·(θ_after − θ_before)."""
    params = optax.incremental_update(after.weights.params, before.weights.params, rate)
    return after._replace(weights=after.weights._replace(params=params))


def mer(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = MEMORY_SIZE,
    rounds: int = 2,
    replay_steps: int = 2,
    within_rate: chex.Numeric = 0.6,
    across_rate: chex.Numeric = 1.0,
    every_epoch: bool = False,
) -> Learner:
    """Meta-experience replay, Algorithm 1 of Riemer et al. 2019 (arXiv:1810.11910), on batches.

        θ_A ← θ
        s times:  θ_W ← θ;  one step on the batch, then k on the buffer;  θ ← θ_W + β(θ − θ_W)
        θ ← θ_A + γ(θ − θ_A)

    Every inner step takes as many examples as the batch has, so a batch size of 1 with
    `optax.sgd(α)` is the paper's algorithm. Stored examples are drawn with replacement, and in one
    round no more of them than the replay buffer holds.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: takes the inner steps.
        memory_size: the replay buffer's capacity in examples.
        rounds: s, the rounds on each batch.
        replay_steps: k, the steps on stored examples in each round.
        within_rate: β, the meta-learning rate within a round, from 0 to 1.
        across_rate: γ, the meta-learning rate across the rounds, from 0 to 1.
        every_epoch: offers the buffer each example in every epoch, as in `MemoryPolicy.reservoir`.

    Returns:
        The learner. Its state holds a `TrainState` as `train`, and a `Reservoir` as `memory`.
    """
    check_count("rounds", rounds, 1, 10_000)
    check_count("replay_steps", replay_steps, 0, 10_000)
    check_range("within_rate", within_rate, 0, 1)
    check_range("across_rate", across_rate, 0, 1)

    def step(
        train: TrainState, memory: Reservoir, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[TrainState, Info]:
        count = len(batch.y)

        def inner_step(
            train: TrainState, inputs: tuple[jax.Array, jax.Array]
        ) -> tuple[TrainState, Info]:
            index, (memory_key, key) = inputs[0], jax.random.split(inputs[1])
            positions = jax.random.randint(memory_key, (count,), 0, memory.size)
            wanted = (index - 1) * count + jnp.arange(count) < memory.size
            replay, _ = memory.take(positions, wanted.astype(jnp.float32), batch)
            chosen = batch.where(jnp.full(count, index == 0), replay)
            return finetune_step(problem, optimizer, train, chosen, clock, key)

        def one_round(before: TrainState, key: jax.Array) -> tuple[TrainState, jax.Array]:
            inputs = jnp.arange(replay_steps + 1), jax.random.split(key, replay_steps + 1)
            after, infos = jax.lax.scan(inner_step, before, inputs)
            return _reptile(before, after, within_rate), infos["loss"][0]

        after, losses = jax.lax.scan(one_round, train, jax.random.split(key, rounds))
        return _reptile(train, after, across_rate), {"loss": losses[0]}

    policy = MemoryPolicy.reservoir(problem, memory_size, every_epoch=every_epoch)
    learner = replay_learner(problem, optimizer, step, policy)
    return learner._replace(updates_per_batch=rounds * (replay_steps + 1))
