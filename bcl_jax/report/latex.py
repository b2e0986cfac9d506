"""Tables and figures as LaTeX that pdflatex compiles, and that fits a one-column paper.

A table needs booktabs and no other package, so nothing can scale it. Its width is estimated from
Computer Modern's, the widest of the usual fonts. Names wrap, and what is still too wide or too long
goes on in another table.
"""

import functools
import itertools
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from bcl_jax.report.markup import Cell, Picture, Table, heading_words, one_line

# In points: 5.5 inches, and the least space between two columns.
TEXT_WIDTH, _GAP = 397, 6
_LEAST_NAME_WIDTH = 62
"""Names wrap to this width before a table is split."""
_MOST_LINES = 48
"""Those of the rows and the caption that fit on a page, beside the header."""

_ESCAPES = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # After a row's end these would be arguments.
    **{character: f"{{{character}}}" for character in "[*"},
    # These would join into ligatures.
    **{character: f"{character}{{}}" for character in "`'"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "†": r"$\dagger$",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_CODE = re.compile(r"\{\[\}U\+([0-9A-F]{4,5})\]")
# Upper bounds at 8 points. Any other lower-case letter or digit is at most 4.3 wide.
_WIDTHS = {
    **dict.fromkeys(" ,.:;!'[]|il", 2.9),
    **dict.fromkeys("()fjrstI", 3.4),
    **dict.fromkeys("bdhknpquvxy_", 4.8),
    **dict.fromkeys("ABCDEFGHJKLNOPQRSTUVXYZw+-=±×<>&", 6.7),
    **dict.fromkeys("MWm%#@—", 8.8),
}


@functools.cache
def _character(character: str) -> str:
    """pdflatex stops at a letter that its fonts lack, so any such is spelled by its code."""
    if character in _ESCAPES or " " <= character <= "~":
        return _ESCAPES.get(character, character)
    if character in _GREEK:
        name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.lower() if character.islower() else name.title()}$"
    parts = unicodedata.normalize("NFD", character)
    letter, marks = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and (accent := _ACCENTS.get(marks)):
        return f"\\{accent}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}]"


def _width(text: str) -> float:
    def one(character: str) -> float:
        if _CODE.fullmatch(_character(character)):
            return 45
        return _WIDTHS.get(character, 4.3 if character.isascii() or character == "–" else 7.2)

    return sum(map(one, text))


def _text(text: str, room: float = float("inf")) -> str:
    """Escaped. A word that is wider than `room` may break anywhere."""
    words = one_line(unicodedata.normalize("NFC", text)).split(" ")
    joints = [r"\allowbreak{}" if _width(word) > room else "" for word in words]
    escaped = " ".join(j.join(map(_character, w)) for j, w in zip(joints, words, strict=True))
    return re.sub(r"-(?=-)", "-{}", escaped)


def _number(text: str) -> str:
    return re.sub(r"(?<![\w])-(?=\d)", "$-$", _text(text)).replace(r" $\pm$ ", r"\,$\pm$\,")


def _cell_width(cell: Cell) -> float:
    note = _width(f" {cell.note}") if cell.note else 0
    return _width(cell.text.replace(" ± ", " ±")) * (1.15 if cell.bold else 1) + note


def _lines(text: str, room: float, longest: float = TEXT_WIDTH / 3) -> list[str]:
    """Wrapped at spaces, and within those words that are also wider than `longest`."""
    lines = [""]
    for word in heading_words(text):
        if lines[-1] and _width(f"{lines[-1]} {word}") > room:
            lines.append("")
        for character in f" {word}" if lines[-1] else word:
            if _width(lines[-1] + character) > max(room, longest):
                lines.append("")
            lines[-1] += character
    return lines


def _stacked(text: str, room: float, side: str) -> str:
    lines = [_text(line) for line in _lines(text, room)]
    if len(lines) == 1:
        return lines[0]
    return rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def _widths(table: Table) -> list[float]:
    """Each column's, if no cell wraps. Headings do."""
    widths = []
    for index, heading in enumerate(table.header):
        cells = max(map(_cell_width, table.column(index)))
        widths.append(max(cells, *map(_width, _lines(heading.text, cells))))
    for text, start, end in _spans(table):
        room = sum(widths[start:end]) + _GAP * (end - start - 1)
        widths[end - 1] += max(max(map(_width, _lines(text, room))) - room, 0)
    return widths


def _spans(table: Table) -> Iterator[tuple[str, int, int]]:
    """Each upper heading, and the range of its columns."""
    ends = itertools.accumulate(count for _, count in table.groups())
    return ((text, end - n, end) for (text, n), end in zip(table.groups(), ends, strict=True))


def _name_width(table: Table) -> float:
    """The most that a column of names can have."""
    widths = _widths(table)
    room = TEXT_WIDTH - sum(widths[table.names :]) - _GAP * len(widths)
    for done, width in enumerate(sorted(widths[: table.names])):
        if width > (share := room / (table.names - done)):
            return share
        room -= width
    return TEXT_WIDTH


def _pages(table: Table) -> Iterator[Table]:
    """As few tables as fit on a page each."""
    room = _name_width(table)
    # A caption's type is a quarter larger.
    free = _MOST_LINES - 1.25 * len(_lines(table.caption, TEXT_WIDTH / 1.25))
    rows, used = list[Sequence[Cell]](), 0
    for row in table.rows:
        height = max(len(_lines(cell.text, room, 0)) for cell in row[: table.names])
        if rows and used + height > free:
            yield table._replace(rows=rows)
            rows, used = [], 0
        rows, used = [*rows, row], used + height
    yield table._replace(rows=rows)


def _float(kind: str, label: str, above: Sequence[str], caption: str, below: Sequence[str]) -> str:
    named = [rf"\caption{{{_text(caption, TEXT_WIDTH / 2)}}}", rf"\label{{{label}}}"]
    lines = [rf"\begin{{{kind}}}[htbp]", r"\centering", *above, *named, *below, rf"\end{{{kind}}}"]
    return "\n".join(lines) + "\n"


def _table(table: Table) -> str:
    widths, room, names = _widths(table), _name_width(table), table.names
    sides = ["l"] * names + ["r"] * (len(widths) - names)
    wrapping = [index < names and width > room for index, width in enumerate(widths)]

    def cell(index: int, own: Cell) -> str:
        if index >= names:
            return own.marked(_number, r"\textbf{{{}}}")
        if not wrapping[index]:
            return _text(own.text)
        # \raggedright would take the meaning that \\ has in a table.
        return rf"\rightskip=0pt plus 1fil\relax {_text(own.text, room)}"

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    upper, rules = [], ""
    for text, start, end in _spans(table):
        span = sum(widths[start:end]) + _GAP * (end - start - 1)
        upper.append(rf"\multicolumn{{{end - start}}}{{c}}{{{_stacked(text, span, 'c')}}}")
        rules += rf"\cmidrule(lr){{{start + 1}-{end}}}" if text else ""
    kinds = (f"p{{{room:.0f}pt}}" if wraps else s for wraps, s in zip(wrapping, sides, strict=True))
    gap = min(max((TEXT_WIDTH - sum(widths)) // len(widths), _GAP), 2 * _GAP)
    body = [
        rf"\fontsize{{8}}{{10}}\selectfont\setlength{{\tabcolsep}}{{{gap / 2:g}pt}}",
        rf"\begin{{tabular}}{{{''.join(kinds)}}}",
        r"\toprule",
        *([line(upper), rules] if upper else []),
        line(map(_stacked, (heading.text for heading in table.header), widths, sides)),
        r"\midrule",
        *(line(itertools.starmap(cell, enumerate(row))) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    above = [r"\setlength{\belowcaptionskip}{4pt}"]
    return _float("table", f"tab:{table.label}", above, table.caption, body)


def _tables(table: Table) -> Iterator[str]:
    parts = table.parts(lambda part: _name_width(part) >= _LEAST_NAME_WIDTH)
    for index, page in enumerate(page for part in parts for page in _pages(part)):
        if index:
            caption, label = f"Continued. {table.caption}", f"{table.label}-part{index + 1}"
            page = page._replace(caption=caption, label=label)
        yield _table(page)


def spelled(source: str) -> str:
    """The characters that this LaTeX spells by their codes."""
    return "".join(dict.fromkeys(chr(int(code, 16)) for code in _CODE.findall(source)))


def _file(package: str, notes: Iterable[str], floats: Sequence[str]) -> str:
    comments = [rf"Needs \usepackage{{{package}}}.", *map(_text, notes)]
    if spelled("".join(floats)):
        comments.append(
            "pdflatex lacks some characters of these names, so each is spelled by its Unicode "
            "code, as [U+...]. Give those names other labels with bcl-jax report --label."
        )
    head = "".join(f"% {line}\n" for text in comments for line in textwrap.wrap(text, 98))
    return "\n".join([head, *floats])


def tables_file(notes: Iterable[str], tables: Iterable[Table]) -> str:
    """A float for each table, after the notes as comments."""
    return _file("booktabs", notes, [text for table in tables for text in _tables(table)])


def figures_file(pictures: Iterable[Picture]) -> str:
    """A float for each picture in figures/, at the size for which it was drawn."""
    floats = [
        _float("figure", f"fig:{name}", [rf"\includegraphics{{figures/{name}.pdf}}"], caption, [])
        for name, caption, *_ in pictures
    ]
    # LaTeX holds only so many floats that wait for a page.
    for index in range(11, len(floats), 12):
        floats[index] += "\\clearpage\n"
    return _file("graphicx", [], floats)
