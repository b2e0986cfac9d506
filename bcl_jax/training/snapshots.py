"""Runs at one moment, in host memory, independent of the devices that they were on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import PyTree, by_path, leaf_difference
from bcl_jax.data.streams import Stream
from bcl_jax.learning.learner import State
from bcl_jax.training.curves import Curves


class Scores(NamedTuple):
    """Scores so far, and NaN for the rest. Each array leads with the run axis."""

    initial: np.ndarray
    test: np.ndarray
    validation: np.ndarray
    healthy: np.ndarray
    """False once a run has diverged."""

    @classmethod
    def blank(cls, runs: int, stream: Stream) -> "Scores":
        row = np.full((runs, len(stream.heads)), np.nan)
        test = np.repeat(row[:, None], len(stream), axis=1)
        return cls(row, test, row.copy(), np.ones(runs, bool))


class Snapshot(NamedTuple):
    """All that is needed to go on, as keys and batch orders follow from the seed and the step."""

    task: int
    step: int
    """The next batch of `task`."""
    leaves: dict[str, np.ndarray]
    """The learner's state, as `named_leaves` gives it."""
    scores: Scores
    timing: dict[str, float]
    curves: Curves = Curves()

    def select(self, rows: Sequence[int]) -> "Snapshot":
        """Some of the runs, with their share of the time."""
        per_run = self.leaves, self.scores, self.curves
        leaves, scores, curves = jax.tree.map(lambda leaf: leaf[list(rows)], per_run)
        share = len(rows) / len(self.scores.healthy)
        timing = {name: share * seconds for name, seconds in self.timing.items()}
        return self._replace(leaves=leaves, scores=scores, timing=timing, curves=curves)


def _is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def named_leaves(state: State) -> dict[str, jax.Array]:
    """Plain arrays by their path in `state`. A random key becomes its numbers."""
    return {
        name: jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for name, leaf in by_path(state).items()
    }


def from_leaves(leaves: Mapping[str, PyTree], like: State) -> State:
    """The inverse of `named_leaves`. `like` may hold another number of runs."""
    expected = jax.eval_shape(named_leaves, like)
    saved, wanted = (
        {name: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for name, leaf in side.items()}
        for side in (leaves, expected)
    )
    if fault := leaf_difference(saved, wanted, "there", "here"):
        raise UserError(
            f"The saved state does not fit the method: state{fault}. "
            "Use the model, method and optimiser that saved it."
        )

    def restore(path: jax.tree_util.KeyPath, leaf: PyTree) -> jax.Array:
        data = leaves[jax.tree_util.keystr(path)]
        return jax.random.wrap_key_data(data, dtype=leaf.dtype) if _is_key(leaf) else data

    return jax.tree.map_with_path(restore, like)
