"""Streams: a data set as a sequence of tasks."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from bcl_jax.data.dataset import Dataset
from bcl_jax.data.tasks import Task, Transform
from bcl_jax.errors import UserError, check_count
from bcl_jax.seeds import seed_key

MAX_TASKS = 1000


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
    _train: Sequence[_Selection]
    _test: Sequence[_Selection]
    _merged: bool = False

    def __post_init__(self) -> None:
        for name, selections in (("training", self._train), ("test", self._test)):
            for index, selection in enumerate(selections):
                if not len(selection.rows):
                    raise UserError(f"Task {index + 1} has no {name} examples. Use fewer tasks.")

    def __iter__(self) -> Iterator[Task]:
        return self.train_tasks()

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of examples in each training task."""
        sizes = tuple(len(selection.rows) for selection in self._train)
        return (sum(sizes),) if self._merged else sizes

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        """The shape and stored type of one input."""
        x = self.dataset.train.x
        return jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype))

    def merged(self) -> "Stream":
        """One training task with all tasks' examples, still tested task by task."""
        return dataclasses.replace(self, _merged=True)

    def train_tasks(self, seed: int = 0) -> Iterator[Task]:
        """The training tasks as the run with this seed sees them."""
        return self._tasks(self._inputs[0], self._train, self._merged, seed)

    def test_tasks(self, seed: int = 0) -> Iterator[Task]:
        """The test examples of each task, under the same transforms."""
        return self._tasks(self._inputs[1], self._test, False, seed)

    @functools.cached_property
    def _inputs(self) -> tuple[jax.Array, jax.Array]:
        return jax.device_put((self.dataset.train.x, self.dataset.test.x))

    def _tasks(
        self, inputs: jax.Array, selections: Sequence[_Selection], merged: bool, seed: int
    ) -> Iterator[Task]:
        groups = [list(range(len(selections)))] if merged else [[t] for t in range(len(selections))]
        capacity = max(sum(len(selections[t].rows) for t in group) for group in groups)
        transform = self.transform(seed)
        for group in groups:
            columns = np.hstack(
                [[*selections[t], np.full(len(selections[t].rows), t)] for t in group]
            ).astype(np.int32)
            size = columns.shape[1]
            rows, labels, origins = np.pad(columns, ((0, 0), (0, capacity - size)), "edge")
            fields = np.int32(group[-1]), np.int32(size), inputs, rows, labels, origins, transform
            yield Task(*jax.device_put(fields))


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

    train, test = select(dataset.train.y), select(dataset.test.y)
    return Stream(dataset, (width,) * tasks, lambda seed: Partial(_unchanged), train, test)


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

    train, test = (
        [_Selection(np.arange(len(y)), y)] * tasks for _, y in (dataset.train, dataset.test)
    )
    return Stream(dataset, (dataset.classes,) * tasks, transform, train, test)


def _unchanged(x: jax.Array, task: jax.Array) -> jax.Array:
    return x


def _permute(permutations: jax.Array, x: jax.Array, task: jax.Array) -> jax.Array:
    flat = x.reshape(len(x), -1)
    return jnp.take_along_axis(flat, permutations[task], 1, mode="promise_in_bounds").reshape(
        x.shape
    )
