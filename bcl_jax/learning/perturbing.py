"""What player 1 moves: the inputs, or the output of one of the model's layers."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bcl_jax.common.errors import UserError, unknown
from bcl_jax.game.perturbation import Bounds
from bcl_jax.learning.problem import Inputs, Problem
from bcl_jax.models.network import Shifted, Weights
from bcl_jax.models.ownership import input_owners

T = TypeVar("T")
_PROBE = 10_007
"""A batch size that no other axis is likely to have."""


class Target(NamedTuple):
    """The x of the game, and how it reaches the network."""

    problem: Problem
    layer: str | None
    inputs: jax.Array
    x: jax.Array
    """The inputs or, for a layer, the point from which the offset to its output is measured."""

    def fed(self, x: jax.Array) -> Inputs:
        """What the network takes, once player 1 has moved to `x`."""
        return x if self.layer is None else Shifted(self.inputs, self.layer, x - self.x)

    @property
    def bounds(self) -> Bounds | None:
        return None if self.layer else self.problem.input_bounds

    def at_outputs(self, weights: Weights) -> "Target":
        """With the layer's outputs as x in place of zeros, since a relative radius measures x."""
        if self.layer is None:
            return self
        outputs = _layer_outputs(self.problem, weights, self.inputs)[self.layer]
        return self._replace(x=jax.lax.stop_gradient(outputs.reshape(self.x.shape).astype(float)))


def target(problem: Problem, layer: str | None, inputs: jax.Array) -> Target:
    """For a `layer` as `checked_layer` gives it."""
    if layer is None:
        return Target(problem, None, inputs, inputs)
    # Flat, so that it is never taken for an image.
    return Target(problem, layer, inputs, jnp.zeros((len(inputs), _sizes(problem)[layer])))


def _layer_outputs(problem: Problem, weights: Weights, inputs: jax.Array) -> dict[str, jax.Array]:
    """What each layer that gives floats for each example gives first, in the order of the pass."""
    outputs: dict[str, jax.Array] = {}

    def note(name: str, output: jax.Array) -> jax.Array:
        if output.shape[:1] == inputs.shape[:1] and jnp.issubdtype(output.dtype, jnp.floating):
            outputs.setdefault(name, output)
        return output

    problem._network.apply(problem.complete(weights), inputs, None, tap=note)
    return outputs


def _weight_shapes(problem: Problem) -> Weights:
    return jax.eval_shape(lambda: problem.init(jax.random.key(0)))


def _once(function: Callable[..., T]) -> Callable[..., T]:
    def kept(problem: Problem, *arguments: object) -> T:
        if (key := (function, *arguments)) not in problem._traced:
            problem._traced[key] = function(problem, *arguments)
        return problem._traced[key]

    return kept


@_once
def _sizes(problem: Problem) -> dict[str, int]:
    """The entries that each layer gives for one example."""
    sizes: dict[str, int] = {}

    def measure(weights: Weights) -> None:
        outputs = _layer_outputs(problem, weights, problem.blank_inputs(_PROBE))
        sizes.update({name: output.size // _PROBE for name, output in outputs.items()})

    jax.eval_shape(measure, _weight_shapes(problem))
    return sizes


@_once
def _has_gradient(problem: Problem, layer: str | None) -> bool:
    """Whether any path leads from the logits' gradient back to player 1's x."""

    def backward(error: jax.Array, weights: Weights) -> jax.Array:
        own = target(problem, layer, problem.blank_inputs(len(error)))
        logits, pull = jax.vjp(lambda x: problem.predict(weights, own.fed(x)), own.x)
        return pull(error.astype(logits.dtype))[0]

    error = jax.ShapeDtypeStruct((1, problem.scenario.outputs), np.float32)
    jaxpr = jax.make_jaxpr(backward)(error, _weight_shapes(problem)).jaxpr
    return input_owners(jaxpr, [np.zeros((), int)])[0] is not None


@_once
def check_measurable(problem: Problem, layer: str) -> None:
    """Refuses a layer whose outputs stay inside a transformation, for a relative radius."""

    def outputs(weights: Weights) -> jax.Array:
        return _layer_outputs(problem, weights, problem.blank_inputs(2))[layer]

    # A value that has escaped its own trace counts as a constant of this one.
    traced = jax.make_jaxpr(outputs)(_weight_shapes(problem)).jaxpr
    if any(constant is traced.outvars[0] for constant in traced.constvars):
        raise UserError(
            f"The layer {layer} lies inside scan or remat, so the spread of its outputs cannot be "
            "measured. Give a `radius`, or name a layer outside."
        )


def checked_layer(problem: Problem, layer: str | None) -> str | None:
    """The layer that player 1 plays on, or None for the inputs. Token ids mean their embeddings.

    Raises a `UserError` if its moves could not change the network's outputs.
    """
    if layer is None and problem.tokens:
        if (layer := next(iter(_sizes(problem)), None)) is None:
            raise UserError(
                "Player 1 cannot move token ids, and the model has no layer that embeds them. Make "
                "the embedding a submodule, such as nn.Embed."
            )
    elif layer is not None and layer not in _sizes(problem):
        raise UserError(unknown("layer", layer, _sizes(problem)))
    if not _has_gradient(problem, layer):
        where = f"the layer {layer}" if layer else "its inputs"
        raise UserError(
            f"Player 1 cannot move anything: the model has no gradient in {where}. If the inputs "
            "are ids, give them as Dataset(..., tokens=True). Or name a later layer in "
            f"method.layer: {', '.join(_sizes(problem)) or 'this model has none'}."
        )
    return layer
