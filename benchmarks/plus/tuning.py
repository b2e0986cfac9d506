"""Equal tuning: each method tries every learning rate with each value of one more setting."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from bcl_jax.experiment.config import Settings
from bcl_jax.report.markup import markdown_grid
from benchmarks.plus import cells
from benchmarks.plus.sweeps import RATE


class Tuned(NamedTuple):
    method: str
    settings: Settings
    """It states all that any trial tunes, so that no shipped value moves the runs."""
    key: str
    values: list[object]

    def sweep(self, rates: Sequence[float]) -> Settings:
        return {"sweep": {RATE: list(rates), self.key: self.values}}


def trials_table(
    methods: Mapping[str, Tuned], rates: Sequence[float], trials: Callable[[str], cells.Cell]
) -> str:
    """The validation accuracy of each trial. `trials` gives a method's folder by its name."""
    rows = [["Method", "Setting", *(f"Learning rate {rate}" for rate in rates)]]
    for name, (_, _, key, values) in methods.items():
        results = cells.finished(*trials(name))
        for value in values:
            own = cells.format_trials(results, {key: value}, RATE, rates)
            rows.append([name, f"{cells.format_key(key)} {value}", *own])
    return markdown_grid(rows)
