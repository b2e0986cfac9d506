"""Methods that replay something of the past: what they keep, and the builder of their learners."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch, Task
from bcl_jax.learning.heads import hold_idle_heads
from bcl_jax.learning.learner import (
    TASK_EPOCH,
    Clock,
    Epoch,
    Info,
    Learner,
    PhasedUpdate,
    check_same_diagnostics,
)
from bcl_jax.learning.memory import AnyReservoir, BalancedReservoir, Reservoir, TaskMemory, rows
from bcl_jax.learning.optimizers import TrainState, minimize, start_training
from bcl_jax.learning.problem import Problem
from bcl_jax.models.network import Weights


class ReplayState(NamedTuple):
    train: TrainState
    memory: Any


class TeacherState(NamedTuple):
    train: TrainState
    teacher: Weights


class ReplayStep(Protocol):
    def __call__(
        self, train: TrainState, memory: Any, batch: Batch, clock: Clock, key: jax.Array, /
    ) -> tuple[TrainState, Info] | tuple[TrainState, Info, PyTree]:
        """One update. A third result is stored beside the batch's examples."""


class MemoryPolicy(NamedTuple):
    """The memory that a replay method keeps of the past, and when that is renewed.

    `reservoir`, `per_task` and `teacher` make the usual ones. Each `state` below has the fields
    `train` and `memory`.

    Attributes:
        init: `(weights) → memory`, the empty memory, which may be any pytree.
        after_batch: `(state, batch, key, loss, extras) → memory`, after the updates on a batch.
            If it has an argument `clock`, it gets the `Clock` too.
        after_task: `(state, task, key) → memory`, as a task ends.
        epoch: what an epoch consists of.
        state: the named tuple that holds the `TrainState` and the memory.

    Examples:
        This keeps 32 examples of the last task:

        >>> import bcl_jax, jax, numpy as np
        >>> first, second = bcl_jax.task_stream(bcl_jax.sine_tasks(2))
        >>> policy = bcl_jax.MemoryPolicy(
        ...     init=lambda weights: first.take(np.arange(32)),
        ...     after_task=lambda state, task, key: task.take(np.arange(32)),
        ... )
        >>> jax.eval_shape(policy.after_task, None, second, None).x.shape
        (32, 1)
    """

    init: Callable[[Weights], Any]
    after_batch: Callable[..., Any] | None = None
    after_task: Callable[[Any, Task, jax.Array], Any] | None = None
    epoch: Epoch = TASK_EPOCH
    state: Callable[[TrainState, Any], Any] = ReplayState

    @classmethod
    def reservoir(
        cls,
        problem: Problem,
        memory_size: int,
        extras: PyTree = None,
        *,
        balanced: bool = False,
        every_epoch: bool = False,
    ) -> "MemoryPolicy":
        """A `Reservoir`, which is offered each example once, in its task's first epoch.

        Args:
            problem: the network and its scenario.
            memory_size: its capacity in examples.
            extras: the shapes and types of what is stored beside one example, such as its logits.
            balanced: gives each class an equal share (Chrysakis & Moens 2020). The memory then has
                a reservoir's `sample`, `sample_with_extras` and `size`, and the rest in `store`.
            every_epoch: offers the examples again in each epoch, as Mammoth does. Some are then
                stored twice.
        """
        check_count("memory_size", memory_size)
        if balanced and problem.scenario.regressions.any():
            raise UserError("A regression has no classes to balance. Set balanced=False.")
        kind = BalancedReservoir if balanced else Reservoir

        def offer(
            state: ReplayState,
            batch: Batch,
            key: jax.Array,
            loss: jax.Array,
            more: PyTree,
            clock: Clock | None = None,
        ) -> Any:
            if clock is not None and not every_epoch:
                batch = batch._replace(weight=jnp.where(clock.epoch == 0, batch.weight, 0))
            classes = [problem.scenario.units(batch)] if balanced else []
            return state.memory.add(batch, *classes, key, more, after=loss)

        return cls(lambda _: kind.empty(problem, memory_size, extras), offer)

    @classmethod
    def per_task(cls, problem: Problem, memory_size: int, *, mixed: bool = False) -> "MemoryPolicy":
        """A `TaskMemory`, which takes its share of each task as that ends.

        Args:
            problem: the network and its scenario.
            memory_size: M, its capacity in examples.
            mixed: shuffles max(⌊N/M⌋, 1) copies of it into each epoch of a task's N examples.
        """
        check_count("memory_size", memory_size, problem.scenario.tasks)
        return cls(
            lambda _: TaskMemory.empty(problem, memory_size),
            after_task=lambda state, task, key: state.memory.add(task, key),
            epoch=_mixed_epoch(memory_size) if mixed else TASK_EPOCH,
        )

    @classmethod
    def teacher(cls) -> "MemoryPolicy":
        """A copy of the `Weights` as the last task left them, in the state's field `teacher`."""
        return cls(
            lambda weights: weights,
            after_task=lambda state, task, key: state.train.weights,
            state=TeacherState,
        )


def take_with_stored(task: Task, stored: Batch, count: jax.Array, positions: jax.Array) -> Batch:
    """The examples at `positions` in the task, followed by copies of the first `count` stored."""
    places = (positions - task.size) % jnp.maximum(count, 1)
    return task.take(positions).where(positions < task.size, rows(stored, places))


def _mixed_epoch(memory_size: int) -> Epoch:
    def size(sizes: Sequence[int]) -> int:
        *earlier, current = sizes
        copies = max(current // memory_size, 1)
        return current + copies * TaskMemory.size_after(memory_size, earlier)

    def take(state: ReplayState, task: Task, positions: jax.Array) -> Batch:
        return take_with_stored(task, state.memory.examples, state.memory.size, positions)

    return Epoch(size, take)


class Average(NamedTuple):
    """An exponential moving average of the weights (Tarvainen & Valpola 2017).

    After the n-th batch, with the chance `frequency`:

        average ← m·average + (1 − m)·weights,  m = min(momentum, 1 − 1/(n + 1))

    It starts as a plain mean, so that the random first weights fade quickly. It lags by
    1/(1 − momentum) batches. Without a momentum that is a tenth of the task, and at most 100, so
    that the average has learned even a short task by its end.
    """

    momentum: chex.Numeric | None
    frequency: chex.Numeric = 1.0

    def moved(
        self, average: Weights, weights: Weights, n: jax.Array, clock: Clock, key: jax.Array
    ) -> Weights:
        lag = jnp.clip(clock.steps / 10, 1, 100)
        rate = 1 / lag if self.momentum is None else 1 - self.momentum
        rate = jnp.maximum(rate, 1 / (n + 1).astype(float))
        rate = jnp.where(jax.random.uniform(key) < self.frequency, rate, 0)

        def move(old: jax.Array, new: jax.Array) -> jax.Array:
            averaged = jnp.issubdtype(new.dtype, jnp.floating)  # A layer may keep a count.
            return old + rate.astype(old.dtype) * (new - old) if averaged else new

        return jax.tree.map(move, average, weights)


class AveragesMemory(NamedTuple):
    """A reservoir, the number of batches so far, and moving averages of the weights."""

    store: AnyReservoir
    batches: jax.Array
    averages: tuple[Weights, ...]


def with_averages(reservoir: MemoryPolicy, *averages: Average) -> MemoryPolicy:
    """Keeps these averages of the weights beside a reservoir, in an `AveragesMemory`."""

    def init(weights: Weights) -> AveragesMemory:
        copies = (weights,) * len(averages)
        return AveragesMemory(reservoir.init(weights), jnp.zeros((), jnp.int32), copies)

    def after_batch(
        state: ReplayState, batch: Batch, key: jax.Array, loss: Any, extras: PyTree, clock: Clock
    ) -> AveragesMemory:
        assert reservoir.after_batch is not None
        store, batches, held = state.memory
        key, *keys = jax.random.split(key, 1 + len(averages))
        moved = tuple(
            average.moved(old, state.train.weights, batches + 1, clock, own_key)
            for average, old, own_key in zip(averages, held, keys, strict=True)
        )
        store = reservoir.after_batch(state._replace(memory=store), batch, key, loss, extras, clock)
        return AveragesMemory(store, batches + 1, moved)

    return MemoryPolicy(init, after_batch)


def _checked_step(
    step: ReplayStep, batch: Batch, clock: Clock, memory: Any, train: TrainState, key: jax.Array
) -> Any:
    """The step's result, or a `UserError` for the usual mistakes in writing one."""
    try:
        result = step(train, memory, batch, clock, key)
    except AttributeError as error:
        if memory is not None or error.obj is not None:
            raise
        raise UserError(
            f"{error}. This policy's memory is None during the first task, so the step needs a "
            "branch `if memory is None`."
        ) from error
    if not (type(result) is tuple and len(result) in (2, 3) and isinstance(result[1], dict)):
        raise UserError('A step must return the TrainState and a dict, as in {"loss": loss}.')
    if "loss" not in result[1]:
        raise UserError(f'A step\'s diagnostics must hold "loss", but are {list(result[1])}.')
    return result


def _repeat(
    step: Callable[[Any, TrainState, jax.Array], Any],
    phases: Sequence[tuple[Any, jax.Array | int]],
    train: TrainState,
    key: jax.Array,
) -> Any:
    """The last result of `step(memory, train, key)`, taken `count` times for each of `phases`."""
    if len(phases) == 1 and phases[0][1] == 1:
        return step(phases[0][0], train, jax.random.fold_in(key, 0))
    # `eval_shape` and the loops share these traces.
    steps = [jax.jit(functools.partial(step, memory), inline=True) for memory, _ in phases]
    shapes = [jax.eval_shape(once, train, key)[1:] for once in steps]
    check_same_diagnostics(shapes[0][0], shapes[-1][0])
    results = (train, *optax.tree.zeros_like(shapes[0]))
    for once, (_, count) in zip(steps, phases, strict=True):

        def again(index: jax.Array, last: Any, once: Any = once) -> Any:
            return once(last[0], jax.random.fold_in(key, index))

        results = jax.lax.fori_loop(0, count, again, results)
    return results


def replay_learner(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    step: ReplayStep,
    policy: MemoryPolicy,
    *,
    updates_per_batch: int = 1,
    init_weights: Callable[[jax.Array], Weights] | None = None,
) -> Learner:
    """A method from its update and its memory. Every built-in replay method is made by this.

    Args:
        problem: the network and its scenario.
        optimizer: the one that `step` uses.
        step: `(train, memory, batch, clock, key) → (train, info)`, one update. `info` holds
            "loss". A third result goes to the policy as the batch's `extras`. A memory that is
            filled only as tasks end is None during the first task, so test it with a plain `if`.
        policy: what the memory is, and when it is renewed.
        updates_per_batch: κ, how often `step` is taken on one batch, each time with a new key.
        init_weights: `(key) → Weights`, in place of `problem.init`.

    Returns:
        The learner. Its state has the fields `train` and `memory`. Set further hooks with
            `learner._replace(predict=...)`.

    Examples:
        Experience replay is:

        >>> import bcl_jax, jax
        >>> def my_er(problem, optimizer, *, memory_size=200):
        ...     def step(train, memory, batch, clock, key):
        ...         draw_key, key = jax.random.split(key)
        ...         joined = batch.join(memory.sample(draw_key, batch))
        ...         objective = lambda weights: problem.loss(*weights, joined, clock.task, key)
        ...         return bcl_jax.minimize(objective, train, optimizer, clock)
        ...
        ...     policy = bcl_jax.MemoryPolicy.reservoir(problem, memory_size)
        ...     return bcl_jax.replay_learner(problem, optimizer, step, policy)
        >>> recipe = bcl_jax.Recipe(method=my_er, scenario="task")
        >>> stream = bcl_jax.task_stream(bcl_jax.sine_tasks(2))
        >>> learner = recipe.method(recipe.problem(stream), recipe.optimizer)
        >>> bcl_jax.check_learner(learner, stream)
        >>> jax.eval_shape(learner.init, jax.random.key(0)).memory.capacity
        200
    """
    check_count("updates_per_batch", updates_per_batch, 1, 10_000)
    if not isinstance(policy, MemoryPolicy):
        raise UserError(f"policy must be like MemoryPolicy.teacher(), not {policy!r}.")

    def init(key: jax.Array) -> ReplayState:
        weights = (init_weights or problem.init)(key)
        return policy.state(start_training(weights, optimizer), policy.init(weights))

    def update_and_store(
        state: ReplayState, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[ReplayState, Info]:
        assert policy.after_batch is not None
        (train, memory), once = state, functools.partial(_checked_step, step, batch, clock)
        key, add_key = jax.random.split(key)
        if updates_per_batch == 1:
            train, info, *extras = once(memory, train, key)
        else:
            train, info, *extras = _repeat(once, [(memory, updates_per_batch)], train, key)
        arguments = batch, add_key, info["loss"], extras[0] if extras else None
        timed = "clock" in inspect.signature(policy.after_batch).parameters
        after_batch = functools.partial(policy.after_batch, **({"clock": clock} if timed else {}))
        return policy.state(train, after_batch(policy.state(train, memory), *arguments)), info

    def update_in(
        phase: str, state: ReplayState, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[ReplayState, Info]:
        (train, memory), once = state, functools.partial(_checked_step, step, batch, clock)
        first = jnp.where(clock.task == 0, updates_per_batch, 0)
        phases: dict[str, Any] = {
            "first": [(None, updates_per_batch)],
            "later": [(memory, updates_per_batch)],
            # One of two loops runs. A `lax.cond` would copy the weights and their moments.
            "any_task": [(None, first), (memory, updates_per_batch - first)],
        }
        train, info, *_ = _repeat(once, phases[phase], train, key)
        return policy.state(train, memory), info

    phased = PhasedUpdate(
        *(functools.partial(update_in, p) for p in ("any_task", "first", "later"))
    )

    def end_task(state: ReplayState, task: Task, key: jax.Array) -> ReplayState:
        if policy.after_task is None:
            return state
        return policy.state(state.train, policy.after_task(state, task, key))

    return Learner(
        problem,
        init,
        phased if policy.after_batch is None else update_and_store,
        lambda state: state.train.weights,
        end_task,
        policy.epoch,
        updates_per_batch,
    )


def loss_learner(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    loss: Callable[[Weights, Any, Batch, Clock, jax.Array], tuple[Any, ...]],
    policy: MemoryPolicy,
    **options: Any,
) -> Learner:
    """A `replay_learner`, with its `options`, whose step minimises a loss and holds idle heads.

    `loss(weights, memory, batch, clock, key)` gives what the objective of `minimize` does.
    """
    optimizer = hold_idle_heads(problem, optimizer)

    def step(train: TrainState, memory: Any, batch: Batch, clock: Clock, key: jax.Array) -> Any:
        return minimize(lambda w: loss(w, memory, batch, clock, key), train, optimizer, clock)

    return replay_learner(problem, optimizer, step, policy, **options)
