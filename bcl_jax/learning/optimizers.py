"""One optimiser step, and optimisers that know the task and the step within it.

Every method hands its optax optimiser the `Clock`, as the extra argument `clock`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from bcl_jax.common.errors import UserError, check_choice, check_range, is_zero
from bcl_jax.common.pytrees import PyTree, depends_on_first
from bcl_jax.game.players import player2_step
from bcl_jax.learning.learner import Clock
from bcl_jax.models.network import Weights

WARMUP = 0.1
"""The share of each task over which the default learning rate rises."""


class TrainState(NamedTuple):
    """A network in training. One optimiser state lasts the whole run.

    Attributes:
        weights: the network's parameters and batch statistics.
        opt_state: the optimiser's state.
    """

    weights: Weights
    opt_state: optax.OptState


def is_optimizer(value: object) -> bool:
    return isinstance(value, optax.GradientTransformation | optax.MultiSteps)


def with_extra_args(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """An optimiser that takes extra arguments, and passes them on if it can."""
    if isinstance(optimizer, optax.MultiSteps):
        # It does so, though it lacks the type that says so.
        multi_steps: Any = optimizer
        return optax.GradientTransformationExtraArgs(multi_steps.init, multi_steps.update)
    return optax.with_extra_args_support(optimizer)


@contextlib.contextmanager
def _optimizer_errors() -> Iterator[None]:
    """Refuses an optimiser that fails as it is traced."""
    try:
        yield
    except UserError:
        raise
    except (TypeError, ValueError, AttributeError, LookupError, AssertionError) as error:
        raise UserError(
            f"The optimiser failed: {str(error).rstrip('.')}. It gets a batch's gradients and the "
            "model's own weights, but not the loss, nor the two sets of weights that "
            "optax.lookahead needs. Use one such as optax.adam(0.001)."
        ) from error


def start_training(weights: Weights, optimizer: optax.GradientTransformation) -> TrainState:
    """The state before the first optimiser step.

    Args:
        weights: the initial weights, as from `Problem.init`.
        optimizer: any optax optimiser.

    Returns:
        The weights, with a fresh optimiser state.

    Examples:
        >>> import bcl_jax, optax
        >>> state = bcl_jax.start_training(bcl_jax.Weights({"w": 1.0}, {}), optax.adam(0.001))
        >>> int(optax.tree.get(state.opt_state, "count"))
        0
    """
    with _optimizer_errors():
        return TrainState(weights, optimizer.init(weights.params))


def descend(
    state: TrainState,
    gradient: PyTree,
    stats: PyTree,
    optimizer: optax.GradientTransformation,
    clock: Clock,
) -> TrainState:
    """Takes one optimiser step along a gradient that you have computed, or changed, yourself.

    Args:
        state: the weights and the optimiser's state.
        gradient: shaped like `state.weights.params`.
        stats: the batch statistics to adopt, as from `Problem.gradient`.
        optimizer: takes the step.
        clock: where the run stands.

    Returns:
        The next state.

    Examples:
        >>> import bcl_jax, optax
        >>> sgd, clock = optax.sgd(0.25), bcl_jax.Clock(task=0, step=0, steps=1)
        >>> state = bcl_jax.start_training(bcl_jax.Weights({"w": 1.0}, {}), sgd)
        >>> float(bcl_jax.descend(state, {"w": 2.0}, {}, sgd, clock).weights.params["w"])
        0.5
    """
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

    Args:
        objective: `(weights) → (loss, statistics)`, as from `Problem.loss`. Any further results are
            passed on.
        state: the weights and the optimiser's state.
        optimizer: takes the step.
        clock: where the run stands.

    Returns:
        The next `TrainState`, `{"loss": loss}`, and the objective's further results.

    Examples:
        >>> import bcl_jax, optax
        >>> sgd, clock = optax.sgd(0.25), bcl_jax.Clock(task=0, step=0, steps=1)
        >>> state = bcl_jax.start_training(bcl_jax.Weights({"w": 3.0}, {}), sgd)
        >>> objective = lambda weights: (weights.params["w"] ** 2, weights.stats)
        >>> state, info = bcl_jax.minimize(objective, state, sgd, clock)
        >>> float(info["loss"]), float(state.weights.params["w"])
        (9.0, 1.5)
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
    """Binds an optimiser's extra argument `clock`, if it has one, for a loop of your own.

    Args:
        optimizer: any optax optimiser, such as a chain with `scale_by_task_progress`.
        clock: where the run stands.

    Returns:
        An optimiser with the same state, whose `update` takes no extra argument.

    Examples:
        >>> import bcl_jax, numpy as np
        >>> decay = bcl_jax.scale_by_task_progress(lambda p: 1 - p)
        >>> halfway = bcl_jax.with_clock(decay, bcl_jax.Clock(*np.int32([0, 50, 100])))
        >>> float(halfway.update(8.0, halfway.init(0.0))[0])
        4.0
    """

    def update(gradient: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        with _optimizer_errors():
            updates, state = with_extra_args(optimizer).update(gradient, state, params, clock=clock)
        return updates, state

    return optax.GradientTransformation(optimizer.init, update)


def with_weight_decay(
    optimizer: optax.GradientTransformationExtraArgs, rate: chex.Numeric
) -> optax.GradientTransformationExtraArgs:
    """Decoupled weight decay (Loshchilov & Hutter 2019): update ← update − rate·θ.

    What the optimiser freezes does not decay. The state stays the optimiser's own, unlike that of
    an `optax.chain`, so a checkpoint has one form for every rate.
    """
    if is_zero(rate):
        return optimizer

    def update(
        gradient: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        def step(gradient: PyTree) -> tuple[PyTree, PyTree]:
            return optimizer.update(gradient, state, params, **extra)

        def decay(moves: bool, update: jax.Array, weight: jax.Array) -> jax.Array:
            return update - rate * weight if moves else update

        updates, stepped = step(gradient)
        moving = depends_on_first(lambda gradient: step(gradient)[0], gradient)
        moving = jax.tree.unflatten(jax.tree.structure(updates), moving)
        return jax.tree.map(decay, moving, updates, params), stepped

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def scale_by_task_progress(
    schedule: Callable[[jax.Array], chex.Numeric], *, warmup: chex.Numeric = 0.0
) -> optax.GradientTransformationExtraArgs:
    """A learning-rate schedule that restarts with each task.

        update ← schedule(p)·update,  p = clock.step / clock.steps

    Methods supply the argument `clock`. In a loop of your own, bind it by `with_clock`.

    Args:
        schedule: a JAX function of p, which runs from 0 towards 1 within each task. A schedule that
            counts steps sees only p, so write `optax.cosine_decay_schedule(1.0, 1)`.
        warmup: the share of each task, below 1, over which the factor first rises linearly to
            schedule(0). The schedule then runs over the rest. No step of the warm-up is 0.

    Returns:
        A transformation to chain after an optimiser.

    Examples:
        A learning rate that falls linearly from 0.5 to 0 within each task:

        >>> import bcl_jax, numpy as np, optax
        >>> optimizer = optax.chain(optax.sgd(0.5), bcl_jax.scale_by_task_progress(lambda p: 1 - p))
        >>> clock = bcl_jax.Clock(*np.int32([3, 75, 100]))
        >>> float(optimizer.update(1.0, optimizer.init(0.0), clock=clock)[0])
        -0.125
    """
    check_range("warmup", warmup, 0, 1)
    if is_zero(1 - warmup):
        raise UserError("warmup is a share of each task, and must be below 1. A usual one is 0.1.")
    try:
        progress = jax.ShapeDtypeStruct((), np.float32)  # An array would start the devices.
        chex.assert_rank(jax.eval_shape(schedule, progress), 0)
    except (TypeError, AssertionError) as error:
        raise UserError(
            "A schedule must be a JAX function from a task's progress to one number, such as "
            f"lambda p: 1 - p. This one fails: {str(error).splitlines()[0]}"
        ) from None

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, *, clock: Clock, **_: Any
    ) -> tuple[PyTree, PyTree]:
        step, steps = clock.step.astype(jnp.float32), clock.steps.astype(jnp.float32)
        rising = warmup * steps
        factor = schedule(jnp.maximum(step - rising, 0) / (steps - rising))
        if not is_zero(warmup):
            factor *= jnp.minimum((step + 1) / (rising + 1), 1)
        return optax.tree.scale(factor, updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


class DefaultOptimizer(optax.GradientTransformationExtraArgs):
    """What `default_optimizer` gives. It keeps its argument, for a saved learner to hold."""

    learning_rate: chex.Numeric


def default_optimizer(learning_rate: chex.Numeric = 0.001) -> optax.GradientTransformation:
    """A `Recipe`'s optimiser: Adam, rising over the first tenth of each task, then falling to 0.

    Args:
        learning_rate: the highest rate.

    Returns:
        An optimiser with the state of `optax.adam`, which takes the extra argument `clock`.

    Examples:
        >>> import bcl_jax
        >>> recipe = bcl_jax.Recipe(optimizer=bcl_jax.default_optimizer(0.003))
    """
    schedule = scale_by_task_progress(lambda progress: 1 - progress, warmup=WARMUP)
    steps = optax.scale_by_adam(), optax.scale_by_learning_rate(learning_rate), schedule
    optimizer = DefaultOptimizer(*optax.chain(*steps))
    optimizer.learning_rate = learning_rate
    return optimizer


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

    Returns:
        An optimiser that takes the extra argument `clock`, which methods supply.

    Examples:
        >>> import bcl_jax, jax, numpy as np, optax
        >>> scenario = bcl_jax.Scenario("task", [2, 2])
        >>> optimizer = bcl_jax.with_late_heads(optax.sgd(0.5), scenario.owners)
        >>> ones, clock = {"head": {"bias": np.ones(4)}}, bcl_jax.Clock(task=0, step=0, steps=1)
        >>> updates, _ = jax.jit(optimizer.update)(ones, optimizer.init(ones), clock=clock)
        >>> updates["head"]["bias"].tolist()
        [-0.5, -0.5, 0.0, 0.0]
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

    def labels(params: PyTree) -> dict[str, str]:
        check_choice("output layer", layer, map(str, params))
        return {name: "head" if name == layer else "body" for name in params}

    return optax.partition({"body": with_extra_args(optimizer), "head": by_unit}, labels)
