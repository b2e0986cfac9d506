"""A table's cells as people type them: numbers in any locale, and labels in several spellings.

A column is a pandas series. Its rows go by their index in messages.
"""

import collections
import logging
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from bcl_jax.common.errors import UserError
from bcl_jax.data.columns import name_of
from bcl_jax.data.labels import Label

_TRUTHS = {"true": "1", "false": "0"}
_SHORT = 2
"""Labels of up to this many letters may differ in case alone, as the classes a and A do."""

_log = logging.getLogger(__name__)


def plain(text: object) -> str:
    """Without stray spaces, and with one spelling of letters such as é."""
    return " ".join(unicodedata.normalize("NFC", name_of(text)).split())


def filled(column: Any, what: str) -> Any:
    """Refuses an empty cell."""
    blank = column.isna() | column.astype(object).map(
        lambda cell: isinstance(cell, str) and not cell.strip()
    )
    if (blank := blank.to_numpy(bool)).any():
        raise UserError(
            f"Row {column.index[blank.argmax()]} of the {what} has nothing in the column "
            f"{column.name!r}. Fill in or drop such rows: {blank.sum():,} in all."
        )
    return column


def is_text(column: Any) -> bool:
    return all(isinstance(cell, str) for cell in column.dropna())


def _parsed(column: Any, point: str) -> Any:
    """A text column as numbers with this mark before the decimals, and NaN where that fails."""
    cells = column.astype(str).str.normalize("NFKC").str.strip().str.lower().replace(_TRUTHS)
    cells, group = cells.str.replace("−", "-"), "[, ]" if point == "." else "[. ]"
    whole, decimals = rf"(\d+|[1-9]\d?\d?({group}\d{{3}})+)", rf"[{point}]\d*"
    valid = cells.str.fullmatch(rf"[-+]?({whole}({decimals})?|{decimals}\d)(e[-+]?\d+)?", na=False)
    return (
        cells.where(valid).str.replace(group, "", regex=True).str.replace(point, ".").astype(float)
    )


def share_of_numbers(column: Any) -> float:
    return max(_parsed(column, point).notna().mean() for point in ".,")


def as_numbers(column: Any, what: str, semicolons: bool) -> Any:
    """A column of numbers, with a dot or a comma before the decimals."""
    if not is_text(column):
        return column

    def refusal(rows: Any, fault: str) -> UserError:
        row, cell = column.index[rows.argmax()], column.iloc[rows.argmax()]
        return UserError(f"Row {row} of the {what} holds {cell[:60]!r} in {column.name!r}, {fault}")

    dotted = _parsed(column, ".")
    if dotted.notna().all() and not (semicolons or column.str.contains(",").any()):
        return dotted
    worse, best = sorted([_parsed(column, ","), dotted], key=lambda own: own.count())
    if best.isna().any():
        remedy = "Fix it" if best.count() > len(best) / 2 else "For texts, name a data.encoder"
        raise refusal(best.isna(), f"which is no number. {remedy}, or list other data.inputs.")
    if worse.notna().all() and (worse != best).any():
        raise refusal(
            worse != best,
            "whose mark could stand for thousands or for decimals. Save the numbers without "
            "separators of thousands, or with four decimals.",
        )
    return best


def _one_spelling(labels: Iterable[str]) -> dict[str, str]:
    """Each label's most common spelling among those that differ in letter case alone."""
    spellings, chosen = collections.Counter(labels), dict[str, str]()
    for label, _ in spellings.most_common():
        usual = chosen.setdefault(label.casefold(), label)
        if usual != label and len(label) <= _SHORT:
            raise UserError(
                f"The labels {usual!r} and {label!r} could be one class or two. Spell them alike, "
                "or rename one."
            )
    merged = {label: chosen[label.casefold()] for label in spellings}
    if odd := [f"{label!r} as {usual!r}" for label, usual in merged.items() if label != usual]:
        _log.warning("Warning: labels differ in letter case. Reading %s.", ", ".join(odd[:20]))
    return merged


def as_labels(columns: Sequence[Any]) -> list[Any]:
    """The splits' labels, as whole numbers if all are written so, and each in one spelling."""
    if not all(map(is_text, columns)):
        return [column.tolist() for column in columns]
    columns = [column.astype(str).map(plain) for column in columns]
    whole = r"(0|-?[1-9]\d{0,17})([.,]0{1,2})?"
    if all(column.str.fullmatch(whole).all() for column in columns):
        return [column.str.extract(whole)[0].astype(int).to_numpy() for column in columns]
    spelling = _one_spelling(label for column in columns for label in column)
    return [column.map(spelling).tolist() for column in columns]


def as_known(labels: Iterable[Any], known: Sequence[Label]) -> list[Any]:
    """A later table's labels, with the spelling and the type of those that are known."""
    names = {plain(label): label for label in known}
    folded = {name.casefold(): label for name, label in names.items() if len(name) > _SHORT}
    texts = all(isinstance(label, str) for label in known)

    def spelled(label: Any) -> Any:
        name = plain(label)
        return names.get(name, folded.get(name.casefold(), name if texts else label))

    return list(map(spelled, labels))
