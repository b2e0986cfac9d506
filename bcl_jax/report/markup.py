"""Tables and figures as Markdown and HTML. All that they are given stays plain text."""

import base64
import html
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple


class Cell(NamedTuple):
    """Some text, and a note after it that is never bold."""

    text: str
    bold: bool = False
    note: str = ""

    def marked(self, escape: Callable[[str], str], bold: str = "{}") -> str:
        """As markup, where `bold` is the format of bold text."""
        text = escape(one_line(self.text))
        text = bold.format(text) if self.bold else text
        return f"{text} {escape(self.note)}" if self.note else text


class Heading(NamedTuple):
    """That of a column. Neighbours with the same `group` stand under one heading above theirs."""

    text: str
    group: str = ""

    @property
    def whole(self) -> str:
        return ": ".join(filter(None, (self.group, self.text)))


class Table(NamedTuple):
    """Its first `names` columns hold text, and the others numbers. LaTeX refers to its `label`."""

    caption: str
    header: Sequence[Heading]
    rows: Sequence[Sequence[Cell]]
    names: int = 1
    label: str = ""

    def column(self, index: int) -> list[Cell]:
        return [row[index] for row in self.rows]

    def groups(self) -> list[tuple[str, int]]:
        """Each upper heading and its number of columns, if there is any."""
        spans = itertools.groupby(heading.group for heading in self.header)
        found = [(group, len(list(own))) for group, own in spans]
        return found if any(group for group, _ in found) else []

    def _only(self, numbers: Sequence[int]) -> "Table":
        kept = [*range(self.names), *numbers]
        rows = [[row[index] for index in kept] for row in self.rows]
        return self._replace(header=[self.header[index] for index in kept], rows=rows)

    def parts(self, fits: Callable[["Table"], bool]) -> Iterator["Table"]:
        """As few tables as fit, each with the names and the next columns of numbers."""
        taken: list[int] = []
        for index in range(self.names, len(self.header)):
            if taken and not fits(self._only([*taken, index])):
                group = self.header[index].group
                before = [i for i in taken if not group or self.header[i].group != group] or taken
                yield self._only(before)
                taken = taken[len(before) :]
                if taken and not fits(self._only([*taken, index])):
                    yield self._only(taken)
                    taken = []
            taken.append(index)
        yield self._only(taken)


class Picture(NamedTuple):
    """A drawn figure. `missing` holds those of its characters that no installed font has."""

    name: str
    caption: str
    png: bytes
    pdf: bytes
    missing: str = ""


def one_line(text: str) -> str:
    """Without line breaks, or control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "\ufffd", " ".join(text.split()))


def heading_words(text: str) -> list[str]:
    """The parts between which a heading may wrap. A short bracket is one, and so is a count.

    >>> heading_words("Class-IL (2 epochs)"), heading_words("1 seed")
    (['Class-IL', '(2 epochs)'], ['1 seed'])
    """
    return re.findall(r"\([^()]{,12}\)(?!\S)|(?:\d+ )?\S+", one_line(text))


def markdown_grid(rows: Sequence[Sequence[str]]) -> str:
    """A header and its rows, aligned so that they also read well in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in lines)


def _markdown_text(text: str) -> str:
    # An underscore within a word, and a bracket that opens an interval, mean nothing to Markdown.
    special = r"[\\`*<>|&~$#]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])|^[-+](?= )|(?<=^\d)[.)](?= )"
    return re.sub(special, r"\\\g<0>", one_line(text))


def _markdown_table(table: Table) -> str:
    header = [_markdown_text(heading.whole) for heading in table.header]
    rows = [[cell.marked(_markdown_text, "**{}**") for cell in row] for row in table.rows]
    return f"{_markdown_text(table.caption)}\n\n{markdown_grid([header, *rows])}\n"


def markdown(notes: Iterable[str], tables: Iterable[Table]) -> str:
    return "\n".join([*(f"{_markdown_text(n)}\n" for n in notes), *map(_markdown_table, tables)])


def _html_table(table: Table) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        starts = itertools.chain([f'{tag} class="name"'] * table.names, itertools.repeat(tag))
        own = (f"<{start}>{cell}</{tag}>" for start, cell in zip(starts, cells, strict=False))
        return f"<tr>{''.join(own)}</tr>"

    spans = "".join(f'<th colspan="{n}">{html.escape(text)}</th>' for text, n in table.groups())
    rows = [
        *([f"<tr>{spans}</tr>"] if spans else []),
        row("th", (html.escape(heading.text) for heading in table.header)),
        *(row("td", (c.marked(html.escape, "<b>{}</b>") for c in own)) for own in table.rows),
    ]
    return "\n".join(
        [f"<p>{html.escape(table.caption)}</p>", "<div><table>", *rows, "</table></div>"]
    )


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
th[colspan] { text-align: center }
.name { text-align: left }
figure { display: inline-block; vertical-align: top; width: 31rem; max-width: 100%;
  margin: 1rem 1rem 1rem 0 }
img { width: 100% }
figcaption { font-size: 13px; color: #444 }
"""


def page(
    notes: Iterable[str], sections: Iterable[tuple[str, Sequence[Table], Sequence[Picture]]]
) -> str:
    """One file that needs no other, with a heading, tables and figures for each section."""
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>bcl_jax report</title>\n<style>{_STYLE}</style>\n<h1>bcl_jax report</h1>",
        *(f"<p><b>{html.escape(note)}</b></p>" for note in notes),
    ]
    for title, tables, pictures in sections:
        parts += [f"<h2>{html.escape(title)}</h2>", *map(_html_table, tables)]
        parts += map(_html_figure, pictures)
    return "\n".join([*parts, "</html>\n"])
