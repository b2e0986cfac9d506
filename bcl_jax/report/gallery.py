"""Which figures a set of runs gets, and their names."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bcl_jax.files import digest, slug
from bcl_jax.report import curve_figures, score_figures
from bcl_jax.report.comparisons import Comparison, Entry, compare
from bcl_jax.report.markup import Picture
from bcl_jax.report.runs import Workdir
from bcl_jax.report.score_figures import Panel

MAX_LINES = 12
"""The most entries in one figure."""
MAX_DETAILED = 3
"""The most entries of a column that get figures of their own."""


def _best(entries: Sequence[Entry], count: int) -> list[Entry]:
    """The `count` with the best final scores, in their own order."""
    if len(entries) <= count:
        return list(entries)
    gains = [
        np.mean(list(e.finals.values())) * (1 if e.metric == "accuracy" else -1) for e in entries
    ]
    return [entries[index] for index in sorted(np.argsort(gains)[-count:])]


def _word(text: str) -> str:
    """A part of a file's name that stands for this text and no other."""
    word = slug(text.lower(), 30)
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
    for draw, entries in (
        (curve_figures.training, panel.entries),
        (curve_figures.game, playing),
        (curve_figures.perturbed, playing),
    ):
        for entry in _best(entries, 1 if main else MAX_DETAILED):
            if picture := draw(panel, entry):
                yield _named(picture, _word(entry.label) * (len(panel.entries) > 1))


def column_figures(
    comparison: Comparison, prefix: str, errors: str, main: bool = False
) -> Iterator[Picture]:
    """Those of each column of a table. With `main`, only the few that a run keeps."""
    for heading, entries in comparison.columns.items():
        healthy = [entry for entry in entries if entry.runs]
        if shown := _best(healthy, MAX_LINES):
            cut = f", best {len(shown)} of {len(healthy)}" * (shown != healthy)
            column = _word(heading.lower()) * (len(comparison.columns) > 1)
            panel = Panel(comparison, heading + cut, shown, errors)
            for picture in filter(None, _panel_figures(panel, main)):
                yield _named(picture, prefix, column)


def sweep_figures(workdirs: Sequence[Workdir], errors: str) -> Iterator[Picture]:
    """For each swept number, and for the memory's size, which also varies between workdirs."""
    runs = [run for workdir in workdirs for run in workdir.swept() if len(set(run.metrics)) == 1]
    keys = {key for workdir in workdirs for key in workdir.results["config"]["sweep"]}
    for key in sorted(keys | {"method.memory_size"}):
        numbers = itertools.count(1)
        for comparison in compare(
            [r for r in runs if type(r.settings.get(key)) in (int, float)], key
        ):
            for heading, entries in comparison.columns.items():
                lines = [e for e in entries if len({run.settings[key] for run in e.runs}) > 1]
                if lines:
                    cut = f", first {MAX_LINES} of {len(lines)}" * (len(lines) > MAX_LINES)
                    panel = Panel(comparison, heading + cut, lines[:MAX_LINES], errors)
                    yield _named(score_figures.across(panel, key), f"sweep{next(numbers)}")
