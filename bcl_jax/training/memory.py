"""How many runs train at once: the memory that they need, and the memory that there is."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.hosts import largest, processes_on_host
from bcl_jax.common.pytrees import tree_bytes
from bcl_jax.data.streams import resident_bytes
from bcl_jax.learning.problem import weight_shapes
from bcl_jax.training.devices import Devices, spread
from bcl_jax.training.job import Job
from bcl_jax.training.programs import prepare

USABLE = 0.8
SNAPSHOTS = 2
"""Copies of the state that can be on their way to a checkpoint: one is written, and one waits."""
HOST_COPIES = SNAPSHOTS + 1
"""Writing takes one more on the host."""
# A network of this size keeps this many cores busy. Further runs only push it out of their cache.
BUSY_BYTES, BUSY_CORES = 1_000_000, 2
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _job_limits() -> Iterator[int]:
    """The limits of this process's cgroups and of its Slurm job, which psutil does not read."""
    for line in OWN_CGROUPS.read_text("utf-8").splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(name.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No limit is no file, or "max".
                yield int((CGROUPS / controllers / folder / file).read_bytes())
    # Slurm may enforce its limit by polling, without a cgroup. 0 stands for the whole node.
    names = "MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"
    node, per_cpu, cpus = (int(os.environ.get(f"SLURM_{name}") or 0) for name in names)
    yield from (mebibytes * 2**20 for mebibytes in (node, per_cpu * cpus) if mebibytes)


def host_bytes() -> int:
    """What a process may yet allocate, on the host that has least. A host's processes share it."""
    process = psutil.Process()
    used, whole = process.memory_info(), min([psutil.virtual_memory().total, *_job_limits()])
    left = whole // processes_on_host() - used.rss
    if psutil.LINUX:
        for kind, size in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                left = min(left, limit - size)
    return max(int(-largest(-left)[0]), 1)


def device_bytes() -> int:
    """The memory of the smallest device. A process's CPU devices share that of its host."""
    host = host_bytes() // jax.local_device_count()
    own = min((d.memory_stats() or {}).get("bytes_limit", host) for d in jax.local_devices())
    return max(int(-largest(-own)[0]), 1)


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

    def copies_fit(self) -> bool:
        """Whether copies of the state fit too, so that a checkpoint need not hold training up."""
        copies = SNAPSHOTS + HOST_COPIES * (jax.default_backend() == "cpu")
        return self.total + copies * self.state <= USABLE * device_bytes()

    def headroom(self) -> float:
        """The factor by which the runs on a device may grow, for it and for its host."""
        saving = HOST_COPIES * self.state
        needed = self.state + self.scratch + (jax.default_backend() == "cpu") * saving
        device = (USABLE * device_bytes() - self.shared) / needed
        return min(device, USABLE * host_bytes() / (jax.local_device_count() * saving))

    def check(self) -> None:
        if self.total > (limit := device_bytes()):
            raise UserError(
                f"One run needs about {self.total / 1e9:,.1f} GB or more, but a "
                f"{jax.default_backend()} device has {limit / 1e9:,.1f} GB for it. Use a smaller "
                "memory, batch or network, or set runs_at_once=1 to try all the same."
            )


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
    """What shapes alone say of one run's footprint, and the bytes of its network."""
    state, weights = map(tree_bytes, (job.state_shapes, weight_shapes(job.learner.problem)))
    frozen = tree_bytes(job.learner.problem.frozen)
    return Footprint(resident_bytes(job.stream) + frozen, state, 0), weights + frozen


def check_state_fits(job: Job) -> None:
    """Refuses a job if the data and one run's state exceed a device. Nothing compiles."""
    if job.runs_at_once is None:
        _least_footprint(job)[0].check()
    else:
        check_count("runs_at_once", job.runs_at_once)


def cut(runs: int, capacity: int) -> list[range]:
    """The fewest parts of at most `capacity` runs, of nearly equal size, that fill the devices."""
    groups, _, each = spread(math.ceil(runs / math.ceil(runs / capacity)))
    size = min(groups * each, capacity)
    return [range(start, min(start + size, runs)) for start in range(0, runs, size)]


def plan_batches(job: Job, runs: int, curve_examples: int = 0) -> list[range]:
    """Cuts the runs into batches that fit, and refuses a job of which not even one run does.

    It compiles for as many runs as their states alone allow, and for fewer only if need be.
    """
    if job.runs_at_once is not None:
        return cut(runs, job.runs_at_once)
    footprint, network_bytes = _least_footprint(job)
    (cores,) = largest((os.cpu_count() or 1) / jax.local_device_count())
    busy = jax.default_backend() == "cpu" and cores <= BUSY_CORES and network_bytes >= BUSY_BYTES
    each = 1 if busy else max(math.floor(footprint.headroom()), 1)
    while True:
        batches = cut(runs, each * jax.device_count())
        devices = Devices(job, len(batches[0]))
        footprint, each = measure_footprint(devices, curve_examples), devices.layout.each
        if each == 1:
            footprint.check()
        if each == 1 or (headroom := footprint.headroom()) >= 1:
            return batches
        each = max(math.floor(each * headroom), 1)
