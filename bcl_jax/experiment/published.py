"""The published accuracies that this library's runs can be compared with.

published.csv holds, for each method and scenario, the BCL authors' log of a whole run. Where that
ran 4 epochs it also holds the figure of Hsu et al., and for LwF, DGR and RtF van de Ven's.
"""

import csv
import math
from pathlib import Path
from typing import NamedTuple

SOURCES = {
    "bcl_logs": "logs in github.com/krm9c/Balanced-Continual-Learning",
    "hsu": "Hsu et al. 2018 (arXiv:1810.12488), Table 2",
    "van_de_ven": "van de Ven & Tolias 2018 (arXiv:1809.10635), Tables 3 and 4",
}
MNIST_SHA256 = "d196c623c750515bf73ed63c7cdc9d439ef5205e6e397fe3d5e701c9a178a50d"
"""The `fingerprint` of the data that all the figures are for."""


class Published(NamedTuple):
    """One figure, in percent. `std` is the standard deviation of its runs: 0 for a single one."""

    config: str
    method: str
    memory: int | None
    epochs: int | None
    mean: float
    std: float
    runs: int
    source: str

    def tolerance(self, seeds: int) -> float:
        """How far a mean of `seeds` runs may lie from it: max(0.5, 3·σ·√(1/n + 1/n_published))."""
        return max(0.5, 3 * self.std * math.sqrt(1 / seeds + 1 / self.runs))


def published_figures() -> list[Published]:
    """Every figure that ships with the package."""

    def parse(row: dict[str, str]) -> Published:
        runs = int(row["runs"])
        return Published(
            config=f"{row['benchmark']}_{row['scenario']}",
            method=row["method"],
            memory=int(row["memory"]) if row["memory"] else None,
            epochs=int(row["epochs"]) if row["epochs"] else None,
            mean=float(row["mean"]),
            std=float(row["std"] or 0) or float(row["standard_error"] or 0) * math.sqrt(runs),
            runs=runs,
            source=row["source"],
        )

    lines = Path(__file__).with_suffix(".csv").read_text(encoding="utf-8").splitlines()
    return [parse(row) for row in csv.DictReader(lines)]
