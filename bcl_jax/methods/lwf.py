"""Learning without forgetting."""

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import check_positive
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch
from bcl_jax.learning.heads import hold_idle_heads
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.losses import blend, distillation
from bcl_jax.learning.optimizers import TrainState, minimize
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.replay import MemoryPolicy, replay_learner
from bcl_jax.models.network import Weights


def lwf(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    temperature: chex.Numeric = 2.0,
    divide_by_classes: bool = False,
) -> Learner:
    """Learning without forgetting (Li & Hoiem 2017), as van de Ven & Tolias 2018 run it.

    It stores no examples. The teacher, which is the network as the last task left it, labels the
    batch's own inputs. On the t-th task:

        loss = (1/t)·L + (1 − 1/t)·KD

    KD is `distillation` from the teacher. In the task scenario it is the mean over earlier heads.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser.
        temperature: τ, the temperature of `distillation`.
        divide_by_classes: divides the distillation loss by the number of active logits, as the code
            behind the published figures did.

    Returns:
        The learner. Its state holds a `TrainState` as `train`, and `Weights` as `teacher`.

    Raises:
        UserError: if a task is a regression.

    Examples:
        >>> import functools, bcl_jax, jax
        >>> method = functools.partial(bcl_jax.lwf, temperature=4.0)
        >>> recipe = bcl_jax.Recipe(method=method, scenario="task")
        >>> stream = bcl_jax.split_stream(bcl_jax.load_dataset("mnist_sample"), tasks=5)
        >>> learner = recipe.method(recipe.problem(stream), recipe.optimizer)
        >>> state = jax.eval_shape(learner.init, jax.random.key(0))
        >>> state.teacher.params["head"]["kernel"].shape
        (10, 400)
    """
    check_positive("temperature", temperature)
    scenario = problem.scenario
    scenario.need_classes("lwf")
    optimizer = hold_idle_heads(problem, optimizer)
    heads = scenario.tasks if scenario.kind == "task" else 1

    def loss(
        weights: Weights, teacher: Weights | None, batch: Batch, task: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        inputs = problem.inputs(batch.x, key)
        logits, stats = problem.forward(weights, inputs, key)
        current = scenario.loss(logits, batch, task)
        if teacher is None:
            return current, stats
        targets = problem.predict(teacher, inputs)

        def through(head: jax.Array) -> jax.Array:
            masks = (scenario.mask(jnp.full_like(batch.task, head), t) for t in (task, task - 1))
            return batch.mean(
                distillation(
                    logits,
                    targets,
                    *masks,
                    temperature=temperature,
                    divide_by_classes=divide_by_classes,
                )
            )

        replay = jax.vmap(through)(jnp.arange(heads)).mean(where=jnp.arange(heads) < task)
        return blend(task, current, replay), stats

    def step(
        train: TrainState, teacher: Weights | None, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[TrainState, Info]:
        return minimize(lambda w: loss(w, teacher, batch, clock.task, key), train, optimizer, clock)

    return replay_learner(problem, optimizer, step, MemoryPolicy.teacher())
