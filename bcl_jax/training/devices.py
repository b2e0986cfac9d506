"""Spreads runs over the devices of all hosts: `shard_map` across devices, `vmap` within each.

The processes of a `jax.distributed` job must all make the same calls to this module.
"""

import collections
import functools
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bcl_jax.common.pytrees import PyTree
from bcl_jax.training.job import Job

T = TypeVar("T")
_PIECE = 2**26  # A broadcast passes through each device's memory.


def is_leader() -> bool:
    """Whether this is the one process that reads and writes the workdir."""
    return jax.process_index() == 0


def largest(*numbers: float) -> list[float]:
    """Each number's maximum over the processes."""
    return multihost_utils.process_allgather(np.array(numbers, np.float32)).max(axis=0).tolist()


def on_leader(function: Callable[[], T]) -> T:
    """Calls `function` in the leader alone. Every process gets its result, or its exception."""
    if jax.process_count() == 1:
        return function()
    try:
        message = pickle.dumps((function() if is_leader() else None, None))
    except Exception as error:
        message = pickle.dumps((None, error))
    size = int.from_bytes(_broadcast(len(message).to_bytes(8)))
    message = message.ljust(size)[:size]
    pieces = (_broadcast(message[start : start + _PIECE]) for start in range(0, size, _PIECE))
    result, failure = pickle.loads(b"".join(pieces))
    if failure is not None:
        raise failure
    return result


def all_agree(value: object) -> bool:
    """Whether every process has the leader's value."""
    return not largest(on_leader(lambda: value) != value)[0]


def _broadcast(data: bytes) -> bytes:
    received = multihost_utils.broadcast_one_to_all(np.frombuffer(data, np.uint8))
    return np.asarray(received, np.uint8).tobytes()


PER_RUN, SHARED = PartitionSpec("runs"), PartitionSpec()


def spread(runs: int) -> tuple[int, int]:
    """How many devices take part, and how many runs each holds."""
    each = -(-runs // jax.device_count())
    # A host without a share could not take part in the computation, so a pod is used whole.
    return (-(-runs // each) if jax.process_count() == 1 else jax.device_count()), each


def hoist_weights(
    function: Callable[..., Any], arguments: Sequence[PyTree]
) -> tuple[Callable[..., Any], dict[int, Any]]:
    """`function` with the weights that it closes over as its first argument, and those weights.

    `jit` would write frozen or initial weights into the program as constants, which takes time and
    a copy per program, and ties the compilation cache to their values.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    # Small NumPy tables, such as the normalisation, are better folded in.
    weights = {
        index: constant
        for index, constant in enumerate(closed.consts)
        if jnp.issubdtype(constant.dtype, jnp.floating)
        and (isinstance(constant, jax.Array) or constant.size > 1024)
    }

    def hoisted(weights: dict[int, jax.Array], *arguments: PyTree) -> Any:
        constants = [weights.get(index, constant) for index, constant in enumerate(closed.consts)]
        results = jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, constants))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return hoisted, weights


def compile_hoisted(
    function: Callable[..., Any],
    arguments: Sequence[PyTree],
    put: Callable[[Any], jax.Array] = jax.device_put,
    donate: bool = False,
) -> Callable[..., Any]:
    """Compiles `function` after `hoist_weights`. `put` places the weights on the devices."""
    hoisted, weights = hoist_weights(function, arguments)
    if not weights:  # JAX has kept the trace, so this saves a second pass over it.
        return jax.jit(function, donate_argnums=0 if donate else ()).lower(*arguments).compile()
    weights = {index: put(array) for index, array in weights.items()}
    jitted = jax.jit(hoisted, donate_argnums=1 if donate else ())
    return functools.partial(jitted.lower(weights, *arguments).compile(), weights)


class Devices:
    """Holds a number of runs of a job, and fills the last devices up with copies of the last."""

    def __init__(self, job: Job, runs: int) -> None:
        count, each = spread(runs)
        self._job, self._runs = job, runs
        self._mesh = Mesh(jax.devices()[:count], ("runs",))
        self._rows = np.minimum(np.arange(count * each), runs - 1)
        self.timing: dict[str, float] = collections.defaultdict(float)
        self.last_seconds = 0.0

    def _put(self, array: np.ndarray, spec: PartitionSpec) -> jax.Array:
        sharding = NamedSharding(self._mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def share(self, tree: PyTree) -> PyTree:
        """Gives each device the whole of each array."""
        return jax.tree.map(lambda leaf: self._put(np.asarray(leaf), SHARED), tree)

    def _share_once(self, array: Any) -> jax.Array:
        """One copy serves all of the job's programs. The entry keeps `array`, and so its id."""
        key = id(array), self._mesh
        if key not in self._job.compiled:
            self._job.compiled[key] = array, self.share(array)
        return self._job.compiled[key][1]

    def scatter(self, tree: PyTree) -> PyTree:
        """Gives each device its runs' rows of each array."""
        return jax.tree.map(lambda leaf: self._put(leaf[self._rows], PER_RUN), tree)

    def gather(self, tree: PyTree) -> PyTree:
        """The inverse of `scatter`: NumPy arrays on every host, which donation cannot touch."""

        def fetch(leaf: jax.Array) -> np.ndarray:
            return multihost_utils.process_allgather(leaf, tiled=True)[: self._runs].copy()

        return jax.tree.map(fetch, tree)

    def call(
        self,
        program: Callable[..., Any],
        per_run: tuple[Any, ...],
        shared: tuple[Any, ...] = (),
        *,
        donate: bool = False,
        account: str = "train_seconds",
    ) -> Any:
        """`program(job, *per_run, *shared)` for each run. It compiles once per shape."""
        start, arguments = time.perf_counter(), (*per_run, *shared)
        key = program, self._mesh, tuple(leaf.shape for leaf in jax.tree.leaves(arguments))
        if key not in self._job.compiled:
            axes = (0,) * len(per_run) + (None,) * len(shared)
            # Unlike automatic sharding, this never makes one device wait for another's loop.
            sharded = jax.shard_map(
                jax.vmap(functools.partial(program, self._job), axes),
                mesh=self._mesh,
                in_specs=tuple(SHARED if axis is None else PER_RUN for axis in axes),
                out_specs=PER_RUN,
                check_vma=False,
            )
            self._job.compiled[key] = compile_hoisted(sharded, arguments, self._share_once, donate)
        compiled = time.perf_counter()
        result = jax.block_until_ready(self._job.compiled[key](*arguments))
        self.timing["compile_seconds"] += compiled - start
        self.last_seconds = time.perf_counter() - compiled
        self.timing[account] += self.last_seconds
        return result
