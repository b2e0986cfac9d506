"""Streams that split one data set's classes into tasks, sharply or blurred."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError, check_count, check_range
from bcl_jax.common.seeds import MAX_SEED
from bcl_jax.data.columns import listing
from bcl_jax.data.dataset import Dataset, Split, as_dataset, drawn_from_each, with_stand_in_test
from bcl_jax.data.labels import Head, Label, places
from bcl_jax.data.mapped import take_rows
from bcl_jax.data.streams import MAX_TASKS, Part, Selection, Stream, no_transform, untested


def _class_counts(classes: int, tasks: int, first: int | None, each: int | None) -> list[int]:
    """Each task's number of classes.

    >>> _class_counts(47, 5, None, None), _class_counts(47, 5, None, 10)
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


def _class_order(labels: Sequence[Label], order: Any, seed: int | None) -> Sequence[Label]:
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


def split_stream(
    dataset: Dataset,
    tasks: int,
    *,
    order: Sequence[Label] | None = None,
    order_seed: int | None = None,
    first_classes: int | None = None,
    classes_per_task: int | None = None,
    blur: float = 0.0,
) -> Stream:
    """Splits a data set's classes into tasks, as in Split-MNIST.

    If they do not divide equally, the earlier tasks get one more: 47 classes in five tasks are
    10, 10, 9, 9 and 9.

    Args:
        dataset: the examples.
        tasks: the number of tasks, the first included.
        order: the labels in the order in which they arrive. By default, the data set's. Classes
            that it leaves out are dropped, with their examples.
        order_seed: draws the order instead.
        first_classes: gives the first task this many, and shares the rest among the others.
        classes_per_task: gives each task this many, and the last what remains: 10, 10, 10, 10, 7.
        blur: makes a blurry stream (Bang et al. 2021, arXiv:2103.17230). This share of each class's
            training examples, such as 0.1, is spread evenly over the other tasks. A task is still
            tested on its main classes, which come first in its head.

    Returns:
        The stream.

    Raises:
        UserError: if the classes do not make that many tasks, or the data set is a regression.

    Examples:
        >>> import bcl_jax
        >>> stream = bcl_jax.split_stream(bcl_jax.load_dataset("mnist_sample"), 3, first_classes=4)
        >>> [head.labels for head in stream.heads]
        [(0, 1, 2, 3), (4, 5, 6), (7, 8, 9)]
    """
    dataset = as_dataset(dataset)
    check_count("The number of tasks", tasks, 1, MAX_TASKS)
    if dataset.head.regression:
        raise UserError("Regression data has no classes to split. Give its tasks to task_stream.")
    check_range("blur", blur, 0, 0.5)
    order = _class_order(dataset.head.labels, order, order_seed)
    edges = np.cumsum(
        [0, *_class_counts(len(order), tasks, first_classes, classes_per_task)]
    ).tolist()

    def part(split: Split) -> Part:
        if len(order) < dataset.head.size:
            used = np.isin(split.y, np.array(order))
            split = Split(take_rows(split.x, used), split.y[used])
        place = places(split.y, order)
        members = _members(np.searchsorted(edges, place, side="right") - 1, tasks)
        return Part(split.x, [Selection(r, place[r] - edges[t]) for t, r in enumerate(members)])

    heads = tuple(Head(b - a, labels=tuple(order[a:b])) for a, b in itertools.pairwise(edges))
    parts = {name: part(split) for name, split in with_stand_in_test(dataset).splits.items()}
    if blur and tasks > 1:
        heads, parts["training"] = _blurred(parts["training"], order, edges, blur)
    columns, lacking = (dataset.columns,) * tasks, untested([dataset] * tasks)
    return Stream(heads, no_transform, parts, kind="split", columns=columns, _untested=lacking)


def _blurred(
    part: Part, labels: Sequence[Label], edges: Sequence[int], share: float
) -> tuple[tuple[Head, ...], Part]:
    """The heads and examples once each class has dealt a share of its own to the other tasks."""
    tasks = len(part.tasks)
    classes, task_of = np.empty((2, len(part.inputs)), np.int32)
    for task, (rows, targets) in enumerate(part.tasks):
        classes[rows], task_of[rows] = edges[task] + targets, task
    counts = np.bincount(classes)
    # Dealt in turn, class after class, so that every task gets as many of each.
    moved = np.flatnonzero(drawn_from_each(classes, np.round(share * counts[counts > 0])))
    moved = moved[np.argsort(classes[moved], kind="stable")]
    task_of[moved] = (task_of[moved] + 1 + np.arange(len(moved)) % (tasks - 1)) % tasks
    heads, selections = [], []
    for rows, main in zip(_members(task_of, tasks), itertools.pairwise(edges), strict=True):
        own = list(dict.fromkeys([*range(*main), *np.unique(classes[rows]).tolist()]))
        heads.append(Head(len(own), labels=tuple(labels[place] for place in own)))
        selections.append(Selection(rows, places(classes[rows], own)))
    return tuple(heads), Part(part.inputs, selections)


def _members(task_of: np.ndarray, tasks: int) -> list[np.ndarray]:
    """Each task's rows, in order."""
    ends = np.bincount(task_of, minlength=tasks).cumsum()
    return np.split(np.argsort(task_of, kind="stable"), ends[:-1])
