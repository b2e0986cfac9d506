"""Snapshots on disk, through orbax. docs/checkpoints.md describes the format."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import shutil
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bcl_jax.common.errors import StorageError, UserError
from bcl_jax.common.files import pack, unpack, write_json
from bcl_jax.training.curves import Curves
from bcl_jax.training.job import RunSpec
from bcl_jax.training.snapshots import Scores, Snapshot

FORMAT = 1
INDEX = "runs.json"

_log = logging.getLogger(__name__)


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

    def save(self, snapshot: Snapshot) -> None:
        """Adds a checkpoint, and only then drops all but one of the earlier ones."""
        if not self.positions():
            write_json(self.folder / INDEX, {"format": FORMAT, "runs": self.specs})
        path = self._path((snapshot.task, snapshot.step))
        try:
            with _checkpointer() as checkpointer:
                checkpointer.save(path.absolute(), _pack(snapshot), force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise StorageError.writing(path, error) from error
        finally:
            for partial in self.folder.glob("*.orbax-checkpoint-tmp*"):
                shutil.rmtree(partial, ignore_errors=True)
        self.prune(keep=2)

    def prune(self, keep: int) -> None:
        for position in self.positions()[:-keep]:
            shutil.rmtree(self._path(position))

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
                with _checkpointer() as checkpointer:
                    snapshot = _unpack(checkpointer.restore(path.absolute()))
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


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    import orbax.checkpoint as ocp  # It takes a second, which `import bcl_jax` should not.

    # Only this process saves, so orbax must not wait for others. Weights hardly compress.
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(own, {own}, "bcl_jax")
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    # Each of orbax's threads logs a traceback for an error that it then raises anyway.
    logger, no_errors = logging.getLogger("absl"), lambda record: record.levelno < logging.ERROR
    logger.addFilter(no_errors)
    try:
        yield ocp.Checkpointer(handler, multiprocessing_options=alone)
    finally:
        logger.removeFilter(no_errors)


def _pack(snapshot: Snapshot) -> dict[str, np.ndarray]:
    """One array, because orbax abandons its other writes, noisily, when one meets a full disk."""
    nested = {"scores": snapshot.scores._asdict(), "curves": snapshot.curves._asdict()}
    fields = snapshot._asdict() | nested | {"format": FORMAT}
    return {"snapshot": np.frombuffer(pack(fields), np.uint8)}


def _unpack(arrays: Mapping[str, np.ndarray]) -> Snapshot:
    fields = unpack(arrays["snapshot"].data)
    scores = Scores(*(fields["scores"][name].copy() for name in Scores._fields))
    timing, curves = fields["timing"], Curves(**fields["curves"])
    return Snapshot(fields["task"], fields["step"], fields["leaves"], scores, timing, curves)
