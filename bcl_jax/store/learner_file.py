"""The file of a saved learner, which docs/checkpoints.md describes."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bcl_jax.common.errors import StorageError, UserError
from bcl_jax.common.files import pack, read_bytes, unpack, write_bytes
from bcl_jax.data.columns import Columns, ReadSettings, source_of
from bcl_jax.data.labels import Head
from bcl_jax.data.scaling import TargetScale
from bcl_jax.data.streams import PastTasks
from bcl_jax.learning.learner import Learner, State
from bcl_jax.learning.scenario import Scenario, Spare
from bcl_jax.sources.encoders import Encoder, as_encoder, encoder_of
from bcl_jax.store import migrate
from bcl_jax.store.snapshots import as_one_run

FORMAT = 5


class SavedLearner(NamedTuple):
    """A saved learner without its code. Arrays are by path, as `as_one_run` gives them."""

    scenario: Scenario
    example: jax.ShapeDtypeStruct
    normalization: tuple[np.ndarray, np.ndarray, bool]
    leaves: dict[str, np.ndarray]
    weights: dict[str, np.ndarray] | None
    """All of the network's, if some are frozen. The state lacks those."""
    scores: np.ndarray
    past: PastTasks
    seed: int
    padding: int
    recipe: dict[str, Any] | None
    """The fields of its `Recipe` as data, if it had one."""
    confidences: Sequence[Any]
    """The sums that set the temperature of its probabilities."""

    @property
    def memory_size(self) -> int | None:
        """The capacity of the state's replay buffer, if it has one."""
        labels = (leaf for name, leaf in self.leaves.items() if name.endswith(".examples.y"))
        return next((leaf.shape[1] for leaf in labels), None)


def _folded(leaf: np.ndarray) -> Any:
    """A symmetric matrix, such as a scatter, as its lower triangle. Other leaves stay."""
    if leaf.ndim != 3 or not np.array_equal(leaf, leaf.swapaxes(1, 2)):
        return leaf
    return {"size": leaf.shape[1], "lower": leaf[0][np.tri(leaf.shape[1], dtype=bool)]}


def _unfolded(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, dict):
        return leaf
    lower = np.tri(leaf["size"], dtype=bool)
    matrix = np.empty(lower.shape, leaf["lower"].dtype)
    matrix[lower] = matrix.T[lower] = leaf["lower"]
    return matrix[None]


def write_learner(
    path: Path,
    learner: Learner,
    state: State,
    scores: np.ndarray,
    past: PastTasks,
    seed: int,
    padding: int,
    recipe: Mapping[str, Any] | None,
    confidences: Sequence[Any],
) -> None:
    problem, encoder = learner.problem, encoder_of(past.columns)
    about = {
        "scenario": problem.scenario.kind,
        "heads": problem.scenario.heads,
        "shared_labels": problem.scenario.shared_labels,
        "spare": problem.scenario.spare,
        "shape": problem.example.shape,
        "dtype": problem.example.dtype.name,
        "padding": padding,
        "learned": past.heads,
        "sizes": past.sizes,
        "columns": [own[:2] for own in past.columns],
        "source": source_of(past.columns),
        "encoder": encoder and dataclasses.asdict(encoder),
        "seed": seed,
        "compress": problem.compress,
        "target_scales": past.target_scales,
        "recipe": recipe,
        "confidences": [np.asarray(sums).tolist() for sums in confidences],
    }
    fields = {
        "format": FORMAT,
        "about": json.dumps(about, default=int),
        "mean": np.asarray(problem.mean, float),
        "std": np.asarray(problem.std, float),
        "scores": scores,
        "leaves": {name: _folded(leaf) for name, leaf in as_one_run(state).items()},
    }
    if problem.frozen:  # The state lacks them.
        fields["weights"] = as_one_run(problem.complete(learner.weights(state)))
    write_bytes(path, pack(fields))


def _heads(rows: list[list]) -> tuple[Head, ...]:
    return tuple(Head(size, regression, tuple(labels)) for size, regression, labels in rows)


def _encoder(fields: Mapping[str, Any] | None, source: str | None) -> Encoder | None:
    if source is None:
        return Encoder(**fields) if fields else None
    if not fields:
        raise UserError("That learner has no encoder, so no other can take its place.")
    return as_encoder(dataclasses.replace(Encoder(**fields), source=source, revision=None))


def _past(about: Mapping[str, Any], encoder: Encoder | None) -> PastTasks:
    heads = _heads(about["learned"])
    source = ReadSettings(*about["source"])
    source = source._replace(inputs=tuple(source.inputs))
    columns = tuple(
        Columns(tuple(inputs), tuple(labels), encoder, source)
        for inputs, labels in about["columns"]
    )
    scales = tuple(TargetScale(*map(tuple, scale)) for scale in about["target_scales"])
    return PastTasks(heads, tuple(about["sizes"]), columns, scales)


def read_learner(path: Path, encoder: str | None = None) -> SavedLearner:
    """What `write_learner` wrote. `encoder` replaces the source of the learner's encoder."""
    try:
        fields = unpack(read_bytes(path))
    except StorageError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise UserError(f"{path} is damaged, or was not written by Trained.save.") from None
    if fields["format"] > FORMAT:
        raise UserError(f"{path} has format {fields['format']}, which needs a newer bcl_jax.")
    fields = migrate.learner(fields)
    about = json.loads(fields["about"])
    heads, shared = _heads(about["heads"]), about["shared_labels"]
    kind, spare = about["scenario"], Spare(*about["spare"])
    return SavedLearner(
        scenario=Scenario(kind, heads, shared_labels=shared, spare=spare),
        example=jax.ShapeDtypeStruct(tuple(about["shape"]), np.dtype(about["dtype"])),
        normalization=(fields["mean"], fields["std"], about["compress"]),
        leaves={name: _unfolded(leaf) for name, leaf in fields["leaves"].items()},
        weights=fields.get("weights"),
        scores=fields["scores"],
        past=_past(about, _encoder(about["encoder"], encoder)),
        seed=about["seed"],
        padding=about["padding"],
        recipe=about["recipe"],
        confidences=about["confidences"],
    )
