"""Runs at one moment, in host memory, independent of the devices that they were on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from bcl_jax.errors import UserError
from bcl_jax.game.cost import PyTree
from bcl_jax.learning.learner import State


class Scores(NamedTuple):
    """Accuracies so far, and NaN for the rest. Each array leads with the run axis."""

    initial: np.ndarray
    test: np.ndarray
    validation: np.ndarray
    healthy: np.ndarray
    """False once a run has diverged."""


class Snapshot(NamedTuple):
    """All that is needed to go on, as keys and batch orders follow from the seed and the step."""

    task: int
    step: int
    """The next batch of `task`."""
    leaves: dict[str, np.ndarray]
    """The learner's state, as `named_leaves` gives it."""
    scores: Scores
    timing: dict[str, float]

    def select(self, rows: Sequence[int]) -> "Snapshot":
        """Some of the runs, with their share of the time."""
        leaves, scores = jax.tree.map(lambda leaf: leaf[list(rows)], (self.leaves, self.scores))
        share = len(rows) / len(self.scores.healthy)
        timing = {name: share * seconds for name, seconds in self.timing.items()}
        return self._replace(leaves=leaves, scores=scores, timing=timing)


def _is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def named_leaves(state: State) -> dict[str, jax.Array]:
    """Plain arrays by their path in `state`. A random key becomes its numbers."""
    return {
        jax.tree_util.keystr(path): jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def from_leaves(leaves: Mapping[str, PyTree], like: State) -> State:
    """The inverse of `named_leaves`. `like` may hold another number of runs."""
    expected = named_leaves(like)
    for name in sorted({*leaves, *expected}):
        saved, wanted = (
            f"{side[name].dtype}{list(side[name].shape[1:])}" if name in side else "absent"
            for side in (leaves, expected)
        )
        if saved != wanted:
            raise UserError(
                f"The saved state does not fit the method: state{name} is {saved} there and "
                f"{wanted} here. Use the code that saved it, or another --workdir."
            )

    def restore(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        data = leaves[jax.tree_util.keystr(path)]
        return (
            jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
            if _is_key(leaf)
            else data
        )

    return jax.tree.map_with_path(restore, like)
