"""Streams: a data set as a sequence of tasks."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from bcl_jax.data.dataset import Dataset, Split
from bcl_jax.data.tasks import Task, Transform
from bcl_jax.errors import UserError, check_count
from bcl_jax.seeds import seed_key

MAX_TASKS = 1000

Put = Callable[[Any], Any]
"""Takes a pytree of arrays to the device."""


class _Selection(NamedTuple):
    """The rows of one split that belong to a task, and their labels within it."""

    rows: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """Tasks in the order in which they are learned. Made by `split_stream` or `permuted_stream`.

    A stream can be iterated any number of times, which gives the training tasks of seed 0.

    Attributes:
        dataset: the data that all tasks share.
        classes: the number of classes in each task.
        transform: gives a seed's transform, such as its permutations. The seed may be traced.
    """

    dataset: Dataset
    classes: tuple[int, ...]
    transform: Callable[[int | jax.Array], Transform]
    _select: Callable[[np.ndarray], Sequence[_Selection]]
    _merged: bool = False

    def __post_init__(self) -> None:
        splits = self.dataset.train, self.dataset.test, self.dataset.validation
        for name, split in zip(("training", "test", "validation"), splits, strict=True):
            for index, selection in enumerate(self._selections(split) if split else ()):
                if not len(selection.rows):
                    raise UserError(f"Task {index + 1} has no {name} examples. Use fewer tasks.")

    def _selections(self, split: Split) -> Sequence[_Selection]:
        return self._select(split.y)[: len(self.classes)]

    def __iter__(self) -> Iterator[Task]:
        return self.train_tasks()

    def __len__(self) -> int:
        return len(self.sizes)

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of examples in each training task."""
        sizes = tuple(len(selection.rows) for selection in self._selections(self.dataset.train))
        return (sum(sizes),) if self._merged else sizes

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        """The shape and stored type of one input."""
        x = self.dataset.train.x
        return jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype))

    def merged(self) -> "Stream":
        """One training task with all tasks' examples, still tested task by task."""
        return dataclasses.replace(self, _merged=True)

    def first(self, tasks: int) -> "Stream":
        """The first tasks alone."""
        check_count("The number of first tasks", tasks, 1, len(self.classes))
        return dataclasses.replace(self, classes=self.classes[:tasks])

    def train_tasks(self, seed: int = 0, *, put: Put = jax.device_put) -> Iterator[Task]:
        """The training tasks as the run with this seed sees them. `put` places their arrays."""
        return self._tasks(self.dataset.train, self._merged, seed, put)

    def test_tasks(self, seed: int = 0, *, put: Put = jax.device_put) -> Iterator[Task]:
        """The test examples of each task, under the same transforms."""
        return self._tasks(self.dataset.test, False, seed, put)

    def validation_tasks(self, seed: int = 0, *, put: Put = jax.device_put) -> Iterator[Task]:
        """The validation examples of each task, under the same transforms."""
        if self.dataset.validation is None:
            raise UserError("The data set has no validation examples. See Dataset.with_validation.")
        return self._tasks(self.dataset.validation, False, seed, put)

    def _tasks(self, split: Split, merged: bool, seed: int, put: Put) -> Iterator[Task]:
        selections = self._selections(split)
        groups = [list(range(len(selections)))] if merged else [[t] for t in range(len(selections))]
        capacity = max(sum(len(selections[t].rows) for t in group) for group in groups)
        inputs, transform = put((split.x, self.transform(seed)))
        for group in groups:
            columns = np.hstack(
                [[*selections[t], np.full(len(selections[t].rows), t)] for t in group]
            ).astype(np.int32)
            size = columns.shape[1]
            rows, labels, origins = put(
                tuple(np.pad(columns, ((0, 0), (0, capacity - size)), "edge"))
            )
            index, size = put((np.int32(group[-1]), np.int32(size)))
            yield Task(index, size, inputs, rows, labels, origins, transform)


def split_stream(dataset: Dataset, tasks: int, *, order: Sequence[int] | None = None) -> Stream:
    """Deals the classes out to the tasks, by default as 0, 1, 2 and so on, or in `order`."""
    check_count("The number of tasks", tasks, 1, MAX_TASKS)
    if dataset.classes % tasks:
        divisors = [str(n) for n in range(1, dataset.classes + 1) if dataset.classes % n == 0]
        raise UserError(
            f"{dataset.classes} classes do not divide into {tasks} tasks. "
            f"Set stream.tasks to one of {', '.join(divisors)}."
        )
    order = range(dataset.classes) if order is None else order
    if sorted(order) != list(range(dataset.classes)):
        raise UserError(f"The order must name each class from 0 to {dataset.classes - 1} once.")
    width, places = dataset.classes // tasks, np.argsort(order)

    def select(y: np.ndarray) -> list[_Selection]:
        task, label = np.divmod(places[y], width)
        return [_Selection(np.flatnonzero(task == t), label[task == t]) for t in range(tasks)]

    return Stream(dataset, (width,) * tasks, lambda seed: Partial(_unchanged), select)


def permuted_stream(dataset: Dataset, tasks: int, *, permute_first: bool = False) -> Stream:
    """Every task has all examples, with the entries of each input in an order of its own.

    Permutations depend on the run's seed. The first task has none, unless `permute_first`.
    """
    check_count("The number of tasks", tasks, 1, MAX_TASKS)
    entries = dataset.train.x[0].size

    @jax.jit
    def transform(seed: int | jax.Array) -> Transform:
        def permutation(task: jax.Array) -> jax.Array:
            key = jax.random.fold_in(seed_key(seed, "stream"), task)
            keep = (task == 0) & (not permute_first)
            return jnp.where(keep, jnp.arange(entries), jax.random.permutation(key, entries))

        return Partial(_permute, jax.vmap(permutation)(jnp.arange(tasks)))

    def select(y: np.ndarray) -> list[_Selection]:
        return [_Selection(np.arange(len(y)), y)] * tasks

    return Stream(dataset, (dataset.classes,) * tasks, transform, select)


def _unchanged(x: jax.Array, task: jax.Array) -> jax.Array:
    return x


def _permute(permutations: jax.Array, x: jax.Array, task: jax.Array) -> jax.Array:
    flat = x.reshape(len(x), -1)
    return jnp.take_along_axis(flat, permutations[task], 1, mode="promise_in_bounds").reshape(
        x.shape
    )
