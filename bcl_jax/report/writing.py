"""From run folders to the files of a report: which tables and figures they get, and their names."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bcl_jax.common.errors import UserError, check_choice
from bcl_jax.common.files import csv_bytes, digest, slug, write_bytes
from bcl_jax.report import curve_figures, markup, score_figures, tables
from bcl_jax.report.comparisons import Comparison, Entry, Folders, RunFolder, compare, open_workdirs
from bcl_jax.report.error_bars import ERRORS, Errors
from bcl_jax.report.markup import Picture
from bcl_jax.report.plotting import replace_all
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
                yield _named(picture, _word(entry.label) if len(panel.entries) > 1 else "")


def column_figures(
    comparison: Comparison, prefix: str, errors: str, main: bool = False
) -> Iterator[Picture]:
    """Those of each column of a table. With `main`, only the few that a run keeps."""
    for heading, entries in comparison.columns.items():
        healthy = [entry for entry in entries if entry.runs]
        if shown := _best(healthy, MAX_LINES):
            cut = f", best {len(shown)} of {len(healthy)}" if shown != healthy else ""
            column = _word(heading.lower()) if len(comparison.columns) > 1 else ""
            panel = Panel(comparison, heading + cut, shown, errors)
            for picture in filter(None, _panel_figures(panel, main)):
                yield _named(picture, prefix, column)


def sweep_figures(workdirs: Sequence[RunFolder], errors: str) -> Iterator[Picture]:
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
                    cut = f", first {MAX_LINES} of {len(lines)}" if len(lines) > MAX_LINES else ""
                    panel = Panel(comparison, heading + cut, lines[:MAX_LINES], errors)
                    yield _named(score_figures.across(panel, key), f"sweep{next(numbers)}")


MAX_MAIN_FIGURES = 8


def _compared(workdirs: Sequence[RunFolder]) -> list[tuple[str, Comparison]]:
    """Each table, with the start of its figures' names."""
    found = compare([run for workdir in workdirs for run in workdir.reported()])
    return [(f"table{n}" if len(found) > 1 else "", one) for n, one in enumerate(found, 1)]


def write_main_figures(workdir: Path) -> None:
    """Draws the few figures that every run leaves in `figures/`."""
    workdirs = open_workdirs(workdir)
    own = (column_figures(one, prefix, "std", main=True) for prefix, one in _compared(workdirs))
    pictures = itertools.chain(sweep_figures(workdirs, "std"), itertools.chain.from_iterable(own))
    replace_all(list(itertools.islice(pictures, MAX_MAIN_FIGURES)), workdir / "figures")


def write_report(
    runs: Folders,
    out: str | os.PathLike[str],
    *,
    errors: Errors = "std",
    baseline: str | None = None,
) -> str:
    """Writes tables, figures and one HTML page that compare finished runs.

    Args:
        runs: workdirs, or folders of workdirs. No data, config or code is needed.
        out: the folder that gets tables.md, tables.csv, tables.tex, report.html and figures/.
        errors: the error bars. "std" is the population standard deviation, "sem" the standard error
            of the mean, and "ci95" the half-width of the 95% t-interval.
        baseline: the method or row that the others are paired with. By default bcl, or the first.

    Returns:
        The tables in Markdown.

    Raises:
        UserError: if no run in those folders has finished.

    Examples:
        A checkout holds the recorded runs of the published benchmarks:

        >>> import bcl_jax, pathlib, tempfile
        >>> recorded = pathlib.Path(bcl_jax.__file__).parents[1] / "benchmarks/reproduction"
        >>> with tempfile.TemporaryDirectory() as out:
        ...     tables = bcl_jax.write_report([recorded / "smnist_icl-adam"], out, errors="sem")
        >>> "| adam " in tables, "standard error" in tables
        (True, True)
    """
    check_choice("kind of error bar", errors, ERRORS)
    workdirs, folder = open_workdirs(runs), Path(out).expanduser()
    if not (found := _compared(workdirs)):
        raise UserError("No run in those folders has finished yet.")
    if baseline is not None:
        entries = [e for _, one in found for column in one.columns.values() for e in column]
        check_choice(
            "baseline", baseline, {n for e in entries for n in (e.label, e.settings["method.name"])}
        )
    cells = [list(tables.cells(one, errors, baseline)) for _, one in found]
    grids = [list(tables.tables(one, own)) for (_, one), own in zip(found, cells, strict=True)]
    every = list(itertools.chain(*grids))
    text = "\n".join(map(markup.markdown, every))
    write_bytes(folder / "tables.md", text.encode())
    write_bytes(folder / "tables.tex", "\n".join(map(markup.latex, every)).encode())
    write_bytes(folder / "tables.csv", csv_bytes([tables.Cell._fields, *itertools.chain(*cells)]))
    sections = [
        (one.title, own, list(column_figures(one, prefix, errors)))
        for (prefix, one), own in zip(found, grids, strict=True)
    ]
    if pictures := list(sweep_figures(workdirs, errors)):
        sections.append(("Sweeps", [], pictures))
    write_bytes(folder / "report.html", markup.page(sections).encode())
    replace_all([picture for *_, own in sections for picture in own], folder / "figures")
    return text
