"""The ways in which data becomes a stream."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from bcl_jax.data import transforms
from bcl_jax.data.dataset import Dataset, Split, as_dataset
from bcl_jax.data.inputs import alike, check_images
from bcl_jax.data.labels import Head, Label, places
from bcl_jax.data.streams import MAX_TASKS, Part, Selection, Stream
from bcl_jax.data.tasks import Transform
from bcl_jax.errors import UserError, check_count, check_range
from bcl_jax.seeds import MAX_SEED, seed_key


def _no_transform(seed: int | jax.Array) -> Transform:
    return Partial(transforms.unchanged)


def _whole(split: Split, head: Head, start: int = 0) -> Selection:
    targets = split.y if head.regression else places(split.y, head.labels)
    return Selection(start + np.arange(len(targets)), targets)


def _class_counts(classes: int, tasks: int, first: int | None) -> list[int]:
    if first is not None:
        check_count("first_classes", first, 1, classes)
    head = [] if first is None else [first]
    left, parts = classes - sum(head), tasks - len(head)
    if (left, parts) == (0, 0):
        return head
    if not 0 < parts <= left or left % parts:
        fitting = [n + len(head) for n in range(1, min(left, MAX_TASKS) + 1) if left % n == 0]
        raise UserError(
            f"{left} classes do not divide into {parts} tasks{' after the first' * len(head)}. "
            f"Set stream.tasks to one of {', '.join(map(str, fitting or [1]))}."
        )
    return head + [left // parts] * parts


def _class_order(labels: Sequence[Label], order: Any, seed: int | None) -> Sequence[Label]:
    if order is not None and seed is not None:
        raise UserError("Give the classes' order or a seed for it, not both.")
    if seed is not None:
        check_count("order_seed", seed, 0, MAX_SEED)
        # NumPy promises that RandomState, unlike Generator, keeps its numbers across versions.
        return [labels[place] for place in np.random.RandomState(seed).permutation(len(labels))]
    order = labels if order is None else np.asarray(order).tolist()
    if not np.ndim(order) or len(order) != len(labels) or set(order) != set(labels):
        shown = ", ".join(map(repr, labels[:20])) + ", …" * (len(labels) > 20)
        raise UserError(f"The order must name each class once: {shown}.")
    return order


def split_stream(
    dataset: Dataset,
    tasks: int,
    *,
    order: Sequence[Label] | None = None,
    order_seed: int | None = None,
    first_classes: int | None = None,
) -> Stream:
    """Deals the classes out to the tasks in equal numbers.

    Args:
        dataset: the examples.
        tasks: the number of tasks, the first included.
        order: all labels in the order in which they arrive. By default, the data set's.
        order_seed: draws the order instead.
        first_classes: gives the first task this many, and shares the rest among the others.
    """
    dataset = as_dataset(dataset)
    check_count("The number of tasks", tasks, 1, MAX_TASKS)
    if dataset.head.regression:
        raise UserError("Regression data has no classes to split. Give its tasks to task_stream.")
    order = _class_order(dataset.head.labels, order, order_seed)
    edges = np.cumsum([0, *_class_counts(len(order), tasks, first_classes)]).tolist()

    def part(split: Split) -> Part:
        place = places(split.y, order)
        task = np.searchsorted(edges, place, side="right") - 1
        ends = np.bincount(task, minlength=tasks).cumsum()
        members = np.split(np.argsort(task, kind="stable"), ends[:-1])
        return Part(split.x, [Selection(r, place[r] - edges[t]) for t, r in enumerate(members)])

    heads = tuple(Head(b - a, labels=tuple(order[a:b])) for a, b in itertools.pairwise(edges))
    return Stream(heads, _no_transform, {name: part(s) for name, s in dataset.splits.items()})


def _repeated(
    dataset: Dataset, tasks: int, transform: Callable[[int | jax.Array], Transform]
) -> Stream:
    check_count("The number of tasks", tasks, 1, MAX_TASKS)
    parts = {n: Part(s.x, [_whole(s, dataset.head)] * tasks) for n, s in dataset.splits.items()}
    return Stream((dataset.head,) * tasks, transform, parts, _transformed=True)


def permuted_stream(dataset: Dataset, tasks: int, *, permute_first: bool = False) -> Stream:
    """Every task has all examples, with the entries of each input in an order of its own.

    Permutations depend on the run's seed. The first task has none, unless `permute_first`.
    """
    dataset = as_dataset(dataset)
    entries = dataset.train.x[0].size

    @jax.jit
    def transform(seed: int | jax.Array) -> Transform:
        def permutation(task: jax.Array) -> jax.Array:
            key = jax.random.fold_in(seed_key(seed, "stream"), task)
            keep = (task == 0) & (not permute_first)
            return jnp.where(keep, jnp.arange(entries), jax.random.permutation(key, entries))

        return Partial(transforms.permute, jax.vmap(permutation)(jnp.arange(tasks)))

    return _repeated(dataset, tasks, transform)


def rotated_stream(
    dataset: Dataset, tasks: int, *, degrees: float = 180.0, random_angles: bool = False
) -> Stream:
    """Every task has all images, and task t of T turns them anticlockwise by `degrees`·t/T.

    t counts from 0. With `random_angles`, each run's seed draws them from 0 to `degrees` instead.
    """
    dataset = as_dataset(dataset)
    check_images(dataset.train.x.shape[1:], "Rotation")
    check_range("degrees", degrees, -360, 360)

    @jax.jit
    def transform(seed: int | jax.Array) -> Transform:
        drawn = jax.random.uniform(seed_key(seed, "stream"), (tasks,))
        shares = drawn if random_angles else jnp.arange(tasks) / tasks
        return Partial(transforms.rotate, jnp.deg2rad(degrees * shares))

    return _repeated(dataset, tasks, transform)


def as_tasks(tasks: Iterable[Any]) -> tuple[Dataset, ...]:
    """Each task as a `Dataset`. A generator is read once."""
    if isinstance(tasks, Dataset) or not isinstance(tasks, Iterable):
        raise UserError("Give a list of tasks, or cut one data set into tasks with split_stream.")
    datasets = []
    for number, task in enumerate(tasks, 1):
        check_count("The number of tasks", number, 1, MAX_TASKS)
        try:
            datasets.append(as_dataset(task))
        except UserError as error:
            raise UserError(f"Task {number}: {error}") from None
    check_count("The number of tasks", len(datasets), 1, MAX_TASKS)
    return tuple(datasets)


def task_stream(tasks: Iterable[Any]) -> Stream:
    """Tasks as they are given, each with its own examples and its own labels or regression targets.

    A task is a `Dataset`, `(x_train, y_train, x_test, y_test)`, a dict with those keys, or
    `((x_train, y_train), (x_test, y_test))`.
    """
    datasets = as_tasks(tasks)
    names = list(datasets[0].splits)
    if any(list(dataset.splits) != names for dataset in datasets):
        raise UserError("Either all tasks have validation examples or none has.")
    inputs = alike(
        {
            f"{name} inputs of task {number}": dataset.splits[name].x
            for number, dataset in enumerate(datasets, 1)
            for name in names
        }
    )
    parts = {}
    for index, name in enumerate(names):
        own = inputs[index :: len(names)]
        starts = itertools.accumulate(map(len, own), initial=0)
        selections = [_whole(d.splits[name], d.head, next(starts)) for d in datasets]
        parts[name] = Part(np.concatenate(own), selections)
    return Stream(tuple(dataset.head for dataset in datasets), _no_transform, parts)
