"""Which figures a report gets, and the names of their files."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bcl_jax.common.files import digest
from bcl_jax.report import curve_figures, score_figures
from bcl_jax.report.comparisons import Column, Comparison, Entry, compare
from bcl_jax.report.folders import Run, RunFolder
from bcl_jax.report.markup import Picture
from bcl_jax.report.plotting import Look, Panel
from bcl_jax.report.trade_off import trade_off
from bcl_jax.store.keys import RADII
from bcl_jax.store.results import grouped
from bcl_jax.store.selection import candidates

MAX_LINES = 12
"""The most entries in one figure."""
MAX_DETAILED = 3
"""The most entries of a column that get figures of their curves."""
Sweep = tuple[str, Comparison]
"""A setting, and entries that hold the runs at several of its values."""


def _best(entries: Sequence[Entry], count: int) -> list[Entry]:
    """The `count` entries with the best final scores, in their own order."""
    gains = [np.mean(e.values("final")) * (1 if e.metric == "accuracy" else -1) for e in entries]
    return [entries[index] for index in sorted(np.argsort(gains)[-count:])]


def _word(text: str) -> str:
    """A part of a file's name that stands for this text and no other, and that LaTeX can read."""
    word = re.sub(r"[^a-z0-9_-]", "_", text.lower()[:30])
    return word if word == text else f"{word}_{digest(text)[:4]}"


def _panel_figures(panel: Panel, prefix: str) -> Iterator[Picture]:
    yield panel.picture(f"{prefix}tasks", score_figures.over_tasks)
    yield panel.picture(f"{prefix}matrix", score_figures.matrices)
    entries = panel.entries
    for name, draw, able in (
        ("forgetting", score_figures.forgetting, [e for e in entries if e.values("forgetting")]),
        ("switches", curve_figures.switches, list(filter(curve_figures.switch_curves, entries))),
    ):
        if able:
            yield panel._replace(entries=able).picture(prefix + name, draw)
    confused = [e for e in entries if e.metric == "accuracy" and any(r.confusion for r in e.runs)]
    recorded = list(filter(curve_figures.curves_of, entries))
    playing = list(filter(curve_figures.game_curves, entries))
    with_images = [entry for entry in playing if entry.runs[0].images]
    for name, draw, able, most in (
        ("confusion", score_figures.confusion, confused, MAX_LINES),
        ("training", curve_figures.training, recorded, MAX_DETAILED),
        ("game", curve_figures.game, playing, MAX_DETAILED),
        ("perturbed", curve_figures.perturbed, with_images, MAX_DETAILED),
    ):
        for entry in _best(able, most):
            word = f"{_word(entry.key)}-" if len(entries) > 1 else ""
            yield panel._replace(entries=[entry]).picture(prefix + word + name, draw)


def column_figures(comparison: Comparison, prefix: str, look: Look) -> Iterator[Picture]:
    """The figures of each column of a table."""
    for column in comparison.columns:
        if healthy := [entry for entry in column.entries if entry.runs]:
            cut = f"best {MAX_LINES} of {len(healthy)}" if len(healthy) > MAX_LINES else ""
            word = f"{_word(column.key.lower())}-" if len(comparison.columns) > 1 else ""
            panel = Panel(comparison, column, _best(healthy, MAX_LINES), look, cut)
            yield from _panel_figures(panel, prefix + word)


def sweeps(workdirs: Sequence[RunFolder]) -> list[Sweep]:
    """A sweep for each swept number, and for the memory's size, which varies between workdirs."""
    runs = [Run(workdir, record) for workdir in workdirs for record in candidates(workdir.results)]
    runs = [run for run in runs if len(set(run.metrics)) == 1]
    keys = {key for workdir in workdirs for key in workdir.results["config"]["sweep"]}
    # Scores after different numbers of tasks cannot share an axis.
    stages = grouped(runs, lambda run: run.settings["validation.first_tasks"])

    def belongs(run: Run, key: str) -> bool:
        """Beside the curves of a radius stand the methods that have none."""
        is_baseline = key in RADII and all(run.settings.get(radius) is None for radius in RADII)
        return is_baseline or type(run.settings.get(key)) in (int, float)

    return [
        (key, comparison)
        for key in sorted(keys | {"method.memory_size"})
        for own in stages
        for comparison in compare([run for run in own if belongs(run, key)], key)
    ]


def _shows_trade_off(entry: Entry) -> bool:
    # Where validation data chooses, only a winner may show its test scores.
    tested = not any(run.workdir.validated for run in entry.runs)
    return tested and bool(entry.values("forgetting") and entry.values("generalization"))


def _sweep_panel(
    comparison: Comparison, column: Column, entries: Sequence[Entry], look: Look, key: str
) -> Panel:
    cut = f"first {MAX_LINES} of {len(entries)}" if len(entries) > MAX_LINES else ""
    return Panel(comparison, column, entries[:MAX_LINES], look, cut, key)


def sweep_figures(found: Iterable[Sweep], look: Look) -> Iterator[Picture]:
    """Figures for each column in which an entry has several values of the swept setting."""
    counts = collections.Counter[str]()
    for key, comparison in found:
        for column in comparison.columns:
            lines = [e for e in column.entries if len({r.settings.get(key) for r in e.runs}) > 1]
            if key in RADII and any(map(_shows_trade_off, lines)):
                counts["tradeoff"] += 1
                name = f"tradeoff{counts['tradeoff']}" if counts["tradeoff"] > 1 else "tradeoff"
                entries = list(filter(_shows_trade_off, column.entries))
                yield _sweep_panel(comparison, column, entries, look, key).picture(name, trade_off)
            if lines:
                counts[key] += 1
                panel = _sweep_panel(comparison, column, lines, look, key)
                name = f"sweep{counts[key]}-{_word(key.replace('.', '_'))}"
                yield panel.picture(name, score_figures.across)
