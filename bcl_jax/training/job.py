"""How many batches each task gets. Known on the host before anything compiles."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bcl_jax.common.errors import check_count
from bcl_jax.data.streams import Stream, check_new_classes, fitted
from bcl_jax.learning.learner import Learner
from bcl_jax.training.curves import Watch


class Schedule(NamedTuple):
    """The batch size and, task by task, an epoch's examples and batches, and all its batches."""

    batch_size: int
    epoch_sizes: tuple[int, ...]
    epoch_steps: tuple[int, ...]
    task_steps: tuple[int, ...]


def make_schedule(
    learner: Learner, stream: Stream, *, epochs: int, batch_size: int, steps: int | None = None
) -> Schedule:
    """Counts the batches, from the arguments of `train`."""
    check_count("epochs", epochs, 1, 100_000)
    check_count("batch_size", batch_size, 1, 2**15)
    sizes = stream.sizes
    epoch_sizes = tuple(
        learner.epoch.size(stream.past.sizes + sizes[: t + 1]) for t in range(len(sizes))
    )
    if steps is None:
        epoch_steps = tuple(-(-size // batch_size) for size in epoch_sizes)
        task_steps = tuple(epochs * count for count in epoch_steps)
    else:
        epoch_steps = tuple(max(size // batch_size, 1) for size in epoch_sizes)
        task_steps = (steps,) * len(sizes)
    check_count("The steps in a task", max(task_steps))
    return Schedule(batch_size, epoch_sizes, epoch_steps, task_steps)


MAX_RUNS = 100_000


class RunSpec(NamedTuple):
    """A run is a function of its seed and its real-valued settings."""

    seed: int
    settings: Mapping[str, float]

    def __hash__(self) -> int:
        return hash((self.seed, frozenset(self.settings.items())))


def combinations(values: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Every choice of one value per name, the last name changing fastest."""
    return (dict(zip(values, point, strict=True)) for point in itertools.product(*values.values()))


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A method on a stream.

    Attributes:
        make_learner: takes a run's settings as keyword arguments, which may be traced.
        learner: that of one run, for all that the settings cannot change, such as shapes.
        watch: when to record training curves, if at all.
        compiled: the programs so far, which last as long as the job.
    """

    make_learner: Callable[..., Learner]
    learner: Learner
    stream: Stream
    schedule: Schedule
    watch: Watch | None = None
    compiled: dict[Any, Any] = dataclasses.field(default_factory=dict)


def make_job(
    make_learner: Callable[..., Learner],
    stream: Stream,
    grid: Mapping[str, Sequence[float]],
    *,
    epochs: int,
    batch_size: int,
    steps: int | None,
    watch: Watch | None = None,
) -> Job:
    """Checks the arguments of `train`. Nothing compiles."""
    first = {name: values[0] for name, values in grid.items()}
    learner = make_learner(**first)
    # A factory cannot check the range of a traced value, so it sees each one as a number first.
    for name, values in grid.items():
        for value in values[1:]:
            make_learner(**first | {name: value})
    problem = learner.problem
    problem.scenario.check(stream.past.heads + stream.heads)
    if problem.scenario.kind == "class":
        check_new_classes(stream)
    stream = fitted(stream, problem.scenario.heads, problem.example)
    schedule = make_schedule(learner, stream, epochs=epochs, batch_size=batch_size, steps=steps)
    return Job(make_learner, learner, stream, schedule, watch)
