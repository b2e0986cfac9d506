"""A network in a scenario: all that a method needs to know of what it learns."""

import dataclasses
import fnmatch
import functools
import numbers
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError, check_choice, check_positive, unknown
from bcl_jax.common.pytrees import PyTree, difference
from bcl_jax.data.arrays import TOKENS
from bcl_jax.data.tasks import Batch
from bcl_jax.learning.scenario import Scenario
from bcl_jax.models.mlp import MLP
from bcl_jax.models.network import (
    Model,
    Network,
    Shifted,
    Weights,
    arguments_of,
    computing_in,
    is_module,
    linen_network,
)

EXAMPLES_AXIS = "bcl_jax_examples"
"""The mesh axis of the devices that share one run."""
LINEAR_RANGE = 6
T = TypeVar("T")
Inputs = jax.Array | Shifted
"""Normalised inputs, perhaps with player 1's offset to a hidden layer."""


def _as_network(model: Model) -> Network:
    if isinstance(model, nn.Module):
        return linen_network(model)
    if is_module(model) or (callable(model) and "rngs" in arguments_of(model)):
        # NNX reads JAX's private names, so a new JAX can break its import. Only its users pay.
        from bcl_jax.models.nnx_modules import nnx_network

        return nnx_network(model)
    raise UserError(
        f"The model must be a Flax module, or a function of `rngs` that builds one, not {model!r}."
    )


def _sharded(x: jax.Array) -> jax.Array:
    """Splits a batch among the devices of its run. The compiler carries that through the network.

    The program keeps its meaning, so batch norm's statistics are still the whole batch's.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if EXAMPLES_AXIS not in mesh.auto_axes or len(x) == 1:
        return x
    return jax.lax.with_sharding_constraint(x, jax.sharding.PartitionSpec(EXAMPLES_AXIS))


def _compressed(z: Any, xp: ModuleType) -> Any:
    """z within ±c, and ±(c + log(1 + e) + 20e/(40 + e)) at e beyond. `xp` is NumPy or JAX's."""
    inner = xp.clip(z, -LINEAR_RANGE, LINEAR_RANGE)
    excess = xp.abs(z - inner)
    # Later tasks may lie tens of deviations out, where a logarithm alone would merge their classes.
    # The last term keeps them apart, and is bounded, so that wild values do not drown the rest.
    return inner + xp.sign(z) * (xp.log1p(excess) + 20 * (1 - 40 / (40 + excess)))


def _is_range(bounds: object) -> bool:
    pair = isinstance(bounds, Sequence | np.ndarray) and len(bounds) == 2
    return pair and all(isinstance(end, numbers.Real) for end in bounds) and bounds[0] < bounds[1]  # type: ignore


def _partition(params: PyTree, trainable: str | Sequence[str]) -> tuple[PyTree, PyTree]:
    """The parameters that lie at or below a path that matches a pattern, and the others."""
    patterns = [trainable] if isinstance(trainable, str) else trainable
    if not (isinstance(patterns, Sequence) and {type(p) for p in patterns} == {str}):
        raise UserError(f'trainable must name parameters, as in ["head"], not be {trainable!r}.')
    leaves = flatten_dict(params)
    names = {
        path: ["/".join(map(str, path[: depth + 1])) for depth in range(len(path))]
        for path in leaves
    }
    chosen = set()
    for pattern in patterns:
        if not (found := {path for path in leaves if fnmatch.filter(names[path], pattern)}):
            layers = {name for own in names.values() for name in own[:-1] or own}
            raise UserError(unknown("trainable parameter", pattern, layers))
        chosen |= found
    return (
        unflatten_dict({path: leaf for path, leaf in leaves.items() if path in chosen}),
        unflatten_dict({path: leaf for path, leaf in leaves.items() if path not in chosen}),
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """A network, the scenario that it is trained in, and how stored inputs reach it.

    Attributes:
        model: a Flax module, Linen or NNX, from a batch of inputs to `scenario.outputs` values, or
            a function of `rngs` that builds an NNX one. docs/models.md says how its mode is set.
        scenario: the heads, masks and loss.
        example: the shape and stored type of one input, as in `Stream.example`.
        mean: the network sees (x − mean) / std. See `Stream.moments`.
        std: the standard deviation that inputs are divided by.
        augment: `(key, x) → x`, applied to stored inputs at each draw for training.
        initial: the weights that every seed starts from, in place of random ones.
        compute_dtype: "bfloat16" runs the network's passes in that type, for GPUs and TPUs.
            Weights, gradients, batch statistics, losses and the optimiser stay in float32.
        trainable: the parameters to train, as shell patterns on their paths, such as "head" or
            "block_1*/kernel". The rest are `frozen`, and `Weights.params` leaves them out.
            A batch norm whose parameters are all frozen stays in inference mode.
        bounds: `(low, high)`, the valid range of stored inputs, such as (0, 255). Player 1 then
            keeps them inside it.
        tokens: whether the inputs are token ids, which reach the network as they are.
        compress: lets normalised inputs grow ever more slowly beyond ±6, so that 30 becomes 17 and
            a million 40.

    Examples:
        `Recipe.problem` makes one from a stream. Written out, that is:

        >>> import bcl_jax, jax
        >>> stream = bcl_jax.split_stream(bcl_jax.load_dataset("mnist_sample"), tasks=5)
        >>> scenario = bcl_jax.Scenario("class", stream.heads)
        >>> model = bcl_jax.MLP(scenario.outputs, width=32)
        >>> problem = bcl_jax.Problem(model, scenario, stream.example, *stream.moments())
        >>> jax.eval_shape(problem.init, jax.random.key(0)).params["hidden_0"]["kernel"].shape
        (32, 784)
    """

    model: Model
    scenario: Scenario
    example: jax.ShapeDtypeStruct
    mean: ArrayLike = 0.0
    std: ArrayLike = 1.0
    augment: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    initial: Weights | None = None
    compute_dtype: str = "float32"
    trainable: str | Sequence[str] | None = None
    bounds: tuple[float, float] | None = None
    tokens: bool = False
    compress: bool = False

    def __post_init__(self) -> None:
        check_positive("The standard deviation of the inputs", self.std)
        if not isinstance(self.compute_dtype, str):
            raise UserError('Give compute_dtype by name, as "bfloat16" or "float32".')
        check_choice("compute_dtype", self.compute_dtype, ("float32", "bfloat16"))
        if self.bounds is not None and not _is_range(self.bounds):
            raise UserError(f"bounds must be (low, high), as in (0, 255), not {self.bounds!r}.")
        if self.tokens and isinstance(self.model, MLP):
            raise UserError(
                "Token ids need a model that embeds them, such as Backbone, not the MLP."
            )

    def blank_inputs(self, count: int = 1) -> jax.Array:
        """Zeros in the shape and type of `inputs`, to trace the network with."""
        return jnp.zeros((count, *self.example.shape), TOKENS if self.tokens else jnp.float32)

    @functools.cached_property
    def _traced(self) -> dict[object, Any]:
        """The results that `once_per_problem` keeps."""
        return {}

    @functools.cached_property
    def _network(self) -> Network:
        network, dtype = _as_network(self.model), self.compute_dtype
        return network if dtype == "float32" else computing_in(dtype, network)

    def _whole_init(self, key: jax.Array) -> Weights:
        inputs = self.blank_inputs()
        weights = self._network.init(key, inputs)
        outputs = jax.eval_shape(
            lambda w: self._network.apply(w, inputs, None, False, None, None)[0], weights
        )
        if (shape := getattr(outputs, "shape", None)) != (1, self.scenario.outputs):
            given = "no single array" if shape is None else f"shape {shape[1:]}"
            raise UserError(
                f"The scenario needs {self.scenario.outputs} outputs per example, but the model "
                f"gives {given}. Size its last layer by `scenario.outputs`."
            )
        if self.initial is None:
            return weights
        if not isinstance(self.initial, Weights):
            raise UserError("Give initial weights as Weights, such as Weights.from_variables(v).")
        if fault := difference(self.initial, weights, "as given", "in the model"):
            raise UserError(f"The initial weights do not fit the model: weights{fault}.")
        return self.initial

    def init(self, key: jax.Array) -> Weights:
        """The weights to start from, without the frozen parameters."""
        params, stats = self._whole_init(key)
        params = params if self.trainable is None else _partition(params, self.trainable)[0]
        return jax.tree.map(jnp.asarray, Weights(params, stats))

    @functools.cached_property
    def frozen(self) -> PyTree:
        """The parameters that do not train. All runs share them, so no run's seed draws them."""
        if self.trainable is None:
            return {}
        weight_shapes(self)  # Refuses mistakes before any work.
        with jax.ensure_compile_time_eval():  # The first use may lie inside a trace.
            weights = self.initial or self._whole_init(jax.random.key(0, impl="threefry2x32"))
            return jax.tree.map(jnp.asarray, _partition(weights.params, self.trainable)[1])

    def complete(self, weights: Weights) -> Weights:
        """`weights` with the frozen parameters put back, as the model itself takes them."""
        if self.trainable is None:
            return weights
        params = unflatten_dict(flatten_dict(self.frozen) | flatten_dict(weights.params))
        return weights._replace(params=params)

    @functools.cached_property
    def in_float32(self) -> "Problem":
        """A copy with `compute_dtype="float32"`, on the same frozen parameters."""
        precise = dataclasses.replace(self, compute_dtype="float32")
        vars(precise)["frozen"] = self.frozen
        return precise

    @property
    def input_bounds(self) -> tuple[np.ndarray, np.ndarray] | None:
        """`bounds` in the normalised units of `inputs`, as `saddle_step` takes them."""
        if self.bounds is None:
            return None
        mean, std = (np.asarray(moment, np.float32) for moment in (self.mean, self.std))
        low, high = ((np.float32(end) - mean) / std for end in self.bounds)
        return (_compressed(low, np), _compressed(high, np)) if self.compress else (low, high)

    def augmented(self, x: jax.Array, key: jax.Array) -> jax.Array:
        """Stored inputs as one draw for training has them."""
        return x if self.augment is None else self.augment(jax.random.fold_in(key, 2), x)

    def inputs(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """A batch of stored inputs in the units that the network sees and player 1 moves in.

        That is (x − mean) / std in float32, perhaps compressed, or token ids as they are. With a
        `key`, as in training, they are augmented first.
        """
        chex.assert_shape(x, (None, *self.example.shape))
        x = x if key is None else self.augmented(x, key)
        if self.tokens:
            return _sharded(jnp.asarray(x))
        mean, std = (np.array(m, np.float32, ndmin=x.ndim) for m in (self.mean, self.std))
        z = (x.astype(jnp.float32) - mean) / std
        return _sharded(_compressed(z, jnp) if self.compress else z)

    def _apply(
        self, weights: Weights, inputs: Inputs, key: jax.Array | None, features: bool = False
    ) -> tuple[jax.Array, PyTree, tuple[jax.Array, ...]]:
        x, tap = (inputs.inputs, inputs.tap()) if isinstance(inputs, Shifted) else (inputs, None)
        return self._network.apply(self.complete(weights), x, key, features, self.frozen, tap)

    def predict(self, weights: Weights, inputs: Inputs) -> jax.Array:
        """Logits for normalised inputs, in inference mode."""
        return self._apply(weights, inputs, None)[0]

    def forward(self, weights: Weights, inputs: Inputs, key: jax.Array) -> tuple[jax.Array, PyTree]:
        """Logits and new batch statistics for normalised inputs, in training mode."""
        return self._apply(weights, inputs, key)[:2]

    def features(
        self, weights: Weights, inputs: Inputs, key: jax.Array | None = None
    ) -> tuple[jax.Array, PyTree, tuple[jax.Array, ...]]:
        """The logits, the statistics and the hidden features: in training mode if there is a key.

        The features are the arrays that the model sows as "features". In the built-in models the
        last of these is what the output layer reads.
        """
        logits, stats, features = self._apply(weights, inputs, key, features=True)
        if not features:
            raise UserError(
                'The model exposes no hidden features. Call self.sow("intermediates", "features", '
                'h) in a Linen module, or self.sow(nnx.Intermediate, "features", h) in an NNX one.'
            )
        if wrong := [h.shape for h in features if h.shape[:1] != (len(inputs),)]:
            raise UserError(
                f"Each sown feature needs a leading example axis, but for {len(inputs)} inputs "
                f"the model sows the shape {wrong[0]}."
            )
        return logits, stats, features

    @functools.cached_property
    def has_features(self) -> bool:
        """Whether the model sows hidden features, so that `features` can be called."""

        def sown(weights: Weights) -> tuple[jax.Array, ...]:
            return self._apply(weights, self.blank_inputs(), None, features=True)[2]

        return bool(jax.eval_shape(sown, weight_shapes(self)))

    def loss(
        self, params: PyTree, stats: PyTree, batch: Batch, task: chex.Numeric, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """L, the mean loss of a batch in training mode, and the batch statistics after the pass.

        Args:
            params: the trainable parameters.
            stats: the batch statistics.
            batch: the examples, as they are stored.
            task: the index of the task being learned.
            key: for augmentation and dropout.
        """
        logits, stats = self.forward(Weights(params, stats), self.inputs(batch.x, key), key)
        return self.scenario.loss(logits, batch, task), stats

    def gradient(
        self, weights: Weights, batch: Batch, task: chex.Numeric, key: jax.Array
    ) -> tuple[tuple[jax.Array, PyTree], PyTree]:
        """`loss` and its gradient in the parameters: `(L, statistics), ∇L`."""
        return jax.value_and_grad(self.loss, has_aux=True)(*weights, batch, task, key)


def layer_outputs(problem: Problem, weights: Weights, inputs: jax.Array) -> dict[str, jax.Array]:
    """The first output of each layer that gives floats for each example, in the pass's order."""
    outputs: dict[str, jax.Array] = {}

    def note(name: str, output: jax.Array) -> jax.Array:
        if output.shape[:1] == inputs.shape[:1] and jnp.issubdtype(output.dtype, jnp.floating):
            outputs.setdefault(name, output)
        return output

    problem._network.apply(problem.complete(weights), inputs, None, False, None, note)
    return outputs


def once_per_problem(function: Callable[..., T]) -> Callable[..., T]:
    """Caches a function that traces the network, since each program builds its learner anew."""

    @functools.wraps(function)
    def cached(problem: Problem, *arguments: object) -> T:
        if (key := (function, *arguments)) not in problem._traced:
            problem._traced[key] = function(problem, *arguments)
        return problem._traced[key]

    return cached


@once_per_problem
def weight_shapes(problem: Problem) -> Weights:
    return jax.eval_shape(lambda: problem.init(jax.random.key(0)))
