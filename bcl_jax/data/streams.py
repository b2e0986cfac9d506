"""A stream of tasks, and those that are permuted, rotated or given. See also splitting.py."""

import dataclasses
import functools
import hashlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError, check_choice, check_count, check_range
from bcl_jax.common.pytrees import tree_bytes
from bcl_jax.common.seeds import seed_key
from bcl_jax.data import transforms
from bcl_jax.data.columns import Columns, first_names, in_order, is_reordering, positions
from bcl_jax.data.dataset import Dataset, Split, as_dataset, is_pair, with_stand_in_test
from bcl_jax.data.encoders import encoder_of, pixel_moments
from bcl_jax.data.inputs import WHITE, alike, check_images, conform
from bcl_jax.data.labels import RECURRING_REMEDY, Head, Label, labels_recur, places, target_columns
from bcl_jax.data.mapped import Rows, is_mapped, join_rows, pieces, take_rows
from bcl_jax.data.one_hot import check_one_hot_tasks
from bcl_jax.data.scaling import TargetScale, has_columns, moments, robust_moments
from bcl_jax.data.tables import is_table
from bcl_jax.data.tasks import Task, Transform
from bcl_jax.data.tokens import TOKENS

MAX_TASKS = 1000
UNLIKE_SCALES = 10
"""The ratio of standard deviations beyond which tasks are taken to be in different units."""

Put = Callable[[Any], Any]
"""Takes a pytree of arrays to the device."""
Room = Callable[[str, int], int]
"""The size that a named number of examples or batches is padded to."""


class Selection(NamedTuple):
    """The rows of a split that belong to a task, and their classes within it or their targets."""

    rows: np.ndarray
    targets: np.ndarray


class Part(NamedTuple):
    """One split of a stream: the inputs that its tasks share, and each task's selection."""

    inputs: np.ndarray
    tasks: Sequence[Selection]


class Past(NamedTuple):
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
    _parts: Mapping[str, Part] = dataclasses.field(repr=False)
    past: Past = Past()
    _merged: bool = False
    _columns: int = 0
    kind: str = "given"
    columns: tuple[Columns, ...] = ()
    _room: Room | None = dataclasses.field(default=None, repr=False)
    _untested: tuple[int, ...] = ()
    target_scales: tuple[TargetScale, ...] = ()

    def __post_init__(self) -> None:
        for name, part in self._parts.items():
            for index, selection in enumerate(part.tasks):
                if not len(selection.rows):
                    raise UserError(f"Task {index + 1} has no {name} examples. Use fewer tasks.")

    def __iter__(self) -> Iterator[Task]:
        return self.train_tasks()

    def __len__(self) -> int:
        return 1 if self._merged else len(self.heads)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of examples in each training task."""
        sizes = tuple(len(s.rows) for s in self._parts["training"].tasks[: len(self.heads)])
        return (sum(sizes),) if self._merged else sizes

    @property
    def test_sizes(self) -> tuple[int, ...]:
        """The number of test examples in each task."""
        return tuple(len(s.rows) for s in self._parts["test"].tasks[: len(self.heads)])

    @property
    def metrics(self) -> tuple[str, ...]:
        """The name of each task's score: "accuracy" or "mse"."""
        return tuple(head.metric for head in self.heads)

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        """The shape and stored type of one input."""
        inputs = self._parts["training"].inputs
        return jax.ShapeDtypeStruct(inputs.shape[1:], inputs.dtype)

    @property
    def nbytes(self) -> int:
        """The size of all inputs."""
        return sum(part.inputs.nbytes for part in self._parts.values())

    @property
    def has_validation(self) -> bool:
        """Whether its tasks have validation examples."""
        return "validation" in self._parts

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
        part = self._parts["training"]
        return functools.cache(
            lambda per_channel, first: moments(_scaling_inputs(part, first), per_channel)
        )

    @functools.cached_property
    def _target_width(self) -> int:
        return self._columns or target_columns(self.heads)

    def heads_after(self, tasks: int) -> int:
        """How many heads have been learned after that many training tasks."""
        return len(self.heads) if self._merged and tasks else tasks

    def merged(self) -> "Stream":
        """One training task with all tasks' examples, still tested task by task."""
        return dataclasses.replace(self, _merged=True)

    def first(self, tasks: int) -> "Stream":
        """The first tasks alone."""
        check_count("The number of first tasks", tasks, 1, len(self.heads))
        return dataclasses.replace(self, heads=self.heads[:tasks], columns=self.columns[:tasks])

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
        part, tasks, start = self._parts[name], range(len(self.heads)), len(self.past.heads)
        groups = (
            [tasks] if self._merged and name == "training" else [range(t, t + 1) for t in tasks]
        )
        capacity = max(sum(len(part.tasks[t].rows) for t in group) for group in groups)
        capacity = room_for(self, f"{name} task", capacity)
        transform = put(self.transform(seed))
        whole = functools.cache(lambda: put(np.asarray(part.inputs)))

        def task(group: range) -> Task:
            own = (_columns(self, part.tasks[t], t) for t in group)
            columns = [np.concatenate(column) for column in zip(*own, strict=True)]
            rows, *padded = (padded_rows(column, capacity) for column in columns)
            # Permuted tasks all have all rows, so one copy on the device serves them.
            if not is_mapped(part.inputs) or np.array_equal(rows, np.arange(len(part.inputs))):
                inputs = whole()
            else:
                inputs, rows = put(part.inputs[rows]), np.arange(capacity, dtype=np.int32)
            index, size = np.int32(start + group[-1]), np.int32(len(columns[0]))
            index, size, rows, labels, origins = put((index, size, rows, *padded))
            return Task(index, size, inputs, rows, labels, origins, transform)

        return map(task, groups)


def by_first_task(stream: Stream, by: str) -> bool:
    """Whether `Stream.moments` leaves out some training inputs, as those of later tasks."""
    check_choice("normalize_by", by, ("first_task", "all_tasks"))
    inputs, tasks = stream._parts["training"]
    return by == "first_task" and len(tasks[0].rows) < len(inputs)


def _scaling_inputs(training: Part, first_task: bool) -> np.ndarray:
    """The inputs that set the scale: those of the first task, or of all."""
    return take_rows(training.inputs, training.tasks[0].rows) if first_task else training.inputs


def normalization(
    stream: Stream, normalize: bool, per_channel: bool | None, by: str, robust: bool
) -> tuple[ArrayLike, ArrayLike, bool]:
    """`Problem`'s mean, std and compress for these settings of a `Recipe`."""
    if stream.example.dtype == TOKENS:
        return 0.0, 1.0, False
    if (encoder := encoder_of(stream.columns)) and not encoder.features:
        return *pixel_moments(encoder), False
    if not normalize:
        return 0.0, WHITE if stream.example.dtype == np.uint8 else 1.0, False
    training, first_task = stream._parts["training"], by_first_task(stream, by)
    if robust and per_channel in (None, True) and training.inputs.ndim <= 3:
        x = _scaling_inputs(training, first_task)
        if has_columns(x, named=bool(per_channel or any(own.inputs for own in stream.columns))):
            return *robust_moments(x), True
    mean, std = stream.moments(per_channel=bool(per_channel), by=by)
    if stream.kind == "given" and first_task:
        _warn_of_unlike_tasks(std, stream.moments(per_channel=bool(per_channel), by="all_tasks")[1])
    return mean, std, False


def _warn_of_unlike_tasks(first: np.ndarray, whole: np.ndarray) -> None:
    """Such as images of which only some were divided by 255."""
    if (ratio := np.maximum(first / whole, whole / first).max()) > UNLIKE_SCALES:
        warnings.warn(
            f"The inputs' standard deviation differs {ratio:,.0f}-fold between the first task and "
            "all tasks. Check that all are in the same units.",
            stacklevel=1,
        )


def warn_of_unscaled_columns(stream: Stream, std: ArrayLike) -> None:
    """Names a column that the first task could not scale, if its units turn out far from 1.

    A scale from a later task would let the future change earlier scores.
    """
    inputs, tasks = stream._parts["training"]
    unscaled = np.flatnonzero(np.asarray(std) == 1)
    for task in tasks if len(unscaled) else ():
        spreads = robust_moments(take_rows(inputs, task.rows))[1][unscaled]
        if (gaps := np.abs(np.log10(spreads))).max() > 2:
            warnings.warn(
                f"The input column at index {unscaled[gaps.argmax()]} has no scale, since it was "
                f"constant in the first task. Later it varies by {spreads[gaps.argmax()]:.2g}, and "
                "may not be learned. Give it in units in which it varies by about 1.",
                stacklevel=1,
            )
            return


def with_target_scales(stream: Stream, one_head: bool, scale: bool) -> Stream:
    """Standardises each regression head's targets by its first task, if `scale` is set."""
    scales = list(stream.past.target_scales)
    for head, (_, targets) in zip(stream.heads, stream._parts["training"].tasks, strict=False):
        if one_head and scales:
            scales.append(scales[0])
        else:
            scales.append(TargetScale.of(targets) if scale and head.regression else TargetScale())
    return dataclasses.replace(stream, target_scales=tuple(scales[len(stream.past.heads) :]))


def sampled_task(stream: Stream, examples: int) -> Task:
    """An equal share of `examples` from each task, by class, as one task on the host.

    They are validation examples if there are any, and else test examples.
    """
    part = stream._parts["validation" if stream.has_validation else "test"]
    tasks, samples = len(stream.heads), []
    for task, (rows, targets) in enumerate(part.tasks[:tasks]):
        count = min(max(examples // tasks, 1), len(rows))
        # Shuffled, since a stride can fall in step with the order of the examples.
        order = np.random.default_rng(task).permutation(len(rows))
        if not stream.heads[task].regression:
            order = order[np.argsort(targets[order], kind="stable")]
        chosen = np.sort(order[np.arange(count) * len(rows) // count])
        samples.append(_columns(stream, Selection(rows[chosen], targets[chosen]), task))
    whole = _joined(stream, part.inputs, samples)
    places: Any = np.arange(len(whole.rows), dtype=np.int32)
    return dataclasses.replace(whole, inputs=whole.inputs[whole.rows], rows=places)


def joined_tasks(stream: Stream, name: str) -> Task:
    """All "test" or "validation" examples, task after task, as one task on the host."""
    if name == "validation":
        stream.validation_tasks()  # Refuses a stream that has none.
    inputs, tasks = stream._parts[name]
    by_task = [_columns(stream, own, task) for task, own in enumerate(tasks[: len(stream.heads)])]
    return _joined(stream, inputs, by_task, len(inputs) if is_padded(stream) else 0)


def padded_rows(rows: np.ndarray, size: int) -> np.ndarray:
    return rows if size == len(rows) else take_rows(rows, np.arange(size).clip(max=len(rows) - 1))


def _joined(
    stream: Stream, inputs: np.ndarray, by_task: Sequence[Sequence[np.ndarray]], room: int = 0
) -> Task:
    columns = [np.concatenate(column) for column in zip(*by_task, strict=True)]
    size, transform = len(columns[0]), Partial(transforms.unchanged)  # Each run brings its own.
    rows, labels, origins = (padded_rows(column, max(size, room)) for column in columns)
    fields: Any = np.int32(0), np.int32(size), inputs, rows, labels, origins, transform
    if labels.ndim == 1:
        return Task(*fields)
    # A row for any task, so that the shape stays the same as a learner grows.
    scales: Any = np.ones((MAX_TASKS, labels.shape[1]), np.float32)
    for task, (_, std) in enumerate(stream.target_scales, len(stream.past.heads)):
        scales[task, : len(std)] = std
    return dataclasses.replace(Task(*fields), scales=scales)


def _columns(stream: Stream, selection: Selection, task: int) -> tuple[np.ndarray, ...]:
    """The `rows`, `labels` and `origins` of a `Task`, for some examples of the stream's `task`."""
    rows, targets = selection
    if width := stream._target_width:
        scale = stream.target_scales[task] if stream.target_scales else TargetScale()
        targets = scale.scaled(targets.reshape(len(rows), -1)).astype(np.float32)
        targets = np.pad(targets, ((0, 0), (0, width - targets.shape[1])))
    origins = np.full(len(rows), len(stream.past.heads) + task, np.int32)
    return rows.astype(np.int32), targets, origins


def fitted(stream: Stream, heads: Sequence[Head], example: jax.ShapeDtypeStruct) -> Stream:
    """`stream` with the shapes and types that a learner sized for these has in its memory."""
    parts = {
        name: part._replace(inputs=conform(part.inputs, "inputs", example.shape, example.dtype))
        for name, part in stream._parts.items()
    }
    return dataclasses.replace(stream, _parts=parts, _columns=target_columns(heads))


def resident_bytes(stream: Stream) -> int:
    """Those of the training inputs on a device: all or, if they are mapped, the largest task's."""
    inputs = stream._parts["training"].inputs
    return max(stream.sizes) * tree_bytes(stream.example) if is_mapped(inputs) else inputs.nbytes


def task_by_task(stream: Stream) -> Stream:
    """`stream` with its training inputs as if mapped, so that one task at a time is on a device."""
    inputs, tasks = stream._parts["training"]
    lazy: Any = Rows([inputs], np.arange(len(inputs)), inputs.dtype)
    return dataclasses.replace(stream, _parts={**stream._parts, "training": Part(lazy, tasks)})


def is_padded(stream: Stream) -> bool:
    return stream._room is not None


def room_for(stream: Stream, name: str, count: int) -> int:
    """The size that `count` is padded to."""
    return count if stream._room is None else stream._room(name, count)


def tested_tasks(stream: Stream) -> np.ndarray:
    """For each task, whether it has test examples and not just those of `with_stand_in_test`."""
    return ~np.isin(np.arange(len(stream.heads)), stream._untested)


def untested(datasets: Sequence[Dataset]) -> tuple[int, ...]:
    """The places of the data sets that have no test examples."""
    return tuple(t for t, dataset in enumerate(datasets) if "test" not in dataset.splits)


def first_inputs(stream: Stream, count: int) -> np.ndarray:
    return stream._parts["training"].inputs[:count]


def fingerprint(stream: Stream) -> str:
    """A SHA-256 sum of the examples, their tasks, their labels and seed 0's transform."""
    digest = hashlib.sha256(ascii(stream.heads).encode())
    arrays = [(part.inputs, part.tasks[: len(stream.heads)]) for part in stream._parts.values()]
    for array in jax.tree.leaves((arrays, stream.transform(0))):
        digest.update(f"{array.shape}{array.dtype}".encode())
        for piece in pieces(array if array.ndim else array[None]):
            digest.update(piece.data)
    return digest.hexdigest()


def validation_fraction(stream: Stream) -> float:
    """The share of the training examples that is held out."""
    held = len(stream._parts["validation"].inputs) if stream.has_validation else 0
    return held / (held + len(stream._parts["training"].inputs))


def check_value_range(stream: Stream, low: float, high: float) -> None:
    """Refuses a range that does not hold the training inputs, such as (0, 1) for uint8 images."""
    ends = np.array([(own.min(), own.max()) for own in pieces(stream._parts["training"].inputs)])
    if ends.min() < np.float32(low) or ends.max() > np.float32(high):
        raise UserError(
            f"The bounds are {low:g} to {high:g}, but the training inputs run from "
            f"{ends.min():g} to {ends.max():g}. Give the bounds in the inputs' stored units."
        )


def is_transformed(stream: Stream) -> bool:
    return stream.kind in ("permuted", "rotated")


def classes_recur(stream: Stream) -> bool:
    """Whether a label comes back, with no transform that makes another class of it."""
    return not is_transformed(stream) and labels_recur(stream.past.heads + stream.heads)


def check_new_classes(stream: Stream) -> None:
    """Refuses a task with an earlier one's labels, unless the stream's transform sets it apart."""
    first: dict[Head, int] = {}
    heads = stream.past.heads + stream.heads
    for task, head in enumerate(() if is_transformed(stream) else heads):
        if task >= len(stream.past.heads) and head in first:
            raise UserError(
                f"Task {task + 1} has the labels of task {first[head] + 1}, but {RECURRING_REMEDY}"
            )
        first.setdefault(head, task)


def check_column_names(stream: Stream, scenario: str) -> None:
    """Refuses one-hot frames whose columns this scenario would confuse between tasks."""
    past = stream.past
    check_one_hot_tasks(scenario, past.heads + stream.heads, past.columns + stream.columns)


def _renumbered(head: Head, order: np.ndarray) -> tuple[Head, Callable[[np.ndarray], np.ndarray]]:
    """A task's head, and the map of its targets, once its label columns are taken in `order`."""
    if head.regression:
        return head, lambda targets: targets[:, order]
    numbers: dict[Label, Label] = {old: new for new, old in enumerate(order.tolist())}
    renamed = [numbers.get(label, label) for label in head.labels]
    # Classes that the user put in an order keep their outputs.
    labels = sorted(renamed) if list(head.labels) == sorted(head.labels) else renamed
    return head._replace(labels=tuple(labels)), places(np.array(renamed), labels).take


def with_aligned_labels(stream: Stream) -> Stream:
    """Gives each task's label columns the order of the first task that has the same ones."""
    first = {frozenset(own.labels): own.labels for own in reversed(stream.past.columns)}
    heads, columns = list(stream.heads), list(stream.columns)
    tasks = {name: list(part.tasks) for name, part in stream._parts.items()}
    for t, (_, names, *_) in enumerate(stream.columns):
        if is_reordering(names, wanted := first.setdefault(frozenset(names), names)):
            heads[t], convert = _renumbered(heads[t], positions(names, wanted))
            columns[t] = columns[t]._replace(labels=wanted)
            for selections in tasks.values():
                selections[t] = Selection(selections[t].rows, convert(selections[t].targets))
    parts = {name: Part(part.inputs, tasks[name]) for name, part in stream._parts.items()}
    return dataclasses.replace(stream, heads=tuple(heads), columns=tuple(columns), _parts=parts)


def no_transform(seed: int | jax.Array) -> Transform:
    return Partial(transforms.unchanged)


def _whole(split: Split, head: Head, start: int = 0) -> Selection:
    targets = split.y if head.regression else places(split.y, head.labels)
    return Selection(start + np.arange(len(targets)), targets)


def _repeated(
    dataset: Dataset, tasks: int, transform: Callable[[int | jax.Array], Transform], kind: str
) -> Stream:
    check_count("The number of tasks", tasks, 1, MAX_TASKS)
    lacking, dataset = untested([dataset] * tasks), with_stand_in_test(dataset)
    parts = {n: Part(s.x, [_whole(s, dataset.head)] * tasks) for n, s in dataset.splits.items()}
    heads, columns = (dataset.head,) * tasks, (dataset.columns,) * tasks
    return Stream(heads, transform, parts, kind=kind, columns=columns, _untested=lacking)


def permuted_stream(dataset: Dataset, tasks: int, *, permute_first: bool = False) -> Stream:
    """Every task has all examples under its own permutation of the pixels, as in Permuted-MNIST.

    The permutations depend on the run's seed, and are applied as batches are drawn.

    Args:
        dataset: the examples. They need not be images.
        tasks: the number of tasks.
        permute_first: whether the first task is permuted too.

    Returns:
        The stream.

    Examples:
        >>> import bcl_jax
        >>> stream = bcl_jax.permuted_stream(bcl_jax.load_dataset("mnist_sample"), tasks=3)
        >>> stream.sizes, [head.size for head in stream.heads]
        ((6000, 6000, 6000), [10, 10, 10])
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

    return _repeated(dataset, tasks, transform, "permuted")


def rotated_stream(
    dataset: Dataset, tasks: int, *, degrees: float = 180.0, random_angles: bool = False
) -> Stream:
    """Every task has all images under its own anticlockwise rotation, as in Rotated-MNIST.

        the angle of task t of T = degrees·t/T,  t counted from 0

    Args:
        dataset: the images.
        tasks: T, the number of tasks.
        degrees: the range of the angles, from −360 to 360.
        random_angles: whether each run's seed draws the angles from 0 to `degrees` instead.

    Returns:
        The stream.

    Examples:
        >>> import bcl_jax, jax, numpy as np
        >>> data = np.uint8([[[1, 2], [3, 4]]]), [0]
        >>> upright, rotated = bcl_jax.rotated_stream(bcl_jax.Dataset(data, data), tasks=2)
        >>> jax.jit(bcl_jax.Task.take)(rotated, np.arange(1)).x.tolist()  # By 90 degrees.
        [[[2, 4], [1, 3]]]
    """
    dataset = as_dataset(dataset)
    check_images(dataset.train.x.shape[1:], "Rotation")
    check_range("degrees", degrees, -360, 360)

    @jax.jit
    def transform(seed: int | jax.Array) -> Transform:
        drawn = jax.random.uniform(seed_key(seed, "stream"), (tasks,))
        shares = drawn if random_angles else jnp.arange(tasks) / tasks
        return Partial(transforms.rotate, jnp.deg2rad(degrees * shares))

    return _repeated(dataset, tasks, transform, "rotated")


def lists_tasks(tasks: Any) -> bool:
    """Whether it holds tasks, and is not itself one task's data or file."""
    return isinstance(tasks, Iterable) and not (isinstance(tasks, Dataset | str) or is_table(tasks))


def as_tasks(tasks: Iterable[Any], **options: Any) -> tuple[Dataset, ...]:
    """Each task as a `Dataset` with these arguments. A generator is read once."""
    if not lists_tasks(tasks):
        raise UserError("Give a list of tasks, or cut one data set into tasks with split_stream.")
    if isinstance(tasks, tuple) and len(tasks) == 2 and all(map(is_pair, tasks)):
        raise UserError(
            "Two pairs may be one task's training and test examples. Give a list of tasks."
        )
    if isinstance(tasks, tuple) and len(tasks) == 2 and getattr(tasks[1], "ndim", None) == 1:
        raise UserError("Give a list of tasks, such as [(x, y)] for one.")
    datasets = []
    for number, task in enumerate(tasks, 1):
        check_count("The number of tasks", number, 1, MAX_TASKS)
        try:
            datasets.append(as_dataset(task, **options))
        except UserError as error:
            raise UserError(f"Task {number}: {error}") from None
    check_count("The number of tasks", len(datasets), 1, MAX_TASKS)
    return tuple(datasets)


def task_stream(tasks: Iterable[Any]) -> Stream:
    """Tasks as they are given, each with its own examples and its own labels or regression targets.

    Args:
        tasks: the tasks in order. Each is a `Dataset`, `(x_train, y_train, x_test, y_test)`, a dict
            with those keys, or `((x_train, y_train), (x_test, y_test))`. `(x, y)` or a table is
            learned whole, and has no score.

    Returns:
        The stream.

    Examples:
        >>> import bcl_jax
        >>> pets = [0.1, 0.9], ["cat", "dog"], [0.2], ["cat"]
        >>> birds = [2.0, 3.0, 3.1], ["hen", "owl", "owl"], [2.9], ["owl"]
        >>> stream = bcl_jax.task_stream([pets, birds])
        >>> stream.sizes, stream.heads[1].labels
        ((2, 3), ('hen', 'owl'))
    """
    given = as_tasks(tasks)
    datasets = [with_stand_in_test(dataset) for dataset in given]
    names = list(datasets[0].splits)
    if any(list(dataset.splits) != names for dataset in datasets):
        raise UserError("Either all tasks have validation examples or none has.")
    features, aligned = first_names(dataset.columns.inputs for dataset in datasets), {}
    for number, dataset in enumerate(datasets, 1):
        for name, (x, _) in dataset.splits.items():
            what = f"{name} inputs of task {number}"
            aligned[what] = in_order(x, what, dataset.columns.inputs, features)
    inputs = alike(aligned)
    parts = {}
    for index, name in enumerate(names):
        own = inputs[index :: len(names)]
        starts = itertools.accumulate(map(len, own), initial=0)
        selections = [_whole(d.splits[name], d.head, next(starts)) for d in datasets]
        parts[name] = Part(join_rows(own), selections)
    heads = tuple(dataset.head for dataset in datasets)
    encoder = encoder_of([dataset.columns for dataset in datasets])
    columns = tuple(d.columns._replace(inputs=features, encoder=encoder) for d in datasets)
    stream = Stream(heads, no_transform, parts, columns=columns, _untested=untested(given))
    return with_aligned_labels(stream)
