"""A network in a scenario: all that a method needs to know of what it learns."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from bcl_jax.data.tasks import Batch
from bcl_jax.errors import UserError, check_positive
from bcl_jax.game.cost import PyTree
from bcl_jax.learning.scenario import Scenario


class Weights(NamedTuple):
    """A network's trained parameters, and its other Flax collections, such as batch statistics."""

    params: PyTree
    stats: PyTree


@dataclasses.dataclass(frozen=True)
class Problem:
    """A network, the scenario that it is trained in, and how stored inputs reach it.

    Attributes:
        model: a Flax Linen module from a batch of inputs to `scenario.outputs` logits. If its
            `__call__` has a `train` argument, that is set.
        scenario: the heads, masks and loss.
        example: the shape and stored type of one input, as in `Stream.example`.
        mean, std: the network sees (x − mean) / std. See `Dataset.moments`.
    """

    model: nn.Module
    scenario: Scenario
    example: jax.ShapeDtypeStruct
    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        check_positive("The standard deviation of the inputs", self.std)

    def init(self, key: jax.Array) -> Weights:
        """Fresh weights."""
        inputs = jnp.zeros((1, *self.example.shape), jnp.float32)
        logits, variables = self.model.init_with_output(key, inputs, **self._mode(train=False))
        if jnp.shape(logits) != (1, self.scenario.outputs):
            raise UserError(
                f"The scenario needs {self.scenario.outputs} outputs per example, but the model "
                f"gives shape {jnp.shape(logits)[1:]}. Size its last layer by `scenario.outputs`."
            )
        return Weights(variables["params"], {k: v for k, v in variables.items() if k != "params"})

    def inputs(self, x: jax.Array) -> jax.Array:
        """Stored inputs in the normalised units that the network sees and player 1 moves in."""
        chex.assert_shape(x, (None, *self.example.shape))
        return (x.astype(jnp.float32) - self.mean) / self.std

    def predict(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        """Logits for normalised inputs, in inference mode."""
        variables = {"params": weights.params, **weights.stats}
        return jnp.asarray(self.model.apply(variables, inputs, **self._mode(train=False)))

    def forward(
        self, weights: Weights, inputs: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """Logits for normalised inputs in training mode, and the statistics after that pass."""
        return self.model.apply(
            {"params": weights.params, **weights.stats},
            inputs,
            rngs={"dropout": key},
            mutable=list(weights.stats),
            **self._mode(train=True),
        )

    def loss(
        self, params: PyTree, stats: PyTree, batch: Batch, task: chex.Numeric, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """L, the mean cross-entropy of a batch while `task` is learned, and the new statistics."""
        logits, stats = self.forward(Weights(params, stats), self.inputs(batch.x), key)
        return self.scenario.loss(logits, batch, task), stats

    def gradient(
        self, weights: Weights, batch: Batch, task: chex.Numeric, key: jax.Array
    ) -> tuple[tuple[jax.Array, PyTree], PyTree]:
        """`(L, statistics), ∇L`."""
        return jax.value_and_grad(self.loss, has_aux=True)(*weights, batch, task, key)

    def _mode(self, train: bool) -> dict[str, Any]:
        return (
            {"train": train} if "train" in inspect.signature(self.model.__call__).parameters else {}
        )
