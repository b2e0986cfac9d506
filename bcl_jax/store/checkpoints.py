"""Snapshots on a disk or in a bucket, in the format that docs/checkpoints.md describes.

Each process writes its own runs as one file, a shard. Orbax's manager does not serve, since it
takes no s3:// path, and cannot read back a folder whose name has brackets.
"""

import dataclasses
import fnmatch
import hashlib
import json
import logging
import math
import re
import textwrap
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.common.errors import StorageError, UserError
from bcl_jax.common.files import (
    TEMPORARY,
    children,
    files_in,
    pack,
    read_bytes,
    remove,
    unpack,
    write_bytes,
    write_json,
)
from bcl_jax.common.hosts import is_leader, largest
from bcl_jax.store import migrate
from bcl_jax.store.snapshots import Point, RunSpec, Scores, Snapshot

FORMAT = 5
INDEX = "runs.json"
Position = tuple[int, int]
"""A checkpoint's task and step."""

_log = logging.getLogger(__name__)


def _shards(checkpoint: Path, runs: int) -> dict[Path, range]:
    """Each shard's runs, in order, or nothing unless the shards make a whole checkpoint."""
    names = [child.name for child in children(checkpoint)]
    found = filter(None, (re.fullmatch(r"runs-(\d+)-(\d+)\.shard", name) for name in names))
    shards = {checkpoint / name[0]: range(int(name[1]), int(name[2])) for name in found}
    shards |= migrate.orbax_shards(checkpoint, names, runs)
    shards = dict(sorted(shards.items(), key=lambda item: item[1].start))
    return shards if [run for own in shards.values() for run in own] == list(range(runs)) else {}


@dataclasses.dataclass(frozen=True)
class CheckpointFolder:
    """The checkpoints of runs that train side by side."""

    folder: Path
    specs: Sequence[RunSpec]

    @classmethod
    def of(cls, root: Path, specs: Sequence[RunSpec]) -> "CheckpointFolder":
        digest = hashlib.sha256(json.dumps(specs).encode()).hexdigest()
        return cls(root / digest[:12], specs)

    def _path(self, position: Position) -> Path:
        return self.folder / "task-{}-step-{}".format(*position)

    def positions(self) -> list[Position]:
        """The positions of the whole checkpoints, the latest last."""
        names = (re.fullmatch(r"task-(\d+)-step-(\d+)", p.name) for p in children(self.folder))
        begun = sorted((int(name[1]), int(name[2])) for name in names if name)
        return [position for position in begun if _shards(self._path(position), len(self.specs))]

    def begin(self) -> None:
        """Writes the index, and drops what a killed job left half-written. One process calls it."""
        write_json(self.folder / INDEX, {"format": FORMAT, "runs": self.specs})
        whole = [self._path(position).name for position in self.positions()]
        for path in children(self.folder):
            unfinished = path.name.startswith("task-") and path.name not in whole
            if (unfinished and path.suffix != ".damaged") or fnmatch.fnmatch(path.name, TEMPORARY):
                remove(path)

    def save(self, snapshot: Snapshot) -> None:
        """Adds the shard of the consecutive runs that `snapshot` holds. It waits for no other."""
        runs = range(len(self.specs)) if snapshot.held is None else snapshot.held
        checkpoint = self._path((snapshot.task, snapshot.step))
        if runs and not _shards(checkpoint, len(self.specs)):
            _write_shard(checkpoint / f"runs-{runs[0]}-{runs[-1] + 1}.shard", snapshot)

    def prune(self, keep: int) -> None:
        """Drops all but the latest `keep` whole checkpoints."""
        for position in self.positions()[: -keep or None]:
            _drop(self._path(position))

    def remove(self) -> None:
        """Deletes the folder. The index goes last, as checkpoints without one count as damaged."""
        self.prune(0)
        for path in sorted(children(self.folder), key=lambda path: path.name == INDEX):
            remove(path)
        remove(self.folder)

    def load(self, rows: Collection[int] | None = None, together: bool = False) -> Snapshot:
        """The latest snapshot that is intact. Damaged later ones are set aside, with a warning.

        Args:
            rows: the runs whose states are wanted, by default all. Other shards are not read.
            together: whether all processes call this, and must go on from the same checkpoint.
        """
        rows = range(len(self.specs)) if rows is None else rows
        damaged, cause = list[Path](), None
        for path in map(self._path, reversed(self.positions())):
            try:
                snapshot = _read_checkpoint(_shards(path, len(self.specs)), set(rows))
            except ValueError as error:  # An outage is a `StorageError`, and no damage.
                snapshot, cause = None, error
            if (together and largest(snapshot is None)[0]) or snapshot is None:
                damaged.append(path)
                continue
            for bad in damaged if is_leader() or not together else ():
                _log.warning("The checkpoint %s is damaged. Going on from %s.", bad, path.name)
                _set_aside(bad)
            return snapshot
        raise _damaged(self.folder, cause) from cause


def _drop(checkpoint: Path) -> None:
    """Deletes a checkpoint from its last entry back, so that half of one never looks whole."""
    for path in [*reversed(children(checkpoint)), checkpoint]:
        remove(path)


def _set_aside(checkpoint: Path) -> None:
    """Moves a checkpoint to `*.damaged` file by file, since a bucket cannot rename a folder."""
    remove(aside := checkpoint.with_suffix(".damaged"))
    for name, file in files_in(checkpoint).items():
        write_bytes(aside / name, read_bytes(file))
    _drop(checkpoint)


def find_checkpoint_folders(root: Path) -> list[CheckpointFolder]:
    """The folders of checkpoints under `root`, the furthest along first."""
    found = []
    for folder in (child for child in children(root) if not child.suffix):
        index = folder / INDEX
        try:
            content = json.loads(read_bytes(index))
            newer = content["format"] > FORMAT
            specs = [] if newer else [RunSpec(seed, dict(rest)) for seed, rest in content["runs"]]
        except (FileNotFoundError, NotADirectoryError) as error:
            # Some buckets keep a folder after its last file has gone.
            if all(file.name.startswith(".") for file in files_in(folder).values()):
                continue
            raise _damaged(folder, error) from error
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(folder, error) from error
        if newer:
            raise UserError(f"{index} has format {content['format']}, which needs a newer bcl_jax.")
        found.append(CheckpointFolder(folder, specs))
    return sorted(found, key=lambda own: own.positions()[-1:], reverse=True)


def _damaged(folder: Path, cause: Exception | None) -> StorageError:
    return StorageError(
        f"The checkpoints in {folder} are damaged. Restore that folder from a copy, or delete it "
        "to start its unfinished runs again. Finished runs are safe in results.json.\n"
        f"Reading gave: {textwrap.shorten(str(cause), 300)}"
    )


def _stacked(points: Sequence[Point]) -> dict[str, np.ndarray]:
    """Arrays `[runs, points, ...]`. A diagnostic that earlier points lack is NaN there."""
    last = points[-1] if points else {}
    blanks = {name: np.full(value.shape, np.nan, np.float32) for name, value in last.items()}
    return {name: np.stack([p.get(name, blanks[name]) for p in points], axis=1) for name in last}


def _write_shard(path: Path, snapshot: Snapshot) -> None:
    """Writes a header's length, the header, and the state's arrays, which msgpack would copy."""
    fields: dict[str, Any] = snapshot._asdict()
    fields |= {"format": FORMAT, "scores": snapshot.scores._asdict()}
    fields["steering"] = list(snapshot.steering)
    fields["curves"] = {"points": _stacked(fields.pop("points")), "images": fields.pop("images")}
    del fields["held"]
    fields["leaves"], parts = [], []
    for name, leaf in snapshot.leaves.items():
        parts.append(data := np.ravel(leaf).view(np.uint8).data)
        fields["leaves"].append([name, leaf.dtype.name, list(leaf.shape), zlib.crc32(data)])
    header = pack(fields)
    write_bytes(path, len(header).to_bytes(8), header, *parts)


def _read_shard(path: Path) -> dict[str, Any]:
    """The fields of a shard. Raises a `ValueError` if it is damaged."""
    if path.suffix != ".shard":
        return migrate.orbax_shard(path)
    content = memoryview(read_bytes(path))
    start = 8 + int.from_bytes(content[:8])
    fields, leaves = unpack(content[8:start]), {}
    for name, dtype, shape, checksum in fields["leaves"]:
        data = content[start : start + math.prod(shape) * np.dtype(dtype).itemsize]
        if zlib.crc32(data) != checksum:
            raise ValueError(f"The checksum of state{name} differs.")
        leaves[name] = np.frombuffer(data, dtype).reshape(shape)
        start += len(data)
    return fields | {"leaves": leaves}


def _read_checkpoint(shards: dict[Path, range], rows: set[int]) -> Snapshot:
    """The snapshot with the states of the runs in `rows`."""
    states = []
    for shard, runs in shards.items():
        if places := [place for place, row in enumerate(runs) if row in rows]:
            fields = _read_shard(shard)
            states += [(fields["leaves"], place) for place in places]
    columns = fields["curves"]["points"]
    count = columns["step"].shape[1] if columns else 0
    return Snapshot(
        fields["task"],
        fields["step"],
        {name: np.stack([own[name][place] for own, place in states]) for name in fields["leaves"]},
        Scores(*(fields["scores"][name].copy() for name in Scores._fields)),
        fields["timing"],
        [{name: column[:, index] for name, column in columns.items()} for index in range(count)],
        fields["curves"]["images"],
        held=sorted(rows),
        **{name: fields[name] for name in ("recorded", "skipped", "steering", "revision")},
    )
