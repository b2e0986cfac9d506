"""Workdirs as a report reads them: their runs, and which of those may show a test score."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import children, user_path
from bcl_jax.store import curves, selection
from bcl_jax.store.arrays import Confusion, read_confusion, read_images
from bcl_jax.store.keys import role
from bcl_jax.store.results import (
    FILENAME,
    Choice,
    Results,
    RunRecord,
    from_python,
    read_results,
    run_identity,
)
from bcl_jax.store.selection import candidates, compared_settings

Folders = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
UNFINISHED, NO_WINNER, UNTESTED = "unfinished", "no winner", "no test data"


@dataclasses.dataclass(frozen=True, eq=False)
class RunFolder:
    """A workdir and its results."""

    path: Path
    results: Results

    def run_key(self, record: RunRecord) -> curves.RunKey:
        return curves.run_key(self.results["config"]["sweep"], record["overrides"], record["seed"])

    @functools.cached_property
    def run_curves(self) -> dict[curves.RunKey, curves.Curve]:
        keys = map(self.run_key, self.results["runs"])
        return curves.read_curves(self.path, self.results["config"]["sweep"], keys)

    @functools.cached_property
    def validated(self) -> bool:
        return selection.is_validated(self.results)

    @functools.cached_property
    def unfinished(self) -> bool:
        return selection.is_unfinished(self.results)

    @functools.cached_property
    def winners(self) -> list[Choice]:
        return [] if self.unfinished else selection.winners(self.results)

    @functools.cached_property
    def reported(self) -> list["Run"]:
        """The runs whose test scores count: where validation data chooses, its winners alone.

        A method that has no winner gets a withheld run, so that its row can say why.
        """
        if not self.validated:
            return list(map(self._run, self.results["runs"]))
        points, runs = [choice["overrides"] for choice in self.winners], []
        for first, *_ in selection.by_compared_settings(candidates(self.results)):
            own = [
                point
                for point in points
                if compared_settings(point) == compared_settings(first["overrides"])
            ]
            reason = UNFINISHED if own or self.unfinished else NO_WINNER
            won = [self._run(r) for r in self.results["runs"] if r["overrides"] in own]
            runs += won or [Run(self, first, withheld=reason)]
        return runs

    def _run(self, record: RunRecord) -> "Run":
        untested = record["status"] == "ok" and record["final"] is None
        return Run(self, record, withheld=UNTESTED if untested else "")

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
        """The run's identity, but for the settings that no validation has chosen yet."""
        identity = run_identity(self.workdir.results, self.record)
        undecided = [key for key in self.tuned if self.withheld and role(key).level == "row"]
        return {key: identity[key] for key in sorted(identity) if key not in undecided}

    @property
    def tuned(self) -> dict[str, Any]:
        """The run's values of the settings that validation data chooses."""
        return selection.tuned_settings(self.record["overrides"]) if self.workdir.validated else {}

    @property
    def edges(self) -> list[str]:
        """The settings in which a winner has the least or greatest value that was tried."""
        own = (c for c in self.workdir.winners if c["overrides"] == self.record["overrides"])
        return [key for choice in own for key in choice["edges"]]

    def tried(self, key: str) -> list[Any]:
        """The values of a tuned setting with which the run's method was tried."""
        own, records = compared_settings(self.record["overrides"]), candidates(self.workdir.results)
        return [r["overrides"][key] for r in records if compared_settings(r["overrides"]) == own]

    @property
    def metrics(self) -> list[str]:
        return self.workdir.results["metrics"][: len(self.record["initial_scores"])]

    @property
    def curve(self) -> curves.Curve | None:
        curve = self.workdir.run_curves.get(self.workdir.run_key(self.record))
        if curve and ("loss" not in curve.diagnostics or len(curve.scores.T) != len(self.metrics)):
            raise curves.unreadable(
                self.workdir.path, "it lacks the rows of a run's loss or scores"
            )
        return curve

    @functools.cached_property
    def confusion(self) -> Confusion | None:
        found = read_confusion(self.workdir.path, self.record["overrides"], self.record["seed"])
        return found if found and found.counts.size else None

    @functools.cached_property
    def images(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Some inputs before and after player 1's move."""
        return read_images(self.workdir.path, self.record["overrides"])

    @property
    def train_seconds(self) -> float:
        """The run's share of the time of the runs that trained side by side."""
        own = self.record["overrides"].items()
        return next(
            group["train_seconds"] / group["runs"]
            for group in self.workdir.results["groups"]
            if group["overrides"].items() <= own
        )


def _is_workdir(folder: Path) -> bool:
    return FILENAME in (child.name for child in children(folder))


def _workdirs_in(path: Path) -> list[Path]:
    if _is_workdir(folder := path.parent if path.name == FILENAME else path):
        return [folder]
    if found := list(filter(_is_workdir, children(path))):
        return found
    raise UserError(f"{path} holds no {FILENAME}, nor do its folders. Name a run's workdir.")


def open_workdirs(folders: Folders) -> list[RunFolder]:
    """Each workdir that is named, or that lies directly in a folder that is named."""
    named = [folders] if isinstance(folders, str) or not isinstance(folders, Iterable) else folders
    paths = {p.resolve(): p for name in named for p in _workdirs_in(user_path(name, "a workdir"))}
    return [RunFolder(path, read_results(path)) for path in paths.values()]
