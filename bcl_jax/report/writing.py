"""From run folders to the files of a report."""

import collections
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.console import Group

from bcl_jax.common.errors import UserError, check_choice
from bcl_jax.common.files import csv_bytes, user_path, write_bytes
from bcl_jax.report import markup
from bcl_jax.report.comparisons import Arrangement, Comparison, compare
from bcl_jax.report.figures import column_figures, sweep_figures, sweeps
from bcl_jax.report.folders import Folders, open_workdirs
from bcl_jax.report.markup import Table
from bcl_jax.report.measures import COLUMNS, ERRORS, Errors
from bcl_jax.report.plotting import Look, line_indices, replace_all
from bcl_jax.report.tables import csv_rows, tables


class Report(NamedTuple):
    """Why any scores are withheld, and a report's tables. A rich console can print it."""

    notes: Sequence[str]
    tables: Sequence[Table]

    def __rich__(self) -> Group:
        return Group(*self.tables, *map(markup.paragraph, self.notes))


def _with_prefixes(comparisons: Sequence[Comparison]) -> list[tuple[Comparison, str]]:
    """Each comparison, with the start of its figures' names."""
    several = len(comparisons) > 1
    return [(one, f"table{n}-" if several else "") for n, one in enumerate(comparisons, 1)]


def write_main_figure(workdir: Path) -> None:
    """Draws a report's first figure in `figures/`: a sweep's, or the score after each task."""
    (folder,) = open_workdirs(workdir)
    found, swept = compare(folder.reported), sweeps([folder])
    look = Look("std", line_indices([*found, *(one for _, one in swept)]), titled=True)
    own = (column_figures(one, prefix, look) for one, prefix in _with_prefixes(found))
    pictures = itertools.chain(sweep_figures(swept, look), *own)
    replace_all(list(itertools.islice(pictures, 1)), workdir / "figures")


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
    if not (found := compare([run for workdir in workdirs for run in workdir.reported])):
        raise UserError(" ".join(["No run in those folders has finished yet.", *notes]))
    arrangement.check(found)
    found = [arrangement.applied(one) for one in found]

    grids = [list(tables(one, arrangement, errors, columns)) for one in found]
    report = Report(notes, _labelled(found, grids))
    rows = [row for one in found for row in csv_rows(one, arrangement, errors)]
    write_bytes(folder / "tables.md", markup.markdown(*report).encode())
    write_bytes(folder / "tables.tex", (tex := markup.latex_tables(*report)).encode())
    write_bytes(folder / "tables.csv", csv_bytes([rows[0].keys(), *(r.values() for r in rows)]))

    swept = [(key, arrangement.applied(one)) for key, one in sweeps(workdirs)]
    look = Look(errors, line_indices([*found, *(one for _, one in swept)]))
    sections = [
        (one.title, own, list(column_figures(one, prefix, look)))
        for (one, prefix), own in zip(_with_prefixes(found), grids, strict=True)
    ]
    if own_figures := list(sweep_figures(swept, look)):
        sections.append(("Sweeps", [], own_figures))
    pictures = [picture for *_, own in sections for picture in own]
    write_bytes(folder / "report.html", markup.html_page(notes, sections).encode())
    write_bytes(folder / "figures.tex", (captions := markup.latex_figures(pictures)).encode())
    replace_all(pictures, folder / "figures")
    markup.warn_of_latex_codes(tex + captions)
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
            "pooled", "average_incremental", "anytime", "forgetting", "generalization",
            "backward_transfer", "forward_transfer", "stored_examples", "stored_bytes", "updates"
            and "train_seconds".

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
