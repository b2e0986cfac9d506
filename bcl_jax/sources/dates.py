"""A table's column of dates or times, as numbers that give the rows' order and their periods."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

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


def are_years(numbers: ArrayLike) -> bool:
    return bool(np.all(np.abs(np.asarray(numbers, float) - 2000) <= 100))


def ends_in_years(numbers: ArrayLike) -> bool:
    """Whether numbers spell dates with the year last, so that their size is not their order.

    >>> ends_in_years([31012024, 1022024]), ends_in_years([12.2023]), ends_in_years([202001])
    (True, True, False)
    """
    numbers = np.asarray(numbers, float)
    digits = np.where(numbers < 13, np.round(numbers * 10_000), numbers)
    fits = np.all((digits > 10_000) & (digits < 10**8))
    return bool(fits) and are_years(digits % 10_000) and not are_years(digits // 100)


def joined(columns: Sequence[np.ndarray]) -> np.ndarray:
    """One column from a date and its time of day, or from a year, month, day, hour and so on."""
    if len(columns) == 1:
        return columns[0]

    def text(cells: Sequence[Any]) -> str:
        parts = [str(cell).removesuffix(".0").removesuffix(" 00:00:00") for cell in cells]
        count = 3 if parts[0].isdigit() and len(parts[0]) == 4 else 1
        clock = ":".join(part.zfill(2) for part in parts[count:])
        return f"{'-'.join(parts[:count])} {clock}{':00' if clock.isdigit() else ''}"

    return np.array(list(map(text, zip(*columns, strict=True))), object)


def _full_years(years: Any) -> Any:
    """Years of two digits in the centuries that keep them closest together, from 1940 on."""
    if not len(short := np.unique(years[years < 100])):
        return years
    first = short[np.diff(short, prepend=short[-1] - 100).argmax()]
    return years.mask(years < 100, (2000 if first < 40 else 1900) + first + (years - first) % 100)


def _dates_in_order(fields: Any, order: tuple[int, int, int]) -> Any:
    """Dates of three numbers in this order, or NaT. A leading 2024 is the year in any order."""
    numbers, digits = fields.astype(int), fields.map(len)
    parts = numbers[list(order)].set_axis(range(3), axis=1).mask(digits[0] == 4, numbers, axis=0)
    year, month, day = (parts[place] for place in range(3))
    text = _full_years(year).astype(str) + "-" + month.astype(str) + "-" + day.astype(str)
    dates = import_extra().to_datetime(text, format="%Y-%m-%d", errors="coerce")
    return dates.where((digits[0] == 4) | digits[order[0]].isin([2, 4]))


def _year_first(texts: Any, what: str) -> Any:
    """`texts`, with dates such as 31/01/2024 rewritten in the one order that fits all of them."""
    if (found := texts.str.extract(_NUMERIC_DATE).dropna()).empty:
        return texts
    readings = [_dates_in_order(found[[0, 1, 2]], order) for order in _ORDERS]
    # 31.01.24 could be in 2031. That spelling is rare, so it must not spread the dates wider.
    spans = [dates.max() - dates.min() for dates in readings]
    if any(spans[0] > spans[own] and readings[own].notna().all() for own in (1, 2)):
        del readings[0]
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
    elif ends_in_years(numbers):
        raise UserError(
            f"{what} holds numbers such as {numbers[0]:.15g}, which end in a year. {_REMEDY}"
        )
    else:
        times = pandas.Series(numbers)
        local = _from_numbers(times, what, every) if every else times
    if (unread := (times.isna() | local.isna()).to_numpy()[codes]).any():
        row, cell = rows[unread.argmax()], str(cells[unread.argmax()])[:60]
        raise UserError(f"Row {row} holds {cell!r} in {name!r}, which is no date. {_REMEDY}")
    periods = local.dt.to_period(PERIODS[every]).array.asi8[codes] if every else None
    return times.rank(method="dense").to_numpy(int)[codes], periods
