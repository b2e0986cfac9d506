"""Numbers as text. Every table rounds here, so a score reads the same wherever it is shown."""

import decimal
import math
import statistics
from collections.abc import Sequence

ABSENT = "–"
"""Stands for a figure that a run did not record."""


def _half_up(text: str, exponent: int) -> float:
    unit, context = decimal.Decimal(1).scaleb(exponent), decimal.Context(prec=decimal.MAX_PREC)
    return float(decimal.Decimal(text).quantize(unit, decimal.ROUND_HALF_UP, context))


def rounded(value: float, metric: str = "accuracy", sign: str = "", places: int = 2) -> str:
    """A percentage to two places, or an error to four significant digits. Halves go away from 0.

    Three more digits are kept first. What lies beyond them is the noise of float32 and of the
    order of a sum, which must not decide a half.

    >>> rounded(77.825), rounded(77.824999), rounded(-0.001, sign="+"), rounded(0.012345, "mse")
    ('77.83', '77.83', '+0.00', '0.01235')
    """
    if not math.isfinite(value):
        return str(value)
    if metric == "accuracy":
        return f"{_half_up(f'{value:.{places + 3}f}', -places):{sign}z.{places}f}"
    text = f"{value:.6e}"
    return f"{_half_up(text, decimal.Decimal(text).adjusted() - 3):{sign}z.4g}"


def mean_text(values: Sequence[float], metric: str = "accuracy") -> str:
    """The mean ± the sample standard deviation.

    >>> mean_text([90, 80]), mean_text([90])
    ('85.00 ± 7.07', '90.00')
    """
    spread = f" ± {rounded(statistics.stdev(values), metric)}" if len(values) > 1 else ""
    return rounded(statistics.fmean(values), metric) + spread


def bytes_text(count: float) -> str:
    """A size to three significant digits, in powers of 1,000.

    >>> bytes_text(0), bytes_text(999_600), bytes_text(4_505_600)
    ('0 B', '1 MB', '4.51 MB')
    """
    value, units = float(f"{count:.3g}"), ["B", "kB", "MB", "GB", "TB"]
    power = min((len(f"{value:.0f}") - 1) // 3, len(units) - 1)
    return f"{value / 1000**power:g} {units[power]}"
