"""Which figures a report gets, and the names of their files."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bcl_jax.common.files import digest
from bcl_jax.report import curve_figures, score_figures
from bcl_jax.report.comparisons import Column, Comparison, Entry, compare
from bcl_jax.report.confusion_figure import confusion
from bcl_jax.report.folders import RunFolder
from bcl_jax.report.markup import Picture
from bcl_jax.report.panels import Look, Panel, Styles

MAX_LINES = 12
"""The most entries in one figure."""
MAX_DETAILED = 3
"""The most entries of a column that get figures of their curves."""
Sweep = tuple[str, Comparison]
"""A setting, and entries that hold the runs at several of its values."""


def _best(entries: Sequence[Entry], count: int) -> list[Entry]:
    """The `count` with the best final scores, in their own order."""
    if len(entries) <= count:
        return list(entries)
    gains = [np.mean(e.values("final")) * (1 if e.metric == "accuracy" else -1) for e in entries]
    return [entries[index] for index in sorted(np.argsort(gains)[-count:])]


def _healthy(column: Column) -> list[Entry]:
    return [entry for entry in column.entries if entry.runs]


def _word(text: str) -> str:
    """A part of a file's name that stands for this text and no other, and that LaTeX can read."""
    word = re.sub(r"[^a-z0-9_-]", "_", text.lower()[:30])
    return word if word == text else f"{word}_{digest(text)[:4]}"


def _named(picture: Picture, *words: str) -> Picture:
    return picture._replace(name="-".join(word for word in (*words, picture.name) if word))


def _panel_figures(panel: Panel, main: bool) -> Iterator[Picture | None]:
    yield score_figures.over_tasks(panel)
    yield score_figures.matrices(panel)
    if not main:
        yield score_figures.trade_off(panel)
        yield curve_figures.switches(panel)
    playing = [e for e in panel.entries if (c := e.runs[0].curve) and curve_figures.plays(c)]
    for draw, entries, most in (
        (confusion, panel.entries if panel.comparison.metric == "accuracy" else [], MAX_LINES),
        (curve_figures.training, panel.entries, MAX_DETAILED),
        (curve_figures.game, playing, MAX_DETAILED),
        (curve_figures.perturbed, playing, MAX_DETAILED),
    ):
        for entry in _best(entries, 1 if main else most):
            if picture := draw(panel, entry):
                yield _named(picture, _word(entry.key) if len(panel.entries) > 1 else "")


def column_figures(
    comparison: Comparison, prefix: str, look: Look, main: bool = False
) -> Iterator[Picture]:
    """Those of each column of a table. With `main`, only the few that a run keeps."""
    for column in comparison.columns:
        if shown := _best(healthy := _healthy(column), MAX_LINES):
            cut = f"best {len(shown)} of {len(healthy)}" if len(shown) < len(healthy) else ""
            word = _word(column.key.lower()) if len(comparison.columns) > 1 else ""
            for picture in _panel_figures(Panel(comparison, column, shown, look, cut), main):
                if picture:
                    yield _named(picture, prefix, word)


def sweeps(workdirs: Sequence[RunFolder]) -> list[Sweep]:
    """For each swept number, and for the memory's size, which also varies between workdirs."""
    runs = [run for workdir in workdirs for run in workdir.swept() if len(set(run.metrics)) == 1]
    keys = {key for workdir in workdirs for key in workdir.results["config"]["sweep"]}
    return [
        (key, comparison)
        for key in sorted(keys | {"method.memory_size"})
        for comparison in compare(
            [r for r in runs if type(r.settings.get(key)) in (int, float)], key
        )
    ]


def _lines(key: str, column: Column) -> list[Entry]:
    return [e for e in column.entries if len({run.settings[key] for run in e.runs}) > 1]


def sweep_figures(found: Iterable[Sweep], look: Look) -> Iterator[Picture]:
    numbers = collections.defaultdict[str, Iterator[int]](lambda: itertools.count(1))
    for key, comparison in found:
        for column in comparison.columns:
            if lines := _lines(key, column):
                cut = f"first {MAX_LINES} of {len(lines)}" if len(lines) > MAX_LINES else ""
                panel = Panel(comparison, column, lines[:MAX_LINES], look, cut, key)
                picture = score_figures.across(panel, _word(key.replace(".", "_")))
                yield _named(picture, f"sweep{next(numbers[key])}")


def styles(comparisons: Iterable[Comparison], found: Iterable[Sweep]) -> Styles:
    """Those of the lines in `column_figures` and `sweep_figures`."""
    drawn = [_best(_healthy(column), MAX_LINES) for one in comparisons for column in one.columns]
    return Styles(drawn + [_lines(key, c)[:MAX_LINES] for key, one in found for c in one.columns])
