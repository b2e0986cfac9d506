"""Tables and figures for a terminal, Markdown, HTML and LaTeX. All given text stays plain text."""

import base64
import html
import logging
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import rich.box
import rich.table
from pylatexenc.latexencode import RULE_REGEX, UnicodeToLatexConversionRule, UnicodeToLatexEncoder
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text
from tabulate import tabulate

from bcl_jax.common.files import valid_text

_log = logging.getLogger(__name__)


class Bold(str):
    """The text of a cell that is set in bold."""


class Table(NamedTuple):
    """A table of texts, which a rich console can print.

    Attributes:
        names: how many leading columns hold names. The others hold numbers.
        label: its name for LaTeX's references.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    names: int = 1
    label: str = ""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self.caption:
            yield paragraph(self.caption)
        for block in _terminal_blocks(self, options.max_width):
            yield from (Text(), block)
        yield Text()


class Picture(NamedTuple):
    """A drawn figure."""

    name: str
    caption: str
    png: bytes
    pdf: bytes


def one_line(text: str) -> str:
    """The text without line breaks, or control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "\ufffd", " ".join(valid_text(text).split()))


def _escaped_rows(table: Table, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """The header and the rows in a markup language, whose format for bold text is `bold`."""
    return [
        [(bold if isinstance(cell, Bold) else "{}").format(escape(cell)) for cell in row]
        for row in (table.header, *table.rows)
    ]


def paragraph(text: str) -> Text:
    """Text in which a rich console reads no markup."""
    return Text(one_line(text), "bold" if isinstance(text, Bold) else "")


def _terminal_blocks(table: Table, width: int) -> Iterator[rich.table.Table]:
    """Blocks of the columns that fit side by side, since rich would break or cut numbers to fit."""
    widths = [
        max(map(cell_len, [*textwrap.wrap(heading, 10, break_long_words=False), *cells]))
        for heading, *cells in zip(table.header, *table.rows, strict=True)
    ]
    room = width - min(sum(own + 2 for own in widths[: table.names]), width * 3 // 4)
    blocks: list[list[int]] = [[]]
    for index in range(table.names, len(widths)):
        if blocks[-1] and sum(widths[i] + 2 for i in (*blocks[-1], index)) > room:
            blocks.append([])
        blocks[-1].append(index)
    for numbers in blocks:
        block = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False
        )
        for heading in table.header[: table.names]:
            block.add_column(paragraph(heading), overflow="fold")
        for index in numbers:
            block.add_column(paragraph(table.header[index]), justify="right", width=widths[index])
        for row in table.rows:
            block.add_row(*(paragraph(row[i]) for i in (*range(table.names), *numbers)))
        yield block


def markdown_grid(rows: Sequence[Sequence[str]]) -> str:
    """A header and its rows, whose cells are Markdown already."""
    return tabulate(rows, "firstrow", "github", disable_numparse=True)


def _markdown_text(text: str) -> str:
    # An underscore within a word, and a bracket that opens an interval, mean nothing to Markdown.
    special = r"[\\`*<>|&~$#]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])|^[-+](?= )|(?<=^\d)[.)](?= )"
    return re.sub(special, r"\\\g<0>", one_line(text))


def markdown_table(table: Table) -> str:
    """A table in Markdown, below its caption if it has one."""
    grid = markdown_grid(_escaped_rows(table, _markdown_text, "**{}**"))
    return f"{_markdown_text(table.caption)}\n\n{grid}".lstrip()


def markdown(notes: Iterable[str], tables: Iterable[Table]) -> str:
    """The text of tables.md."""
    return "\n\n".join([*map(_markdown_text, notes), *map(markdown_table, tables)]) + "\n"


_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto; padding: 0 1rem;
  color: #111; background: #fff; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem }
div { overflow-x: auto; margin-bottom: 1.5rem }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums }
th { border-bottom: 1px solid }
th, td { padding: .2rem .7rem; text-align: left; overflow-wrap: normal }
td { white-space: nowrap }
figure { display: inline-block; vertical-align: top; width: 31rem; max-width: 100%;
  margin: 1rem 1rem 1rem 0 }
img { width: 100% }
figcaption { font-size: 13px; color: #444 }
"""


def _html_text(text: str) -> str:
    return html.escape(one_line(text))


def _html_table(table: Table) -> str:
    rows = _escaped_rows(table, _html_text, "<b>{}</b>")
    sides = ["left"] * table.names + ["right"] * (len(table.header) - table.names)
    grid = tabulate(rows, "firstrow", "unsafehtml", disable_numparse=True, colalign=sides)
    return f"<p>{_html_text(table.caption)}</p>\n<div>{grid}</div>"


def _html_figure(picture: Picture) -> str:
    source, caption = base64.b64encode(picture.png).decode(), _html_text(picture.caption)
    return (
        f'<figure><img src="data:image/png;base64,{source}" alt="{_html_text(picture.name)}">'
        f"<figcaption>{caption}</figcaption></figure>"
    )


def html_page(
    notes: Iterable[str], sections: Iterable[tuple[str, Sequence[Table], Sequence[Picture]]]
) -> str:
    """One file that needs no other, with a heading, tables and figures for each section."""
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>bcl_jax report</title>\n<style>{_STYLE}</style>\n<h1>bcl_jax report</h1>",
        *(f"<p><b>{_html_text(note)}</b></p>" for note in notes),
    ]
    for title, tables, pictures in sections:
        parts += [f"<h2>{_html_text(title)}</h2>", *map(_html_table, tables)]
        parts += map(_html_figure, pictures)
    return "\n".join([*parts, "</html>\n"])


_ROWS_PER_FLOAT = 36
# The characters at which pdflatex stops, unless a paper loads further packages.
_NOT_IN_LATEX = re.compile("[^ -žΑ-ΡΣ-Ωα-ω†–—‘’“”…‖∂]|[«»ÐÞðþĄąĐđĘęĮįŉŊŋŲų]")
_LATEX_RULES = {
    r"[\[*]|-(?=-)": r"{\g<0>}",  # These would be arguments of a row's end, or form a dash.
    r"(?<!\w)-(?=\d)": "$-$",
    r"\|": "$|$",
    "†": r"$\\dagger$",
}
_LATEX_ENCODER = UnicodeToLatexEncoder(
    conversion_rules=[
        UnicodeToLatexConversionRule(
            RULE_REGEX, [(re.compile(k), v) for k, v in _LATEX_RULES.items()]
        ),
        "defaults",
    ]
)


def _latex_text(text: str) -> str:
    text = one_line(unicodedata.normalize("NFC", text))
    spelled = _NOT_IN_LATEX.sub(lambda found: f"[U+{ord(found[0]):04X}]", text)
    return _LATEX_ENCODER.unicode_to_latex(spelled)


def warn_of_latex_codes(source: str) -> None:
    """Warns if this LaTeX spells any character by its code."""
    if code := re.search(r"U\+([0-9A-F]{4,5})\]", source):
        _log.warning(
            "Warning: pdflatex lacks %r, so the LaTeX spells such characters by their codes. "
            "--label gives names of your choice.",
            chr(int(code[1], 16)),
        )


_TABLE_FLOAT = r"""\begin{table}[htbp]
\centering\setlength{\belowcaptionskip}{4pt}
\caption{%(caption)s}
\label{tab:%(label)s}
\fontsize{8}{10}\selectfont\setlength{\tabcolsep}{4pt}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\begin{tabular}{%(sides)s}
\toprule
%(header)s \\
\midrule
%(rows)s \\
\bottomrule
\end{tabular}}
\end{table}
"""
_FIGURE_FLOAT = r"""\begin{figure}[htbp]
\centering
\includegraphics{figures/%(name)s.pdf}
\caption{%(caption)s}
\label{fig:%(name)s}
\end{figure}
"""


def _latex_heading(text: str) -> str:
    lines = textwrap.wrap(text, 14, break_long_words=False, break_on_hyphens=False)
    return r"\shortstack{" + r"\\".join(map(_latex_text, lines)) + "}"


def _table_floats(table: Table) -> Iterator[str]:
    """A long table goes on in further floats, since a longtable cannot be scaled to the page."""
    _, *rows = map(" & ".join, _escaped_rows(table, _latex_text, r"\textbf{{{}}}"))
    for part, start in enumerate(range(0, len(rows), _ROWS_PER_FLOAT)):
        yield _TABLE_FLOAT % {
            "caption": ("Continued. " if part else "") + _latex_text(table.caption),
            "label": f"{table.label}-part{part + 1}" if part else table.label,
            "sides": ("l" * table.names).ljust(len(table.header), "r"),
            "header": " & ".join(map(_latex_heading, table.header)),
            "rows": " \\\\\n".join(rows[start : start + _ROWS_PER_FLOAT]),
        }


def latex_tables(notes: Iterable[str], tables: Iterable[Table]) -> str:
    """A float for each table, after the notes as comments."""
    comments = [r"% Needs \usepackage{booktabs,graphicx}.", *(f"% {_latex_text(n)}" for n in notes)]
    return "\n".join([*comments, *(text for table in tables for text in _table_floats(table))])


def latex_figures(pictures: Iterable[Picture]) -> str:
    """A float for each picture in figures/, at the size for which it was drawn."""
    floats = [_FIGURE_FLOAT % {"name": p.name, "caption": _latex_text(p.caption)} for p in pictures]
    # LaTeX holds only so many floats that wait for a page.
    for index in range(11, len(floats), 12):
        floats[index] += "\\clearpage\n"
    return "\n".join([r"% Needs \usepackage{graphicx}.", *floats])
