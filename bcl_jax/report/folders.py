"""Workdirs as a report reads them: their runs, and which of those may show a test score."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from bcl_jax.common.buckets import in_bucket
from bcl_jax.common.errors import UserError
from bcl_jax.common.files import children, user_path
from bcl_jax.store.curves import Curve, RunKey, read_curves, run_key, unreadable
from bcl_jax.store.results import (
    FILENAME,
    Choice,
    Results,
    RunRecord,
    by_contest,
    candidates,
    contest,
    from_python,
    is_unfinished,
    is_validated,
    read_results,
    tuned,
    winners,
)

Folders = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
UNFINISHED, NO_WINNER, UNTESTED = "unfinished", "no winner", "no test data"
_FILE = re.compile(r".+\.(npz|csv|tsv|parquet|py:\w+)")


def rules(record: RunRecord, scenario: str) -> dict[str, Any]:
    """What made a run's scores besides its config. Runs that differ in it are never pooled."""
    scoring = {"scoring": record["scoring"]} if scenario == "class" else {}
    return scoring | {"revision": record["revision"]}


@dataclasses.dataclass(frozen=True, eq=False)
class RunFolder:
    path: Path
    results: Results

    def key(self, record: RunRecord) -> RunKey:
        return run_key(self.results["config"]["sweep"], record["overrides"], record["seed"])

    @functools.cached_property
    def curves(self) -> dict[RunKey, Curve]:
        return read_curves(
            self.path, self.results["config"]["sweep"], map(self.key, self.results["runs"])
        )

    @functools.cached_property
    def validated(self) -> bool:
        return is_validated(self.results)

    @functools.cached_property
    def unfinished(self) -> bool:
        return is_unfinished(self.results)

    @functools.cached_property
    def winners(self) -> list[Choice]:
        return [] if self.unfinished else winners(self.results)

    @functools.cached_property
    def reported(self) -> list["Run"]:
        """The runs whose test scores count: where validation data chooses, its winners alone.

        A method that has no winner gets a withheld run, so that its row can say why.
        """
        if not self.validated:
            return list(map(self._run, self.results["runs"]))
        points, runs = [choice["overrides"] for choice in self.winners], []
        for first, *_ in by_contest(candidates(self.results)):
            own = [point for point in points if contest(point) == contest(first["overrides"])]
            reason = UNFINISHED if own or self.unfinished else NO_WINNER
            won = [self._run(r) for r in self.results["runs"] if r["overrides"] in own]
            runs += won or [Run(self, first, withheld=reason)]
        return runs

    def _run(self, record: RunRecord) -> "Run":
        untested = record["status"] == "ok" and record["final"] is None
        return Run(self, record, withheld=UNTESTED if untested else "")

    def swept(self) -> list["Run"]:
        """The runs at every point of the sweep."""
        return [Run(self, record) for record in candidates(self.results)]

    def notes(self) -> Iterator[str]:
        """Why scores are withheld, and the remedy."""
        reasons = {run.withheld for run in self.reported}
        if self.unfinished or UNFINISHED in reasons:
            remedy = "Run its command again"
            if from_python(self.results["config"]):
                remedy = "Make the same call again"
            elif self.unfinished:
                remedy = "Use bcl-jax resume"
            yield (
                f"The sweep in {self.path} is unfinished, so it has no winner yet and shows no "
                f"test score. {remedy} to finish it."
            )
        if NO_WINNER in reasons:
            yield (
                f"In {self.path}, a method has no winner and shows no test score, as a seed "
                "diverged at each of its points. Sweep other values."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """One record of a workdir. If `withheld` gives a reason, none of its scores is shown."""

    workdir: RunFolder
    record: RunRecord
    withheld: str = ""

    @functools.cached_property
    def settings(self) -> Mapping[str, Any]:
        """Its config by dotted key, with its `rules` and the hash of its data."""
        results, overrides = self.workdir.results, self.record["overrides"]
        config = results["method_configs"].get(overrides.get("method.name", ""), results["config"])
        sections = {key: value for key, value in config.items() if key != "sweep"}
        values = flatten_dict(sections, sep=".") | overrides
        # Code and data files may have moved.
        values |= {k: Path(v).name for k, v in values.items() if _FILE.fullmatch(str(v))}
        undecided = [k for k in self.tuned if k.startswith(("method.", "optimizer."))]
        dropped = ("scoring", *(undecided if self.withheld else ()))  # `rules` has the run's own.
        values = {key: value for key, value in values.items() if key not in dropped}
        values |= rules(self.record, values["scenario"])
        return values | {"data.sha256": results["data_sha256"][:12]}

    @property
    def tuned(self) -> dict[str, Any]:
        """Its values of the settings that validation data chooses."""
        return tuned(self.record["overrides"]) if self.workdir.validated else {}

    @property
    def edges(self) -> list[str]:
        """If it won, the settings whose least or greatest value it has."""
        own = (c for c in self.workdir.winners if c["overrides"] == self.record["overrides"])
        return [key for choice in own for key in choice["edges"]]

    def tried(self, key: str) -> list[Any]:
        """The values of a tuned setting that its method was run with."""
        own, records = contest(self.record["overrides"]), candidates(self.workdir.results)
        rivals = [r["overrides"] for r in records if contest(r["overrides"]) == own]
        return list(dict.fromkeys(point[key] for point in rivals))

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
    elif found := [folder for folder in children(path) if (folder / FILENAME).is_file()]:
        yield from found
    else:
        raise UserError(f"{path} holds no {FILENAME}, nor do its folders. Name a run's workdir.")


def open_workdirs(folders: Folders) -> list[RunFolder]:
    """Each workdir that is named, or that lies directly in a folder that is named."""
    named: Any = (
        [folders] if isinstance(folders, str | os.PathLike) or in_bucket(folders) else folders
    )
    paths = {p.resolve(): p for name in named for p in _workdirs_in(user_path(name, "a workdir"))}
    return [RunFolder(path, read_results(path)) for path in paths.values()]
