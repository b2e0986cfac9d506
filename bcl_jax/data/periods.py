"""Examples in the order of time, cut into periods that are each tested on their end.

`times` holds a number for each example, which is the same for simultaneous ones. Data without
dates has the same number throughout.
"""

import copy
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from bcl_jax.common.errors import UserError, check_count, errors_in
from bcl_jax.data.columns import EQUALS, Columns, listing
from bcl_jax.data.dataset import ArrayDataset, Split
from bcl_jax.data.hold_out import content_ranks, stratified_mask
from bcl_jax.data.labels import Head
from bcl_jax.data.streams import MAX_TASKS

MAX_WINDOW_ENTRIES = 2**30

_log = logging.getLogger(__name__)


def time_order(dataset: ArrayDataset, times: np.ndarray) -> np.ndarray:
    """The rows by time. Simultaneous ones go by their content, so the table's order is moot."""
    if len(np.unique(times)) in (1, len(times)):
        return np.argsort(times, kind="stable")
    return np.lexsort((content_ranks(dataset.train.x, dataset.columns.inputs), times))


def windows(dataset: ArrayDataset, order: np.ndarray, history: int, horizon: int) -> ArrayDataset:
    """A forecast: each row's label, from the `history` rows that end `horizon` rows before it.

    The inputs are those rows side by side, oldest first, each with its own values of a regression's
    target if the horizon is not 0. A column `a` gives the inputs `a_0` for the latest row, `a_1`
    and so on, as `DataFrame.shift` names them. The first rows, which lack a window, are dropped.
    """
    x, y = (column[order] for column in dataset.train)
    check_count("history", history, 1, len(y) // 2)
    check_count("horizon", horizon, 0, len(y) // 4)
    x = x.reshape(len(x), -1)
    names, source = dataset.columns.inputs, dataset.columns.source
    if horizon and dataset.head.regression:
        x, names = np.hstack([x, y]), (*names, *filter(None, [source.label]))
    check_count("history × the table's cells", history * x.size, 1, MAX_WINDOW_ENTRIES)
    columns = Columns()
    if len(names) == x.shape[1]:
        parts = [name.partition(EQUALS) for name in names]
        lagged = tuple(f"{a}_{lag}{b}{c}" for lag in range(history)[::-1] for a, b, c in parts)
        read = tuple(dict.fromkeys(name.partition(EQUALS)[0] for name in lagged))
        columns = Columns(lagged, source=source._replace(inputs=read))
    y = y[history + horizon - 1 :]
    x = x[np.arange(len(y))[:, None] + np.arange(history)].reshape(len(y), -1)
    return ArrayDataset({"training": Split(x, y)}, dataset.head, columns)


def _between_times(times: np.ndarray, place: int, slack: float) -> int:
    """The nearest cut within `slack` that parts no simultaneous rows, or else `place`."""
    sides = int(times.searchsorted(times[place])), int(times.searchsorted(times[place], "right"))
    near = [cut for cut in sides if abs(cut - place) <= slack and 0 < cut < len(times)]
    return min(near, key=lambda cut: abs(cut - place), default=place)


def equal_starts(times: np.ndarray, tasks: int) -> list[int]:
    """Where each of `tasks` equal periods starts, but for the first."""
    check_count("The number of tasks", tasks, 1, min(len(times) // 2, MAX_TASKS))
    starts = (len(times) * task // tasks for task in range(1, tasks))
    return [_between_times(times, start, len(times) // tasks // 4) for start in starts]


def period_starts(periods: np.ndarray) -> list[int]:
    """Where each period starts, but for the first. One of a single row joins its neighbour."""
    starts = np.flatnonzero(np.diff(np.maximum.accumulate(periods), prepend=periods[0] - 1))
    single = np.diff(starts, append=len(periods)) == 1
    if single.mean() > 0.5:
        raise UserError("Most periods have one row, which cannot be tested. Choose longer ones.")
    check_count("The number of periods", len(starts), 1, MAX_TASKS)
    return starts[~single][1:].tolist()


def by_file(
    order: np.ndarray, files: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """`order` with each file's rows together, and where each file starts, but for the first."""
    spans = np.zeros((2, files.max() + 1), int)
    spans[0, files[order[::-1]]], spans[1, files[order]] = times[order[::-1]], times[order]
    places = np.argsort(np.lexsort(spans[::-1]))[files]
    order = order[np.argsort(places[order], kind="stable")]
    if (np.diff(times[order]) < 0).any():
        raise UserError("The files overlap in time, so they are no periods. Cut them by `every`.")
    return order, period_starts(places[order])


def _is_grouped(y: np.ndarray, tested: int) -> bool:
    """Whether rows stand class after class, so that their end would test only the last classes."""
    classes, counts = np.unique(y, return_counts=True)
    # A rare class may be missing by chance.
    missing = ~np.isin(classes, y[-tested:]) & (counts * tested >= 3 * len(y))
    is_sorted = np.count_nonzero(y[1:] != y[:-1]) == len(classes) - 1
    return bool(missing.any() and (is_sorted or counts[missing].sum() >= len(y) / 2))


def _split_off_end(
    rows: np.ndarray, y: np.ndarray | None, times: np.ndarray, fraction: float, gap: int
) -> tuple[np.ndarray, np.ndarray]:
    """`rows` less their end and the `gap` before it, and that end. `y` is None for a regression."""
    tested = max(round(fraction * len(rows)), 1)
    if tested + gap >= len(rows):
        raise UserError(f"Its {len(rows)} rows leave none to train on. Choose longer periods.")
    undated = times[rows[0]] == times[rows[-1]]
    if undated and y is not None and _is_grouped(y[rows], tested):
        _, classes, counts = np.unique(y[rows], return_inverse=True, return_counts=True)
        quotas = np.minimum(np.maximum(np.round(fraction * counts), 1), counts - 1)
        held = stratified_mask(classes, quotas, -np.arange(len(rows)))
        return rows[~held], rows[held]
    cut = _between_times(times[rows], len(rows) - tested, tested / 2)
    return rows[: cut - gap], rows[cut:]


def _with_known_categories(dataset: ArrayDataset, rows: np.ndarray) -> ArrayDataset:
    """`dataset` less the categories that `rows` lack, so that no later one shapes the network."""
    (x, y), names = dataset.train, np.array(dataset.columns.inputs, object)
    new = np.array([EQUALS in name for name in names], bool)
    if not new.any() or not (new := new & ~x[rows].any(axis=0)).any():
        return dataset
    _log.warning("Warning: categories that are new count as gaps: %s.", listing(list(names[new])))
    columns = dataset.columns._replace(inputs=tuple(names[~new]))
    return ArrayDataset({"training": Split(x[:, ~new], y)}, dataset.head, columns)


def cut_periods(
    dataset: ArrayDataset,
    periods: Sequence[np.ndarray],
    times: np.ndarray,
    fractions: Mapping[str, float],
    gap: int = 0,
) -> list[ArrayDataset]:
    """A data set for each period's rows, which are in the order of time.

    Args:
        dataset: all examples, as its training split.
        periods: the rows of each period.
        times: each example's time.
        fractions: the share that each held-out split takes from the end of what is left.
        gap: the rows to drop before a held-out split, whose labels its first forecast cannot know.
    """
    labels, splits = None if dataset.head.regression or gap else dataset.train.y, []
    for number, rows in enumerate(periods, 1):
        # Where all have one date, only the table's order can tell which came last.
        own = {"training": np.sort(rows) if times[rows[0]] == times[rows[-1]] else rows}
        for name, fraction in fractions.items():
            with errors_in(f"Period {number}"):
                own["training"], own[name] = _split_off_end(
                    own["training"], labels, times, fraction, gap
                )
        splits.append(own)
    dataset = _with_known_categories(dataset, splits[0]["training"])

    def period(own: Mapping[str, np.ndarray]) -> ArrayDataset:
        part, (x, y) = copy.copy(dataset), dataset.train
        part.splits = {name: Split(x[rows], y[rows]) for name, rows in own.items()}
        if not dataset.head.regression:
            present = set(y[np.concatenate(list(own.values()))].tolist())
            classes = tuple(label for label in dataset.head.labels if label in present)
            part.head = Head(len(classes), labels=classes)
        return part

    return list(map(period, splits))
