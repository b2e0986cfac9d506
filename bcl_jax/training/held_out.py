"""Test or validation examples in batches of one shape, for the devices whole or in parts."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bcl_jax.common.pytrees import tree_bytes
from bcl_jax.data.arrays import padded_rows
from bcl_jax.data.streams import Stream, is_padded, joined_tasks, padded_size, resident_bytes
from bcl_jax.data.tasks import Task

EVALUATION_BATCH = 500
_PADDED_BATCH = 128
SMALL_TESTS = 2**25
"""Test inputs of up to this many bytes stay on the device, however small the tasks are."""


def _resident_limit(stream: Stream) -> int:
    """The bytes of test inputs that are on a device at once."""
    return max(resident_bytes(stream), SMALL_TESTS)


class HeldOut(NamedTuple):
    """The held-out examples of all tasks, in batches of one task each."""

    examples: Task
    batches: Any
    """`[batches, size]`: places in `examples`. Those past its end pad a task's last batch."""

    @classmethod
    def of(cls, stream: Stream, name: str) -> "HeldOut":
        """The "test" or "validation" examples, on the host."""
        examples = joined_tasks(stream, name)
        origins = examples.origins[: examples.size]
        _, starts, counts = np.unique(origins, return_index=True, return_counts=True)
        size = _PADDED_BATCH if is_padded(stream) else min(EVALUATION_BATCH, counts.max())
        places = []
        for start, count in zip(starts, counts, strict=True):
            ranks = np.arange(-(-count // size) * size)
            places.append(start + ranks % count + (ranks >= count) * examples.size)
        batches = np.concatenate(places).astype(np.int32).reshape(-1, size)
        empty = padded_size(stream, f"{name} batches", len(batches)) - len(batches)
        last = 2 * examples.size - 1  # The last task's last example, at weight 0.
        return cls(examples, np.pad(batches, ((0, empty), (0, 0)), constant_values=last))

    def fits(self, stream: Stream) -> bool:
        """Whether all examples may stay on the device, beside the training inputs."""
        return self.examples.inputs.nbytes <= _resident_limit(stream)

    def parts(self, stream: Stream) -> Iterator["HeldOut"]:
        """The whole if it fits, or else parts of one shape. The last part repeats a batch."""
        if self.fits(stream):
            yield self
            return
        whole, size = self.examples, self.batches.shape[1]
        count = max(_resident_limit(stream) // (size * tree_bytes(stream.example)), 1)
        places = np.arange(count * size, dtype=np.int32)
        for start in range(0, len(self.batches), count):
            own = padded_rows(self.batches[start : start + count], count).ravel()
            rows, labels, origins = (
                column[own % whole.size] for column in (whole.rows, whole.labels, whole.origins)
            )
            fields: Any = {"rows": places, "labels": labels, "origins": origins}
            fields |= {"inputs": whole.inputs[rows], "size": np.int32(len(places))}
            batches = np.where(own < whole.size, places, places + len(places))
            yield HeldOut(dataclasses.replace(whole, **fields), batches.reshape(count, size))

    def means(self, sums: np.ndarray, finite: np.ndarray) -> np.ndarray:
        """`[runs, tasks]` from a `TestResult`'s fields, with NaN where a logit was not finite."""
        origins = np.asarray(self.examples.origins)[: self.examples.size]
        _, firsts = np.unique(origins[self.batches[:, 0] % len(origins)], return_index=True)
        totals = np.add.reduceat(np.where(finite, sums.astype(float), np.nan), firsts, axis=1)
        return totals / np.bincount(origins - origins[0])

    def by_example(self, values: np.ndarray) -> np.ndarray:
        """`[runs, examples]` from `[runs, batches, size]`."""
        return values[:, self.batches < self.examples.size]
