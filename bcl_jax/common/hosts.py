"""Agreement among the processes of a `jax.distributed` job, which all make the same calls here."""

import pickle
import socket
import zlib
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")
_PIECE = 2**26  # A broadcast passes through each device's memory.


def is_leader() -> bool:
    """Whether this is the one process that speaks, and that writes the results."""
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


def processes_on_host() -> int:
    """How many of the job's processes share this machine's memory."""
    name = np.uint32(zlib.crc32(socket.gethostname().encode()))
    return int(np.sum(multihost_utils.process_allgather(name) == name))
