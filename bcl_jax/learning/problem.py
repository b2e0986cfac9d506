"""A network in a scenario: all that a method needs to know of what it learns."""

import dataclasses
import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError, check_choice, check_positive
from bcl_jax.common.pytrees import PyTree, difference
from bcl_jax.data.tasks import Batch
from bcl_jax.learning.scenario import Scenario
from bcl_jax.models.network import Model, Network, Weights, as_network, computing_in


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """A network, the scenario that it is trained in, and how stored inputs reach it.

    Attributes:
        model: a Flax module, Linen or NNX, from a batch of inputs to `scenario.outputs` values, or
            a function of `rngs` that builds an NNX one. docs/models.md says how its mode is set.
        scenario: the heads, masks and loss.
        example: the shape and stored type of one input, as in `Stream.example`.
        mean, std: the network sees (x − mean) / std. See `Stream.moments`.
        augment: `(key, x) → x`, applied to stored inputs at each draw for training.
        initial: the weights that every seed starts from, in place of random ones.
        compute_dtype: "bfloat16" runs the network's passes in that type, for GPUs and TPUs.
            Weights, gradients, batch statistics, losses and the optimiser stay in float32.
    """

    model: Model
    scenario: Scenario
    example: jax.ShapeDtypeStruct
    mean: ArrayLike = 0.0
    std: ArrayLike = 1.0
    augment: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    initial: Weights | None = None
    compute_dtype: str = "float32"

    def __post_init__(self) -> None:
        check_positive("The standard deviation of the inputs", self.std)
        if not isinstance(self.compute_dtype, str):
            raise UserError('Give compute_dtype by name, as "bfloat16" or "float32".')
        check_choice("compute_dtype", self.compute_dtype, ("float32", "bfloat16"))

    @functools.cached_property
    def _network(self) -> Network:
        network = as_network(self.model)
        return (
            network
            if self.compute_dtype == "float32"
            else computing_in(self.compute_dtype, network)
        )

    def init(self, key: jax.Array) -> Weights:
        """The weights to start from."""
        inputs = jnp.zeros((1, *self.example.shape), jnp.float32)
        weights = self._network.init(key, inputs)
        shape = getattr(jax.eval_shape(self.predict, weights, inputs), "shape", None)
        if shape != (1, self.scenario.outputs):
            given = "no single array" if shape is None else f"shape {shape[1:]}"
            raise UserError(
                f"The scenario needs {self.scenario.outputs} outputs per example, but the model "
                f"gives {given}. Size its last layer by `scenario.outputs`."
            )
        if self.initial is None:
            return weights
        if not isinstance(self.initial, Weights):
            raise UserError("Give initial weights as Weights, such as Weights.from_variables(v).")
        initial = jax.tree.map(jnp.asarray, self.initial)
        if fault := difference(initial, weights, "as given", "in the model"):
            raise UserError(f"The initial weights do not fit the model: weights{fault}.")
        return initial

    def augmented(self, x: jax.Array, key: jax.Array) -> jax.Array:
        """Stored inputs as one draw for training has them."""
        return x if self.augment is None else self.augment(jax.random.fold_in(key, 2), x)

    def inputs(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Stored inputs in the normalised units that the network sees and player 1 moves in.

        Training passes a key, with which they are augmented first.
        """
        chex.assert_shape(x, (None, *self.example.shape))
        x = x if key is None else self.augmented(x, key)
        mean, std = (np.array(m, np.float32, ndmin=x.ndim) for m in (self.mean, self.std))
        return (x.astype(jnp.float32) - mean) / std

    def predict(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        """Logits for normalised inputs, in inference mode."""
        return self._network.apply(weights, inputs, None)[0]

    def forward(
        self, weights: Weights, inputs: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """Logits for normalised inputs in training mode, and the statistics after that pass."""
        return self._network.apply(weights, inputs, key)

    def loss(
        self, params: PyTree, stats: PyTree, batch: Batch, task: chex.Numeric, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """L, the mean loss of a batch while `task` is learned, and the new statistics."""
        logits, stats = self.forward(Weights(params, stats), self.inputs(batch.x, key), key)
        return self.scenario.loss(logits, batch, task), stats

    def gradient(
        self, weights: Weights, batch: Batch, task: chex.Numeric, key: jax.Array
    ) -> tuple[tuple[jax.Array, PyTree], PyTree]:
        """`(L, statistics), ∇L`."""
        return jax.value_and_grad(self.loss, has_aux=True)(*weights, batch, task, key)
