"""Online CIFAR-100: both players on the shortened stream, and the best row on the full one."""

from pathlib import Path

import numpy as np

from bcl_jax.experiment.config import Settings
from bcl_jax.report.markup import markdown_grid
from benchmarks.plus import cells
from benchmarks.plus.online import SHORT, TEST
from benchmarks.tradeoff.streams import Case
from benchmarks.tradeoff.study import OFF, PLAYERS, RADIUS, Record, Study, chosen, read_record

SHORTENED = Case("scifar100_online", "bcl_plus", "cifar100", SHORT, drifts=False)
LAYERS = {"inputs": None, "last hidden layer": "_BasicBlock_7"}
RADII = 0.1, 0.4
ROWS: dict[str, Settings] = {"off": OFF} | {
    f"{player}, {place}": {"method.player": player, "method.layer": layer}
    for place, layer in LAYERS.items()
    for player in PLAYERS
}
# As many as Zhang et al. 2022 take.
TEN = {f"{name}, ten updates": {**ROWS[name], "method.updates_per_batch": 10} for name in ROWS}


def _best(record: Record) -> tuple[str, float]:
    """The best row with three updates a batch, or the same with ten if that is better."""
    name, _ = chosen(record, list(ROWS), drifts=False)
    return chosen(record, [name, f"{name}, ten updates"], drifts=False)


def _full_stream(record: Record, out: Path, data: Path | None = None) -> cells.Cell:
    name, radius = _best(record)
    settings = {**(ROWS | TEN)[name], RADIUS: radius, **TEST, "data.dir": data and str(data)}
    return out / "cifar100_full", cells.configured("scifar100_online:bcl_plus", settings)


def run(folder: Path, out: Path) -> None:
    study = Study(SHORTENED, folder, out / "cifar100.json")
    for name, settings in ROWS.items():
        for radius in [0.0] if name == "off" else RADII:
            study.run("validation", name, [radius], settings)
    for player in (*PLAYERS, "off"):
        names = [name for name in ROWS if name.startswith(player)]
        name, radius = chosen(study.record, names, drifts=False)
        name += ", ten updates"
        study.run("validation", name, [radius], TEN[name])
    cells.complete(*_full_stream(study.record, out, folder / SHORTENED.path))


def table(out: Path) -> str:
    grid = [["Player 1", "Radius", "Validation accuracy", "Seed 100", "Seed 101", "Full stream"]]
    if record := read_record(out / "cifar100.json"):
        best = _best(record)
        full = cells.format_accuracy(cells.finished(*_full_stream(record, out)))
        for row, own in record["validation"].items():
            (name, radius), finals = row.rsplit(" ", 1), 100 * np.array(own["final"], float)
            scores = ("diverged" if np.isnan(s) else f"{s:.2f}" for s in (finals.mean(), *finals))
            grid.append([name, radius, *scores, full if (name, float(radius)) == best else ""])
    return markdown_grid(grid)
