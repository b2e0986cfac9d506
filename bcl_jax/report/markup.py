"""Tables and figures as Markdown, LaTeX and HTML. All that they are given stays plain text."""

import base64
import html
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """Its first column holds names, and the others figures."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def escaped(self, escape: Callable[[str], str]) -> "Table":
        def line(text: str) -> str:
            return escape(" ".join(text.split()))

        header, *rows = ([line(cell) for cell in row] for row in (self.header, *self.rows))
        return Table(line(self.caption), header, rows)


class Picture(NamedTuple):
    name: str
    caption: str
    png: bytes
    pdf: bytes


def markdown_grid(rows: Sequence[Sequence[str]]) -> str:
    """A header and its rows, aligned so that they also read well in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in lines)


def _markdown_text(text: str) -> str:
    # An underscore within a word, and a bracket that opens an interval, mean nothing to Markdown.
    special = r"[\\`*<>|&~$#]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])|^[-+](?= )|(?<=^\d)[.)](?= )"
    return re.sub(special, r"\\\g<0>", text)


def markdown(table: Table) -> str:
    caption, header, rows = table.escaped(_markdown_text)
    return f"{caption}\n\n{markdown_grid([header, *rows])}\n"


_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # After a row's end these would be arguments, and the rest would join into ligatures.
    **{character: f"{{{character}}}" for character in "[*"},
    **{character: f"{character}{{}}" for character in "-`'"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "–": "--",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"


def _latex_character(character: str) -> str:
    """pdflatex stops at a letter that its fonts lack, so any such is spelled by its code."""
    if character in _LATEX or " " <= character <= "~":
        return _LATEX.get(character, character)
    if character in _GREEK:
        name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.lower() if character.islower() else name.title()}$"
    parts = unicodedata.normalize("NFD", character)
    letter, marks = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and (accent := _ACCENTS.get(marks)):
        return f"\\{accent}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}]"


def _latex_text(text: str) -> str:
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", text)))
    return re.sub(r"(?<![^ \[}])-\{\}(?=\d)", "$-$", escaped)


def latex(table: Table) -> str:
    """A float that needs the package booktabs and no other."""
    caption, header, rows = table.escaped(_latex_text)
    head, *body = (" & ".join(row) + r" \\" for row in (header, *rows))
    names = "l" if all(len(row[0]) <= 18 for row in table.rows) else "p{10em}"
    lines = [
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{caption}}}",
        rf"\begin{{tabular}}{{{names}{'r' * (len(header) - 1)}}}",
        *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _html_table(table: Table) -> str:
    caption, header, rows = table.escaped(html.escape)
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "\n".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<p>{caption}</p>\n<div><table>\n<tr>{head}</tr>\n{body}\n</table></div>"


def _html_figure(picture: Picture) -> str:
    source, caption = base64.b64encode(picture.png).decode(), html.escape(picture.caption)
    return (
        f'<figure><img src="data:image/png;base64,{source}" alt="{html.escape(picture.name)}">'
        f"<figcaption>{caption}</figcaption></figure>"
    )


_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto; padding: 0 1rem;
  color: #111; background: #fff; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem }
div { overflow-x: auto; margin-bottom: 1.5rem }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums }
th { border-bottom: 1px solid }
th, td { padding: .2rem .7rem; text-align: right; white-space: nowrap }
tr > :first-child { text-align: left }
figure { display: inline-block; vertical-align: top; width: 31rem; max-width: 100%;
  margin: 1rem 1rem 1rem 0 }
img { width: 100% }
figcaption { font-size: 13px; color: #444 }
"""


def page(sections: Iterable[tuple[str, Sequence[Table], Sequence[Picture]]]) -> str:
    """One file that needs no other, with a heading, tables and figures for each section."""
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>bcl_jax report</title>\n<style>{_STYLE}</style>\n<h1>bcl_jax report</h1>",
    ]
    for title, tables, pictures in sections:
        parts += [f"<h2>{html.escape(title)}</h2>", *map(_html_table, tables)]
        parts += map(_html_figure, pictures)
    return "\n".join([*parts, "</html>\n"])
