"""Plain training: on each task, with stored examples shuffled in, or on those alone (GDumb)."""

import functools

import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import check_count
from bcl_jax.data.tasks import Batch
from bcl_jax.learning.heads import hold_idle_heads
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.memory import MEMORY_SIZE, BalancedReservoir, of_size
from bcl_jax.learning.optimizers import TrainState, descend, start_training
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.replay import MemoryPolicy, ReplayState, replay_learner


def finetune_step(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    batch: Batch,
    clock: Clock,
    key: jax.Array,
) -> tuple[TrainState, Info]:
    """One optimiser step along ∇L(batch), which holds idle heads."""
    (loss, stats), gradient = problem.gradient(state.weights, batch, clock.task, key)
    state = descend(state, gradient, stats, hold_idle_heads(problem, optimizer), clock)
    return state, {"loss": loss}


def finetune(problem: Problem, optimizer: optax.GradientTransformation) -> Learner:
    """Fine-tuning: minimises the loss L on each task, and does nothing against forgetting.

        θ ← optimizer(θ, ∇L(batch))

    These are the SGD, Adam and Adagrad baselines of Hsu et al. 2018 (arXiv:1810.12488). On
    `Stream.merged` it is their offline upper bound.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser. Its state carries over from task to task.

    Returns:
        The learner. Its state is a `TrainState`, and nothing else.
    """
    return Learner(
        problem,
        init=lambda key: start_training(problem.init(key), optimizer),
        update=functools.partial(finetune_step, problem, optimizer),
        weights=lambda state: state.weights,
    )


def naive_rehearsal(
    problem: Problem, optimizer: optax.GradientTransformation, *, memory_size: int = MEMORY_SIZE
) -> Learner:
    """Naive rehearsal (Hsu et al. 2018, arXiv:1810.12488): stored examples join each epoch.

    It minimises the loss L on shuffled epochs of

        the task's N examples + max(⌊N/M⌋, 1) copies of the replay buffer.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser.
        memory_size: M, the replay buffer's capacity, shared equally by the earlier tasks.

    Returns:
        The learner. Its state holds a `TrainState` as `train`, and a `TaskMemory` as `memory`.
    """
    return replay_learner(
        problem,
        optimizer,
        lambda train, memory, *rest: finetune_step(problem, optimizer, train, *rest),
        MemoryPolicy.per_task(problem, memory_size, mixed=True),
    )


def gdumb(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = MEMORY_SIZE,
    retrain_steps: int = 2000,
    replay_size: int = 128,
) -> Learner:
    """GDumb (Prabhu et al. 2020, ECCV), the baseline that learns nothing from the stream itself.

    Batches only fill a class-balanced replay buffer. Before each test, from the initial weights:

        `retrain_steps` times:  θ ← optimizer(θ, ∇L(m))

    where m is a batch from the buffer. The authors keep the first examples of each class, and this
    keeps a uniform sample. Each point of a training curve trains a network too. The stream's loss
    and updates are recorded as 0.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser. `scale_by_task_progress` spans one retraining.
        memory_size: the replay buffer's capacity in examples.
        retrain_steps: the updates of each new network.
        replay_size: the examples in each of its batches.

    Returns:
        The learner. Its state's `train` stays as it began, and `Trained.weights` are the retrained.

    Raises:
        UserError: if a task is a regression.
    """
    problem.scenario.need_classes("gdumb")
    check_count("retrain_steps", retrain_steps)
    check_count("replay_size", replay_size, 1, 2**15)

    def wait(
        train: TrainState, memory: BalancedReservoir, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[TrainState, Info]:
        return train, {"loss": jnp.zeros(())}

    def retrain(state: ReplayState, task: jax.Array, key: jax.Array) -> ReplayState:
        padding = of_size(state.memory.store.examples, 1)

        def step(index: jax.Array, train: TrainState) -> TrainState:
            memory_key, own_key = jax.random.split(jax.random.fold_in(key, index))
            batch = state.memory.sample(memory_key, of_size(padding, replay_size))
            clock = Clock(task, index, jnp.int32(retrain_steps))
            return finetune_step(problem, optimizer, train, batch, clock, own_key)[0]

        return state._replace(train=jax.lax.fori_loop(0, retrain_steps, step, state.train))

    policy = MemoryPolicy.reservoir(problem, memory_size, balanced=True)
    learner = replay_learner(problem, optimizer, wait, policy)
    return learner._replace(updates_per_batch=0, before_evaluation=retrain)
