"""The memory that this process may use, on its host and on each device."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from bcl_jax.common.hosts import largest, processes_on_host

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's cgroup and of all above it, in version 1 or 2."""
    for line in OWN_CGROUPS.read_text("utf-8").splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(name.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No limit is no file, or "max".
                yield int((CGROUPS / controllers / folder / file).read_bytes())


def _slurm_limits() -> Iterator[int]:
    """Slurm may enforce its limit by polling, without a cgroup. 0 stands for the whole node."""
    node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return (mebibytes * 2**20 for mebibytes in (node, per_cpu * cpus) if mebibytes)


def _left_by_ulimit(process: psutil.Process) -> Iterator[int]:
    if psutil.LINUX:
        used = process.memory_info()
        for kind, size in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - size


def host_bytes() -> int:
    """What a process may yet allocate, on the host that has least. A host's processes share it."""
    process = psutil.Process()
    whole = min([psutil.virtual_memory().total, *_cgroup_limits(), *_slurm_limits()])
    share = whole // processes_on_host() - process.memory_info().rss
    return max(int(-largest(-min([share, *_left_by_ulimit(process)]))[0]), 1)


def device_bytes() -> int:
    """The memory of the smallest device. A process's CPU devices share that of its host."""
    host = host_bytes() // jax.local_device_count()
    own = min((d.memory_stats() or {}).get("bytes_limit", host) for d in jax.local_devices())
    return max(int(-largest(-own)[0]), 1)


def accelerator_bytes() -> float:
    """The memory of this process's first device, or infinity if that is the host's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", float("inf"))
