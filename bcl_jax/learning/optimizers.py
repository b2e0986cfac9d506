"""One optimiser step, and optimisers that know the task and the step within it.

Every method hands its optax optimiser the `Clock`, as the extra argument `clock`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import PyTree
from bcl_jax.game.players import player2_step
from bcl_jax.learning.learner import Clock
from bcl_jax.models.network import Weights


class TrainState(NamedTuple):
    """A network in training. One optimiser state lasts the whole run."""

    weights: Weights
    opt_state: optax.OptState


def start_training(weights: Weights, optimizer: optax.GradientTransformation) -> TrainState:
    """The state before the first step."""
    return TrainState(weights, optimizer.init(weights.params))


def descend(
    state: TrainState,
    gradient: PyTree,
    stats: PyTree,
    optimizer: optax.GradientTransformation,
    clock: Clock,
) -> TrainState:
    """Takes one optimiser step along `gradient`, and adopts the statistics `stats`."""
    params, opt_state = player2_step(
        state.weights.params, gradient, with_clock(optimizer, clock), state.opt_state
    )
    return TrainState(Weights(params, stats), opt_state)


def minimize(
    objective: Callable[[Weights], tuple[Any, ...]],
    state: TrainState,
    optimizer: optax.GradientTransformation,
    clock: Clock,
) -> Any:
    """Takes one optimiser step down an objective: the usual end of a `replay_learner`'s step.

    >>> import bcl_jax, jax, optax
    >>> stream = bcl_jax.task_stream(bcl_jax.sine_tasks(1))
    >>> problem = bcl_jax.Recipe(scenario="task").problem(stream)
    >>> batch = next(iter(stream)).take(jax.numpy.arange(32))
    >>> optimizer, key = optax.sgd(0.001), jax.random.key(0)
    >>> state = bcl_jax.start_training(problem.init(key), optimizer)
    >>> objective = lambda weights: problem.loss(*weights, batch, 0, key)
    >>> state, info = bcl_jax.minimize(objective, state, optimizer, bcl_jax.Clock(0, 0, 1))
    >>> bool(objective(state.weights)[0] < info["loss"])
    True

    Args:
        objective: `(weights) → (loss, statistics)`. Any further results are passed on.
        state: the weights and the optimiser's state.
        optimizer: takes the step.
        clock: where the run stands.

    Returns:
        The next `TrainState`, `{"loss": loss}`, and the objective's further results.
    """

    def of_params(params: PyTree) -> tuple[jax.Array, list[PyTree]]:
        loss, *rest = objective(state.weights._replace(params=params))
        return loss, rest

    gradient_of = jax.value_and_grad(of_params, has_aux=True)
    (loss, (stats, *extras)), gradient = gradient_of(state.weights.params)
    return descend(state, gradient, stats, optimizer, clock), {"loss": loss}, *extras


def with_clock(
    optimizer: optax.GradientTransformation, clock: Clock
) -> optax.GradientTransformation:
    """`optimizer` with its argument `clock` filled in, if it has one."""

    def update(gradient: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        try:
            return optax.with_extra_args_support(optimizer).update(
                gradient, state, params, clock=clock
            )
        except TypeError as error:
            raise UserError(
                f"The optimiser failed: {error}. It gets gradients and weights, but not the loss."
            ) from error

    return optax.GradientTransformation(optimizer.init, update)


def scale_by_task_progress(
    schedule: Callable[[jax.Array], chex.Numeric],
) -> optax.GradientTransformationExtraArgs:
    """Scales updates by `schedule(p)`, where p runs from 0 towards 1 within each task.

    Adam with a rate that falls linearly to 0 and restarts with each task:

    >>> optimizer = optax.chain(optax.adam(3e-4), scale_by_task_progress(lambda p: 1 - p))

    A schedule that counts steps sees only p, so write `optax.cosine_decay_schedule(1.0, 1)`.
    Methods supply the argument `clock`. In a loop of your own, bind it by `with_clock`.
    """
    try:
        chex.assert_rank(jax.eval_shape(lambda p: jnp.asarray(schedule(p)), jnp.float32(0)), 0)
    except (TypeError, AssertionError) as error:
        raise UserError(
            "A schedule must be a JAX function from a task's progress to one number, such as "
            f"lambda p: 1 - p. This one fails: {str(error).splitlines()[0]}"
        ) from None

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, *, clock: Clock, **_: Any
    ) -> tuple[PyTree, PyTree]:
        progress = clock.step.astype(jnp.float32) / clock.steps.astype(jnp.float32)
        return optax.tree.scale(schedule(progress), updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def with_late_heads(
    optimizer: optax.GradientTransformation, starts: np.ndarray, layer: str = "head"
) -> optax.GradientTransformationExtraArgs:
    """Leaves each unit of the output layer, and its optimiser state, alone until its task starts.

    PyTorch's Adam counts steps per head, from the head's first gradient. Under one count for all,
    a new head misses its bias correction and its first steps are up to 6.6 times too large.

    Args:
        optimizer: one that treats each weight by itself, as SGD, Adam and Adagrad do.
        starts: for each output, the task at which it starts, such as `Scenario.owners`.
        layer: the name of the output layer. Its parameters lead with the output axis, as in `MLP`.
    """

    def update(
        gradient: PyTree, state: PyTree, params: PyTree = None, *, clock: Clock, **_: Any
    ) -> tuple[PyTree, PyTree]:
        def update_unit(
            started: jax.Array, gradient: PyTree, state: PyTree, params: PyTree
        ) -> PyTree:
            stepped = with_clock(optimizer, clock).update(gradient, state, params)
            return optax.tree.where(started, stepped, (optax.tree.zeros_like(gradient), state))

        return jax.vmap(update_unit)(clock.task >= starts, gradient, state, params)

    by_unit = optax.GradientTransformationExtraArgs(jax.vmap(optimizer.init), update)
    return optax.partition(
        {"body": optimizer, "head": by_unit},
        lambda params: {name: "head" if name == layer else "body" for name in params},
    )
