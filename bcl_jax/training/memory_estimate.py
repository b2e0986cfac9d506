"""An estimate of a job's memory, made from shapes alone, and the cohorts that follow from it."""

import math
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import psutil

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.pytrees import PyTree
from bcl_jax.learning.problem import Problem
from bcl_jax.models.network import Weights
from bcl_jax.training.devices import largest, spread
from bcl_jax.training.job import Job

# Beside its state, a step holds several gradients and a few normalised copies of a joined batch.
GRADIENT_COPIES = 6
BATCH_COPIES = 12
# It also keeps each layer's values for up to three batches.
ACTIVATION_COPIES = 3
# A save gathers all runs' states on the host, and serialising and writing them copies them.
SAVE_COPIES = 5
USABLE = 0.8
# A network of this size keeps this many cores busy. Further runs only push it out of their cache.
BUSY_BYTES, BUSY_CORES = 1_000_000, 2


class Footprint(NamedTuple):
    """A device's bytes: for the data and frozen weights, and for each of its runs."""

    shared: int
    per_run: int
    capacity: int
    """How many runs all devices together take at once."""

    def bytes_per_device(self, runs: int) -> int:
        return self.shared + spread(runs)[1] * self.per_run

    def cohorts(self, runs: int) -> list[range]:
        """Cuts the runs into as few parts as fit, of nearly equal size, that fill their devices."""
        parts = -(-runs // self.capacity)
        size = min(math.prod(spread(-(-runs // parts))), self.capacity)
        return [range(start, min(start + size, runs)) for start in range(0, runs, size)]


def _sizes(tree: PyTree) -> list[int]:
    return [math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree)]


def _bytes_outside_optax(node: PyTree, counted: bool = True) -> int:
    """Those of the leaves whose nearest named tuple is not optax's. A penalty lies inside one."""
    if isinstance(node, jax.ShapeDtypeStruct):
        return counted * _sizes(node)[0]
    if hasattr(node, "_fields"):
        counted = not type(node).__module__.startswith("optax.")
    children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
    return sum(_bytes_outside_optax(child, counted) for child in children)


def stored_bytes(job: Job) -> int:
    """What a run keeps of the past: its state, less one network and the optimisers' own."""
    learner, key = job.learner, jax.eval_shape(lambda: jax.random.key(0))
    state, weights = jax.eval_shape(lambda key: (learner.init(key), learner.problem.init(key)), key)
    merged = len(job.stream) < len(job.stream.heads)
    data = merged * job.stream.sizes[0] * _sizes(learner.problem.example)[0]
    return data + max(_bytes_outside_optax(state) - sum(_sizes(weights)), 0)


def _activation_bytes(problem: Problem, weights: Weights, key: jax.Array) -> int:
    """What the gradient keeps for each further example."""

    def kept(count: int) -> int:
        def backward(weights: Weights, key: jax.Array) -> PyTree:
            inputs = jnp.zeros((count, *problem.example.shape), jnp.float32)
            return jax.vjp(
                lambda params: problem.forward(weights._replace(params=params), inputs, key)[0],
                weights.params,
            )[1]

        return sum(_sizes(jax.eval_shape(backward, weights, key)))

    return kept(2) - kept(1)


def device_bytes() -> int:
    """The memory of the smallest device. A host's CPU devices share its memory."""
    host = psutil.virtual_memory().total // jax.local_device_count()
    own = min(
        (device.memory_stats() or {}).get("bytes_limit", host) for device in jax.local_devices()
    )
    return int(-largest(-own)[0])


def _fills_a_cpu(weights: PyTree) -> bool:
    (cores,) = largest((os.cpu_count() or 1) / jax.local_device_count())
    few_cores = jax.default_backend() == "cpu" and cores <= BUSY_CORES
    return bool(few_cores) and sum(_sizes(weights)) >= BUSY_BYTES


def estimate_footprint(job: Job) -> Footprint:
    """Refuses a job of which not even one run fits a device."""
    learner, schedule, key = job.learner, job.schedule, jax.eval_shape(lambda: jax.random.key(0))
    state, weights = jax.eval_shape(lambda key: (learner.init(key), learner.problem.init(key)), key)
    per_run = (
        2 * sum(_sizes(state))  # Ending a task builds the new state beside the old one.
        + (GRADIENT_COPIES + learner.extra_gradients) * sum(_sizes(weights))
        + BATCH_COPIES * 4 * schedule.batch_size * math.prod(learner.problem.example.shape)
        + ACTIVATION_COPIES * schedule.batch_size * _activation_bytes(learner.problem, weights, key)
        + 12 * max(schedule.epoch_sizes)  # A shuffle sorts three columns.
    )
    if jax.process_count() > 1:  # Hosts exchange a leaf by giving every device the whole of it.
        per_run += jax.device_count() * max(_sizes(state))
    frozen, runs_at_once = learner.problem.frozen, job.runs_at_once
    shared, limit = job.stream.nbytes + sum(_sizes(frozen)), device_bytes()
    if shared + per_run > limit:
        raise UserError(
            f"One run needs about {(shared + per_run) / 1e9:,.1f} GB, but a "
            f"{jax.default_backend()} device has {limit / 1e9:,.1f} GB. "
            "Use a smaller memory, batch or network."
        )
    if runs_at_once is None:
        runs_at_once = jax.device_count() * max(int((USABLE * limit - shared) // per_run), 1)
        on_host = SAVE_COPIES * sum(_sizes(state)) + per_run * (jax.default_backend() == "cpu")
        host = -largest(-psutil.virtual_memory().total)[0]
        runs_at_once = max(min(runs_at_once, int((USABLE * host - shared) // on_host)), 1)
        if _fills_a_cpu((weights, frozen)):
            runs_at_once = min(runs_at_once, jax.device_count())
    else:
        check_count("runs_at_once", runs_at_once)
    return Footprint(shared, per_run, runs_at_once)
