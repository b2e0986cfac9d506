"""Some runs at one moment: all that is needed to go on with them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import PyTree, by_path, leaf_difference
from bcl_jax.data.streams import Stream
from bcl_jax.learning.learner import State
from bcl_jax.store.results import REVISION

Point = dict[str, np.ndarray]
"""Of the training curves: "task", "step", "total_step", "scores" by task, and diagnostics."""


class RunSpec(NamedTuple):
    """A run is a function of its seed and its real-valued settings."""

    seed: int
    settings: Mapping[str, float]

    def __hash__(self) -> int:
        return hash((self.seed, frozenset(self.settings.items())))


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
    timing: Mapping[str, float] = {}
    points: Sequence[Point] = ()
    images: Mapping[str, np.ndarray] = {}
    """A few of the latest point's inputs, "clean" and "perturbed" by player 1."""
    recorded: Mapping[str, np.ndarray] = {}
    """`[runs, tasks]` for each metric of the user's."""
    skipped: int = 0
    """The batches that early stopping has left out."""
    steering: Sequence[str] = ()
    """The names of the callbacks that have validated, stopped a task or recorded a metric."""
    revision: int = REVISION
    """That of the training so far."""
    held: Sequence[int] | None = None
    """The runs that `leaves` has a row for, in rising order, or None for all.

    A process holds the states of its own runs alone. The other fields cover all runs.
    """

    def select(self, rows: Sequence[int]) -> "Snapshot":
        """Some of the runs, with their share of the time."""
        places = {row: n for n, row in enumerate(self.held or range(len(self.scores.healthy)))}
        held = [n for n, row in enumerate(rows) if row in places]
        leaves = {name: leaf[[places[rows[n]] for n in held]] for name, leaf in self.leaves.items()}
        whole = {k: getattr(self, k) for k in ("scores", "points", "images", "recorded")}
        share = len(rows) / len(self.scores.healthy)
        timing = {name: share * seconds for name, seconds in self.timing.items()}
        chosen = jax.tree.map(lambda leaf: leaf[list(rows)], whole)
        return self._replace(leaves=leaves, held=held, timing=timing, **chosen)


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
            "Use the model, method, optimiser and `trainable` that saved it."
        )
    return with_leaves(leaves, like)


def with_leaves(leaves: Mapping[str, PyTree], like: State) -> State:
    """The arrays of `named_leaves` in the structure of `like`, whatever their shapes."""

    def restore(path: jax.tree_util.KeyPath, leaf: PyTree) -> jax.Array:
        data = leaves[jax.tree_util.keystr(path)]
        return jax.random.wrap_key_data(data, dtype=leaf.dtype) if _is_key(leaf) else data

    return jax.tree.map_with_path(restore, like)


def as_one_run(tree: PyTree) -> dict[str, np.ndarray]:
    """One run's arrays by path, with a run axis of length 1."""
    return {name: np.asarray(leaf)[None] for name, leaf in named_leaves(tree).items()}


def restored(init: Callable[[jax.Array], PyTree], leaves: Mapping[str, np.ndarray]) -> PyTree:
    """Arrays by path, with a leading run axis, in the structure that `init(key)` gives."""
    return from_leaves(leaves, jax.eval_shape(lambda: jax.vmap(init)(jax.random.key(0)[None])))


def of_run(tree: PyTree, run: int) -> PyTree:
    return jax.tree.map(lambda leaf: jax.device_put(leaf[run]), tree)
