"""GDumb: it only stores examples, and trains a new network on them before each test."""

import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import check_count
from bcl_jax.data.tasks import Batch
from bcl_jax.learning.heads import hold_idle_heads
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.memory import MEMORY_SIZE, BalancedReservoir, of_size
from bcl_jax.learning.optimizers import TrainState
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.replay import MemoryPolicy, ReplayState, replay_learner
from bcl_jax.methods.finetune import finetune_step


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

    Examples:
        >>> import functools, bcl_jax, jax
        >>> method = functools.partial(bcl_jax.gdumb, memory_size=500)
        >>> recipe = bcl_jax.Recipe(method=method, epochs=1)
        >>> stream = bcl_jax.split_stream(bcl_jax.load_dataset("mnist_sample"), tasks=5)
        >>> learner = recipe.method(recipe.problem(stream), recipe.optimizer)
        >>> jax.eval_shape(learner.init, jax.random.key(0)).memory.capacity
        500
    """
    problem.scenario.need_classes("gdumb")
    check_count("retrain_steps", retrain_steps)
    check_count("replay_size", replay_size, 1, 2**15)
    optimizer = hold_idle_heads(problem, optimizer)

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
