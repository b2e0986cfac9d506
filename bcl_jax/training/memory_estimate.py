"""The memory that a job needs, by the compiler's analysis, and the cohorts that follow from it."""

import math
import os
from typing import Any, NamedTuple

import jax

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.hosts import largest
from bcl_jax.common.pytrees import tree_bytes
from bcl_jax.data.streams import resident_bytes
from bcl_jax.training.devices import Devices, spread
from bcl_jax.training.job import Job
from bcl_jax.training.memory_limits import device_bytes, host_bytes
from bcl_jax.training.preparation import prepare

USABLE = 0.8
SNAPSHOTS = 2
"""Copies of the state that can be on their way to a checkpoint: one is written, and one waits."""
HOST_COPIES = SNAPSHOTS + 1
"""TensorStore keeps one more of what it writes."""
# A network of this size keeps this many cores busy. Further runs only push it out of their cache.
BUSY_BYTES, BUSY_CORES = 1_000_000, 2


class Footprint(NamedTuple):
    """The bytes on one device."""

    shared: int
    """The data that is there at once, and any frozen weights."""
    state: int
    scratch: int
    """What the hungriest program needs beside its arguments."""

    @property
    def total(self) -> int:
        return self.shared + self.state + self.scratch

    @property
    def roomy(self) -> bool:
        """Whether copies of the state fit too, so that a save need not hold training up."""
        copies = SNAPSHOTS + HOST_COPIES * (jax.default_backend() == "cpu")
        return self.total + copies * self.state <= USABLE * device_bytes()

    def headroom(self) -> float:
        """The factor by which the runs on a device may grow, for it and for its host."""
        on_cpu, saving = jax.default_backend() == "cpu", HOST_COPIES * self.state
        device = (USABLE * device_bytes() - self.shared) / (
            self.state + self.scratch + on_cpu * saving
        )
        return min(device, USABLE * host_bytes() / (jax.local_device_count() * saving))


def measure_footprint(devices: Devices, curve_examples: int = 0) -> Footprint:
    """Compiles the job's programs for these devices, if need be, and asks what they allocate."""
    prepared, scratch, shared = prepare(devices, curve_examples), {}, 0
    analyses: dict[str, Any] = {
        name: devices.executable(own).memory_analysis() for name, own in prepared.items()
    }
    state = analyses.pop("init").output_size_in_bytes
    for name, sizes in analyses.items():
        new = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        scratch[name] = sizes.temp_size_in_bytes + new
        if name in ("last task", "test", "validation"):  # Each has its own part of the data.
            weights, _, *others = prepared[name].traced.program.in_avals[0]
            shared += tree_bytes((weights, others) if name == "last task" else others)
    if "before evaluation" in scratch:  # Its result stays while it is tested.
        scratch["test"] += state
    return Footprint(shared, state, max(scratch.values()))


def _least_footprint(job: Job) -> tuple[Footprint, int]:
    """What shapes alone say of one run's, and the bytes of its network."""
    learner, key = job.learner, jax.eval_shape(lambda: jax.random.key(0))
    state, weights = jax.eval_shape(lambda key: (learner.init(key), learner.problem.init(key)), key)
    frozen = tree_bytes(learner.problem.frozen)
    return Footprint(resident_bytes(job.stream) + frozen, tree_bytes(state), 0), tree_bytes(
        weights
    ) + frozen


def _refuse_if_too_large(footprint: Footprint) -> None:
    if footprint.total > (limit := device_bytes()):
        raise UserError(
            f"One run needs about {footprint.total / 1e9:,.1f} GB or more, but a "
            f"{jax.default_backend()} device has {limit / 1e9:,.1f} GB for it. Use a smaller "
            "memory, batch or network, or set runs_at_once=1 to try all the same."
        )


def check_state_fits(job: Job) -> None:
    """Refuses a job if the data and one run's state exceed a device. Nothing compiles."""
    if job.runs_at_once is None:
        _refuse_if_too_large(_least_footprint(job)[0])
    else:
        check_count("runs_at_once", job.runs_at_once)


def cut(runs: int, capacity: int) -> list[range]:
    """The fewest parts of at most `capacity` runs, of nearly equal size, that fill the devices."""
    groups, _, each = spread(-(-runs // -(-runs // capacity)))
    size = min(groups * each, capacity)
    return [range(start, min(start + size, runs)) for start in range(0, runs, size)]


def _fills_a_cpu(network_bytes: int) -> bool:
    (cores,) = largest((os.cpu_count() or 1) / jax.local_device_count())
    return jax.default_backend() == "cpu" and cores <= BUSY_CORES and network_bytes >= BUSY_BYTES


def plan_cohorts(job: Job, runs: int, curve_examples: int = 0) -> list[range]:
    """Cuts the runs into cohorts that fit, and refuses a job of which not even one run does.

    It compiles for as many runs as their states alone allow, and for fewer only if need be.
    """
    if job.runs_at_once is not None:
        return cut(runs, job.runs_at_once)
    footprint, network_bytes = _least_footprint(job)
    each = 1 if _fills_a_cpu(network_bytes) else max(math.floor(footprint.headroom()), 1)
    while True:
        cohorts = cut(runs, each * jax.device_count())
        devices = Devices(job, len(cohorts[0]))
        footprint, each = measure_footprint(devices, curve_examples), devices.layout.each
        if each == 1:
            _refuse_if_too_large(footprint)
        if each == 1 or (headroom := footprint.headroom()) >= 1:
            return cohorts
        each = max(math.floor(each * headroom), 1)
