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
