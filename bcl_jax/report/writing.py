"""From run folders to the files of a report."""

import collections
import itertools
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bcl_jax.common.errors import UserError, check_choice
from bcl_jax.common.files import csv_bytes, user_path, write_bytes
from bcl_jax.report import latex, markup, measures
from bcl_jax.report.arrangement import Arrangement
from bcl_jax.report.comparisons import Comparison, compare
from bcl_jax.report.error_bars import ERRORS, Errors
from bcl_jax.report.figures import column_figures, styles, sweep_figures, sweeps
from bcl_jax.report.folders import Folders, RunFolder, open_workdirs
from bcl_jax.report.markup import Picture, Table
from bcl_jax.report.panels import Look
from bcl_jax.report.plotting import replace_all
from bcl_jax.report.tables import tables

COLUMNS = (*measures.METRICS, *measures.COSTS)
MAX_MAIN_FIGURES = 8

_log = logging.getLogger(__name__)


class Report(NamedTuple):
    """The text of a report: why any scores are withheld, and its tables."""

    notes: Sequence[str]
    tables: Sequence[Table]


def _compared(workdirs: Sequence[RunFolder]) -> list[Comparison]:
    return compare([run for workdir in workdirs for run in workdir.reported])


def _prefixed(comparisons: Sequence[Comparison]) -> list[tuple[Comparison, str]]:
    """Each, with the start of its figures' names."""
    several = len(comparisons) > 1
    return [(one, f"table{n}" if several else "") for n, one in enumerate(comparisons, 1)]


def _some(characters: Iterable[str]) -> str:
    first, *others = dict.fromkeys(characters)
    more = f" and {len(others)} more" if others else ""
    return f"{first!r} (U+{ord(first):04X}){more}"


def _save_figures(pictures: Sequence[Picture], folder: Path) -> None:
    replace_all(pictures, folder / "figures")
    if missing := "".join(picture.missing for picture in pictures):
        _log.warning(
            "Warning: no installed font has %s, so the figures show boxes in their place. Install "
            "one that has, as Noto Sans CJK has Chinese, Japanese and Korean, or use --label.",
            _some(missing),
        )


def write_main_figures(workdir: Path) -> None:
    """Draws the few figures that every run leaves in `figures/`."""
    workdirs = open_workdirs(workdir)
    found, swept = _compared(workdirs), sweeps(workdirs)
    look = Look("std", styles(found, swept), titled=True)
    own = (column_figures(one, prefix, look, main=True) for one, prefix in _prefixed(found))
    pictures = itertools.chain(sweep_figures(swept, look), itertools.chain.from_iterable(own))
    _save_figures(list(itertools.islice(pictures, MAX_MAIN_FIGURES)), workdir)


def _labelled(found: Sequence[Comparison], grids: Sequence[Sequence[Table]]) -> list[Table]:
    """All tables, each with a label of its own that names its benchmark."""
    counts, labelled = collections.Counter[str](), []
    for comparison, own in zip(found, grids, strict=True):
        for table in own:
            label = "-".join(re.findall(r"[a-z0-9]+", f"{comparison.name} {table.label}".lower()))
            counts[label] += 1
            number = f":{counts[label]}" if counts[label] > 1 else ""
            labelled.append(table._replace(label=label + number))
    return labelled


def _names(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


def make_report(
    runs: Folders, folder: Path, errors: str, arrangement: Arrangement, columns: Sequence[str]
) -> Report:
    """Writes the files of `write_report`."""
    check_choice("kind of error bar", errors, ERRORS)
    for name in columns:
        check_choice("column", name, COLUMNS)
    workdirs = open_workdirs(runs)
    notes = [note for workdir in workdirs for note in workdir.notes()]
    if not (found := _compared(workdirs)):
        raise UserError(" ".join(["No run in those folders has finished yet.", *notes]))
    arrangement.check(found)
    found = [arrangement.applied(one) for one in found]

    grids = [list(tables(one, arrangement, errors, columns)) for one in found]
    report = Report(notes, _labelled(found, grids))
    rows = (
        row
        for one in found
        for column in one.columns
        for row in measures.csv_rows(one, column, arrangement.baseline_of(column), errors)
    )
    write_bytes(folder / "tables.md", markup.markdown(*report).encode())
    write_bytes(folder / "tables.tex", (tex := latex.tables_file(*report)).encode())
    write_bytes(folder / "tables.csv", csv_bytes([measures.CSV_FIELDS, *rows]))

    swept = [(key, arrangement.applied(one)) for key, one in sweeps(workdirs)]
    look = Look(errors, styles(found, swept))
    sections = [
        (one.title, own, list(column_figures(one, prefix, look)))
        for (one, prefix), own in zip(_prefixed(found), grids, strict=True)
    ]
    if own_figures := list(sweep_figures(swept, look)):
        sections.append(("Sweeps", [], own_figures))
    pictures = [picture for *_, own in sections for picture in own]
    write_bytes(folder / "report.html", markup.page(notes, sections).encode())
    write_bytes(folder / "figures.tex", (captions := latex.figures_file(pictures)).encode())
    _save_figures(pictures, folder)
    if spelled := latex.spelled(tex + captions):
        _log.warning(
            "Warning: pdflatex lacks %s, so the LaTeX spells them by their codes. "
            "--label gives names of your choice.",
            _some(spelled),
        )
    return report


def write_report(
    runs: Folders,
    out: str | os.PathLike[str],
    *,
    errors: Errors = "std",
    baseline: str | None = None,
    labels: Mapping[str, str] | None = None,
    order: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> str:
    """Writes tables, figures and one HTML page that compare finished runs.

    A row goes by its label ("ER (memory 500)"), its method ("er" or "ER"), or its `method` in
    tables.csv ("er memory_size=500").

    Args:
        runs: workdirs, or folders of workdirs. No data, config or code is needed.
        out: the folder that gets tables.md, tables.csv, tables.tex, figures.tex, report.html and
            figures/.
        errors: the error bars. "std" is the sample standard deviation, "sem" the standard error
            of the mean, and "ci95" the half-width of the 95% t-interval.
        baseline: the method or row that the others are paired with. By default bcl, or the first.
        labels: new labels for methods, rows, scenarios or benchmarks, by their names.
        order: the methods or rows that come first, in tables and legends.
        columns: those of the table of scores, in place of the usual tables. They are "final",
            "pooled", "average_incremental", "anytime", "forgetting", "backward_transfer",
            "forward_transfer", "stored_examples", "stored_bytes", "updates" and "train_seconds".

    Returns:
        The tables in Markdown.

    Raises:
        UserError: if no run in those folders has finished, or if a name is unknown.

    Examples:
        A checkout holds the recorded runs of the published benchmarks:

        >>> import bcl_jax, pathlib, tempfile
        >>> recorded = pathlib.Path(bcl_jax.__file__).parents[1] / "benchmarks/reproduction"
        >>> with tempfile.TemporaryDirectory() as out:
        ...     tables = bcl_jax.write_report(
        ...         [recorded / "smnist_icl-adam"], out, labels={"adam": "Fine-tuning"}
        ...     )
        >>> "| Fine-tuning " in tables, "Split-MNIST" in tables
        (True, True)
    """
    arrangement = Arrangement(labels or {}, _names(order), baseline)
    report = make_report(
        runs, user_path(out, "the report's folder"), errors, arrangement, _names(columns)
    )
    return markup.markdown(*report)
