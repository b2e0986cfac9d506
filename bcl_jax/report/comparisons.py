"""Runs from their folders: which are pooled, and which stand side by side."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from flax.traverse_util import flatten_dict

from bcl_jax.common.curves import Curve, RunKey, read_curves, run_key, unreadable
from bcl_jax.common.errors import UserError
from bcl_jax.common.results import FILENAME, Results, RunRecord, read_results
from bcl_jax.report.summary import settings_text

Folders = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_ABSENT = {"compute_dtype": "float32", "data.bounds": "none", "optimizer.trainable": None}
"""What a stored config means by lacking a key."""
_FILE = re.compile(r".+\.(npz|py:\w+)")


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
    workdir: RunFolder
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


def open_workdirs(folders: Folders) -> list[RunFolder]:
    """Each workdir that is named, or that lies directly in a folder that is named."""
    named = [folders] if isinstance(folders, str | os.PathLike) else folders
    paths = {p.resolve(): p for name in named for p in _workdirs_in(Path(name).expanduser())}
    return [RunFolder(path, read_results(path)) for path in paths.values()]


T = TypeVar("T")
SCENARIOS = {"task": "ITL", "domain": "IDL", "class": "ICL"}
# The settings that make a table, a column in it, and a row. The hash stands for the data's place.
_TABLE = (
    "quick",
    "data.",
    "stream.",
    "model.",
    "validation.fraction",
    "matmul_precision",
    "compute_dtype",
)
_PLACES = ("data.source", "data.dir")
_COLUMN = ("scenario", "train.")
_PROGRAM = "program.sha256"  # Stands for the settings of a run from Python that have no key.
_ROW = ("name", "method.", "optimizer.", _PROGRAM)


@dataclasses.dataclass(frozen=True)
class Entry:
    """The seeds of one method with the same settings, scored on the tasks that share a metric."""

    label: str
    all_runs: Sequence[Run]
    metric: str

    @functools.cached_property
    def runs(self) -> list[Run]:
        """Those that did not diverge."""
        return [run for run in self.all_runs if run.record["status"] == "ok"]

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.all_runs[0].settings

    @property
    def own_settings(self) -> str:
        """All those of its method and optimiser."""
        return _Level(_ROW, ("name", _PROGRAM)).text(self.all_runs[0], self.settings)

    @property
    def tasks(self) -> np.ndarray:
        return np.flatnonzero(np.array(self.all_runs[0].metrics) == self.metric)

    @property
    def unit(self) -> int:
        """Accuracies are shown in percent."""
        return 100 if self.metric == "accuracy" else 1

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """`[runs, tasks learned, self.tasks]`"""
        return self.unit * np.array([r.record["scores"] for r in self.runs], float)[..., self.tasks]

    @property
    def finals(self) -> dict[int, float]:
        """Each seed's final average score."""
        return {r.record["seed"]: self.scores[i, -1].mean() for i, r in enumerate(self.runs)}


class Comparison(NamedTuple):
    """Methods by scenario on one data set, stream and network. Each column has one protocol."""

    title: str
    protocol: str
    metric: str
    columns: Mapping[str, Sequence[Entry]]

    @property
    def score_name(self) -> str:
        return "accuracy (%)" if self.metric == "accuracy" else "squared error"


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


class _Level(NamedTuple):
    """The settings with some prefixes, but for a few."""

    prefixes: tuple[str, ...]
    ignored: tuple[str, ...]

    def of(self, run: Run) -> dict[str, Any]:
        settings = sorted(run.settings.items())
        return {k: v for k, v in settings if k.startswith(self.prefixes) and k not in self.ignored}

    def split(self, runs: Iterable[Run]) -> list[list[Run]]:
        return grouped(runs, lambda run: repr(self.of(run)))

    def differing(self, groups: Iterable[Sequence[Run]]) -> set[str]:
        values = [self.of(group[0]) for group in groups]
        return {k for own in values for k in own if any(o.get(k, own[k]) != own[k] for o in values)}

    def text(self, run: Run, keys: Iterable[str]) -> str:
        return settings_text({k: v for k, v in self.of(run).items() if k in keys and v is not None})


def _distinct(runs: Sequence[Run], across: str | None) -> list[Run]:
    """Each seed once, though several folders hold it."""
    kept = []
    for first, *copies in grouped(runs, lambda r: (r.record["seed"], r.settings.get(across or ""))):
        for copy in copies:
            if copy.record["scores"] != first.record["scores"]:
                raise UserError(
                    f"{first.workdir.path} and {copy.workdir.path} both hold seed "
                    f"{first.record['seed']} of the same settings, with different scores. "
                    "Report one of them, or run them under different values of `name`."
                )
        kept.append(first)
    return sorted(kept, key=lambda run: run.record["seed"])


def _told_apart(entries: Sequence[Entry]) -> list[Entry]:
    """Adds its folder to a label that another entry has too."""
    counts = collections.Counter(entry.label for entry in entries)
    folders = [entry.all_runs[0].workdir.path for entry in entries]
    pairs = collections.Counter((e.label, f.name) for e, f in zip(entries, folders, strict=True))
    return [
        dataclasses.replace(e, label=f"{e.label} ({f.name if pairs[e.label, f.name] == 1 else f})")
        if counts[e.label] > 1
        else e
        for e, f in zip(entries, folders, strict=True)
    ]


def _columns(runs: Sequence[Run], metric: str, across: str | None) -> dict[str, list[Entry]]:
    column, row = _Level(_COLUMN, (across or "",)), _Level(_ROW, (across or "",))
    parts = sorted(
        column.split(runs), key=lambda p: list(SCENARIOS).index(p[0].settings["scenario"])
    )
    # A method's settings differ by scenario, so its label has just those that differ in a column.
    telling: dict[str, set[str]] = {}
    for part in parts:
        for own in grouped(part, lambda run: run.settings["method.name"]):
            keys = telling.setdefault(own[0].settings["method.name"], set())
            keys |= row.differing(row.split(own)) - {_PROGRAM}
            # A winner's row says what won.
            won = (run.record["overrides"] for run in own if run.workdir.results["selection"])
            keys |= set().union(*won) - {"method.name"}

    def entry(runs: Sequence[Run]) -> Entry:
        method = runs[0].settings["method.name"]
        shown = {k: v for k, v in row.of(runs[0]).items() if k in telling[method]}
        values = {k if k.endswith(".name") else k.split(".")[-1]: v for k, v in shown.items()}
        return Entry(f"{method} {settings_text(values)}".strip(), _distinct(runs, across), metric)

    training = column.differing(parts) - {"scenario"}
    columns = {}
    for part in parts:
        heading = f"{SCENARIOS[part[0].settings['scenario']]} {column.text(part[0], training)}"
        columns[heading.strip()] = _told_apart([entry(own) for own in row.split(part)])
    return columns


def compare(runs: Sequence[Run], across: str | None = None) -> list[Comparison]:
    """Sorts runs into tables. With `across`, an entry holds the runs at all values of that key."""
    prefixes = _TABLE + ("validation.first_tasks",) * bool(across)
    table, comparisons = _Level(prefixes, (*_PLACES, across or "")), []
    parts = table.split(runs)
    for part in parts:
        settings, column = part[0].settings, _Level(("train.",), (across or "",))
        count = "" if across == "stream.tasks" else f"{settings['stream.tasks']} "
        title = f"{settings['data.source']}, {count}{settings['stream.kind']} tasks"
        same = column.of(part[0]).keys() - column.differing(column.split(part))
        same -= {"train.epochs"} if settings["train.steps"] else set()
        shown = {key for key in settings if key.startswith("model.")} | table.differing(parts)
        protocol = f"{table.text(part[0], shown - {'quick'})} {column.text(part[0], same)}".strip()
        comparisons += [
            Comparison(
                f"{title} (quick run)" if settings["quick"] else title,
                protocol,
                metric,
                _columns(part, metric, across),
            )
            for metric in dict.fromkeys(part[0].metrics)
        ]
    return comparisons
