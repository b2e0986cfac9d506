"""Snapshots on a disk or in a bucket. docs/checkpoints.md describes the format."""

import dataclasses
import hashlib
import json
import logging
import re
import textwrap
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bcl_jax.common.buckets import in_bucket, writing
from bcl_jax.common.errors import StorageError, UserError
from bcl_jax.common.files import (
    children,
    copy_tree,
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

FORMAT = 4
INDEX = "runs.json"
Position = tuple[int, int]
"""A checkpoint's task and step."""

_log = logging.getLogger(__name__)


class _Damaged(Exception):
    """A checkpoint's files were reached, and are not what was written."""


def _shards(checkpoint: Path, runs: int) -> dict[Path, range] | None:
    """Each shard's folder and runs, or None unless they make a whole checkpoint."""
    names = [child.name for child in children(checkpoint) if not child.name.startswith(".")]
    if whole := migrate.single_shard(checkpoint, names):
        return {whole: range(runs)}
    done = filter(None, (re.fullmatch(r"(runs-(\d+)-(\d+))\.done", name) for name in names))
    shards = {checkpoint / name[1]: range(int(name[2]), int(name[3])) for name in done}
    covered = sorted(run for shard in shards.values() for run in shard)
    return shards if covered == list(range(runs)) else None


@dataclasses.dataclass(frozen=True)
class Series:
    """The checkpoints of runs that train side by side."""

    folder: Path
    specs: Sequence[RunSpec]

    @classmethod
    def of(cls, root: Path, specs: Sequence[RunSpec]) -> "Series":
        digest = hashlib.sha256(json.dumps(specs).encode()).hexdigest()
        return cls(root / digest[:12], specs)

    def _path(self, position: Position) -> Path:
        return self.folder / "task-{}-step-{}".format(*position)

    def _begun(self) -> list[Position]:
        names = (re.fullmatch(r"task-(\d+)-step-(\d+)", p.name) for p in children(self.folder))
        return sorted((int(name[1]), int(name[2])) for name in names if name)

    def positions(self) -> list[Position]:
        """Those of the whole checkpoints, the latest last."""
        return [p for p in self._begun() if _shards(self._path(p), len(self.specs))]

    def begin(self) -> None:
        """Writes the index, and drops what a killed job left half-written. One process calls it."""
        write_json(self.folder / INDEX, {"format": FORMAT, "runs": self.specs})
        whole = [self._path(position).name for position in self.positions()]
        for path in children(self.folder):
            unfinished = path.name.startswith("task-") and path.name not in whole
            if unfinished and path.suffix != ".damaged":
                remove(path)

    def save(self, snapshot: Snapshot) -> None:
        """Adds the shard of the consecutive runs that `snapshot` holds. It waits for no other."""
        from bcl_jax.store import array_store

        runs = range(len(self.specs)) if snapshot.held is None else snapshot.held
        checkpoint = self._path((snapshot.task, snapshot.step))
        if not runs or _shards(checkpoint, len(self.specs)):
            return
        shard = checkpoint / f"runs-{runs[0]}-{runs[-1] + 1}"
        with writing(checkpoint), array_store.local_path(shard, write=True) as path:
            array_store.write_arrays(path, _tree(snapshot))
        write_bytes(shard.with_suffix(".done"), b"")

    def prune(self, keep: int) -> None:
        """Drops all but the latest `keep` whole checkpoints."""
        for position in self.positions()[: -keep or None]:
            path = self._path(position)
            # The marks go first, so that half of a checkpoint is never taken for a whole one.
            for mark in (child for child in children(path) if child.suffix == ".done"):
                remove(mark)
            remove(path)

    def remove(self) -> None:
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
                snapshot = _read_checkpoint(_shards(path, len(self.specs)) or {}, set(rows))
            except _Damaged as error:
                snapshot, cause = None, error
            if (together and largest(snapshot is None)[0]) or snapshot is None:
                damaged.append(path)
                continue
            for bad in damaged if is_leader() or not together else ():
                _log.warning("The checkpoint %s is damaged. Going on from %s.", bad, path.name)
                _set_aside(bad)
            return snapshot
        raise _damaged(self.folder, cause) from cause


def _set_aside(checkpoint: Path) -> None:
    remove(aside := checkpoint.with_suffix(".damaged"))
    if in_bucket(checkpoint):
        copy_tree(checkpoint, aside)
        remove(checkpoint)
    else:
        checkpoint.rename(aside)


def find_series(root: Path) -> list[Series]:
    """Every series under `root`, the furthest along first."""
    found = []
    for folder in children(root):
        if folder.suffix or all(path.name.startswith(".") for path in children(folder)):
            continue
        index = folder / INDEX
        try:
            content = json.loads(read_bytes(index))
            newer = content["format"] > FORMAT
            specs = [] if newer else [RunSpec(seed, dict(rest)) for seed, rest in content["runs"]]
        except (StorageError, PermissionError):  # A file that is out of reach is not damaged.
            raise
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


def _stacked(points: Sequence[Point]) -> dict[str, np.ndarray]:
    """Arrays `[runs, points, ...]`. A diagnostic that earlier points lack is NaN there."""
    last = points[-1] if points else {}
    blanks = {name: np.full(value.shape, np.nan, np.float32) for name, value in last.items()}
    return {name: np.stack([p.get(name, blanks[name]) for p in points], axis=1) for name in last}


def _checksum(leaf: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)


def _tree(snapshot: Snapshot) -> dict[str, np.ndarray]:
    """What orbax saves. It takes no empty array, checks no data, and makes paths of the keys."""
    fields: dict[str, Any] = snapshot._asdict()
    fields |= {"format": FORMAT, "scores": snapshot.scores._asdict()}
    fields["steering"] = list(snapshot.steering)
    fields["curves"] = {"points": _stacked(snapshot.points), "images": snapshot.images}
    del fields["points"], fields["images"], fields["held"]
    fields["leaves"], arrays = {}, dict[str, np.ndarray]()
    for number, (name, leaf) in enumerate(snapshot.leaves.items()):
        about = {"crc32": _checksum(leaf), "key": f"leaf_{number}"}
        fields["leaves"][name] = about if leaf.size else leaf
        arrays |= {f"leaf_{number}": leaf} if leaf.size else {}
    return arrays | {"snapshot": np.frombuffer(pack(fields), np.uint8)}


def _read_shard(shard: Path) -> dict[str, Any]:
    from bcl_jax.store import array_store

    # A download that fails is no damage, so it comes before the `try`.
    with array_store.local_path(shard) as path:
        try:
            arrays = migrate.unmerged_arrays(path) or array_store.read_arrays(path)
            fields = migrate.snapshot(unpack(arrays["snapshot"].data))
            for name, about in fields["leaves"].items():
                if isinstance(about, dict):
                    fields["leaves"][name] = arrays[about["key"]]
                    if _checksum(arrays[about["key"]]) != about["crc32"]:
                        raise ValueError(f"The checksum of state{name} differs.")
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax has no one type of error for damaged files.
            raise _Damaged(error) from error
    return fields


def _read_checkpoint(shards: dict[Path, range], rows: set[int]) -> Snapshot:
    parts = []
    for shard, runs in sorted(shards.items(), key=lambda item: item[1].start):
        if places := [place for place, row in enumerate(runs) if row in rows]:
            fields = _read_shard(shard)
            parts.append({name: leaf[places] for name, leaf in fields.pop("leaves").items()})
    columns = fields["curves"]["points"]
    count = columns["step"].shape[1] if columns else 0
    return Snapshot(
        fields["task"],
        fields["step"],
        jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts),
        Scores(*(fields["scores"][name].copy() for name in Scores._fields)),
        fields["timing"],
        [{name: column[:, index] for name, column in columns.items()} for index in range(count)],
        fields["curves"]["images"],
        held=sorted(rows),
        **{name: fields[name] for name in ("recorded", "skipped", "steering", "revision")},
    )
