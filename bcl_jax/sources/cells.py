"""What the cells of a table's column hold: numbers in any locale, categories, or neither.

A column is an array of numbers, with NaN for a gap, or of objects, with "" for a gap.
"""

import collections
import contextlib
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bcl_jax.sources.images import is_picture

MAX_CATEGORIES = 1000
GAPS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"}
"""How R, pandas, databases and spreadsheets write a missing value."""
_QUANTITY = re.compile(r"[-+−(<>~$€£¥ ]*\d[\d.,'’\s]*(\D{0,12})")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(r?uary|ch|il|e|y|ust|t|\w*ber)?"
_DATE = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?!\d)|(19|20)\d\d[-/][01]\d$|(\d+ days? )?\d\d?:\d\d"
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
    if isinstance(cell, str):
        return cell.strip().lower() in GAPS
    return isinstance(cell, float | np.floating) and bool(np.isnan(cell))


def holds_raw(cells: np.ndarray) -> bool:
    """Whether a column holds images, or an array or the like in each cell."""
    first = next((cell for cell in cells if not isinstance(cell, str) or cell.strip()), "")
    return is_picture(first) or isinstance(first, np.ndarray | list | tuple | dict | set)


def holds_dates(cells: np.ndarray) -> bool:
    """Whether a column starts with a date or a time of day."""
    first = next((cell for cell in cells if not is_gap(cell)), "")
    return cells.dtype == object and bool(_DATE.match(str(first).strip())) and not is_picture(first)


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


def proven_point(cells: np.ndarray) -> str:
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
    texts = [str(cell).strip() for cell in cells if not is_gap(cell)]
    padded = any("." in text and text.endswith("0") for text in texts)
    bare = any("." not in text for text in texts)
    return not (padded and bare)


def table_point(points: Iterable[str]) -> str:
    """The decimal mark that some columns prove: "" if none does, and "?" if they disagree."""
    return "?" if len(proven := set(points) - {"", "?"}) > 1 else "".join(proven)


def parse_columns(
    columns: Sequence[np.ndarray], known: str, earlier: str, dotted: bool
) -> tuple[list[Any], str]:
    """Each column of one file as numbers or, for a word or marks in doubt, None. And its mark.

    A column such as 1,250 takes the decimal mark that is `known`, that other columns prove, or that
    `earlier` files did. A dot must also suit the column, and is plain in a `dotted` table.
    """
    points = [proven_point(cells) if cells.dtype == object else "" for cells in columns]
    usual = table_point([known, *points]) or earlier

    def numbers(cells: np.ndarray, point: str) -> np.ndarray | None:
        if cells.dtype != object:
            return cells
        if point == "?" and any("," in str(cell) for cell in cells):
            point = usual or "?"
        elif point == "?":
            likely = "." if _has_plain_decimals(cells) else ","
            point = likely if (usual or "." * dotted) == likely else "?"
        first = next((cell for cell in cells if not is_gap(cell)), 0)
        if point == "?" or holds_raw(cells) or np.isnan(parse_number(first, point or ".")):
            return None
        parsed = parse_numbers(cells, point or ".")
        return parsed if all(map(is_gap, cells[np.isnan(parsed)])) else None

    return list(map(numbers, columns, points)), usual


def number_fault(cells: np.ndarray) -> tuple[int, str]:
    """The first cell that keeps a column from being numbers, and why."""
    filled = np.array([not is_gap(cell) for cell in cells])
    dot, comma = (parse_numbers(cells, point) for point in ".,")
    words = min((~np.isfinite(numbers) & filled for numbers in (dot, comma)), key=np.sum)
    if words.any():
        return words.argmax(), "which is no number. Fix it, or remove its unit"
    return ((dot != comma) & filled).argmax(), (
        "whose mark could stand for thousands or for decimals. Save the numbers without "
        "thousands, with four decimals, or as numbers in a workbook"
    )


def quantities(texts: Iterable[str]) -> list[str]:
    """The texts that are a number with the most common unit among them, which may be none."""
    by_unit = collections.defaultdict(list)
    for match in filter(None, map(_QUANTITY.fullmatch, texts)):
        by_unit[match[1]].append(match[0])
    return max(by_unit.values(), key=len, default=[])


def category_fault(cells: np.ndarray, alone: bool) -> tuple[int, str] | None:
    """A cell that shows a column of words not to be categories, and why. None if they are."""
    counts = {cell: n for cell, n in collections.Counter(cells).items() if not is_gap(cell)}
    distinct, total = [str(cell).strip() for cell in counts], sum(counts.values())
    first = next((row for row, cell in enumerate(cells) if cell in counts), 0)

    def mostly(test: Any) -> bool:
        return sum(bool(test(text)) for text in distinct) > len(distinct) / 2

    def is_number(text: str) -> bool:
        return any(not np.isnan(parse_number(text, point)) for point in ".,")

    units = quantities(distinct)  # A few such as 4G and 5G are names.
    marked = len(distinct) > 10 or re.search("[%$€£¥.,]", "".join(units))
    measured = marked and len(units) > len(distinct) / 2
    if mostly(_DATE.match):
        return first, (
            "a date or time. To learn period by period, use period_stream or stream.kind=periods. "
            "As an input, turn it into numbers, such as the day of the year"
        )
    numbers = sum(n for cell, n in counts.items() if is_number(cell))
    if numbers > total / 2 or mostly(is_number) or measured:
        return number_fault(cells)
    most = min(max(total / 2, 20), total - 1, MAX_CATEGORIES)
    if len(distinct) > max(most, 1) or mostly(lambda text: len(text.split()) > (1 if alone else 4)):
        return first, "a text or a name, and no category. For texts, name a data.encoder"
    return None
