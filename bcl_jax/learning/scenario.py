"""Scenarios: which outputs of the network a task trains and is tested on."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np

from bcl_jax.data.tasks import Batch
from bcl_jax.errors import check_choice


def masked(logits: jax.Array, mask: jax.Array) -> jax.Array:
    """Takes the logits outside `mask` out of any softmax, and gives them zero gradient."""
    # Finite, unlike −∞, so that a probability of 0 times its logarithm is 0 rather than NaN.
    return jnp.where(mask, logits, jnp.finfo(logits.dtype).min / 4)


def cross_entropy(logits: jax.Array, units: jax.Array) -> jax.Array:
    """−log softmax(logits)[unit] for each example."""
    chex.assert_rank([logits, units], [2, 1])
    hit = units[:, None] == jnp.arange(logits.shape[1])[None]
    return -jnp.sum(jnp.where(hit, jax.nn.log_softmax(logits), 0), axis=1)


@dataclasses.dataclass(frozen=True)
class Scenario:
    """One of the three scenarios of Hsu et al. 2018, over a single output layer.

    kind       outputs             training uses                testing uses
    "task"     one head per task   the example's own head       the example's own head
    "domain"   one shared head     all outputs                  all outputs
    "class"    one per class       the classes seen so far      all outputs

    Attributes:
        kind: "task", "domain" or "class".
        classes: the number of classes in each task, as in `Stream.classes`.
    """

    kind: str
    classes: tuple[int, ...]

    def __post_init__(self) -> None:
        check_choice("scenario", self.kind, ("task", "domain", "class"))
        object.__setattr__(self, "classes", tuple(self.classes))

    @property
    def tasks(self) -> int:
        return len(self.classes)

    @property
    def outputs(self) -> int:
        """The width of the output layer."""
        return max(self.classes) if self.kind == "domain" else sum(self.classes)

    @property
    def owners(self) -> np.ndarray:
        """For each output, the task that brings it into use."""
        if self.kind == "domain":
            return np.zeros(self.outputs, np.int32)
        return np.repeat(np.arange(self.tasks, dtype=np.int32), self.classes)

    def units(self, batch: Batch) -> jax.Array:
        """The output that stands for each example's label."""
        if self.kind == "domain":
            return batch.y
        return jnp.asarray(np.cumsum((0, *self.classes)), batch.y.dtype)[batch.task] + batch.y

    def mask(self, origins: jax.Array, task: chex.Numeric) -> jax.Array:
        """`[examples, outputs]`: what examples from `origins` use while `task` is learned."""
        chex.assert_rank(origins, 1)
        owners = jnp.broadcast_to(self.owners, (len(origins), self.outputs))
        return owners == origins[:, None] if self.kind == "task" else owners <= task

    def losses(self, logits: jax.Array, batch: Batch, task: chex.Numeric) -> jax.Array:
        """Each example's cross-entropy while `task` is learned."""
        chex.assert_shape(logits, (len(batch.y), self.outputs))
        return cross_entropy(masked(logits, self.mask(batch.task, task)), self.units(batch))

    def loss(self, logits: jax.Array, batch: Batch, task: chex.Numeric) -> jax.Array:
        """L, the mean of `losses`. Each example counts equally, whatever its head."""
        return batch.mean(self.losses(logits, batch, task))

    def correct(self, logits: jax.Array, batch: Batch) -> jax.Array:
        """Whether each test example is predicted correctly."""
        chex.assert_shape(logits, (len(batch.y), self.outputs))
        predicted = masked(logits, self.mask(batch.task, self.tasks - 1)).argmax(axis=1)
        return predicted == self.units(batch)
