"""The runs of the study, and the record of their scores.

A record maps a stage to its rows, and a row to each seed's measures. A row is named after its
player or method, and its radius, learning rate or penalty: "ascent 0.2".
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import bcl_jax
from bcl_jax.common.files import plain_numbers, write_json
from bcl_jax.experiment.build import make_recipe, make_stream
from bcl_jax.experiment.config import Settings, update
from benchmarks.tradeoff.leads import LEADS
from benchmarks.tradeoff.linear import PENALTIES, linear_scores
from benchmarks.tradeoff.streams import Case, data_of

SEEDS = {"timing": (100, 101), "validation": (100, 101), "test": tuple(range(10))}
PLAYERS, RADII = ("ascent", "random"), (0.1, 0.2, 0.4, 0.8, 1.6)
LEAD_NAMES = tuple(lead.__name__ for lead in LEADS)
BASELINES, RATES = ("er", "adam"), (0.0001, 0.0003, 0.001, 0.003)
LONGER, NO_GROWTH = "random, longer", "random, no growth"
RADIUS, RATE, OFF = "method.relative_radius", "optimizer.learning_rate", {"method.ascent_steps": 0}
EQUAL_NOISE = {"method.player": "random", "method.growth": 0.0}

Rows = dict[str, dict[str, Any]]
Record = dict[str, Rows]


def read_record(path: Path) -> Record:
    return json.loads(path.read_bytes()) if path.exists() else {}


def chosen(record: Record, names: Sequence[str], drifts: bool) -> tuple[str, float]:
    """The name and value of the best of these rows, by the validation scores that matter."""
    rows = {r: own for r, own in record["validation"].items() if r.rpartition(" ")[0] in names}
    rows = {row: own for row, own in rows.items() if None not in own["final"]}  # Diverged.

    def merit(row: str) -> float:
        own = rows[row]
        sign = -1 if own["metric"] == "mse" else 1
        measures = ["final", "generalization"] if drifts else ["final"]
        return sign * float(np.mean([own[measure] for measure in measures]))

    name, value = max(rows, key=merit).rsplit(" ", 1)
    return name, float(value)


class Study:
    """Fills the record of one stream with the rows that it lacks."""

    def __init__(self, case: Case, folder: Path, path: Path) -> None:
        self.case, self.folder, self.path, self.record = case, folder, path, read_record(path)

    def _add(self, stage: str, row: str, scores: np.ndarray, metrics: Any, **more: Any) -> None:
        measures = {
            "final": bcl_jax.average_accuracy(scores),
            "forgetting": bcl_jax.forgetting(scores, metrics),
            "generalization": bcl_jax.generalization(scores),
        }
        rounded = {name: plain_numbers(values.round(5)) for name, values in measures.items()}
        self.record.setdefault(stage, {})[row] = {"metric": metrics[0], **rounded, **more}
        write_json(self.path, self.record)

    def run(
        self, stage: str, name: str, values: Sequence[float], settings: Settings | None = None
    ) -> None:
        """The rows of a player, a baseline or the linear model, at each of `values`."""
        values = [v for v in values if f"{name} {v}" not in self.record.get(stage, {})]
        if not values:
            return
        print(self.path.stem, stage, name, *values, file=sys.stderr)
        config = self.case.configured(self.folder, name if name in BASELINES else None)
        player = f"benchmarks.tradeoff.leads:{name}" if name in LEAD_NAMES else name
        is_player = name in PLAYERS + LEAD_NAMES
        update(config, {"method.player": player} if is_player else settings or {})
        key = RATE if name in BASELINES else RADIUS
        update(config, {key: values[0]})
        data = data_of(config, validate=stage != "test")
        stream, seeds = make_stream(config, data), SEEDS[stage]
        if name == "linear":
            for value in values:
                scores = linear_scores(data, stream, value)[None]
                self._add(stage, f"{name} {value}", scores, stream.metrics)
            return
        # Two runs at a time, which is one on each core.
        outcome = make_recipe(config).sweep(stream, seeds=seeds, grid={key: values}, runs_at_once=2)
        more: dict[str, Any] = {"updates": outcome.updates}
        if stage == "timing":
            more |= {"seconds": round(outcome.timing["train_seconds"], 2), "tasks": len(stream)}
        for value, scores in zip(values, np.split(outcome.scores, len(values)), strict=True):
            self._add(stage, f"{name} {value}", scores, stream.metrics, **more)

    def timing(self) -> None:
        self.run("timing", "off", [0.0], OFF)
        for player in PLAYERS:
            self.run("timing", player, [0.2])

    def validation(self) -> None:
        self.run("validation", "off", [0.0], OFF)
        for name in PLAYERS:
            self.run("validation", name, RADII)
        for name in LEAD_NAMES:
            self.run("validation", name, RADII[:-1])
        for name in BASELINES:
            self.run("validation", name, RATES)
        self.run("validation", "linear", PENALTIES)
        if self.case.method == "bcl_plus":
            self.run("validation", NO_GROWTH, RADII, EQUAL_NOISE)

    def test(self) -> None:
        self.run("test", "off", [0.0], OFF)
        for name in PLAYERS:
            self.run("test", name, RADII)
        for names in LEAD_NAMES, *([name] for name in (*BASELINES, "linear")):
            name, value = chosen(self.record, names, self.case.drifts)
            self.run("test", name, [value])
        if self.case.method == "bcl_plus":
            _, radius = chosen(self.record, [NO_GROWTH], self.case.drifts)
            self.run("test", NO_GROWTH, [radius], EQUAL_NOISE)
        # Noise can save no more time than switching player 1 off does.
        ascent, off = (self.record["timing"][row] for row in ("ascent 0.2", "off 0.0"))
        steps = round(off["updates"] / off["tasks"] * ascent["seconds"] / off["seconds"])
        _, radius = chosen(self.record, ["random"], self.case.drifts)
        self.run("test", LONGER, [radius], {"method.player": "random", "train.steps": steps})
