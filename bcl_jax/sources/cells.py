"""What the cells of a table's column hold: numbers in any locale, categories, or neither.

A column is an array of numbers, with NaN for a gap, or of objects, with "" for a gap.
"""

import contextlib
import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from bcl_jax.sources.images import is_picture

MAX_CATEGORIES = 1000
GAPS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"}
"""How R, pandas, databases and spreadsheets write a missing value."""
QUANTITY = re.compile(r"[-+−(<>~$€£¥ ]*\d[\d.,'’\s]*\D{0,4}")
"""A number, perhaps with a unit."""
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?!\d)|(19|20)\d\d[-/][01]\d$|\d\d?:\d\d"
    rf"|(\w+, )?(\d\d?\W+{_MONTH}\b|{_MONTH}\W+\d)",
    re.IGNORECASE,
)
_THOUSANDS = {".": ",", ",": "."}
# pandas' `thousands` drops that mark wherever it stands, and so reads 0,25 as 25.
_NUMBER = {
    point: re.compile(
        rf"[-+]?((\d+|[1-9]\d?\d?([{mark} '’]\d{{3}})+)([{point}]\d*)?|[{point}]\d+)(e[-+]?\d+)?"
    )
    for point, mark in _THOUSANDS.items()
}
_BOOLEANS = {"true": "1", "false": "0"}


def is_gap(cell: Any) -> bool:
    return cell.strip().lower() in GAPS if isinstance(cell, str) else cell != cell


def holds_raw(cells: np.ndarray) -> bool:
    """Whether a column holds images, or an array in each cell."""
    first = next((cell for cell in cells if not isinstance(cell, str) or cell.strip()), "")
    return is_picture(first) or isinstance(first, np.ndarray | list | tuple)


def parse_number(cell: Any, point: str = ".") -> float:
    """A cell's number, with `point` before its decimals, or NaN if it has none."""
    if isinstance(cell, str):
        text = unicodedata.normalize("NFKC", cell).strip().lower().replace("−", "-")
        if not _NUMBER[point].fullmatch(text := _BOOLEANS.get(text, text)):
            return np.nan
        cell = re.sub(f"[{_THOUSANDS[point]} '’]", "", text).replace(point, ".")
    try:
        return float(cell)
    except (TypeError, ValueError):
        return np.nan


def parse_numbers(cells: np.ndarray, point: str) -> np.ndarray:
    """`parse_number` of each cell. Plain numbers take one pass in NumPy."""
    with contextlib.suppress(TypeError, ValueError):
        text = "\0".join(cells)
        if "_" not in text and _THOUSANDS[point] not in text:
            plain = cells if point == "." else np.array(text.replace(",", ".").split("\0"), object)
            return np.where(cells == "", "nan", plain).astype(float).reshape(len(cells))
    parse = functools.cache(lambda text: parse_number(text, point))
    return np.array([parse(c) if isinstance(c, str) else parse_number(c) for c in cells], float)


def _proven_point(cells: np.ndarray) -> str:
    """The decimal mark that a cell proves, as 0,25 does. "?" if all marks are as in 1,250."""
    with contextlib.suppress(TypeError):
        if "." not in (text := "".join(cells)) and "," not in text:
            return ""
    doubt = ""
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell):
            fitting = [point for point in ".," if not np.isnan(parse_number(cell, point))]
            if len(fitting) < 2:
                return "".join(fitting)
            doubt = "?"
    return doubt


def _has_plain_decimals(cells: np.ndarray) -> bool:
    """Whether a program could have written the cells. None writes 1.250 beside a bare 980."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str) and not is_gap(cell)]
    padded = any("." in text and text.endswith("0") for text in texts)
    bare = any("." not in text for text in texts)
    return not (padded and bare) and not any("," in text for text in texts)


def table_point(columns: Sequence[np.ndarray], known: str = "") -> str:
    """The decimal mark that a table's cells prove: "" if none does, and "?" if they disagree."""
    proven = {_proven_point(cells) for cells in columns if cells.dtype == object} - {"", "?"}
    proven |= set(known)
    return "?" if len(proven) > 1 else "".join(proven)


def as_numbers_or_none(columns: Sequence[np.ndarray], known: str, dotted: bool) -> list[Any]:
    """Each column of one file as numbers, or None if it has a word or its marks are in doubt.

    A column such as 1,250 takes the decimal mark that the other columns prove. Without one, 1.250
    has decimals only in a `dotted` table, whose format speaks against decimal commas.
    """
    usual = table_point(columns, known)

    def numbers(cells: np.ndarray) -> np.ndarray | None:
        if cells.dtype != object:
            return cells
        if (point := _proven_point(cells)) == "?":
            point = usual or ("." if dotted and _has_plain_decimals(cells) else "?")
        if point == "?" or holds_raw(cells):
            return None
        parsed = parse_numbers(cells, point or ".")
        return parsed if all(map(is_gap, cells[np.isnan(parsed)])) else None

    return list(map(numbers, columns))


def number_fault(cells: np.ndarray) -> tuple[int, str]:
    """The first cell that keeps a column from being numbers, and why."""
    filled = np.array([not is_gap(cell) for cell in cells])
    dot, comma = (parse_numbers(cells, point) for point in ".,")
    words = min((np.isnan(numbers) & filled for numbers in (dot, comma)), key=np.sum)
    if words.any():
        return words.argmax(), "which is no number. Fix it, or remove its unit"
    return ((dot != comma) & filled).argmax(), (
        "whose mark could stand for thousands or for decimals. Save the table as .xlsx, or the "
        "numbers without thousands or with four decimals"
    )


def category_fault(cells: np.ndarray, alone: bool) -> tuple[int, str] | None:
    """A cell that shows a column of words not to be categories, and why. None if they are."""
    filled = np.flatnonzero([not is_gap(cell) for cell in cells])
    texts = [str(cell).strip() for cell in cells[filled]]
    distinct = list(dict.fromkeys(texts))

    def mostly(test: Any, among: Sequence[str] = distinct) -> bool:
        return sum(bool(test(text)) for text in among) > len(among) / 2

    def is_number(text: str) -> bool:
        return any(not np.isnan(parse_number(text, point)) for point in ".,")

    def has_unit(text: str) -> bool:  # A few such as 1st or 4G are names.
        return bool(QUANTITY.fullmatch(text) and (distinct[10:] or re.search("[%$€£¥.,]", text)))

    if mostly(_DATE.match):
        return filled[0], "a date or time. Turn it into numbers, such as the day of the year"
    if mostly(is_number) or mostly(functools.cache(is_number), texts) or mostly(has_unit):
        return number_fault(cells)
    most = min(max(len(texts) / 2, 20), len(texts) - 1, MAX_CATEGORIES)
    if len(distinct) > max(most, 1) or mostly(lambda text: len(text.split()) > (1 if alone else 4)):
        return filled[0], "a text or a name, and no category. For texts, name a data.encoder"
    return None
