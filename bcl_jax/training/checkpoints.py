"""Snapshots of runs, in host memory and on disk. docs/checkpoints.md describes the format."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import re
import shutil
import tempfile
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bcl_jax.common.errors import StorageError, UserError
from bcl_jax.common.files import pack, unpack, write_json
from bcl_jax.common.pytrees import PyTree, by_path, leaf_difference
from bcl_jax.data.streams import Stream
from bcl_jax.learning.learner import State
from bcl_jax.training.job import RunSpec

Point = dict[str, np.ndarray]
"""Of the training curves: "task", "step", "total_step", "scores" by task, and diagnostics."""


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

    def select(self, rows: Sequence[int]) -> "Snapshot":
        """Some of the runs, with their share of the time."""
        per_run = {
            k: getattr(self, k) for k in ("leaves", "scores", "points", "images", "recorded")
        }
        share = len(rows) / len(self.scores.healthy)
        timing = {name: share * seconds for name, seconds in self.timing.items()}
        return self._replace(timing=timing, **jax.tree.map(lambda leaf: leaf[list(rows)], per_run))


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

    def restore(path: jax.tree_util.KeyPath, leaf: PyTree) -> jax.Array:
        data = leaves[jax.tree_util.keystr(path)]
        return jax.random.wrap_key_data(data, dtype=leaf.dtype) if _is_key(leaf) else data

    return jax.tree.map_with_path(restore, like)


FORMAT = 2
"""Format 1 had each checkpoint's files directly in its folder, and not in `ITEM` below it."""
INDEX, ITEM = "runs.json", "default"

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _StepNames:
    """Orbax's `NameFormat`. It orders checkpoints by one number, here their place in `paths`."""

    paths: Sequence[Path]

    def build_name(self, step: int) -> str:
        return self.paths[step].name

    def find_step(self, folder: Any, step: int) -> Any:
        return _orbax().step.Metadata(step, folder / self.build_name(step))

    def find_all(self, folder: Any) -> Iterator[Any]:
        return (self.find_step(folder, i) for i, path in enumerate(self.paths) if path.exists())


@dataclasses.dataclass(frozen=True)
class Series:
    """The checkpoints of runs that train side by side."""

    folder: Path
    specs: Sequence[RunSpec]

    @classmethod
    def of(cls, root: Path, specs: Sequence[RunSpec]) -> "Series":
        digest = hashlib.sha256(json.dumps(specs).encode()).hexdigest()
        return cls(root / digest[:12], specs)

    def positions(self) -> list[tuple[int, int]]:
        """The task and step of each whole checkpoint, the latest last."""
        names = (path.name.split("-") for path in self.folder.glob("task-*-step-*[0-9]"))
        return sorted((int(words[1]), int(words[3])) for words in names if len(words) == 4)

    def _path(self, position: tuple[int, int]) -> Path:
        return self.folder / "task-{}-step-{}".format(*position)

    def save(self, snapshot: Snapshot, keep: int = 2) -> None:
        """Adds a checkpoint. Only then does orbax drop all but the latest `keep`."""
        write_json(self.folder / INDEX, {"format": FORMAT, "runs": self.specs})
        ocp, position = _orbax(), (snapshot.task, snapshot.step)
        paths = list(map(self._path, sorted({*self.positions(), position})))
        path = self._path(position)
        options = ocp.CheckpointManagerOptions(
            step_name_format=_StepNames(paths),
            preservation_policy=ocp.checkpoint_managers.LatestN(keep),
            cleanup_tmp_directories=True,
            create=False,
            enable_async_checkpointing=False,
            multiprocessing_options=_alone(),
        )
        try:
            with (
                _without_tracebacks(),
                _plain_name(self.folder) as folder,
                ocp.CheckpointManager(folder, options=options, item_handlers=_handler()) as manager,
            ):
                if not path.exists():
                    manager.save(
                        paths.index(path), args=ocp.args.PyTreeSave(_pack(snapshot)), force=True
                    )
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise StorageError.writing(path, error) from error

    def remove(self) -> None:
        removed = self.folder.with_suffix(".removed")  # So that no half of a series is ever found.
        shutil.rmtree(removed, ignore_errors=True)
        shutil.rmtree(self.folder.rename(removed))

    def load(self) -> Snapshot:
        """The latest snapshot that is intact. Damaged later ones are set aside, with a warning."""
        damaged: list[Path] = []
        cause = None
        for path in map(self._path, reversed(self.positions())):
            try:
                snapshot = _read(path / ITEM if (path / ITEM).exists() else path)
            except (MemoryError, PermissionError):
                raise
            except Exception as error:  # Orbax has no one type of error for damaged files.
                cause = error
                damaged.append(path)
                continue
            for bad in damaged:
                _log.warning("The checkpoint %s is damaged. Going on from %s.", bad, path.name)
                shutil.rmtree(bad.with_suffix(".damaged"), ignore_errors=True)
                bad.rename(bad.with_suffix(".damaged"))
            return snapshot
        raise _damaged(self.folder, cause) from cause


def find_series(root: Path) -> list[Series]:
    """Every series under `root`, the furthest along first."""
    found = []
    folders = {path.parent for path in root.glob("*/*") if not path.name.startswith(".")}
    for index in sorted(folder / INDEX for folder in folders if not folder.suffix):
        try:
            content = json.loads(index.read_bytes())
            newer = content["format"] > FORMAT
            specs = [] if newer else [RunSpec(seed, dict(rest)) for seed, rest in content["runs"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(index.parent, error) from error
        if newer:
            raise UserError(f"{index} has format {content['format']}, which needs a newer bcl_jax.")
        found.append(Series(index.parent, specs))
    return sorted(found, key=lambda series: series.positions()[-1:], reverse=True)


def _damaged(folder: Path, cause: Exception | None) -> StorageError:
    return StorageError(
        f"The checkpoints in {folder} are damaged. Restore that folder from a copy, or delete it "
        "to start its unfinished runs again. Finished runs are safe in results.json.\n"
        f"Reading gave: {textwrap.shorten(str(cause), 300)}"
    )


def _orbax() -> Any:
    import orbax.checkpoint  # It takes a second, which `import bcl_jax` should not.

    return orbax.checkpoint


def _alone() -> Any:
    """Only this process saves, so orbax must not wait for others."""
    own = jax.process_index()
    return _orbax().options.MultiprocessingOptions(own, {own}, "bcl_jax")


def _handler() -> Any:
    # Weights hardly compress.
    return _orbax().PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=_alone())


@contextlib.contextmanager
def _plain_name(folder: Path) -> Iterator[Path]:
    """`folder`, or a link to it. Orbax reads a path as a glob pattern, and TensorStore as a URL."""
    folder = folder.absolute()
    if all(re.fullmatch(r"(?!.*__lock)[\w .,=+@~()-]+", part) for part in folder.parts[1:]):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "checkpoints")).symlink_to(folder, target_is_directory=True)
        yield link


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """Each of orbax's threads logs a traceback for an error that it then raises anyway."""
    logger, no_errors = logging.getLogger("absl"), lambda record: record.levelno < logging.ERROR
    logger.addFilter(no_errors)
    try:
        yield
    finally:
        logger.removeFilter(no_errors)


def _stacked(points: Sequence[Point]) -> dict[str, np.ndarray]:
    """Arrays `[runs, points, ...]`. A diagnostic that earlier points lack is NaN there."""
    last = points[-1] if points else {}
    blanks = {name: np.full(value.shape, np.nan, np.float32) for name, value in last.items()}
    return {name: np.stack([p.get(name, blanks[name]) for p in points], axis=1) for name in last}


def _pack(snapshot: Snapshot) -> dict[str, np.ndarray]:
    """One array, because orbax abandons its other writes, noisily, when one meets a full disk."""
    fields = snapshot._asdict() | {"format": FORMAT, "scores": snapshot.scores._asdict()}
    fields["curves"] = {"points": _stacked(snapshot.points), "images": snapshot.images}
    del fields["points"], fields["images"]
    return {"snapshot": np.frombuffer(pack(fields), np.uint8)}


def _read_bytes(path: Path) -> memoryview:
    if (path / "manifest.ocdbt").exists():
        checkpointer = _orbax().Checkpointer(_handler(), multiprocessing_options=_alone())
        return checkpointer.restore(path)["snapshot"].data
    # Version 0.1 left this store unmerged if the workdir's name was no plain one.
    import tensorstore

    (part,) = path.glob("ocdbt.process_*")
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{part}/"}, "path": "snapshot"}
    return tensorstore.open({"driver": "zarr", "kvstore": store}).result().read().result().data


def _read(path: Path) -> Snapshot:
    with _without_tracebacks(), _plain_name(path) as plain:
        fields = unpack(_read_bytes(plain))
    columns = fields["curves"]["points"]
    count = columns["step"].shape[1] if columns else 0
    return Snapshot(
        fields["task"],
        fields["step"],
        fields["leaves"],
        Scores(*(fields["scores"][name].copy() for name in Scores._fields)),
        fields["timing"],
        [{name: column[:, index] for name, column in columns.items()} for index in range(count)],
        fields["curves"]["images"],
        fields.get("recorded", {}),
        fields.get("skipped", 0),
    )
