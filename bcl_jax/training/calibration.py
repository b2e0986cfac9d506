"""The temperature of a learner's probabilities, from training examples that it has not fitted.

A learner is fitted to all of its examples. So a twin learns them again less a fifth, and the
temperature is that at which the twin's mean confidence on this fifth is its accuracy there. That is
temperature scaling (Guo et al. 2017, arXiv:1706.04599), matched on the top class, since the
log-loss would follow a few wild logits.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bcl_jax.data.arrays import is_mapped
from bcl_jax.data.hold_out import position_ranks, stratified_mask
from bcl_jax.data.streams import Stream, StreamSplit, TaskRows, is_transformed
from bcl_jax.training.job import LEAST_UPDATES, Job, count_steps

HELD_OUT_SHARE, MOST_HELD_OUT, MOST_UPDATES = 0.2, 4000, 4000
_LOG2_TEMPERATURES = np.arange(40, -16, -0.25)


class Confidences(NamedTuple):
    """Sums over held-out examples. They add up from call to call, and hold no example."""

    examples: float = 0.0
    hits: float = 0.0
    top: np.ndarray = np.zeros(len(_LOG2_TEMPERATURES))
    """The summed top probability at each temperature, the highest temperature first."""

    def add(self, logits: np.ndarray, right: np.ndarray) -> "Confidences":
        """With further examples: their competing logits, and whether the highest was right."""
        if logits.shape[1] < 2:
            return self
        # The lowest logits move the top probability little, and would cost the most.
        gaps = np.sort(logits - logits.max(axis=1, keepdims=True), axis=1)[:, -256:].astype(float)
        parts = np.array_split(_LOG2_TEMPERATURES[:, None, None], min(1 + gaps.size // 1000, 100))
        top = np.concatenate([(1 / np.exp(gaps / 2**own).sum(axis=2)).sum(axis=1) for own in parts])
        hits = self.hits + float(right.sum())
        return Confidences(self.examples + len(right), hits, np.add(self.top, top))

    def discounted(self, share: float) -> "Confidences":
        """With each example counted by this share."""
        return Confidences(share * self.examples, share * self.hits, share * np.asarray(self.top))

    @property
    def temperature(self) -> float:
        """1 without examples. By Laplace's rule, a few that are all right give no certainty."""
        if not self.examples:
            return 1.0
        accuracy = (self.hits + 1) / (self.examples + 2)
        # Above chance, so that the classes keep their order.
        wanted = max(accuracy * self.examples, 1.01 * self.top[0])
        return 2 ** float(np.interp(wanted, self.top, _LOG2_TEMPERATURES))


@dataclasses.dataclass
class Deferred:
    """`Confidences` that are measured at their first use, which frees the data that they need."""

    _value: Confidences | Callable[[], Confidences] = Confidences()  # noqa: RUF009
    _earlier: "Deferred | None" = None
    """Those that these add to."""

    @property
    def waiting(self) -> bool:
        return callable(self._value)

    def __call__(self) -> Confidences:
        if callable(self._value):
            self._value, self._earlier = self._value(), None
        return self._value

    def catch_up(self, spared: int = 2) -> None:
        """Measures all but the last few, since each that waits keeps a learner and its data."""
        if not spared:
            self()
        elif self._earlier:
            self._earlier.catch_up(spared - 1)


def is_on_disk(stream: Stream) -> bool:
    """Whether it maps files. Those may be overwritten, so no measurement can wait for them."""
    return any(is_mapped(split.inputs) for split in stream._splits.values())


def softmax(logits: np.ndarray, temperature: float) -> np.ndarray:
    # SciPy's would add a tenth of a second to every import of the package.
    scaled = logits.astype(float) / temperature
    weights = np.exp(scaled - scaled.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def held_out(classes: np.ndarray, share: float) -> np.ndarray:
    """A mask of that share of each class, and of one example if it has a second."""
    counts = np.unique(classes, return_counts=True)[1]
    quotas = np.clip(np.round(share * counts), 1, counts - 1)
    return stratified_mask(classes, quotas, position_ranks(len(classes)))


def twin_job(job: Job, tasks: int) -> tuple[Job, StreamSplit]:
    """The job's first tasks less some examples, and those. A long job gets fewer updates."""
    stream, each = job.stream.first(job.stream.heads_after(tasks)), job.learner.updates_per_batch
    inputs, whole = stream._splits["training"]
    share, kept, held = min(HELD_OUT_SHARE, MOST_HELD_OUT / sum(stream.sizes)), [], []
    for head, (rows, y) in zip(stream.heads, whole, strict=True):
        out = np.zeros(len(y), bool) if head.regression else held_out(y, share)
        rest = np.flatnonzero(~out)
        if each:  # Repeats keep the job's shapes, so that the twin compiles nothing.
            rest = np.sort(np.resize(rest[position_ranks(len(rest))], len(y)))
        kept.append(TaskRows(rows[rest], y[rest]))
        held.append(TaskRows(rows[out], y[out]))
    splits = {**stream._splits, "training": StreamSplit(inputs, kept)}
    stream, options = dataclasses.replace(stream, _splits=splits), job.options
    if not each and not is_mapped(inputs):
        stream = stream.merged()  # A closed form is then solved once.
    most = max(MOST_UPDATES // tasks, LEAST_UPDATES)
    if each * max(job.counts.task_steps) > most:
        options = options._replace(steps=-(-most // each))
    counts = count_steps(job.learner, stream, options)
    twin = dataclasses.replace(job, stream=stream, options=options, counts=counts)
    # Programs know the number of their job's last task.
    twin = twin if tasks == len(job.stream) else dataclasses.replace(twin, compiled={})
    return twin, StreamSplit(inputs, held)


def held_examples(
    stream: Stream, split: StreamSplit, seed: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each classification task's number, its inputs as the run sees them, and their classes."""
    share = MOST_HELD_OUT / max(sum(len(rows) for rows, _ in split.tasks), 1)
    for task, (rows, y) in enumerate(split.tasks, len(stream.past.heads)):
        chosen = position_ranks(len(y)) < share * len(y)
        if len(y) and not (stream.past.heads + stream.heads)[task].regression:
            x: Any = np.asarray(split.inputs[rows[chosen]])
            if is_transformed(stream):
                x = np.asarray(stream.transform(seed)(x, jnp.full(len(x), task)))
            yield task, x, y[chosen]
