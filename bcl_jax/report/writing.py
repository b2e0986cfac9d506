"""From run folders to the files of a report."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from bcl_jax.errors import UserError, check_choice
from bcl_jax.files import csv_bytes, write_bytes
from bcl_jax.report import markup, tables
from bcl_jax.report.canvas import replace_all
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
    replace_all(list(itertools.islice(pictures, MAX_MAIN_FIGURES)), workdir / "figures")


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
