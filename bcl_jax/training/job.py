"""A job: all that runs have in common when they share compiled programs."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bcl_jax.common.errors import UserError, check_choice, check_count
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.preparation import (
    check_new_classes,
    check_value_range,
    conform_stream,
    warn_of_unscaled_columns,
    with_lazy_inputs,
    with_target_scales,
)
from bcl_jax.data.streams import MAX_TASKS, Stream, padded_size
from bcl_jax.learning.learner import Learner, State
from bcl_jax.store.keys import SCORE_AHEAD
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.store.workdir import Grid, Group
from bcl_jax.training.growth import LearnerFactory

MAX_RUNS = 100_000
LEAST_EPOCHS, LEAST_UPDATES = 2, 400
"""What a task gets unless `epochs` or `steps` is given."""


class TrainingOptions(NamedTuple):
    """The fields of `Recipe` that the loop reads, and the `padding` that the images were given."""

    epochs: int | None = None
    batch_size: int = 64
    steps: int | None = None
    shuffle: bool = True
    scoring: str = "seen"
    scale_targets: bool = False
    padding: int = 0
    score_ahead: int = SCORE_AHEAD


class StepCounts(NamedTuple):
    """Each task's examples in an epoch, its batches in an epoch, and all of its batches."""

    epoch_sizes: tuple[int, ...]
    epoch_steps: tuple[int, ...]
    task_steps: tuple[int, ...]
    capacity: int
    """The length of an epoch's order, which holds the longest."""
    task_starts: np.ndarray
    """As `Clock.starts`, for all tasks that the scenario has room for."""


def count_steps(learner: Learner, stream: Stream, options: TrainingOptions) -> StepCounts:
    """Counts the batches on the host, before anything compiles."""
    epochs, batch_size, steps = options.epochs, options.batch_size, options.steps
    check_count("epochs", 1 if epochs is None else epochs, 1, 100_000)
    check_count("batch_size", batch_size, 1, 2**15)

    def counts(size: int) -> tuple[int, int]:
        """The batches of one epoch of that size, and of its whole task."""
        if steps is not None:
            return max(size // batch_size, 1), steps
        batches, each = -(-size // batch_size), learner.updates_per_batch
        enough = max(-(-LEAST_UPDATES // (batches * each)), LEAST_EPOCHS) if each else 1
        return batches, (epochs or enough) * batches

    sizes, past = stream.past.sizes + stream.sizes, len(stream.past.sizes)
    epoch_sizes = tuple(learner.epoch.size(sizes[: t + 1]) for t in range(len(sizes)))
    epoch_steps, task_steps = zip(*map(counts, epoch_sizes), strict=True)
    check_count("The steps in a task", max(task_steps[past:]))
    capacity = padded_size(stream, "epoch", max(epoch_sizes[past:]))
    starts = np.cumsum([0, *task_steps[:-1]]).astype(np.int32)
    starts = np.pad(starts, (0, learner.problem.scenario.tasks - len(starts)), "edge")
    return StepCounts(epoch_sizes[past:], epoch_steps[past:], task_steps[past:], capacity, starts)


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A method on a stream.

    Attributes:
        make_learner: takes a run's settings as keyword arguments, which may be traced.
        learner: one run's, for all that the settings cannot change, such as shapes.
        group: the job's place in its sweep.
        runs_at_once: the most runs that train side by side, or None for as many as fit.
        factory: makes the learner at another size, if it can grow.
        shared_settings: further traced arguments of `make_learner`, the same for all runs.
        compiled: the programs so far, and the weights that they share on the devices.
        compile_seconds: spells of compiling that no batch of runs has counted as its own yet.
    """

    make_learner: Callable[..., Learner]
    learner: Learner
    stream: Stream
    options: TrainingOptions
    counts: StepCounts
    group: Group
    runs_at_once: int | None = None
    factory: LearnerFactory | None = None
    shared_settings: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)
    compiled: dict[Any, Any] = dataclasses.field(default_factory=dict)
    compile_seconds: list[float] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def state_shapes(self) -> State:
        """The shapes of one run's state."""
        return jax.eval_shape(lambda: self.learner.init(jax.random.key(0)))

    def last_competing(self, latest: Any) -> Any:
        """The last task whose classes compete in any test, once the task `latest` has arrived."""
        every = np.int32(len(self.stream.past.heads + self.stream.heads) - 1)
        return latest if self.options.scoring == "seen" else every

    def traced_settings(self, specs: Sequence[RunSpec]) -> dict[str, PyTree]:
        """The arguments of `make_learner`, with a leading run axis."""
        own = {k: np.array([s.settings.get(k, 0) for s in specs], float) for k in self.group.grid}
        shared = jax.tree.map(lambda leaf: np.stack([leaf] * len(specs)), self.shared_settings)
        return own | shared


def checked_grid(grid: Grid) -> dict[str, list[float]]:
    """A user's grid as lists of floats."""
    for name, values in grid.items():
        listed = np.ndim(values) == 1 and len(values)
        if not listed or not all(isinstance(v, numbers.Real) for v in np.asarray(values)):
            raise UserError(f"The grid's {name} must list at least one number, not be {values!r}.")
    check_count("The number of runs", math.prod(map(len, grid.values())), 1, MAX_RUNS)
    return {name: list(map(float, values)) for name, values in grid.items()}


def accelerator_bytes() -> float:
    """The memory of this process's first device, or infinity if that is the host's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def make_job(
    make_learner: Callable[..., Learner],
    stream: Stream,
    options: TrainingOptions,
    group: Group = Group(),
    **fields: Any,
) -> Job:
    """Checks that the learner and the stream fit. `fields` are further ones of `Job`."""
    check_choice("scoring", options.scoring, ("seen", "all"))
    check_count("score_ahead", options.score_ahead, 1, MAX_TASKS)
    first = {name: values[0] for name, values in group.grid.items()}
    learner = make_learner(**first)
    # A method cannot check the range of a traced value, so it sees each one as a number first.
    for name, values in group.grid.items():
        for value in values[1:]:
            make_learner(**first | {name: value})
    problem = learner.problem
    problem.scenario.check(stream.past.heads + stream.heads)
    if problem.scenario.kind == "class" and not problem.scenario.shared_labels:
        check_new_classes(stream)
    stream = conform_stream(stream, problem.scenario.heads, problem.example)
    stream = with_target_scales(stream, problem.scenario.kind == "domain", options.scale_targets)
    if stream.nbytes > accelerator_bytes() / 2:
        stream = with_lazy_inputs(stream)
    if problem.compress:
        warn_of_unscaled_columns(stream, problem.std)
    if problem.bounds is not None:
        check_value_range(stream, *problem.bounds)
    counts = count_steps(learner, stream, options)
    return Job(make_learner, learner, stream, options, counts, group, **fields)
