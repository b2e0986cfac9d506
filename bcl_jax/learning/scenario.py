"""Scenarios: which outputs of the network a task trains and is tested on."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from bcl_jax.common.errors import UserError, check_choice, check_count
from bcl_jax.data.labels import Head, Label, check_recurring_labels, is_dropped
from bcl_jax.data.streams import MAX_TASKS
from bcl_jax.data.tasks import Batch


def masked(logits: jax.Array, mask: jax.Array) -> jax.Array:
    """Takes the logits outside `mask` out of any softmax, and gives them zero gradient."""
    # Finite, unlike −∞, so that a probability of 0 times its logarithm is 0 rather than NaN.
    return jnp.where(mask, logits, jnp.finfo(logits.dtype).min / 4)


def cross_entropy(logits: jax.Array, units: jax.Array) -> jax.Array:
    """−log softmax(logits)[unit] for each example."""
    chex.assert_rank([logits, units], [2, 1])
    hit = units[:, None] == jnp.arange(logits.shape[1])[None]
    return -jnp.sum(jnp.where(hit, jax.nn.log_softmax(logits), 0), axis=1)


class Layout(NamedTuple):
    """Where the tasks' classes lie in the output layer. `Scenario` describes the last three."""

    units: np.ndarray
    """`units[task, k]` is the output of a task's k-th class."""
    sizes: np.ndarray
    starts: np.ndarray
    owners: np.ndarray


class Spare(NamedTuple):
    """A learner's room to grow: tasks like its last, or in the class scenario unused outputs."""

    tasks: int = 0
    outputs: int = 0


NO_SPARE = Spare()


def _layout(kind: str, heads: Sequence[Head], shared_labels: bool, spare_outputs: int) -> Layout:
    sizes = np.array([head.size for head in heads], np.int32)
    units, starts = np.zeros((len(heads), sizes.max()), np.int32), np.zeros_like(sizes)
    if kind == "domain":
        units[:] = np.arange(sizes.max())
        return Layout(units, sizes, starts, np.zeros(sizes.max(), np.int32))
    outputs: dict[Label | tuple[int, int], int] = {}
    for task, head in enumerate(heads):
        named = head.labels[: head.size] if shared_labels else ()
        classes = [*named, *((task, place) for place in range(len(named), head.size))]
        starts[task] = len(outputs)
        units[task, : head.size] = [outputs.setdefault(name, len(outputs)) for name in classes]
    # Spare outputs belong to a task after the last, so that no mask has them.
    new = [*np.diff(starts, append=len(outputs)), spare_outputs]
    return Layout(units, sizes, starts, np.repeat(np.arange(len(new), dtype=np.int32), new))


@dataclasses.dataclass(frozen=True, init=False)
class Scenario:
    """One of the three scenarios of Hsu et al. 2018, over a single output layer.

    | kind     | outputs           | training uses           | testing uses            |
    | -------- | ----------------- | ----------------------- | ----------------------- |
    | "task"   | one head per task | the example's own head  | the example's own head  |
    | "domain" | one shared head   | all outputs             | all outputs             |
    | "class"  | one per class     | the classes seen so far | the classes seen so far |

    A regression task has the mean squared error as its loss and score. It can stand among
    classification tasks in the task scenario, and among other regressions in the domain scenario.

    Attributes:
        kind: "task", "domain" or "class".
        heads: one for each task, as in `Stream.heads`. A number stands for that many classes.
            More may follow, as room for tasks that do not exist yet.
        shared_labels: in the class scenario, gives a label one output, however many tasks have it.
            Otherwise tasks that repeat a head get new outputs, as in Permuted-MNIST. `Recipe` sets
            this for any stream whose labels come back, unless it is permuted or rotated.
        softmax: in the class scenario, whether the training loss has the classes "seen" so far, or
            "all" outputs from the start.
        spare: the room to grow that `Trained.learn` has made beyond `heads`.
        traced_layout: a `padded_layout` that a compiled program has as an argument, so that it
            serves any labels. By default the layout follows from `heads`.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.Scenario("class", [2, 3]).owners.tolist()
        [0, 0, 1, 1, 1]
        >>> bcl_jax.Scenario("domain", [2, 2]).outputs
        2
        >>> heads = [bcl_jax.Head(2, labels=("cat", "dog")), bcl_jax.Head(2, labels=("dog", "owl"))]
        >>> bcl_jax.Scenario("class", heads, shared_labels=True).owners.tolist()
        [0, 0, 1]
    """

    kind: str
    heads: tuple[Head, ...]
    shared_labels: bool
    softmax: str
    spare: Spare = dataclasses.field(repr=False)
    traced_layout: Layout | None = dataclasses.field(repr=False, compare=False)

    def __init__(
        self,
        kind: str,
        heads: Iterable[Head | int],
        *,
        shared_labels: bool = False,
        softmax: str = "seen",
        spare: Spare = NO_SPARE,
        traced_layout: Layout | None = None,
    ) -> None:
        check_choice("scenario", kind, ("task", "domain", "class"))
        check_choice("softmax", softmax, ("seen", "all"))
        listed = tuple(head if isinstance(head, Head) else Head(head) for head in heads)
        check_count("The number of tasks", len(listed), 1, MAX_TASKS)
        for head in listed:
            check_count("A head's size", head.size)
        vars(self).update(kind=kind, heads=listed, softmax=softmax, spare=spare)
        vars(self).update(
            shared_labels=shared_labels and kind == "class", traced_layout=traced_layout
        )
        if kind == "class" and self.regressions.any():
            raise UserError('Regression has no classes. Use the scenario "task" or "domain".')
        if kind == "domain" and self.regressions.any() and len(set(listed)) > 1:
            raise UserError('Tasks with different outputs or losses need the scenario "task".')

    @property
    def _all_heads(self) -> tuple[Head, ...]:
        size, regression, _ = self.heads[-1]
        return (
            self.heads + (Head(0 if self.kind == "class" else size, regression),) * self.spare.tasks
        )

    @functools.cached_property
    def _layout(self) -> Layout:
        if self.traced_layout is not None:
            return self.traced_layout
        return _layout(self.kind, self._all_heads, self.shared_labels, self.spare.outputs)

    @property
    def tasks(self) -> int:
        """The number of tasks that there is room for."""
        return len(self.heads) + self.spare.tasks

    @property
    def sizes(self) -> np.ndarray:
        """For each task, its number of outputs."""
        return self._layout.sizes

    @property
    def starts(self) -> np.ndarray:
        """For each task, the first output that it brings into use."""
        return self._layout.starts

    @property
    def regressions(self) -> np.ndarray:
        """For each task, whether it is a regression."""
        return np.array([head.regression for head in self._all_heads])

    @property
    def outputs(self) -> int:
        """The width of the output layer."""
        return len(self.owners)

    @property
    def owners(self) -> np.ndarray:
        """For each output, the task that brings it into use."""
        return self._layout.owners

    @functools.cached_property
    def live(self) -> np.ndarray:
        """For each output, False if only dropped classes have it. No softmax then does."""
        units = _layout(self.kind, self.heads, self.shared_labels, 0).units
        dropped, kept = np.zeros((2, self.outputs), bool)
        for head, own in zip(self.heads, units, strict=True):
            for label, unit in zip(head.labels, own, strict=False):
                (dropped if is_dropped(label) else kept)[unit] = True
        return kept | ~dropped

    def check(self, heads: Sequence[Head]) -> None:
        """Refuses tasks for which there is no room, or whose labels would be confused."""
        if len(heads) > len(self.heads):
            raise UserError(
                f"The scenario does not fit the stream: it has room for {len(self.heads)} tasks, "
                f"not {len(heads)}. Make it from `stream.heads`, and reserve heads for later tasks."
            )
        for number, (head, room) in enumerate(zip(heads, self.heads, strict=False), 1):
            fits = head.size == room.size if head.regression else head.size <= room.size
            if head.regression != room.regression or not fits:
                raise UserError(
                    f"The scenario does not fit the stream: task {number} has {head}, but there is "
                    f"room for {room}."
                )
            if self.shared_labels and room.labels and head.labels != room.labels:
                raise UserError(
                    f"The scenario does not fit the stream: task {number} has other labels there. "
                    "Make it from `stream.heads`."
                )
        if not self.shared_labels:
            check_recurring_labels(self.kind, heads)

    def need_classes(self, method: str) -> None:
        """Refuses regression, for a method that works on class probabilities."""
        if self.regressions.any():
            raise UserError(
                f"{method} needs classes, but task {self.regressions.argmax() + 1} is a "
                "regression. Choose a method such as bcl, er, derpp or ewc."
            )

    def units(self, batch: Batch) -> jax.Array:
        """The output that stands for each example's class."""
        classes = batch.y if batch.y.ndim == 1 else batch.y[:, 0].astype(jnp.int32)
        return jnp.asarray(self._layout.units)[batch.task, classes]

    def targets(self, batch: Batch) -> jax.Array | tuple[jax.Array, jax.Array]:
        """For `saddle_step`: each example's output or values, or for several heads both."""
        if not self.regressions.any():
            return self.units(batch)
        if self.kind == "domain":
            return batch.y
        regression = jnp.asarray(self.regressions)[batch.task]
        groups = jnp.where(regression, jnp.asarray(self.starts)[batch.task], self.units(batch))
        return groups, jnp.where(regression[:, None], batch.y, 0)

    def mask(self, origins: jax.Array, task: chex.Numeric) -> jax.Array:
        """The logits that examples use in training: booleans of shape `[examples, outputs]`.

        `origins` is each example's task, as in `Batch.task`, and `task` the one being learned.
        """
        chex.assert_rank(origins, 1)
        owners = jnp.broadcast_to(self.owners, (len(origins), self.outputs))
        mask = owners == origins[:, None] if self.kind == "task" else owners <= task
        return mask if self.live.all() else mask & self.live[None]

    def either(
        self, batch: Batch, classes: jax.Array, values: Callable[[], jax.Array]
    ) -> jax.Array:
        """Example by example, `values()` if its task is a regression and `classes` if not."""
        if not self.regressions.any():
            return classes
        return jnp.where(jnp.asarray(self.regressions)[batch.task], values(), classes)

    def _squared_errors(
        self, outputs: jax.Array, batch: Batch, scales: jax.Array | None = None
    ) -> jax.Array:
        chex.assert_rank(batch.y, 2)
        columns = jnp.arange(batch.y.shape[1])[None]
        starts, sizes = (jnp.asarray(a)[batch.task][:, None] for a in (self.starts, self.sizes))
        predicted = jnp.take_along_axis(outputs, starts + columns, axis=1, mode="clip")
        errors = (predicted - batch.y) * (1 if scales is None else scales[batch.task])
        return jnp.mean(errors**2, axis=1, where=columns < sizes)

    def losses(self, logits: jax.Array, batch: Batch, task: chex.Numeric) -> jax.Array:
        """Each example's cross-entropy or mean squared error, not yet weighted by `batch.weight`.

        `logits` are all of the network's outputs, and `task` is the one being learned.
        """
        chex.assert_shape(logits, (len(batch.y), self.outputs))
        latest = self.tasks - 1 if self.softmax == "all" else task
        entropies = cross_entropy(masked(logits, self.mask(batch.task, latest)), self.units(batch))
        return self.either(batch, entropies, lambda: self._squared_errors(logits, batch))

    def loss(self, logits: jax.Array, batch: Batch, task: chex.Numeric) -> jax.Array:
        """L, the mean of `losses`. Each example counts equally, whatever its head."""
        return batch.mean(self.losses(logits, batch, task))

    def predictions(self, logits: jax.Array, batch: Batch, last_task: chex.Numeric) -> jax.Array:
        """The output that wins for each test example, among those that `scores` lets compete."""
        chex.assert_shape(logits, (len(batch.y), self.outputs))
        latest = jnp.maximum(batch.task, last_task)[:, None]
        return masked(logits, self.mask(batch.task, latest)).argmax(axis=1)

    def scores(
        self,
        logits: jax.Array,
        batch: Batch,
        last_task: chex.Numeric,
        scales: jax.Array | None = None,
    ) -> jax.Array:
        """Each test example's score.

        Args:
            logits: the network's outputs, `[examples, outputs]`, not yet masked.
            batch: the examples' labels and tasks.
            last_task: in the class scenario, the classes of all tasks up to this one compete, or
                up to the example's own task if that comes later.
            scales: as `Task.scales`, to give errors in the targets' own units.

        Returns:
            1 for a correct class and 0 for a wrong one, or the example's mean squared error.
        """
        hits = self.predictions(logits, batch, last_task) == self.units(batch)
        return self.either(
            batch, hits.astype(jnp.float32), lambda: self._squared_errors(logits, batch, scales)
        )


def outputs_of(scenario: Scenario, task: int, head: Head) -> np.ndarray:
    """The outputs that a task's classes or values have. Its room may hold more."""
    return scenario._layout.units[task, : head.size]


def padded_layout(scenario: Scenario) -> Layout:
    """The scenario's layout, in shapes that depend only on the numbers of tasks and outputs."""
    units = scenario._layout.units
    padded = np.pad(units, ((0, 0), (0, scenario.outputs - units.shape[1])))
    return scenario._layout._replace(units=padded)
