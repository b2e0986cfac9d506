"""A stream of tasks, and how its examples become the `Task`s that compiled code takes."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from bcl_jax.common.errors import UserError, check_choice, check_count
from bcl_jax.common.pytrees import tree_bytes
from bcl_jax.data.arrays import is_mapped, padded_rows, row_chunks, take_rows
from bcl_jax.data.columns import Columns
from bcl_jax.data.labels import Head, labels_recur, target_columns
from bcl_jax.data.scaling import TargetScale, moments
from bcl_jax.data.tasks import Task, Transform
from bcl_jax.data.transforms import unchanged

MAX_TASKS = 1000

Put = Callable[[Any], Any]
"""Takes a pytree of arrays to the device."""
PaddingRule = Callable[[str, int], int]
"""`(name, count) → size`: the size that a number of examples or batches is padded to."""


class TaskRows(NamedTuple):
    """A task's rows in a split's inputs, and their classes within the task or their targets."""

    rows: np.ndarray
    targets: np.ndarray


class StreamSplit(NamedTuple):
    """One split of a stream: the inputs that its tasks share, and each task's rows."""

    inputs: np.ndarray
    tasks: Sequence[TaskRows]

    def scaling_inputs(self, first_task: bool) -> np.ndarray:
        """The inputs that set the scale: those of the first task, or of all."""
        return take_rows(self.inputs, self.tasks[0].rows) if first_task else self.inputs


class PastTasks(NamedTuple):
    """The tasks that came before a stream: their heads, sizes, column names and targets' scales."""

    heads: tuple[Head, ...] = ()
    sizes: tuple[int, ...] = ()
    columns: tuple[Columns, ...] = ()
    target_scales: tuple[TargetScale, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """Tasks in the order in which they are learned. Made by `split_stream` and its like.

    A stream can be iterated any number of times, which gives the training tasks of seed 0.

    Attributes:
        heads: what each task asks of the network.
        transform: gives a seed's transform, such as its permutations. The seed may be traced.
        past: tasks that were learned before. This stream's are numbered on from them.
        kind: "split", "permuted", "rotated" or "given".
        columns: each task's column names, as in `Dataset.columns`.
        target_scales: in training, how each task's regression targets are standardised.

    Examples:
        >>> import bcl_jax
        >>> stream = bcl_jax.task_stream(bcl_jax.sine_tasks(3, examples=64))
        >>> stream.sizes, stream.first(2).sizes, stream.merged().sizes
        ((64, 64, 64), (64, 64), (192,))
    """

    heads: tuple[Head, ...]
    transform: Callable[[int | jax.Array], Transform]
    _splits: Mapping[str, StreamSplit] = dataclasses.field(repr=False)
    past: PastTasks = PastTasks()
    _merged: bool = False
    _target_columns: int = 0
    kind: str = "given"
    columns: tuple[Columns, ...] = ()
    _padding_rule: PaddingRule | None = dataclasses.field(default=None, repr=False)
    _untested: tuple[int, ...] = ()
    target_scales: tuple[TargetScale, ...] = ()

    def __post_init__(self) -> None:
        for name, split in self._splits.items():
            for index, (rows, _) in enumerate(split.tasks):
                if not len(rows):
                    raise UserError(f"Task {index + 1} has no {name} examples. Use fewer tasks.")

    def __iter__(self) -> Iterator[Task]:
        return self.train_tasks()

    def __len__(self) -> int:
        return 1 if self._merged else len(self.heads)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of examples in each training task."""
        sizes = tuple(len(s.rows) for s in self._splits["training"].tasks)
        return (sum(sizes),) if self._merged else sizes

    @property
    def test_sizes(self) -> tuple[int, ...]:
        """The number of test examples in each task."""
        return tuple(len(s.rows) for s in self._splits["test"].tasks)

    @property
    def metrics(self) -> tuple[str, ...]:
        """The name of each task's score: "accuracy" or "mse"."""
        return tuple(head.metric for head in self.heads)

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        """The shape and stored type of one input."""
        inputs = self._splits["training"].inputs
        return jax.ShapeDtypeStruct(inputs.shape[1:], inputs.dtype)

    @property
    def nbytes(self) -> int:
        """The size of all inputs."""
        return sum(split.inputs.nbytes for split in self._splits.values())

    @property
    def has_validation(self) -> bool:
        """Whether the tasks have validation examples."""
        return "validation" in self._splits

    def moments(
        self, *, per_channel: bool = False, by: str = "first_task"
    ) -> tuple[np.ndarray, np.ndarray]:
        """The statistics that normalise the inputs.

        Args:
            per_channel: takes them for each index of the last axis, rather than over all entries.
            by: "first_task", so that later tasks change nothing that came before, or "all_tasks",
                as in the published benchmarks.

        Returns:
            The mean and the standard deviation of those tasks' training inputs.
        """
        mean, std = self._moments(per_channel, by_first_task(self, by))
        return np.copy(mean), np.copy(std)

    @functools.cached_property
    def _moments(self) -> Callable[[bool, bool], tuple[np.ndarray, np.ndarray]]:
        training = self._splits["training"]
        return functools.cache(
            lambda per_channel, first: moments(training.scaling_inputs(first), per_channel)
        )

    @functools.cached_property
    def _target_width(self) -> int:
        return self._target_columns or target_columns(self.heads)

    def heads_after(self, tasks: int) -> int:
        """How many heads have been learned after that many training tasks."""
        return len(self.heads) if self._merged and tasks else tasks

    def merged(self) -> "Stream":
        """One training task with all tasks' examples, still tested task by task."""
        return dataclasses.replace(self, _merged=True)

    def first(self, tasks: int) -> "Stream":
        """The first tasks alone."""
        check_count("The number of first tasks", tasks, 1, len(self.heads))
        splits = {name: StreamSplit(x, rows[:tasks]) for name, (x, rows) in self._splits.items()}
        heads, columns = self.heads[:tasks], self.columns[:tasks]
        return dataclasses.replace(self, heads=heads, columns=columns, _splits=splits)

    def train_tasks(self, seed: int = 0, *, put: Put = jax.device_put) -> Iterator[Task]:
        """The training tasks as one run sees them.

        Args:
            seed: the run's seed, which draws transforms such as permutations.
            put: places a pytree of arrays on a device.

        Returns:
            The tasks in order.
        """
        return self._tasks("training", seed, put)

    def test_tasks(self, seed: int = 0, *, put: Put = jax.device_put) -> Iterator[Task]:
        """The test examples of each task, under the same transforms."""
        if self._untested:
            raise UserError(
                f"Task {self._untested[0] + 1} has no test examples. See Dataset.with_test."
            )
        return self._tasks("test", seed, put)

    def validation_tasks(self, seed: int = 0, *, put: Put = jax.device_put) -> Iterator[Task]:
        """The validation examples of each task, under the same transforms."""
        if not self.has_validation:
            raise UserError("The data set has no validation examples. See Dataset.with_validation.")
        return self._tasks("validation", seed, put)

    def _tasks(self, name: str, seed: int, put: Put) -> Iterator[Task]:
        split, start = self._splits[name], len(self.past.heads)
        groups = [{task: examples} for task, examples in enumerate(split.tasks)]
        if self._merged and name == "training":
            groups = [dict(enumerate(split.tasks))]
        largest = max(sum(len(rows) for rows, _ in group.values()) for group in groups)
        capacity = padded_size(self, f"{name} task", largest)
        transform = put(self.transform(seed))
        whole = functools.cache(lambda: put(np.asarray(split.inputs)))

        def task(group: Mapping[int, TaskRows]) -> Task:
            size, rows, labels, origins = _task_arrays(self, group, capacity)
            # Permuted tasks all have all rows, so one copy on the device serves them.
            if not is_mapped(split.inputs) or np.array_equal(rows, np.arange(len(split.inputs))):
                inputs = whole()
            else:
                inputs, rows = put(split.inputs[rows]), np.arange(capacity, dtype=np.int32)
            index = np.int32(start + max(group))
            index, size, rows, labels, origins = put((index, size, rows, labels, origins))
            return Task(index, size, inputs, rows, labels, origins, transform)

        return map(task, groups)


def map_inputs(stream: Stream, function: Callable[[str, np.ndarray], np.ndarray]) -> Stream:
    """`stream` with `function(name, inputs)` as the inputs of each split."""
    splits = {
        name: StreamSplit(function(name, inputs), tasks)
        for name, (inputs, tasks) in stream._splits.items()
    }
    return dataclasses.replace(stream, _splits=splits)


def by_first_task(stream: Stream, by: str) -> bool:
    """Whether `Stream.moments` leaves out some training inputs, as those of later tasks."""
    check_choice("normalize_by", by, ("first_task", "all_tasks"))
    inputs, tasks = stream._splits["training"]
    return by == "first_task" and len(tasks[0].rows) < len(inputs)


def is_transformed(stream: Stream) -> bool:
    return stream.kind in ("permuted", "rotated")


def classes_recur(stream: Stream) -> bool:
    """Whether a label comes back, with no transform that makes another class of it."""
    return not is_transformed(stream) and labels_recur(stream.past.heads + stream.heads)


def is_padded(stream: Stream) -> bool:
    return stream._padding_rule is not None


def padded_size(stream: Stream, name: str, count: int) -> int:
    """The size that the stream pads `count` examples or batches to."""
    return count if stream._padding_rule is None else stream._padding_rule(name, count)


def resident_bytes(stream: Stream) -> int:
    """The bytes of training inputs on a device: all or, if they are mapped, the largest task's."""
    inputs = stream._splits["training"].inputs
    return max(stream.sizes) * tree_bytes(stream.example) if is_mapped(inputs) else inputs.nbytes


def tested_tasks(stream: Stream) -> np.ndarray:
    """For each task, whether it has test examples and not just those of `with_stand_in_test`."""
    return ~np.isin(np.arange(len(stream.heads)), stream._untested)


def first_inputs(stream: Stream, count: int) -> np.ndarray:
    return stream._splits["training"].inputs[:count]


def fingerprint(stream: Stream) -> str:
    """A SHA-256 sum of the examples, their tasks, their labels and seed 0's transform."""
    digest = hashlib.sha256(ascii(stream.heads).encode())
    arrays = list(stream._splits.values())
    for array in jax.tree.leaves((arrays, stream.transform(0))):
        digest.update(f"{array.shape}{array.dtype}".encode())
        for chunk in row_chunks(array if array.ndim else array[None]):
            digest.update(chunk.data)
    return digest.hexdigest()


def validation_fraction(stream: Stream) -> float:
    """The share of the training examples that is held out."""
    held = len(stream._splits["validation"].inputs) if stream.has_validation else 0
    return held / (held + len(stream._splits["training"].inputs))


def sampled_task(stream: Stream, examples: int) -> Task:
    """An equal share of `examples` from each task, by class, as one task on the host.

    They are validation examples if there are any, and else test examples.
    """
    split = stream._splits["validation" if stream.has_validation else "test"]
    tasks, samples = len(stream.heads), {}
    for task, (rows, targets) in enumerate(split.tasks):
        count = min(max(examples // tasks, 1), len(rows))
        # Shuffled, since a stride can fall in step with the order of the examples.
        order = np.random.default_rng(task).permutation(len(rows))
        if not stream.heads[task].regression:
            order = order[np.argsort(targets[order], kind="stable")]
        chosen = np.sort(order[np.arange(count) * len(rows) // count])
        samples[task] = TaskRows(rows[chosen], targets[chosen])
    whole = _host_task(stream, split.inputs, samples)
    rows_in_order: Any = np.arange(len(whole.rows), dtype=np.int32)
    return dataclasses.replace(whole, inputs=whole.inputs[whole.rows], rows=rows_in_order)


def joined_tasks(stream: Stream, name: str) -> Task:
    """All "test" or "validation" examples, task after task, as one task on the host."""
    if name == "validation":
        stream.validation_tasks()  # Refuses a stream that has none.
    inputs, tasks = stream._splits[name]
    return _host_task(
        stream, inputs, dict(enumerate(tasks)), len(inputs) if is_padded(stream) else 0
    )


def _host_task(
    stream: Stream, inputs: np.ndarray, group: Mapping[int, TaskRows], capacity: int = 0
) -> Task:
    """The examples of several tasks as one `Task` on the host, for testing."""
    size, rows, labels, origins = _task_arrays(stream, group, capacity)
    transform = Partial(unchanged)  # Each run brings its own.
    fields: Any = np.int32(0), size, inputs, rows, labels, origins, transform
    if labels.ndim == 1:
        return Task(*fields)
    # A row for any task, so that the shape stays the same as a learner grows.
    scales: Any = np.ones((MAX_TASKS, labels.shape[1]), np.float32)
    for task, (_, std) in enumerate(stream.target_scales, len(stream.past.heads)):
        scales[task, : len(std)] = std
    return dataclasses.replace(Task(*fields), scales=scales)


def _task_arrays(stream: Stream, group: Mapping[int, TaskRows], capacity: int) -> tuple[Any, ...]:
    """A `Task`'s size, rows, labels and origins for the examples of some tasks, by their index.

    The arrays are padded to at least `capacity`.
    """
    by_task = []
    for task, (rows, targets) in group.items():
        if width := stream._target_width:
            scale = stream.target_scales[task] if stream.target_scales else TargetScale()
            targets = scale.scaled(targets.reshape(len(rows), -1)).astype(np.float32)
            targets = np.pad(targets, ((0, 0), (0, width - targets.shape[1])))
        origins = np.full(len(rows), len(stream.past.heads) + task, np.int32)
        by_task.append((rows.astype(np.int32), targets, origins))
    arrays = list(map(np.concatenate, zip(*by_task, strict=True)))
    size = len(arrays[0])
    return np.int32(size), *(padded_rows(array, max(size, capacity)) for array in arrays)
