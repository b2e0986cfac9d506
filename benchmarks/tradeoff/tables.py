"""The study's tables, from the records in a folder."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.report.markup import markdown_grid
from bcl_jax.report.measures import mean_and_error
from benchmarks.tradeoff import cifar
from benchmarks.tradeoff.streams import CASES
from benchmarks.tradeoff.study import (
    BASELINES,
    LEAD_NAMES,
    LONGER,
    NO_GROWTH,
    PLAYERS,
    RADII,
    Record,
    chosen,
    read_record,
)

PAIRS = ("ascent", "off"), ("random", "off"), ("ascent", "random"), ("lead", "random")

Row = Mapping[str, Any]
Lines = Iterator[list[str]]


def _values(row: Row, measure: str) -> np.ndarray:
    """Each seed's accuracy in percent, or its squared error."""
    return np.array(row[measure]) * (100 if row["metric"] == "accuracy" else 1)


def _mean(row: Row, measure: str) -> str:
    mean, deviation = mean_and_error(_values(row, measure), "std")
    return f"{mean:z.2f}" + ("" if np.isnan(deviation) else f" ± {deviation:.2f}")


def _difference(one: Row, other: Row, measure: str) -> str:
    mean, error = mean_and_error(_values(one, measure) - _values(other, measure), "ci95")
    return f"{mean:+z.2f} ± {error:.2f}"


def _measures(name: str) -> tuple[str, ...]:
    return ("final", "generalization") if CASES[name].drifts else ("final",)


def _best(name: str, record: Record, *rows: str) -> str:
    return "{} {}".format(*chosen(record, rows, CASES[name].drifts))


def _winners(name: str, record: Record) -> dict[str, str]:
    """The test row that validation data chose for each player, for the leads and each baseline."""
    rows = {"off": "off 0.0"} | {own: _best(name, record, own) for own in PLAYERS}
    rows[LONGER] = rows["random"].replace("random", LONGER)
    if any(row.startswith(NO_GROWTH) for row in record["test"]):
        rows[NO_GROWTH] = _best(name, record, NO_GROWTH)
    rows["lead"] = _best(name, record, *LEAD_NAMES)
    return rows | {own: _best(name, record, own) for own in (*BASELINES, "linear")}


def _scores(name: str, record: Record) -> Lines:
    for number, row in enumerate(_winners(name, record).values()):
        own, (label, _, value) = record["test"][row], row.rpartition(" ")
        ahead = _mean(own, "generalization") if CASES[name].drifts else ""
        setting = "" if label == "off" else f"{float(value):g}"
        scores = _mean(own, "final"), _mean(own, "forgetting"), ahead
        yield ["" if number else name, label.replace("adam", "fine-tuning"), setting, *scores]


def _differences(name: str, record: Record) -> Lines:
    rows = {group: record["test"][row] for group, row in _winners(name, record).items()}
    for measure in _measures(name):
        yield [name, measure, *(_difference(rows[a], rows[b], measure) for a, b in PAIRS)]


def _radii(name: str, record: Record) -> Lines:
    for measure in _measures(name):
        rows = [[record["test"][f"{player} {radius}"] for radius in RADII] for player in PLAYERS]
        for player, own in zip(PLAYERS, rows, strict=True):
            yield [name, measure, player, *(f"{_values(row, measure).mean():.2f}" for row in own)]
        pairs = zip(rows[0], rows[1], strict=True)
        yield ["", "", "difference", *(_difference(*pair, measure) for pair in pairs)]


def _leads(name: str, record: Record) -> Lines:
    rows = [_best(name, record, own) for own in (*PLAYERS, *LEAD_NAMES)]
    for measure in _measures(name):
        means = [_values(record["validation"][row], measure).mean() for row in rows]
        cells = (f"{mean:.2f} at {row.split()[1]}" for mean, row in zip(means, rows, strict=True))
        yield [name, measure, *cells]


def _times(name: str, record: Record) -> Lines:
    timing, longer = record["timing"], record["test"][_winners(name, record)[LONGER]]
    updates = timing["off 0.0"]["updates"], longer["updates"]
    yield [
        name,
        *(f"{row['seconds']:.1f}" for row in timing.values()),
        *map("{:,}".format, updates),
    ]


_TABLES = {
    "scores": (_scores, ["Player 1 or method", "Chosen", "Final", "Forgetting", "Generalization"]),
    "differences": (_differences, ["Score", *(" − ".join(pair) for pair in PAIRS)]),
    "radii": (_radii, ["Score", "Player 1", *map(str, RADII)]),
    "leads": (_leads, ["Score", *PLAYERS, *LEAD_NAMES]),
    "times": (_times, ["Off", "Ascent", "Random", "Updates", "Updates, longer"]),
}


def tables(folder: Path) -> dict[str, str]:
    """Each table by its marker in the docs. A stream has rows once its last run is recorded."""
    records = {name: read_record(folder / f"{name}.json") for name in CASES}
    records = {n: r for n, r in records.items() if any(LONGER in row for row in r.get("test", ()))}
    grids = {
        marker: [["Stream", *header], *(row for own in records.items() for row in lines(*own))]
        for marker, (lines, header) in _TABLES.items()
    }
    made = {f"tradeoff_{marker}": markdown_grid(rows) for marker, rows in grids.items()}
    return made | {"tradeoff_cifar": cifar.table(folder)}
