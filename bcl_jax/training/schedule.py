"""How many batches each task gets. Known on the host before anything compiles."""

from typing import NamedTuple

from bcl_jax.data.streams import Stream
from bcl_jax.errors import check_count
from bcl_jax.learning.learner import Learner


class Schedule(NamedTuple):
    """The batch size and, task by task, an epoch's examples and batches, and all its batches."""

    batch_size: int
    epoch_sizes: tuple[int, ...]
    epoch_steps: tuple[int, ...]
    task_steps: tuple[int, ...]


def make_schedule(learner: Learner, stream: Stream, *, epochs: int, batch_size: int) -> Schedule:
    """Counts the steps of `epochs` epochs per task, each of which keeps its short last batch."""
    check_count("epochs", epochs, 1, 100_000)
    check_count("batch_size", batch_size, 1, 2**15)
    sizes = stream.sizes
    epoch_sizes = tuple(learner.epoch.size(sizes[: t + 1]) for t in range(len(sizes)))
    epoch_steps = tuple(-(-size // batch_size) for size in epoch_sizes)
    task_steps = tuple(epochs * steps for steps in epoch_steps)
    check_count("The number of steps in a task", max(task_steps))
    return Schedule(batch_size, epoch_sizes, epoch_steps, task_steps)
