"""Streams from data sets: split by class, repeated under a transform, joined, or continued."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.seeds import MAX_SEED
from bcl_jax.data.arrays import conform_all, join_rows, pad_images, take_rows
from bcl_jax.data.columns import align_columns, first_names, is_numbered, is_reordering, listing
from bcl_jax.data.dataset import ArrayDataset, Split, with_stand_in_test
from bcl_jax.data.hold_out import position_ranks, stratified_mask
from bcl_jax.data.labels import (
    Head,
    Label,
    label_indices,
    label_key,
    labels_recur,
    match_label,
    name_of,
    normalize_text,
)
from bcl_jax.data.streams import PastTasks, Stream, StreamSplit, TaskRows, map_inputs
from bcl_jax.data.tasks import Transform
from bcl_jax.data.transforms import no_transform

_log = logging.getLogger(__name__)


def class_counts(classes: int, tasks: int, first: int | None, each: int | None) -> list[int]:
    """Each task's number of classes.

    >>> class_counts(47, 5, None, None), class_counts(47, 5, None, 10)
    ([10, 10, 9, 9, 9], [10, 10, 10, 10, 7])
    """
    if first is not None:
        check_count("first_classes", first, 1, classes)
    head, after = ([], "") if first is None else ([first], f", with {first} in the first,")
    left, parts = classes - sum(head), tasks - len(head)
    if each is not None:
        check_count("classes_per_task", each, 1, classes)
        counts = head + [min(each, left - start) for start in range(0, left, each)]
        if len(counts) != tasks:
            raise UserError(
                f"{classes} classes at {each} per task{after} make {len(counts)} tasks, not "
                f"{tasks}. Set stream.tasks to {len(counts)}, or give an order of fewer classes."
            )
        return counts
    if not min(left, 1) <= parts <= left:
        raise UserError(
            f"{classes} classes{after} cannot be split into {tasks} tasks. Set stream.tasks to a "
            f"number from {len(head) + min(left, 1)} to {len(head) + left}."
        )
    return head + [left // parts + (part < left % parts) for part in range(parts)]


def class_order(labels: Sequence[Label], order: Any, seed: int | None) -> Sequence[Label]:
    """The labels in the order of their arrival: as given, as drawn by `seed`, or as they are."""
    if order is not None and seed is not None:
        raise UserError("Give the classes' order or a seed for it, not both.")
    if seed is not None:
        check_count("order_seed", seed, 0, MAX_SEED)
        # NumPy promises that RandomState, unlike Generator, keeps its numbers across versions.
        return [labels[place] for place in np.random.RandomState(seed).permutation(len(labels))]
    if order is None:
        return labels
    entries = np.asarray(order, object)
    if entries.ndim != 1 or not entries.size or any(map(np.ndim, entries)):
        raise UserError(f"The order must list classes, as in [{listing(labels)}].")
    order, known = np.asarray(order).tolist(), set(labels)
    for label, count in collections.Counter(order).items():
        if label not in known:
            raise UserError(f"The order names {label!r}, but the classes are {listing(labels)}.")
        if count > 1:
            raise UserError(f"The order names class {label!r} more than once.")
    return order


def split_by_class(
    dataset: ArrayDataset, order: Sequence[Label], counts: Sequence[int], blur: float
) -> Stream:
    """A stream whose task t has the next `counts[t]` classes of `order`."""
    tasks, edges = len(counts), np.cumsum([0, *counts]).tolist()

    def by_task(x: np.ndarray, y: np.ndarray) -> StreamSplit:
        if len(order) < dataset.head.size:
            used = np.isin(y, np.array(order))
            x, y = take_rows(x, used), y[used]
        classes = label_indices(y, order)
        rows = _rows_by_task(np.searchsorted(edges, classes, side="right") - 1, tasks)
        return StreamSplit(x, [TaskRows(r, classes[r] - edges[t]) for t, r in enumerate(rows)])

    heads = tuple(Head(b - a, labels=tuple(order[a:b])) for a, b in itertools.pairwise(edges))
    splits = {name: by_task(*split) for name, split in with_stand_in_test(dataset).splits.items()}
    if blur and tasks > 1:
        heads, splits["training"] = _blurred(splits["training"], order, edges, blur)
    columns, untested = (dataset.columns,) * tasks, _untested([dataset] * tasks)
    return Stream(heads, no_transform, splits, kind="split", columns=columns, _untested=untested)


def _blurred(
    split: StreamSplit, labels: Sequence[Label], edges: Sequence[int], share: float
) -> tuple[tuple[Head, ...], StreamSplit]:
    """The heads and examples once each class has dealt a share of its own to the other tasks."""
    tasks = len(split.tasks)
    classes, task_of = np.empty((2, len(split.inputs)), np.int32)
    for task, (rows, targets) in enumerate(split.tasks):
        classes[rows], task_of[rows] = edges[task] + targets, task
    counts = np.bincount(classes)
    # Dealt in turn, class after class, so that every task gets as many of each.
    quotas = np.round(share * counts[counts > 0])
    moved = np.flatnonzero(stratified_mask(classes, quotas, position_ranks(len(classes))))
    moved = moved[np.argsort(classes[moved], kind="stable")]
    task_of[moved] = (task_of[moved] + 1 + np.arange(len(moved)) % (tasks - 1)) % tasks
    heads, task_rows = [], []
    for rows, main in zip(_rows_by_task(task_of, tasks), itertools.pairwise(edges), strict=True):
        own = list(dict.fromkeys([*range(*main), *np.unique(classes[rows]).tolist()]))
        heads.append(Head(len(own), labels=tuple(labels[place] for place in own)))
        task_rows.append(TaskRows(rows, label_indices(classes[rows], own)))
    return tuple(heads), StreamSplit(split.inputs, task_rows)


def _rows_by_task(task_of: np.ndarray, tasks: int) -> list[np.ndarray]:
    """Each task's rows, in order."""
    ends = np.bincount(task_of, minlength=tasks).cumsum()
    return np.split(np.argsort(task_of, kind="stable"), ends[:-1])


def _untested(datasets: Sequence[ArrayDataset]) -> tuple[int, ...]:
    """The indices of the data sets that have no test examples."""
    return tuple(t for t, dataset in enumerate(datasets) if "test" not in dataset.splits)


def _all_rows(split: Split, head: Head, start: int = 0) -> TaskRows:
    targets = split.y if head.regression else label_indices(split.y, head.labels)
    return TaskRows(start + np.arange(len(targets)), targets)


def repeat_dataset(
    dataset: ArrayDataset, tasks: int, transform: Callable[[int | jax.Array], Transform], kind: str
) -> Stream:
    """A stream whose tasks all have all examples, and differ by `transform` alone."""
    splits = {
        name: StreamSplit(split.x, [_all_rows(split, dataset.head)] * tasks)
        for name, split in with_stand_in_test(dataset).splits.items()
    }
    heads, columns = (dataset.head,) * tasks, (dataset.columns,) * tasks
    untested = _untested([dataset] * tasks)
    return Stream(heads, transform, splits, kind=kind, columns=columns, _untested=untested)


def join_datasets(given: Sequence[ArrayDataset]) -> Stream:
    """A stream with one task per data set, all with the first one's order of columns."""
    datasets = [with_stand_in_test(dataset) for dataset in given]
    names = list(datasets[0].splits)
    if any(list(dataset.splits) != names for dataset in datasets):
        raise UserError("Either all tasks have validation examples or none has.")
    features, aligned = first_names(dataset.columns.inputs for dataset in datasets), {}
    for number, dataset in enumerate(datasets, 1):
        for name, (x, _) in dataset.splits.items():
            what = f"{name} inputs of task {number}"
            aligned[what] = align_columns(x, what, dataset.columns.inputs, features)
    inputs, splits = conform_all(aligned), {}
    for index, name in enumerate(names):
        own = inputs[index :: len(names)]
        starts = itertools.accumulate(map(len, own), initial=0)
        rows = [_all_rows(d.splits[name], d.head, next(starts)) for d in datasets]
        splits[name] = StreamSplit(join_rows(own), rows)
    heads = tuple(dataset.head for dataset in datasets)
    columns = tuple(dataset.columns._replace(inputs=features) for dataset in datasets)
    stream = Stream(heads, no_transform, splits, columns=columns, _untested=_untested(given))
    return _with_known_labels(_with_aligned_targets(stream))


def _map_targets(stream: Stream, function: Callable[[int, np.ndarray], np.ndarray]) -> Stream:
    """`stream` with `function(task, targets)` as each task's targets, in every split."""
    splits = {}
    for name, (inputs, tasks) in stream._splits.items():
        changed = [TaskRows(rows, function(task, y)) for task, (rows, y) in enumerate(tasks)]
        splits[name] = StreamSplit(inputs, changed)
    return dataclasses.replace(stream, _splits=splits)


def _with_aligned_targets(stream: Stream) -> Stream:
    """Gives each task's regression targets the order of the first task that has the same ones."""
    first = {frozenset(own.labels): own.labels for own in reversed(stream.past.columns)}
    columns = list(stream.columns)
    for task, own in enumerate(stream.columns):
        wanted = first.setdefault(frozenset(own.labels), own.labels)
        if stream.heads[task].regression and is_reordering(own.labels, wanted):
            columns[task] = own._replace(labels=wanted)

    def aligned(task: int, y: np.ndarray) -> np.ndarray:
        return align_columns(y, "targets", stream.columns[task].labels, columns[task].labels)

    return dataclasses.replace(_map_targets(stream, aligned), columns=tuple(columns))


def _with_known_labels(stream: Stream) -> Stream:
    """Gives each label the type and spelling that it had in the first task with it."""
    by_key, heads = collections.defaultdict[str, list[Label]](list), []

    def remember(head: Head) -> None:
        for label in head.labels:
            if label not in (near := by_key[label_key(label)]):
                near.append(label)

    for head in stream.past.heads:
        remember(head)
    for head in stream.heads:
        matched = [match_label(label, by_key[label_key(label)]) for label in head.labels]
        counts = collections.Counter(matched)  # What a task tells apart stays apart.
        labels = [m if counts[m] == 1 else own for own, m in zip(head.labels, matched, strict=True)]
        for own, label in zip(head.labels, labels, strict=True):
            if normalize_text(own) != normalize_text(label):
                _log.warning("Warning: reading the label %r as the known class %r.", own, label)
        heads.append(head._replace(labels=tuple(labels)))
        remember(heads[-1])
    return dataclasses.replace(stream, heads=tuple(heads))


def _with_column_numbers(stream: Stream) -> Stream:
    """`stream` with numbered labels, where its past numbers one-hot columns of those names."""
    earlier = zip(stream.past.heads, stream.past.columns, strict=True)
    named = [c.labels for head, c in earlier if not head.regression and not is_numbered(c.labels)]
    heads, columns = list(stream.heads), list(stream.columns)
    for task, head in enumerate(stream.heads):
        own = list(map(name_of, head.labels))
        known = next((names for names in reversed(named) if set(names) & set(own)), ())
        if known and not columns[task].labels:
            named.append(names := tuple(dict.fromkeys((*known, *own))))
            heads[task] = head._replace(labels=tuple(map(names.index, own)))
            columns[task] = columns[task]._replace(labels=names)
    return dataclasses.replace(stream, heads=tuple(heads), columns=tuple(columns))


def _shifted(transform: Transform, start: jax.Array, x: jax.Array, task: jax.Array) -> jax.Array:
    return transform(x, task - start)


def append_to_past(stream: Stream, past: PastTasks, padding: int) -> Stream:
    """`stream` numbered on from `past`, with its columns, its labels and its padding of images."""
    names = first_names(own.inputs for own in stream.columns)
    wanted = first_names(own.inputs for own in past.columns) or names
    columns = tuple(own._replace(inputs=wanted) for own in stream.columns)

    def aligned(name: str, x: np.ndarray) -> np.ndarray:
        return pad_images(align_columns(x, "inputs", names, wanted), padding)

    def transform(seed: int | jax.Array) -> Transform:
        return Partial(_shifted, stream.transform(seed), np.int32(len(past.heads)))

    later = dataclasses.replace(stream, transform=transform, past=past, columns=columns)
    return _with_known_labels(
        _with_aligned_targets(map_inputs(_with_column_numbers(later), aligned))
    )


def with_earlier_labels(stream: Stream) -> Stream:
    """For one shared head: a task with known labels takes an earlier task's, then its new ones."""
    heads, moves = list(stream.past.heads), {}
    for task, head in enumerate(stream.heads):
        if known := next((h.labels for h in reversed(heads) if labels_recur([h, head])), ()):
            labels = tuple(dict.fromkeys((*known, *head.labels)))
            moves[task] = np.array([labels.index(label) for label in head.labels], np.int32)
            head = Head(len(labels), labels=labels)
        heads.append(head)
    stream = _map_targets(stream, lambda task, y: moves[task][y] if task in moves else y)
    return dataclasses.replace(stream, heads=tuple(heads[len(stream.past.heads) :]))
