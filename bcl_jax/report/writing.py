"""From run folders to the files of a report."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from bcl_jax.errors import UserError, check_choice
from bcl_jax.files import csv_bytes, write_bytes
from bcl_jax.report import markup, tables
from bcl_jax.report.canvas import save
from bcl_jax.report.comparisons import Comparison, compare
from bcl_jax.report.gallery import column_figures, sweep_figures
from bcl_jax.report.runs import Folders, Workdir, open_workdirs
from bcl_jax.report.spread import ERRORS, Errors

MAX_MAIN_FIGURES = 8


def _compared(workdirs: Sequence[Workdir]) -> list[tuple[str, Comparison]]:
    """Each table, with the start of its figures' names."""
    found = compare([run for workdir in workdirs for run in workdir.reported()])
    return [(f"table{n}" * (len(found) > 1), one) for n, one in enumerate(found, 1)]


def write_main_figures(workdir: Path) -> None:
    """Draws the few figures that every run leaves in `figures/`."""
    workdirs = open_workdirs(workdir)
    own = (column_figures(one, prefix, "std", main=True) for prefix, one in _compared(workdirs))
    pictures = itertools.chain(sweep_figures(workdirs, "std"), itertools.chain.from_iterable(own))
    for picture in itertools.islice(pictures, MAX_MAIN_FIGURES):
        save(picture, workdir / "figures")


def write_report(
    runs: Folders,
    out: str | os.PathLike[str],
    *,
    errors: Errors = "std",
    baseline: str | None = None,
) -> str:
    """Writes tables, figures and one HTML page into the folder `out`. Returns the Markdown tables.

    Args:
        runs: workdirs, or folders of workdirs. No data, config or code is needed.
        out: gets tables.md, tables.csv, tables.tex, report.html and figures/.
        errors: the bars: standard deviation, standard error, or 95% interval.
        baseline: the method or row that the others are paired with. By default bcl, or the first.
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
    cells, sections = [], []
    for prefix, comparison in found:
        cells += (own := list(tables.cells(comparison, errors, baseline)))
        pictures = list(column_figures(comparison, prefix, errors))
        sections.append((comparison.title, list(tables.tables(comparison, own)), pictures))
    if pictures := list(sweep_figures(workdirs, errors)):
        sections.append(("Sweeps", [], pictures))
    grids = [table for _, own_tables, _ in sections for table in own_tables]
    text = "\n".join(map(markup.markdown, grids))
    write_bytes(folder / "tables.md", text.encode())
    write_bytes(folder / "tables.tex", "\n".join(map(markup.latex, grids)).encode())
    write_bytes(folder / "tables.csv", csv_bytes([tables.Cell._fields, *cells]))
    write_bytes(folder / "report.html", markup.page(sections).encode())
    for picture in itertools.chain.from_iterable(pictures for *_, pictures in sections):
        save(picture, folder / "figures")
    return text
