"""Plain training on each task in turn, with or without a memory shuffled in."""

import functools

import jax
import optax

from bcl_jax.data.tasks import Batch
from bcl_jax.learning.heads import hold_idle_heads
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.memory import MEMORY_SIZE
from bcl_jax.learning.optimizers import TrainState, descend, start_training
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.replay import MemoryPolicy, replay_learner


def finetune_step(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    batch: Batch,
    clock: Clock,
    key: jax.Array,
) -> tuple[TrainState, Info]:
    """One optimiser step along ∇L(batch)."""
    (loss, stats), gradient = problem.gradient(state.weights, batch, clock.task, key)
    return descend(state, gradient, stats, optimizer, clock), {"loss": loss}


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

    Examples:
        >>> import bcl_jax, jax, optax
        >>> recipe = bcl_jax.Recipe(method=bcl_jax.finetune, optimizer=optax.sgd(0.01))
        >>> stream = bcl_jax.split_stream(bcl_jax.load_dataset("mnist_sample"), tasks=5)
        >>> learner = recipe.method(recipe.problem(stream), recipe.optimizer)
        >>> jax.eval_shape(learner.init, jax.random.key(0))._fields
        ('weights', 'opt_state')
    """
    optimizer = hold_idle_heads(problem, optimizer)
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

    Examples:
        >>> import functools, bcl_jax
        >>> method = functools.partial(bcl_jax.naive_rehearsal, memory_size=200)
        >>> recipe = bcl_jax.Recipe(method=method)
        >>> stream = bcl_jax.split_stream(bcl_jax.load_dataset("mnist_sample"), tasks=5)
        >>> learner = recipe.method(recipe.problem(stream), recipe.optimizer)
        >>> learner.epoch.size([1000]), learner.epoch.size([1000, 1000])  # Tasks 1 and 2.
        (1000, 2000)
    """
    optimizer = hold_idle_heads(problem, optimizer)
    return replay_learner(
        problem,
        optimizer,
        lambda train, memory, *rest: finetune_step(problem, optimizer, train, *rest),
        MemoryPolicy.per_task(problem, memory_size, mixed=True),
    )
