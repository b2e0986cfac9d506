"""An estimate of a job's memory, made from shapes alone."""

import math

import jax
import psutil

from bcl_jax.data.streams import Stream
from bcl_jax.errors import UserError
from bcl_jax.game.cost import PyTree
from bcl_jax.learning.learner import Learner
from bcl_jax.training.schedule import Schedule

# Beside its state, a step holds several gradients and a few normalised copies of a joined batch.
GRADIENT_COPIES = 6
BATCH_COPIES = 12


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def estimate_bytes(learner: Learner, stream: Stream, schedule: Schedule, seeds: int) -> int:
    """Roughly the device memory that `train` needs."""
    problem, key = learner.problem, jax.eval_shape(lambda: jax.random.key(0))
    state, weights = jax.eval_shape(lambda key: (learner.init(key), problem.init(key)), key)
    batch = 4 * schedule.batch_size * math.prod(problem.example.shape)
    # Ending a task builds the new state beside the old one, and a shuffle sorts three columns.
    per_seed = (
        2 * _bytes(state)
        + (GRADIENT_COPIES + learner.extra_gradients) * _bytes(weights)
        + BATCH_COPIES * batch
    )
    per_seed += 12 * max(schedule.epoch_sizes)
    return seeds * per_seed + _bytes((stream.dataset.train.x, stream.dataset.test.x))


def check_footprint(learner: Learner, stream: Stream, schedule: Schedule, seeds: int) -> None:
    """Refuses a job that the device cannot hold."""
    needed = estimate_bytes(learner, stream, schedule, seeds)
    device = jax.local_devices()[0]
    limit = (device.memory_stats() or {}).get("bytes_limit", psutil.virtual_memory().total)
    if needed > limit:
        raise UserError(
            f"This job needs about {needed / 1e9:,.1f} GB, but the {device.platform} device has "
            f"{limit / 1e9:,.1f} GB. Use fewer seeds, or a smaller memory, batch or network."
        )
