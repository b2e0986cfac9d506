"""Tables and prose for a terminal. No line breaks within a number or a name."""

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from bcl_jax.report.markup import Cell, Table, heading_words, one_line

_GAP = "  "


def _room() -> int:
    return shutil.get_terminal_size().columns


def _wrapped(words: Iterable[str], room: int, indent: str = "") -> list[str]:
    """A word that is longer than a line stays whole, on a line of its own."""
    lines: list[str] = []
    for word in words:
        if lines and cell_len(f"{lines[-1]} {word}") <= room:
            lines[-1] += f" {word}"
        else:
            lines.append(indent + word if lines else word)
    return lines


def paragraph(text: str, style: str = "") -> Text:
    """Wrapped at spaces, but not around a ± or before a unit. Leading spaces indent all of it."""
    indent = text[: len(text) - len(text.lstrip(" "))]
    words = re.split(r"(?<!±) (?!±|(?:s|[kMGT]?B)\b)", one_line(text))
    lines = _wrapped(words, _room() - len(indent))
    return Text("\n".join(indent + line for line in lines), style)


def _plain(cell: Cell) -> str:
    return cell.marked(str)


def _headings(table: Table) -> list[list[str]]:
    """The lines of each, which are no wider than its column's cells if the words allow it."""
    headings = []
    for index, heading in enumerate(table.header):
        room = max(cell_len(_plain(cell)) for cell in table.column(index))
        own = [heading_words(text) for text in (heading.group, heading.text) if text]
        room = max([room, *(cell_len(word) for words in own for word in words)])
        headings.append([line for words in own for line in _wrapped(words, room)])
    return headings


def _widths(table: Table) -> list[int]:
    return [
        max(map(cell_len, [*lines, *map(_plain, table.column(index))]))
        for index, lines in enumerate(_headings(table))
    ]


def _span(table: Table) -> int:
    widths = _widths(table)
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _grid(table: Table, above: Sequence[Sequence[str]] = ()) -> Iterator[Text]:
    """The header and the rows, each after its lines in `above`."""
    widths, headings = _widths(table), _headings(table)

    def line(cells: Iterable[Cell]) -> Text:
        texts = []
        for index, (cell, width) in enumerate(zip(cells, widths, strict=True)):
            text = Text(_plain(cell), "bold" if cell.bold else "")
            pad = " " * (width - text.cell_len)
            texts.append(Text.assemble(*((text, pad) if index < table.names else (pad, text))))
        (joined := Text(_GAP).join(texts)).rstrip()
        return joined

    height = max(map(len, headings))
    for texts in zip(*([""] * (height - len(own)) + own for own in headings), strict=True):
        yield line(map(Cell, texts))
    yield Text("-" * min(_span(table), _room()))
    for index, row in enumerate(table.rows):
        yield from map(Text, above[index] if above else ())
        yield line(row)


def _names_above(table: Table) -> Iterator[list[Text]]:
    """For names that leave no room beside them: each row's go on lines of their own."""

    def words(row: Sequence[Cell]) -> list[str]:
        if table.names == 1 and not table.header[0].text.count("."):
            return re.split(r"(?<=,) | (?=\()", _plain(row[0]))
        pairs = zip(table.header[: table.names], row, strict=False)
        return [f"{heading.text}={_plain(cell)}" for heading, cell in pairs if cell.text]

    above = [_wrapped(words(row), _room(), _GAP) for row in table.rows]
    if table.names == len(table.header):
        yield [Text(line) for lines in above for line in lines]
        return
    rows = [row[table.names :] for row in table.rows]
    numbers = Table("", table.header[table.names :], rows, names=0)
    for part in numbers.parts(lambda part: _span(part) <= _room()):
        yield list(_grid(part, above))


def table_text(table: Table) -> Text:
    """Its caption and rows. Columns that do not fit follow in a further block."""
    parts = list(table.parts(lambda part: _span(part) <= _room()))
    blocks = [list(_grid(part)) for part in parts]
    crowded = table.names > 1 and len(parts) > 2
    if crowded or any(_span(part) > _room() for part in parts):
        blocks = list(_names_above(table))
    caption = [paragraph(table.caption)] if table.caption else []
    return Text("\n\n").join([*caption, *(Text("\n").join(block) for block in blocks)])
