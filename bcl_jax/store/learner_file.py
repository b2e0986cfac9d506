"""The file of a saved learner, which docs/checkpoints.md describes."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import pack, unpack, write_bytes
from bcl_jax.data.columns import Columns, Source, source_of
from bcl_jax.data.encoders import Encoder, as_encoder, encoder_of
from bcl_jax.data.labels import Head
from bcl_jax.data.scaling import TargetScale
from bcl_jax.data.streams import Past
from bcl_jax.learning.learner import Learner, State
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.scenario import Scenario, Spare, spare_of, with_spare
from bcl_jax.store import migrate
from bcl_jax.store.snapshots import as_one_run, of_run, restored

FORMAT = 3


class Saved(NamedTuple):
    learner: Learner
    state: State
    scores: np.ndarray
    past: Past
    seed: int
    padding: int


def write_learner(path: Path, saved: Saved) -> None:
    problem, encoder = saved.learner.problem, encoder_of(saved.past.columns)
    about = {
        "scenario": problem.scenario.kind,
        "heads": problem.scenario.heads,
        "shared_labels": problem.scenario.shared_labels,
        "spare": spare_of(problem.scenario),
        "shape": problem.example.shape,
        "dtype": problem.example.dtype.name,
        "padding": saved.padding,
        "learned": saved.past.heads,
        "sizes": saved.past.sizes,
        "columns": [own[:2] for own in saved.past.columns],
        "source": source_of(saved.past.columns),
        "encoder": encoder and dataclasses.asdict(encoder),
        "seed": saved.seed,
        "compress": problem.compress,
        "target_scales": saved.past.target_scales,
    }
    fields = {
        "format": FORMAT,
        "about": json.dumps(about, default=int),
        "mean": np.asarray(problem.mean, float),
        "std": np.asarray(problem.std, float),
        "scores": saved.scores,
        "leaves": as_one_run(saved.state),
    }
    if problem.frozen:  # The state lacks them.
        fields["weights"] = as_one_run(problem.complete(saved.learner.weights(saved.state)))
    write_bytes(path, pack(fields))


def _heads(rows: list[list]) -> tuple[Head, ...]:
    return tuple(Head(size, regression, tuple(labels)) for size, regression, labels in rows)


def _encoder(fields: Mapping[str, Any] | None, source: str | None) -> Encoder | None:
    if source is None:
        return Encoder(**fields) if fields else None
    if not fields:
        raise UserError("That learner has no encoder, so no other can take its place.")
    return as_encoder(Encoder(**{**fields, "source": source}))


def _past(about: Mapping[str, Any], encoder: Encoder | None) -> Past:
    heads = _heads(about["learned"])
    source = Source(*about["source"])
    source = source._replace(inputs=tuple(source.inputs))
    columns = tuple(
        Columns(tuple(inputs), tuple(labels), encoder, source)
        for inputs, labels in about["columns"]
    )
    scales = tuple(TargetScale(*map(tuple, scale)) for scale in about["target_scales"])
    return Past(heads, tuple(about["sizes"]), columns, scales)


def _capacity(leaves: Mapping[str, np.ndarray]) -> int | None:
    """That of the replay buffer among a state's arrays, if it has one."""
    labels = (leaf for name, leaf in leaves.items() if name.endswith(".examples.y"))
    return next((leaf.shape[1] for leaf in labels), None)


def read_learner(
    path: Path,
    softmax: str,
    make_problem: Callable[..., Problem],
    make_learner: Callable[[Problem, int | None], Learner],
    encoder: str | None = None,
) -> Saved:
    """The inverse of `write_learner`, given the code that the file lacks.

    `make_learner` gets the problem, and the capacity of the file's replay buffer.
    """
    try:
        fields = unpack(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise UserError(f"{path} is damaged, or was not written by Trained.save.") from None
    if fields["format"] > FORMAT:
        raise UserError(f"{path} has format {fields['format']}, which needs a newer bcl_jax.")
    fields = migrate.learner(fields)
    about = json.loads(fields["about"])
    heads, shared = _heads(about["heads"]), about["shared_labels"]
    scenario = Scenario(about["scenario"], heads, shared_labels=shared, softmax=softmax)
    scenario = with_spare(scenario, Spare(*about["spare"]))
    example = jax.ShapeDtypeStruct(tuple(about["shape"]), np.dtype(about["dtype"]))
    problem = make_problem(scenario, example, fields["mean"], fields["std"], about["compress"])
    if "weights" in fields:
        whole = restored(dataclasses.replace(problem, trainable=None).init, fields["weights"])
        problem = dataclasses.replace(problem, initial=of_run(whole, 0))
    learner = make_learner(problem, _capacity(fields["leaves"]))
    state = of_run(restored(learner.init, fields["leaves"]), 0)
    past = _past(about, _encoder(about["encoder"], encoder))
    return Saved(learner, state, fields["scores"], past, about["seed"], about["padding"])
