"""A targeted player 1, which moves each example towards the nearest one of another class.

bcl-jax run --config weather:quick --config.method.player=examples/own_player.py:towards_rival
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array


def towards_rival(
    cost: Callable, params: Any, x: Array, targets: Array, key: Array, relative_radius: Any = None
) -> Array:
    """Δx = s·(rival − x). s is the relative radius, or ½ where a Euclidean one holds Δx."""
    rows = x.reshape(len(x), -1)
    is_rival = targets[:, None] != targets[None]
    # The squared distances, less each row's own squared length, which changes no row's choice.
    distances = jnp.square(rows).sum(axis=1)[None] - 2 * rows @ rows.T
    nearest = jnp.where(is_rival, distances, jnp.inf).argmin(axis=1)
    delta = jnp.where(is_rival.any(axis=1, keepdims=True), rows[nearest] - rows, 0).reshape(x.shape)
    return (0.5 if relative_radius is None else relative_radius) * delta
