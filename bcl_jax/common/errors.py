"""The library's exceptions, and the checks for a user's mistakes."""

import contextlib
import difflib
import importlib.util
import math
import numbers
from collections.abc import Iterable, Iterator

import jax
import numpy as np


class UserError(ValueError):
    """A mistake in settings or data. The text names the cause and the remedy."""


class StorageError(OSError):
    """A disk or bucket failed, or checkpoints are damaged. What was saved before is intact."""


class Stopped(Exception):
    """A signal stopped the experiment after a checkpoint. Running it again goes on from there."""


@contextlib.contextmanager
def errors_in(place: str) -> Iterator[None]:
    """Puts `place` before the text of a `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def missing_extra(extra: str, what: str) -> UserError:
    # Unlike ".[extra]", the name needs no clone, and keeps an editable install as it is.
    return UserError(f'{what} needs an extra: pip install "bcl-jax[{extra}]"')


def check_installed(extra: str, package: str) -> None:
    if not importlib.util.find_spec(package):
        raise missing_extra(extra, f"Importing {package}")


def unknown(what: str, value: object, choices: Iterable[str]) -> str:
    """Says that a name is not among `choices`, and suggests the nearest ones."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(str(value), names)
    hint = f"Did you mean {' or '.join(nearest)}?\n" if nearest else ""
    return f"Unknown {what} {value!r}. {hint}Choose from: {', '.join(names)}."


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Refuses a name that is not among `choices`."""
    if value not in (names := list(choices)):
        raise UserError(unknown(what, value, names))


def _known(value: object) -> np.ndarray:
    """The numbers in `value`. A traced value, a schedule or None has none that can be checked."""
    unknown = value is None or callable(value) or isinstance(value, jax.core.Tracer)
    return np.asarray(() if unknown else value, float)


def is_zero(value: object) -> bool:
    """Whether a hyper-parameter is known to be 0, so that its term need not be computed."""
    return _known(value).tolist() == 0


def check_range(name: str, value: object, low: float = 0, high: float = math.inf) -> None:
    """Refuses numbers that are not finite or lie outside [low, high]."""
    known = _known(value)
    if not np.all(np.isfinite(known) & (low <= known) & (known <= high)):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{name} must be a finite number {bounds}, not {value}.")


def check_positive(name: str, value: object) -> None:
    """Refuses numbers that are not finite or do not exceed 0."""
    known = _known(value)
    if not np.all(np.isfinite(known) & (known > 0)):
        raise UserError(f"{name} must be a finite number above 0, not {value}.")


def check_count(name: str, value: object, low: int = 1, high: int = 2**31 - 1) -> None:
    """Refuses anything but a whole number in [low, high]. Counts are int32 on the device."""
    if isinstance(value, jax.core.Tracer):
        raise UserError(f"{name} fixes a shape or a count, so no grid can vary it. Loop over it.")
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise UserError(f"{name} must be a whole number from {low} to {high:,}, not {value}.")
