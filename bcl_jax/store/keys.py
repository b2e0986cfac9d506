"""Each key of a config, declared once with its default, type and role.

The role says whether two runs are the same, whether a key may be swept, and where a report tells
its values apart. The keys of a method or a model are the arguments of its function.
"""

import enum
import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bcl_jax.data.hold_out import TEST_FRACTION
from bcl_jax.learning.optimizers import WARMUP

METHOD, MODEL, PLAYER = "method.name", "model.name", "method.player"
RADII = "method.relative_radius", "method.radius"
SCORE_AHEAD = 10


class Role(enum.Enum):
    """What a key does to a run.

    Attributes:
        level: whether another value makes another "table", "column" or "row" of a report. None
            means that the key changes no score.
        sweep: "tuned" if validation data chooses among swept values, "compared" if each value has
            its own winner, and None if the key cannot be swept.
    """

    FREE = None, None
    DATA = "table", None
    TASKS = "table", "compared"
    NETWORK = "table", "tuned"
    PROTOCOL = "column", "compared"
    BUDGET = "column", "tuned"
    ALGORITHM = "row", "compared"
    HYPERPARAMETER = "row", "tuned"
    PROVENANCE = "row", None

    def __init__(self, level: str | None, sweep: str | None) -> None:
        self.level, self.sweep = level, sweep


class Key(NamedTuple):
    """A key's default and role. Its type is the default's, unless `annotation` gives one."""

    default: Any
    role: Role
    annotation: Any = None


KEYS = {
    "name": Key("experiment", Role.PROVENANCE),
    "quick": Key(False, Role.DATA),
    "origin": Key(None, Role.FREE, str | None),
    "seeds": Key(1, Role.FREE),
    "first_seed": Key(0, Role.FREE),
    "runs_at_once": Key(None, Role.FREE, int | None),
    "same_code": Key(False, Role.FREE),
    "matmul_precision": Key("default", Role.DATA),
    "compute_dtype": Key("float32", Role.NETWORK),
    "scenario": Key("class", Role.PROTOCOL),
    "scoring": Key("seen", Role.PROTOCOL),
    "score_ahead": Key(SCORE_AHEAD, Role.FREE),
    "softmax": Key("seen", Role.HYPERPARAMETER),
    "data.source": Key("mnist", Role.DATA),
    "data.dir": Key(None, Role.FREE, str | None),
    "data.label": Key(None, Role.DATA, str | None),
    "data.inputs": Key(None, Role.DATA, str | None),
    "data.regression": Key(None, Role.DATA, bool | None),
    "data.encoder": Key(None, Role.DATA, str | None),
    "data.max_length": Key(None, Role.DATA, int | None),
    "data.prefix": Key(None, Role.DATA, str | None),
    "data.image_size": Key(None, Role.DATA, int | None),
    "data.test_fraction": Key(TEST_FRACTION, Role.DATA),
    "data.hold_out": Key(None, Role.DATA, str | None),
    "data.padding": Key(0, Role.NETWORK),
    "data.normalize": Key(True, Role.NETWORK),
    "data.normalize_by": Key("first_task", Role.DATA),
    "data.per_channel": Key(None, Role.NETWORK, bool | None),
    "data.robust": Key(True, Role.NETWORK),
    "data.scale_targets": Key(True, Role.NETWORK),
    "data.augment": Key("none", Role.NETWORK),
    "data.bounds": Key("none", Role.NETWORK),
    "stream.kind": Key("split", Role.TASKS),
    "stream.tasks": Key(5, Role.TASKS),
    "stream.randomize": Key(False, Role.TASKS),
    "stream.order": Key(None, Role.TASKS, str | None),
    "stream.order_seed": Key(None, Role.TASKS, int | None),
    "stream.first_classes": Key(None, Role.TASKS, int | None),
    "stream.classes_per_task": Key(None, Role.TASKS, int | None),
    "stream.blur": Key(0.0, Role.TASKS),
    "stream.degrees": Key(180.0, Role.TASKS),
    "stream.time": Key(None, Role.DATA, str | None),
    "stream.every": Key(None, Role.DATA, str | None),
    "stream.history": Key(1, Role.DATA),
    "stream.horizon": Key(0, Role.DATA),
    MODEL: Key("mlp", Role.NETWORK),
    "model.weights": Key(None, Role.NETWORK, str | None),
    "train.epochs": Key(None, Role.BUDGET, int | None),
    "train.batch_size": Key(64, Role.BUDGET),
    "train.steps": Key(None, Role.BUDGET, int | None),
    "train.shuffle": Key(True, Role.BUDGET),
    "optimizer.name": Key("adam", Role.HYPERPARAMETER),
    "optimizer.learning_rate": Key(0.001, Role.HYPERPARAMETER),
    "optimizer.schedule": Key("linear", Role.HYPERPARAMETER),
    "optimizer.warmup": Key(WARMUP, Role.HYPERPARAMETER),
    "optimizer.weight_decay": Key(0.0, Role.HYPERPARAMETER),
    "optimizer.head_start": Key("own_task", Role.HYPERPARAMETER),
    "optimizer.trainable": Key(None, Role.HYPERPARAMETER, str | None),
    METHOD: Key("bcl", Role.ALGORITHM),
    "validation.fraction": Key(0.0, Role.DATA),
    "validation.first_tasks": Key(None, Role.PROVENANCE, int | None),
    "checkpoint.seconds": Key(300.0, Role.FREE),
    "checkpoint.keep_final": Key(True, Role.FREE),
    "curves.every": Key(100, Role.FREE),
    "curves.examples": Key(1000, Role.FREE),
    "curves.tensorboard": Key(False, Role.FREE),
    "figures": Key(True, Role.FREE),
}
_SECTIONS = {
    "data": Role.DATA,
    "model": Role.NETWORK,
    "method": Role.HYPERPARAMETER,
    "optimizer": Role.HYPERPARAMETER,
}
_FILE = re.compile(r".+\.(npz|csv|tsv|xlsx|parquet|py:\w+)")


def role(key: str) -> Role:
    """The role of a dotted key. One that nobody declared separates runs, and cannot be swept."""
    if key in KEYS:
        return KEYS[key].role
    if key == PLAYER:
        return Role.ALGORITHM
    return _SECTIONS.get(key.partition(".")[0], Role.PROVENANCE)


def with_one_radius(changes: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    """Changes to a config with these keys, in which a radius unsets the other kind.

    If they give both, the relative one counts, as in `with_fields`.
    """
    for given, other in RADII, RADII[::-1]:
        if changes.get(given) is not None and other in keys:
            return {**changes, other: None}
    return dict(changes)


def identity(values: Mapping[str, Any], code: Mapping[str, str] = {}) -> dict[str, Any]:
    """The settings, by dotted key, in which two runs must agree to be the same.

    Files go by their name, since they may move. `code` has hashes of the user's files by name,
    and each file that a setting names adds its hash as "code.NAME". The data has its own hash.
    """
    competing = values["scenario"] == "class" or "scenario" in values.get("sweep", ())
    settings = {
        key: Path(value).name if _is_path(key, value) else value
        for key, value in values.items()
        if role(key) is not Role.FREE and (competing or key not in ("scoring", "softmax"))
    }
    files = {str(v).partition(":")[0] for key, v in settings.items() if key != "data.source"}
    return settings | {f"code.{name}": sha256 for name, sha256 in code.items() if name in files}


def _is_path(key: str, value: object) -> bool:
    if not isinstance(value, str):
        return False
    return key in ("data.source", "data.encoder") or _FILE.fullmatch(value) is not None
