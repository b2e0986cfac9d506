"""Which runs are pooled, which stand side by side, and the names that tell them apart."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.report import names
from bcl_jax.report.folders import Run
from bcl_jax.report.names import settings_text
from bcl_jax.store.results import grouped

_SCENARIO_KEYS = {"task": "ITL", "domain": "IDL", "class": "ICL"}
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
_COLUMN = ("scenario", "scoring", "train.")
_PROGRAM = "program.sha256"  # Stands for the settings of a run from Python that have no key.
_ROW = ("name", "method.", "optimizer.", "revision", _PROGRAM)
_USUAL = {
    "compute_dtype": "float32",
    "data.augment": "none",
    "model.xavier": False,
    "stream.blur": 0,
    "stream.classes_per_task": None,
    "stream.first_classes": None,
    "stream.order": None,
    "train.shuffle": True,
    "validation.fraction": 0,
}
"""A caption names these settings whenever they have another value."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """The seeds of one method with the same settings, scored on the tasks that share a metric.

    Attributes:
        key: its name for programs, such as "er memory_size=500".
        name: its method's name for readers, such as "ER".
        detail: what tells it from that method's other entries, such as "memory 500".
        given: the label that a user gave it.
    """

    key: str
    name: str
    detail: str
    all_runs: Sequence[Run]
    metric: str
    given: str = ""

    @property
    def label(self) -> str:
        return self.given or names.qualified(self.name, self.detail)

    @property
    def method(self) -> str:
        return self.settings["method.name"]

    @property
    def aliases(self) -> tuple[str, ...]:
        """The names by which a user can select it."""
        return self.label, names.qualified(self.name, self.detail), self.key, self.name, self.method

    @property
    def withheld(self) -> str:
        return self.all_runs[0].withheld

    @functools.cached_property
    def runs(self) -> list[Run]:
        """Those that have scores to show."""
        return [r for r in self.all_runs if r.record["status"] == "ok" and not r.withheld]

    @property
    def diverged(self) -> int:
        return 0 if self.withheld else len(self.all_runs) - len(self.runs)

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.all_runs[0].settings

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings that validation data chose for it."""
        own = () if self.withheld else self.all_runs
        return {key: value for run in own for key, value in run.tuned.items()}

    @property
    def own_settings(self) -> str:
        """All those of its method and optimiser."""
        return _Level(("method.", "optimizer."), ()).text(self.all_runs[0], self.settings)

    @property
    def tasks(self) -> np.ndarray:
        return np.flatnonzero(np.array(self.all_runs[0].metrics) == self.metric)

    @property
    def curve_data(self) -> str:
        """The split on which its training curves were measured."""
        return "validation" if self.settings["validation.fraction"] else "test"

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

    def values(self, field: str) -> list[float]:
        """Each seed's value of a metric, or none unless all have one for just these tasks."""
        if field == "final":
            return list(self.finals.values())
        found: list[Any] = [run.record.get(field) for run in self.runs]
        mixed = len(set(self.all_runs[0].metrics)) > 1
        return [] if mixed or None in found else [self.unit * value for value in found]


class Column(NamedTuple):
    """The entries of one scenario and protocol. `key` is for programs, and `label` for readers."""

    key: str
    label: str
    entries: Sequence[Entry]

    @property
    def scoring(self) -> str | None:
        """The scoring rule, in the one scenario where it matters."""
        return self.entries[0].settings.get("scoring")


class Comparison(NamedTuple):
    """Methods by scenario on one data set, stream and network.

    Attributes:
        key, protocol: the benchmark and its settings, for programs.
        name, detail, setup: the same for readers.
    """

    key: str
    protocol: str
    name: str
    detail: str
    setup: str
    metric: str
    columns: Sequence[Column]

    @property
    def title(self) -> str:
        return names.qualified(self.name, self.detail)

    @property
    def entries(self) -> list[Entry]:
        return [entry for column in self.columns for entry in column.entries]

    @property
    def score_name(self) -> str:
        return "accuracy (%)" if self.metric == "accuracy" else "squared error"


def scoring_note(columns: Sequence[Column]) -> str:
    """Which rule made the figures of the class scenario."""
    rules = grouped((column for column in columns if column.scoring), lambda c: c.scoring)
    return " ".join(
        f"{' and '.join(column.label for column in own) if len(rules) > 1 else 'Class-IL'} "
        f"scores {names.SCORING_RULES.get(own[0].scoring or '', own[0].scoring)}."
        for own in rules
    )


def _differing(values: Sequence[Mapping[str, Any]]) -> set[str]:
    return {k for own in values for k in own if any(o.get(k, own[k]) != own[k] for o in values)}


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
        return _differing([self.of(group[0]) for group in groups])

    def some(self, run: Run, keys: Iterable[str]) -> dict[str, Any]:
        return {k: v for k, v in self.of(run).items() if k in keys and v is not None}

    def text(self, run: Run, keys: Iterable[str]) -> str:
        return settings_text(self.some(run, keys))


def _distinct(runs: Sequence[Run], across: str | None) -> list[Run]:
    """Each seed once, though several folders hold it."""
    kept = []
    for copies in grouped(runs, lambda r: (r.record["seed"], r.settings.get(across or ""))):
        first = copies[0]
        for copy in copies:
            if copy.record["scores"] != first.record["scores"]:
                raise UserError(
                    f"{first.workdir.path} and {copy.workdir.path} both hold seed "
                    f"{first.record['seed']} of the same settings, with different scores. "
                    "Report one of them, or run them under different values of `name`."
                )
        kept.append(first)
    return sorted(kept, key=lambda run: run.record["seed"])


def _folders(texts: Sequence[str], entries: Sequence[Entry]) -> list[str]:
    """For each entry whose text another has too, the shortest name of its folder that differs."""
    pairs = [(text, e.all_runs[0].workdir.path) for text, e in zip(texts, entries, strict=True)]
    counts, short = collections.Counter(texts), collections.Counter((t, f.name) for t, f in pairs)
    return [str(f if short[t, f.name] > 1 else f.name) if counts[t] > 1 else "" for t, f in pairs]


def _told_apart(entries: Sequence[Entry]) -> list[Entry]:
    """Adds their folders to the entries whose settings read the same."""
    keys, labels = [entry.key for entry in entries], [entry.label for entry in entries]
    entries = [
        dataclasses.replace(
            entry,
            key=f"{entry.key} ({for_key})" if for_key else entry.key,
            detail=", ".join(filter(None, (entry.detail, for_label))),
        )
        for entry, for_key, for_label in zip(
            entries, _folders(keys, entries), _folders(labels, entries), strict=True
        )
    ]
    # Within one folder, numbers may differ only beyond the digits that a label shows.
    counts = collections.Counter(entry.label for entry in entries)
    return [dataclasses.replace(e, detail=e.key) if counts[e.label] > 1 else e for e in entries]


def _method_names(runs: Sequence[Run]) -> dict[str, str]:
    """Two files' methods of the same name keep their files."""
    short = {m: names.method_name(m) for m in (run.settings["method.name"] for run in runs)}
    counts = collections.Counter(short.values())
    return {m: name if counts[name] == 1 or m in names.METHODS else m for m, name in short.items()}


def _entries(parts: Sequence[Sequence[Run]], metric: str, across: str | None) -> list[list[Entry]]:
    """Those of each column."""
    row = _Level(_ROW, (across or "",))

    def split(runs: Sequence[Run]) -> list[list[Run]]:
        return grouped(runs, lambda run: (repr(row.of(run)), run.withheld and run.workdir))

    def described(run: Run) -> dict[str, Any]:
        # What won has a table of its own. A sweep's figure shows the other points too.
        return row.of(run) | ({} if across else dict.fromkeys(row.some(run, run.tuned), "tuned"))

    # A method's settings differ by scenario, so its names have just those that differ in a column.
    in_key: dict[str, set[str]] = collections.defaultdict(set)
    in_label: dict[str, set[str]] = collections.defaultdict(set)
    for part in parts:
        for own in grouped(part, lambda run: run.settings["method.name"]):
            method, rows = own[0].settings["method.name"], split(own)
            in_key[method] |= row.differing(rows) - {_PROGRAM}
            in_key[method] |= {key for run in own for key in run.tuned}
            in_label[method] |= _differing([described(runs[0]) for runs in rows]) - {_PROGRAM}
    method_names = _method_names([run for part in parts for run in part])

    def entry(runs: Sequence[Run], column: Sequence[Run]) -> Entry:
        method = runs[0].settings["method.name"]
        shown = {k: v for k, v in row.of(runs[0]).items() if k in in_key[method]}
        values = {k if k.endswith(".name") else k.split(".")[-1]: v for k, v in shown.items()}
        key = f"{method} {settings_text(values)}".strip()
        detail = {k: v for k, v in described(runs[0]).items() if k in in_label[method]}
        # Revisions tell rows apart only within a column.
        namesakes = (run.settings for run in column if run.settings["method.name"] == method)
        if len({settings["revision"] for settings in namesakes}) == 1:
            detail.pop("revision", None)
        return Entry(
            key, method_names[method], names.phrases(detail), _distinct(runs, across), metric
        )

    return [_told_apart([entry(own, part) for own in split(part)]) for part in parts]


def _columns(runs: Sequence[Run], metric: str, across: str | None) -> list[Column]:
    level, columns = _Level(_COLUMN, (across or "",)), []
    parts = sorted(
        level.split(runs), key=lambda p: list(names.SCENARIOS).index(p[0].settings["scenario"])
    )
    telling = level.differing(parts) - {"scenario"}
    for (first, *_), entries in zip(parts, _entries(parts, metric, across), strict=True):
        scenario, own = first.settings["scenario"], level.some(first, telling)
        key = f"{_SCENARIO_KEYS[scenario]} {settings_text(own)}".strip()
        if first.settings["train.steps"]:
            own.pop("train.epochs", None)
        label = names.qualified(names.SCENARIOS[scenario], names.phrases(own))
        columns.append(Column(key, label, entries))
    counts = collections.Counter(column.label for column in columns)
    return [c._replace(label=c.key) if counts[c.label] > 1 else c for c in columns]


def _setup(shown: Mapping[str, Any]) -> str:
    """The network and the other settings of a table, in words."""
    model = {k: v for k, v in shown.items() if k.startswith("model.") and k != "model.name"}
    network = names.qualified(names.model_name(shown["model.name"]), names.phrases(model))
    titled = ("model.", "stream.kind", "stream.tasks")
    others = {k: v for k, v in shown.items() if not k.startswith(titled)}
    return ", ".join(filter(None, (network, names.phrases(others))))


def compare(runs: Sequence[Run], across: str | None = None) -> list[Comparison]:
    """Sorts runs into tables. With `across`, an entry holds the runs at all values of that key."""
    prefixes = (*_TABLE, "validation.first_tasks") if across else _TABLE
    table, column = _Level(prefixes, (*_PLACES, across or "")), _Level(("train.",), (across or "",))
    parts, comparisons = table.split(runs), []
    for part in parts:
        first, settings = part[0], part[0].settings
        count = "" if across == "stream.tasks" else f"{settings['stream.tasks']} "
        key = f"{settings['data.source']}, {count}{settings['stream.kind']} tasks"
        same = column.of(first).keys() - column.differing(column.split(part))
        same -= {"train.epochs"} if settings["train.steps"] else set()
        model = {key for key in settings if key.startswith("model.")}
        shown = (model | table.differing(parts)) - {"quick"}
        protocol = f"{table.text(first, shown)} {column.text(first, same)}".strip()

        # A reader needs only what tells a table from the others on its benchmark.
        name = names.benchmark_name(settings)
        namesakes = [p for p in parts if names.benchmark_name(p[0].settings) == name]
        unusual = {k for k, usual in _USUAL.items() if settings.get(k, usual) != usual}
        unsaid = _USUAL.keys() - unusual
        telling = (model - unsaid | unusual | table.differing(namesakes)) - {"quick"}
        setup = _setup(column.some(first, same - unsaid) | table.some(first, telling))
        tasks = [names.count(settings["stream.tasks"], "task")] if count else []
        detail = ", ".join([*tasks, "quick run"] if settings["quick"] else tasks)
        if settings["quick"]:
            key += " (quick run)"
        comparisons += [
            Comparison(key, protocol, name, detail, setup, metric, _columns(part, metric, across))
            for metric in dict.fromkeys(first.metrics)
        ]
    return comparisons
