"""The x that player 1 moves in a method: the inputs, or the output of one of the model's layers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from bcl_jax.common.errors import UserError, unknown
from bcl_jax.game.perturbation import Bounds
from bcl_jax.learning.problem import Inputs, Problem, layer_outputs, once_per_problem, weight_shapes
from bcl_jax.models.network import Shifted, Weights
from bcl_jax.models.ownership import input_owners

_PROBE = 10_007
"""A batch size that no other axis is likely to have."""


def player1_inputs(
    problem: Problem, layer: str | None, inputs: jax.Array, weights: Weights | None = None
) -> tuple[jax.Array, Callable[[jax.Array], Inputs], Bounds | None]:
    """The game's x, the function from x + Δx to the network's inputs, and the bounds on x + Δx.

    Without a layer x is the inputs. With one, Δx is added to the layer's output. x is then that
    output at `weights`, which a relative radius measures, or without them zeros.
    """
    if layer is None:
        return inputs, lambda moved: moved, problem.input_bounds
    x = jnp.zeros((len(inputs), _layer_sizes(problem)[layer]))  # Flat, and so never an image.
    if weights is not None:
        outputs = layer_outputs(problem, weights, inputs)[layer]
        x = jax.lax.stop_gradient(outputs.reshape(x.shape).astype(float))
    return x, lambda moved: Shifted(inputs, layer, moved - x), None


@once_per_problem
def _layer_sizes(problem: Problem) -> dict[str, int]:
    """The number of entries that each layer gives for one example."""
    sizes: dict[str, int] = {}

    def measure(weights: Weights) -> None:
        outputs = layer_outputs(problem, weights, problem.blank_inputs(_PROBE))
        sizes.update({name: output.size // _PROBE for name, output in outputs.items()})

    jax.eval_shape(measure, weight_shapes(problem))
    return sizes


@once_per_problem
def _has_gradient(problem: Problem, layer: str | None) -> bool:
    """Whether any path leads from the logits' gradient back to player 1's x."""

    def backward(error: jax.Array, weights: Weights) -> jax.Array:
        x, to_inputs, _ = player1_inputs(problem, layer, problem.blank_inputs(len(error)))
        logits, pull = jax.vjp(lambda x: problem.predict(weights, to_inputs(x)), x)
        return pull(error.astype(logits.dtype))[0]

    error = jax.ShapeDtypeStruct((1, problem.scenario.outputs), np.float32)
    jaxpr = jax.make_jaxpr(backward)(error, weight_shapes(problem)).jaxpr
    return input_owners(jaxpr, [np.zeros((), int)])[0] is not None


@once_per_problem
def _is_readable(problem: Problem, layer: str) -> bool:
    """Whether the layer's outputs can be used outside the pass, which scan and remat prevent."""

    def outputs(weights: Weights) -> jax.Array:
        return layer_outputs(problem, weights, problem.blank_inputs(2))[layer]

    # A value that has escaped its own trace counts as a constant of this one.
    traced = jax.make_jaxpr(outputs)(weight_shapes(problem)).jaxpr
    return not any(constant is traced.outvars[0] for constant in traced.constvars)


def checked_layer(problem: Problem, layer: str | None, relative: bool = False) -> str | None:
    """The layer that player 1 plays on, or None for the inputs. Token ids mean their embeddings.

    Raises a `UserError` if its moves could not change the network's outputs, or if a `relative`
    radius could not be measured there.
    """
    if layer is None and problem.tokens:
        if (layer := next(iter(_layer_sizes(problem)), None)) is None:
            raise UserError(
                "Player 1 cannot move token ids, and the model has no layer that embeds them. Make "
                "the embedding a submodule, such as nn.Embed."
            )
    elif layer is not None and layer not in _layer_sizes(problem):
        raise UserError(unknown("layer", layer, _layer_sizes(problem)))
    if not _has_gradient(problem, layer):
        where = f"the layer {layer}" if layer else "its inputs"
        raise UserError(
            f"Player 1 cannot move anything: the model has no gradient in {where}. If the inputs "
            "are ids, give them as Dataset(..., tokens=True). Or name a later layer in "
            f"method.layer: {', '.join(_layer_sizes(problem)) or 'this model has none'}."
        )
    if relative and layer is not None and not _is_readable(problem, layer):
        raise UserError(
            f"The layer {layer} lies inside scan or remat, so the spread of its outputs cannot be "
            "measured. Give a `radius`, or name a layer outside."
        )
    return layer
