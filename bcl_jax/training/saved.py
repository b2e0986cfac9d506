"""The file of a saved learner. docs/checkpoints.md describes the format."""

import json
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from bcl_jax.data.labels import Head
from bcl_jax.data.streams import Past
from bcl_jax.errors import UserError
from bcl_jax.files import pack, unpack, write_bytes
from bcl_jax.learning.scenario import Scenario

FORMAT = 1


class Saved(NamedTuple):
    """All of a `Trained` but its code."""

    scenario: Scenario
    example: jax.ShapeDtypeStruct
    mean: np.ndarray
    std: np.ndarray
    padding: int
    past: Past
    seed: int
    scores: np.ndarray
    leaves: dict[str, np.ndarray]


_ARRAYS = ("mean", "std", "scores", "leaves")


def write_saved(path: Path, saved: Saved) -> None:
    about = {
        "scenario": saved.scenario.kind,
        "heads": saved.scenario.heads,
        "shape": saved.example.shape,
        "dtype": saved.example.dtype.name,
        "padding": saved.padding,
        "learned": saved.past.heads,
        "sizes": saved.past.sizes,
        "seed": saved.seed,
    }
    arrays = {name: getattr(saved, name) for name in _ARRAYS}
    write_bytes(path, pack({"format": FORMAT, "about": json.dumps(about, default=int), **arrays}))


def _heads(rows: list[list]) -> tuple[Head, ...]:
    return tuple(Head(size, regression, tuple(labels)) for size, regression, labels in rows)


def read_saved(path: Path) -> Saved:
    try:
        fields = unpack(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise UserError(f"{path} is damaged, or was not written by Trained.save.") from None
    if fields["format"] > FORMAT:
        raise UserError(f"{path} has format {fields['format']}, which needs a newer bcl_jax.")
    about = json.loads(fields["about"])
    return Saved(
        scenario=Scenario(about["scenario"], _heads(about["heads"])),
        example=jax.ShapeDtypeStruct(tuple(about["shape"]), np.dtype(about["dtype"])),
        padding=about["padding"],
        past=Past(_heads(about["learned"]), tuple(about["sizes"])),
        seed=about["seed"],
        **{name: fields[name] for name in _ARRAYS},
    )
