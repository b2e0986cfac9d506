"""A table's column of dates or times, as numbers that give the rows' order and their periods."""

from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.sources.cells import parse_columns
from bcl_jax.sources.tables import import_extra

PERIODS = {"day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}
_NUMERIC_DATE = r"^(?:\w{3,9},? )?(\d{1,4})[-/.] ?(\d\d?)[-/.] ?(\d{1,4})(?!\d)\.?(.*)$"
_HAS_YEAR = r"\d{4}|\d\W+[A-Za-z]{3,}\W+\d\d(?![:\d])"
_ZONE = r"(:\d\d(?:\.\d+)?) ?(?:Z|UTC|GMT|[+-]\d\d:?(?:\d\d)?)$"
# Where the year, the month and the day stand.
_ORDERS = (0, 1, 2), (2, 1, 0), (2, 0, 1)
# How a whole number of so many digits spells a date.
_DIGITS: dict[int, dict[str, str]] = {
    4: {"format": "%Y"},
    6: {"format": "%Y%m"},
    8: {"format": "%Y%m%d"},
    10: {"unit": "s"},
    13: {"unit": "ms"},
}
_REMEDY = "Write dates as 2024-01-31, or give a frame after pandas.to_datetime(..., format=...)."


def _dates_in_order(fields: Any, order: tuple[int, int, int]) -> Any:
    """Dates of three numbers in this order, or NaT. A leading 2024 is the year in any order."""
    numbers, digits = fields.astype(int), fields.map(len)
    parts = numbers[list(order)].set_axis(range(3), axis=1).mask(digits[0] == 4, numbers, axis=0)
    year, month, day = (parts[place] for place in range(3))
    year = year.mask(year < 100, year + np.where(year < 69, 2000, 1900))
    text = year.astype(str) + "-" + month.astype(str) + "-" + day.astype(str)
    dates = import_extra().to_datetime(text, format="%Y-%m-%d", errors="coerce")
    return dates.where((digits[0] == 4) | digits[order[0]].isin([2, 4]))


def _year_first(texts: Any, what: str) -> Any:
    """`texts`, with dates such as 31/01/2024 rewritten in the one order that fits all of them."""
    if (found := texts.str.extract(_NUMERIC_DATE).dropna()).empty:
        return texts
    readings = [_dates_in_order(found[[0, 1, 2]], order) for order in _ORDERS]
    readings.sort(key=lambda dates: dates.isna().sum())
    if (best := readings[0]).isna().any():
        cell = texts[best.isna().idxmax()]
        raise UserError(f"{what} holds {cell!r}, which is no date like the others. {_REMEDY}")
    for other in readings[1:]:
        if other.notna().all() and (differs := best != other).any():
            row = differs.idxmax()
            raise UserError(
                f"{what} is ambiguous: {texts[row]!r} could be {best[row]:%d %B %Y} or "
                f"{other[row]:%d %B %Y}. {_REMEDY}"
            )
    return (best.dt.strftime("%Y-%m-%d") + found[3]).reindex(texts.index).fillna(texts)


def _from_texts(texts: Any, what: str) -> tuple[Any, Any]:
    """The moments in UTC, and the same as the local clock showed them."""
    # Without a year the parser would take today's.
    texts = (texts := _year_first(texts, what)).where(texts.str.contains(_HAS_YEAR))
    moments, local = (
        import_extra().to_datetime(own, format="mixed", errors="coerce", utc=True)
        for own in (texts, texts.str.replace(_ZONE, r"\1", regex=True))
    )
    return moments.dt.tz_localize(None), local.dt.tz_localize(None)


def _from_numbers(numbers: Any, what: str, every: str) -> Any:
    """The dates that numbers such as 2024, 20240131 and Unix times stand for."""
    spelling = _DIGITS.get(len(f"{numbers.max():.0f}"), {})
    if not spelling or ("format" in spelling and (numbers % 1).any()):
        raise UserError(
            f"{what} holds numbers such as {numbers.max():.15g}, which tell no {every}. Give "
            f"a number of tasks in place of `every`. Or: {_REMEDY}"
        )
    values = numbers.map("{:.0f}".format) if "format" in spelling else numbers
    return import_extra().to_datetime(values, errors="coerce", **spelling)


def read_times(
    cells: np.ndarray, rows: np.ndarray, name: str, every: str | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Numbers that rise with each cell's time, and with `every` the number of its period.

    Periods follow the local clock, and a week starts on Monday. `rows` names each row in messages.
    """
    pandas, what = import_extra(), f"The column {name!r}"
    codes, distinct = pandas.factorize(cells, use_na_sentinel=False)
    (numbers,), _ = parse_columns([distinct], "", "", dotted=True)
    if numbers is None:
        times, local = _from_texts(pandas.Series([str(cell).strip() for cell in distinct]), what)
    else:
        times = pandas.Series(numbers)
        local = _from_numbers(times, what, every) if every else times
    if (unread := (times.isna() | local.isna()).to_numpy()[codes]).any():
        row, cell = rows[unread.argmax()], str(cells[unread.argmax()])[:60]
        raise UserError(f"Row {row} holds {cell!r} in {name!r}, which is no date. {_REMEDY}")
    periods = local.dt.to_period(PERIODS[every]).array.asi8[codes] if every else None
    return times.rank(method="dense").to_numpy(int)[codes], periods
