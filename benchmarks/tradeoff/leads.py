"""Players that try to beat random noise. Each can be named as `method.player`."""

from typing import Any

import jax
import jax.numpy as jnp

from bcl_jax.game.cost import Cost
from bcl_jax.game.players import deviations, ellipsoid_noise, ellipsoid_step

NEW = 64
"""The size of a batch of new examples. The stored ones follow them."""
Array = jax.Array


def _only(moved: Array, delta: Array) -> Array:
    return jnp.where(jnp.expand_dims(moved, range(1, delta.ndim)), delta, 0)


def from_noise(
    cost: Cost, params: Any, x: Array, targets: Any, key: Array, relative_radius: Array, mask: Array
) -> Array:
    """Starts at the noise, and takes a step of the ascent from there."""
    spread = deviations(x, targets, mask)
    noise = ellipsoid_noise(key, x, spread, relative_radius)
    return ellipsoid_step(noise, jax.grad(cost, 1)(params, x + noise), spread, relative_radius)


def stored_only(
    cost: Cost, params: Any, x: Array, targets: Any, key: Array, relative_radius: Array, mask: Array
) -> Array:
    """Ascends, but leaves the new examples alone."""
    gradient, spread = jax.grad(cost, 1)(params, x), deviations(x, targets, mask)
    return _only(jnp.arange(len(x)) >= NEW, ellipsoid_step(None, gradient, spread, relative_radius))


def half_clean(
    cost: Cost, params: Any, x: Array, targets: Any, key: Array, relative_radius: Array, mask: Array
) -> Array:
    """Ascends on a random half of the examples, so that half of the expected loss is clean."""
    gradient, spread = jax.grad(cost, 1)(params, x), deviations(x, targets, mask)
    moved = jax.random.bernoulli(key, shape=(len(x),))
    return _only(moved, ellipsoid_step(None, gradient, spread, relative_radius))


def towards_new(
    cost: Cost, params: Any, x: Array, targets: Any, key: Array, relative_radius: Array
) -> Array:
    """Moves each stored example towards the nearest new one with another target.

    This follows Kumari et al. 2022, whose distance is between hidden features. It goes the share
    r/2 of the way, and at most half.
    """
    rows, targets = x.reshape(len(x), -1), targets.reshape(len(x), -1)
    distances = jnp.square(rows[:NEW]).sum(axis=1)[None] - 2 * rows @ rows[:NEW].T
    other = (targets[:, None] != targets[None, :NEW]).any(axis=2)
    nearest = jnp.where(other, distances, jnp.inf).argmin(axis=1)
    delta = jnp.minimum(relative_radius, 1).reshape(-1, 1) / 2 * (rows[nearest] - rows)
    return _only((jnp.arange(len(x)) >= NEW) & other.any(axis=1), delta).reshape(x.shape)


LEADS = from_noise, stored_only, half_clean, towards_new
