"""Runs as a report sees them: each with all its settings, whichever folder it lies in."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from bcl_jax.curves import Curve, RunKey, read_curves, run_key, unreadable
from bcl_jax.errors import UserError
from bcl_jax.results import FILENAME, Results, RunRecord, read_results

Folders = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_ABSENT = {"compute_dtype": "float32"}
"""What a stored config means by lacking a key."""
_FILE = re.compile(r".+\.(npz|py:\w+)")


@dataclasses.dataclass(frozen=True, eq=False)
class Workdir:
    path: Path
    results: Results

    def key(self, record: RunRecord) -> RunKey:
        return run_key(self.results["config"]["sweep"], record["overrides"], record["seed"])

    @functools.cached_property
    def curves(self) -> dict[RunKey, Curve]:
        return read_curves(
            self.path, self.results["config"]["sweep"], map(self.key, self.results["runs"])
        )

    def reported(self) -> list["Run"]:
        """The runs whose test scores count: where validation data chose, its winners alone."""
        winners = [choice["overrides"] for choice in self.results["selection"]]
        return [
            Run(self, r) for r in self.results["runs"] if r["overrides"] in winners or not winners
        ]

    def swept(self) -> list["Run"]:
        """The runs at every point of the sweep."""
        return [Run(self, record) for record in self.results["trials"] or self.results["runs"]]


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    workdir: Workdir
    record: RunRecord

    @functools.cached_property
    def settings(self) -> Mapping[str, Any]:
        """Its config by dotted key, with the hash of its data."""
        results, overrides = self.workdir.results, self.record["overrides"]
        config = results["method_configs"].get(overrides.get("method.name", ""), results["config"])
        sections = {key: value for key, value in config.items() if key != "sweep"}
        values = _ABSENT | flatten_dict(sections, sep=".") | overrides
        # Code and data files may have moved.
        values |= {k: Path(v).name for k, v in values.items() if _FILE.fullmatch(str(v))}
        return values | {"data.sha256": results["data_sha256"][:12]}

    @property
    def metrics(self) -> list[str]:
        return self.workdir.results["metrics"][: len(self.record["initial_scores"])]

    @property
    def curve(self) -> Curve | None:
        curve = self.workdir.curves.get(self.workdir.key(self.record))
        if curve and ("loss" not in curve.diagnostics or len(curve.scores.T) != len(self.metrics)):
            raise unreadable(self.workdir.path, "it lacks the rows of a run's loss or scores")
        return curve

    @property
    def train_seconds(self) -> float:
        """Its share of the time of the runs that it trained beside."""
        own = self.record["overrides"].items()
        return next(
            group["train_seconds"] / group["runs"]
            for group in self.workdir.results["groups"]
            if group["overrides"].items() <= own
        )


def _workdirs_in(path: Path) -> Iterator[Path]:
    if path.is_file() or (path / FILENAME).is_file():
        yield path.parent if path.is_file() else path
    elif found := sorted(path.glob(f"*/{FILENAME}")):
        yield from (file.parent for file in found)
    else:
        raise UserError(f"{path} holds no {FILENAME}, nor do its folders. Name a run's workdir.")


def open_workdirs(folders: Folders) -> list[Workdir]:
    """Each workdir that is named, or that lies directly in a folder that is named."""
    named = [folders] if isinstance(folders, str | os.PathLike) else folders
    paths = {p.resolve(): p for name in named for p in _workdirs_in(Path(name).expanduser())}
    return [Workdir(path, read_results(path)) for path in paths.values()]
