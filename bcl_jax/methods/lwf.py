"""Learning without forgetting."""

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch
from bcl_jax.learning.learner import Clock, Learner
from bcl_jax.learning.losses import blend, distillation_at
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.replay import MemoryPolicy, loss_learner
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
    """
    distill = distillation_at(temperature, divide_by_classes)
    scenario = problem.scenario
    scenario.need_classes("lwf")
    heads = scenario.tasks if scenario.kind == "task" else 1

    def loss(
        weights: Weights, teacher: Weights | None, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        task, inputs = clock.task, problem.inputs(batch.x, key)
        logits, stats = problem.forward(weights, inputs, key)
        current = scenario.loss(logits, batch, task)
        if teacher is None:
            return current, stats
        targets = problem.predict(teacher, inputs)

        def of_head(head: jax.Array) -> jax.Array:
            masks = (scenario.mask(jnp.full_like(batch.task, head), t) for t in (task, task - 1))
            return batch.mean(distill(logits, targets, *masks))

        replay = jax.vmap(of_head)(jnp.arange(heads)).mean(where=jnp.arange(heads) < task)
        return blend(task, current, replay), stats

    return loss_learner(problem, optimizer, loss, MemoryPolicy.teacher())
