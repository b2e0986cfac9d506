"""What runs have in common when they share compiled programs, and what sets each apart."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from bcl_jax.common.errors import UserError, check_choice, check_count
from bcl_jax.common.pytrees import PyTree
from bcl_jax.common.seeds import MAX_SEED
from bcl_jax.data.streams import (
    Stream,
    check_column_names,
    check_new_classes,
    check_value_range,
    fitted,
    room_for,
    task_by_task,
    warn_of_unscaled_columns,
    with_target_scales,
)
from bcl_jax.learning.learner import Learner
from bcl_jax.store.results import RunRecord
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.training.growth import Factory
from bcl_jax.training.memory_limits import accelerator_bytes

MAX_RUNS = 100_000
LEAST_EPOCHS, LEAST_UPDATES = 2, 400
"""What a task gets unless `epochs` or `steps` is given."""
Grid = Mapping[str, Sequence[float]]
"""The values of each real-valued hyper-parameter."""
Stage = Literal["runs", "trials"]
"""The list of results.json that a run goes to. Trials learn only the first tasks."""


class Schedule(NamedTuple):
    """What was asked for and, task by task, an epoch's examples and batches, and all batches."""

    arguments: dict[str, Any]
    batch_size: int
    epoch_sizes: tuple[int, ...]
    epoch_steps: tuple[int, ...]
    task_steps: tuple[int, ...]
    shuffle: bool
    capacity: int
    """The length of an epoch's order, which holds the longest."""
    task_starts: np.ndarray
    """As `Clock.starts`, for all tasks that the scenario has room for."""


def make_schedule(
    learner: Learner,
    stream: Stream,
    *,
    epochs: int | None,
    batch_size: int,
    steps: int | None = None,
    shuffle: bool = True,
) -> Schedule:
    """Counts the batches. It is known on the host before anything compiles."""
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
    all_sizes = tuple(learner.epoch.size(sizes[: t + 1]) for t in range(len(sizes)))
    all_batches, all_steps = zip(*map(counts, all_sizes), strict=True)
    epoch_sizes, epoch_steps, task_steps = all_sizes[past:], all_batches[past:], all_steps[past:]
    check_count("The steps in a task", max(task_steps))
    arguments = {
        "epochs": epochs and int(epochs),
        "batch_size": int(batch_size),
        "steps": steps and int(steps),
        "shuffle": bool(shuffle),
    }
    capacity = room_for(stream, "epoch", max(epoch_sizes))
    starts = np.cumsum([0, *all_steps[:-1]]).astype(np.int32)
    starts = np.pad(starts, (0, learner.problem.scenario.tasks - len(starts)), "edge")
    return Schedule(
        arguments, int(batch_size), epoch_sizes, epoch_steps, task_steps, shuffle, capacity, starts
    )


def combinations(values: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Every choice of one value per name, the last name changing fastest."""
    return (dict(zip(values, point, strict=True)) for point in itertools.product(*values.values()))


def run_specs(seeds: Sequence[int], grid: Grid) -> list[RunSpec]:
    """Every point of the grid with every seed."""
    if not np.ndim(seeds) or not len(seeds):
        raise UserError(f"seeds must list the seeds to run, as range(5) does, not be {seeds}.")
    check_count("The number of runs", len(seeds) * math.prod(map(len, grid.values())), 1, MAX_RUNS)
    for seed in seeds:
        check_count("A seed", seed, 0, MAX_SEED)
    return [RunSpec(int(seed), point) for point in combinations(grid) for seed in seeds]


def dotted(name: str) -> str:
    """A setting's key in results.json. A bare name, from the grid of `train`, is the method's."""
    return name if "." in name else f"method.{name}"


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A method on a stream.

    Attributes:
        make_learner: takes a run's settings as keyword arguments, which may be traced.
        learner: that of one run, for all that the settings cannot change, such as shapes.
        scoring: in the class scenario, whether the classes "seen" so far compete, or "all".
        normalized_by_first: whether the first task alone gave the inputs' normalisation.
        scale_targets: whether a new regression head's targets are standardised.
        runs_at_once: the most runs that train side by side, or None for as many as fit.
        overrides: the swept keys of a config that all these runs share.
        padding: the border that the stream's images were given, which later inputs get too.
        earlier: the score matrix of the tasks in `stream.past`.
        factory: makes the learner at another size, if it can grow.
        shared_settings: further traced arguments of `make_learner`, the same for all runs.
        compiled: the programs so far, and the weights that they share on the devices.
        compile_seconds: spells of compiling that no cohort has counted as its own yet.
    """

    make_learner: Callable[..., Learner]
    learner: Learner
    stream: Stream
    schedule: Schedule
    grid: Grid
    scoring: str = "seen"
    normalized_by_first: bool = False
    scale_targets: bool = False
    runs_at_once: int | None = None
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stage: Stage = "runs"
    padding: int = 0
    earlier: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 0)))
    factory: Factory | None = None
    shared_settings: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)
    compiled: dict[Any, Any] = dataclasses.field(default_factory=dict)
    compile_seconds: list[float] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        check_choice("scoring", self.scoring, ("seen", "all"))

    def last_competing(self, latest: Any) -> Any:
        """The last task whose classes compete in any test, once the task `latest` has arrived."""
        every = np.int32(len(self.stream.past.heads + self.stream.heads) - 1)
        return latest if self.scoring == "seen" else every

    def traced_settings(self, specs: Sequence[RunSpec]) -> dict[str, PyTree]:
        """The arguments of `make_learner`, with a leading run axis."""
        own = {k: np.array([spec.settings.get(k, 0) for spec in specs], float) for k in self.grid}
        return own | jax.tree.map(
            lambda leaf: np.stack([leaf] * len(specs)), dict(self.shared_settings)
        )

    def overrides_of(self, spec: RunSpec) -> dict[str, Any]:
        """A run's values of all swept keys, as results.json has them."""
        return {**self.overrides, **{dotted(name): v for name, v in spec.settings.items()}}

    def group_records(self, records: Sequence[RunRecord]) -> dict[RunSpec, RunRecord]:
        return group_records(records, self.overrides, self.grid)


def group_records(
    records: Sequence[RunRecord], overrides: Mapping[str, Any], grid: Grid
) -> dict[RunSpec, RunRecord]:
    """The records with these overrides, at any seed and any values of the grid's settings."""
    keys = {dotted(name): name for name in grid}
    return {
        RunSpec(run["seed"], {name: run["overrides"][key] for key, name in keys.items()}): run
        for run in records
        if {k: v for k, v in run["overrides"].items() if k not in keys} == overrides
    }


def checked_grid(grid: Grid) -> dict[str, list[float]]:
    for name, values in grid.items():
        if (
            np.ndim(values) != 1
            or not len(values)
            or not all(isinstance(v, numbers.Real) for v in np.asarray(values))
        ):
            raise UserError(f"The grid's {name} must list at least one number, not be {values!r}.")
    check_count("The number of runs", math.prod(map(len, grid.values())), 1, MAX_RUNS)
    return {name: list(map(float, values)) for name, values in grid.items()}


def make_job(
    make_learner: Callable[..., Learner],
    stream: Stream,
    grid: Grid,
    *,
    epochs: int | None,
    batch_size: int,
    steps: int | None,
    shuffle: bool = True,
    scale_targets: bool = False,
    **fields: Any,
) -> Job:
    """Checks the arguments of `train`. Nothing compiles. `fields` are further ones of `Job`."""
    grid = checked_grid(grid)
    first = {name: values[0] for name, values in grid.items()}
    learner = make_learner(**first)
    # A factory cannot check the range of a traced value, so it sees each one as a number first.
    for name, values in grid.items():
        for value in values[1:]:
            make_learner(**first | {name: value})
    problem = learner.problem
    problem.scenario.check(stream.past.heads + stream.heads)
    check_column_names(stream, problem.scenario.kind)
    if problem.scenario.kind == "class" and not problem.scenario.shared_labels:
        check_new_classes(stream)
    stream = fitted(stream, problem.scenario.heads, problem.example)
    stream = with_target_scales(stream, problem.scenario.kind == "domain", scale_targets)
    if stream.nbytes > accelerator_bytes() / 2:
        stream = task_by_task(stream)
    if problem.compress:
        warn_of_unscaled_columns(stream, problem.std)
    if problem.bounds is not None:
        check_value_range(stream, *problem.bounds)
    schedule = make_schedule(
        learner, stream, epochs=epochs, batch_size=batch_size, steps=steps, shuffle=shuffle
    )
    return Job(make_learner, learner, stream, schedule, grid, scale_targets=scale_targets, **fields)
