"""Spreads runs over the devices of all hosts, and queues their programs there.

It is `shard_map` across devices and `vmap` within each. With fewer runs than devices, each run
gets several, among which the compiler shards its batches. The processes of a `jax.distributed` job
must all make the same calls to this module.
"""

import collections
import concurrent.futures
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bcl_jax.common.pytrees import PyTree
from bcl_jax.learning.problem import EXAMPLES_AXIS
from bcl_jax.training.compiling import Traced, shapes, start_compiling, trace
from bcl_jax.training.job import Job

PER_RUN, SHARED = PartitionSpec("runs"), PartitionSpec()


class DeviceLayout(NamedTuple):
    """`groups` of `width` devices, and the runs that `each` group holds."""

    groups: int
    width: int
    each: int


def spread(runs: int, devices: int | None = None) -> DeviceLayout:
    """The layout of some runs on all devices.

    >>> spread(runs=6, devices=4), spread(runs=3, devices=8)
    (DeviceLayout(groups=3, width=1, each=2), DeviceLayout(groups=3, width=2, each=1))
    """
    devices = devices or jax.device_count()
    width = max(n for n in range(1, max(devices // runs, 1) + 1) if devices % n == 0)
    each = -(-runs // devices)
    # A host without a share could not take part in the computation, so a pod is used whole.
    return DeviceLayout(
        -(-runs // each) if jax.process_count() == 1 else devices // width, width, each
    )


def _for_each_run(
    function: Callable[..., Any], axes: Sequence[int | None], arguments: Sequence[PyTree]
) -> PyTree:
    """`vmap`, except of a single run, for which it would only trace every loop several times."""
    if len(jax.tree.leaves(arguments[0])[0]) > 1:
        return jax.vmap(function, axes)(*arguments)
    own = [
        argument if axis is None else jax.tree.map(lambda leaf: leaf[0], argument)
        for argument, axis in zip(arguments, axes, strict=True)
    ]
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), function(*own))


class Call(NamedTuple):
    """`program(job, *per_run, *shared)` for each run. The arguments may be shapes alone."""

    program: Callable[..., Any]
    per_run: tuple[Any, ...]
    shared: tuple[Any, ...] = ()
    donate: bool = False
    """Whether the first argument is overwritten."""


class Program(NamedTuple):
    """A traced program, and its executable once that has compiled."""

    traced: Traced
    compiled: concurrent.futures.Future[jax.stages.Compiled]

    @property
    def results(self) -> PyTree:
        """The shapes of the results."""
        return self.traced.program.out_info[0]


class Devices:
    """Holds a number of runs of a job, and fills the last devices up with copies of the last.

    Attributes:
        timing: the seconds of compiling, and of the programs that `wait` has seen end.
    """

    def __init__(self, job: Job, runs: int, devices: Sequence[Any] | None = None) -> None:
        # In this order each process holds consecutive runs.
        devices = sorted(devices or jax.devices(), key=lambda device: device.process_index)
        self.job, self.runs, self.layout = job, runs, spread(runs, len(devices))
        groups, width, each = self.layout
        grid = np.array(devices[: groups * width]).reshape(groups, width)
        self._mesh = Mesh(grid, ("runs", EXAMPLES_AXIS))
        self._platform = devices[0].platform
        self.rows = np.minimum(np.arange(groups * each), runs - 1)
        self.timing: dict[str, float] = collections.defaultdict(float)
        self._watcher = concurrent.futures.ThreadPoolExecutor(1, "bcl_jax_watcher")
        self._queue = collections.deque[tuple[str, concurrent.futures.Future[float]]]()
        self._free_since = 0.0

    def _sharding(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(self._mesh, spec)

    def _local_rows(self, devices: np.ndarray) -> range:
        """The rows of the device groups that have one of `devices[group]` in this process."""
        here = jax.process_index()
        groups = [n for n, own in enumerate(devices) if any(d.process_index == here for d in own)]
        each = self.layout.each
        return range(groups[0] * each, (groups[-1] + 1) * each) if groups else range(0)

    @property
    def held(self) -> list[int]:
        """The runs of which this process has a copy."""
        return sorted(set(self.rows[self._local_rows(self._mesh.devices)].tolist()))

    @property
    def owned(self) -> range:
        """The runs that this process saves. Each run has one owner."""
        rows = self._local_rows(self._mesh.devices[:, :1])
        return range(rows.start, min(rows.stop, self.runs))

    def share(self, tree: PyTree) -> PyTree:
        """Gives each device the whole of each array."""

        def put(array: np.ndarray) -> jax.Array:
            sharding = self._sharding(SHARED)
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return jax.tree.map(lambda leaf: put(np.asarray(leaf)), tree)

    def _share_once(self, array: Any) -> jax.Array:
        """One copy serves all of the job's programs. The entry keeps `array`, and so its id."""
        key = id(array), self._mesh
        if key not in self.job.compiled:
            self.job.compiled[key] = array, self.share(array)
        return self.job.compiled[key][1]

    def scatter(self, tree: PyTree, runs: Sequence[int] | None = None) -> PyTree:
        """Gives each device its runs' rows. Arrays have a row for each of `runs`, or for all."""
        rows = self.rows if runs is None else np.searchsorted(runs, self.rows)

        def take(leaf: np.ndarray, index: Any) -> np.ndarray:
            return leaf[rows[index[0]]]

        def put(leaf: np.ndarray) -> jax.Array:
            shape, sharding = (len(rows), *leaf.shape[1:]), self._sharding(PER_RUN)
            return jax.make_array_from_callback(shape, sharding, functools.partial(take, leaf))

        return jax.tree.map(put, tree)

    def gather(self, tree: PyTree) -> PyTree:
        """The inverse of `scatter`: NumPy arrays on every host, which donation cannot touch."""
        if jax.process_count() == 1:
            tree = jax.device_get(tree)
        else:
            tree = multihost_utils.process_allgather(tree, tiled=True)
        return jax.tree.map(lambda leaf: leaf[: self.runs].copy(), tree)

    def copy(self, tree: PyTree) -> PyTree:
        """The runs' arrays in new memory on the same devices, which donation cannot touch."""
        return jax.device_put(tree, self._sharding(PER_RUN), may_alias=False)

    def owned_rows(self, tree: PyTree) -> PyTree:
        """The `owned` runs' rows, in NumPy. No other process takes part, so any thread may ask."""
        firsts = [d for d in self._mesh.devices[:, 0] if d.process_index == jax.process_index()]

        def shards(leaf: jax.Array) -> list[jax.Array]:
            by_device = {shard.device: shard.data for shard in leaf.addressable_shards}
            return [by_device[device] for device in firsts]

        fetched = jax.device_get(jax.tree.map(shards, tree))
        return jax.tree.map(lambda _, own: np.concatenate(own)[: len(self.owned)], tree, fetched)

    def trace(self, call: Call) -> Traced:
        """The program for all runs. It also gives a token, which is ready when it has ended."""
        program, per_run, shared, donate = call

        def for_runs(*arguments: PyTree) -> tuple[PyTree, jax.Array]:
            axes = (0,) * len(per_run) + (None,) * len(shared)
            function = functools.partial(program, self.job)
            return _for_each_run(function, axes, arguments), jnp.zeros(1)

        # Unlike automatic sharding, this never makes one run wait for another's loop.
        sharded = jax.shard_map(
            for_runs,
            mesh=self._mesh,
            in_specs=(PER_RUN,) * len(per_run) + (SHARED,) * len(shared),
            out_specs=PER_RUN,
            axis_names={"runs"} if self.layout.width > 1 else {"runs", EXAMPLES_AXIS},
            check_vma=False,
        )
        by_run, whole = self._sharding(PER_RUN), self._sharding(SHARED)
        return trace(
            sharded,
            (*shapes(per_run, by_run), *shapes(shared, whole)),
            self._platform,
            donate=donate,
            weights_sharding=whole,
            out_sharding=by_run,
        )

    def prepare(self, call: Call) -> Program:
        """Starts to compile the call's program, once per shape."""
        sizes = tuple(leaf.shape for leaf in jax.tree.leaves((call.per_run, call.shared)))
        if (key := (call.program, self._mesh, sizes)) not in self.job.compiled:
            start, traced = time.perf_counter(), self.trace(call)
            self.job.compiled[key] = Program(traced, start_compiling(traced, self._platform))
            self.job.compile_seconds.append(time.perf_counter() - start)
        return self.job.compiled[key]

    def executable(self, program: Program) -> jax.stages.Compiled:
        """Waits until the program has compiled."""
        start, compiled = time.perf_counter(), program.compiled.result()
        self.job.compile_seconds.append(time.perf_counter() - start)
        return compiled

    def queue(self, call: Call, account: str = "train_seconds") -> Any:
        """Queues the call behind the earlier ones, and gives its results before they are ready."""
        program = self.prepare(call)
        compiled = self.executable(program)
        weights = {n: self._share_once(array) for n, array in program.traced.weights.items()}
        start = time.perf_counter()
        results, token = compiled(weights, *call.per_run, *call.shared)
        self._queue.append((account, self._watcher.submit(self._seconds, token, start)))
        return results

    def _seconds(self, token: jax.Array, queued: float) -> float:
        """What a call took on the devices. A thread notes its end, as the host may be busy."""
        token.block_until_ready()
        start, self._free_since = max(queued, self._free_since), time.perf_counter()
        return self._free_since - start

    @property
    def queued(self) -> int:
        """The number of calls that `wait` has not yet seen end."""
        return len(self._queue)

    def wait(self, calls: int | None = None) -> float:
        """Waits for the oldest calls, or for all, and gives the seconds that they took."""
        self.timing["compile_seconds"] += sum(self.job.compile_seconds)
        self.job.compile_seconds.clear()
        total = 0.0
        for _ in range(self.queued if calls is None else calls):
            account, seconds = self._queue.popleft()
            self.timing[account] += seconds.result()
            total += seconds.result()
        return total
