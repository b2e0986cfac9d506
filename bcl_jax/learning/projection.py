"""GEM's projection of a gradient, with its quadratic program solved on the device."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from bcl_jax.game.cost import PyTree


class _Search(NamedTuple):
    u: jax.Array
    free: jax.Array
    """The entries of u that are not held at 0."""
    steps_left: jax.Array


def _solve_nonnegative(a: jax.Array, b: jax.Array) -> jax.Array:
    """The u ≥ 0 that minimises ½·uᵀAu + bᵀu, for a positive semi-definite A.

    This is an active-set method of the kind used for non-negative least squares. It frees one
    entry at a time, so a singular A, from repeated or zero gradients, does no harm.
    """
    chex.assert_shape(a, (len(b), len(b)))
    # With a unit diagonal, one tolerance serves gradients of any size.
    scale = jnp.where(a.diagonal() > 0, a.diagonal(), 1) ** -0.5
    a, b = scale[:, None] * a * scale[None], scale * b
    eps, identity = jnp.finfo(a.dtype).eps, jnp.eye(len(b), dtype=a.dtype)

    def step(search: _Search) -> _Search:
        u, free, steps_left = search
        system = jnp.where(free[:, None] & free[None], a + 2 * eps * identity, identity)
        best = jnp.linalg.solve(system, jnp.where(free, -b, 0))

        # Walk towards the best point for the free entries, until one of them reaches 0.
        blocked = free & (best <= 0)
        reach = jnp.where(blocked, u / jnp.where(u > best, u - best, 1), 1)
        u = jnp.maximum(u + reach.min() * (best - u), 0)
        free &= ~(blocked & (reach == reach.min()))

        # If nothing was in the way, free the entry that promises most, or stop.
        slope, rounding = a @ u + b, 4 * eps * (jnp.abs(a) @ u + jnp.abs(b))
        gain = jnp.where(free | (slope >= -rounding) | blocked.any(), 0, -slope)
        free |= (jnp.arange(len(b)) == gain.argmax()) & (gain > 0)
        going = blocked.any() | (gain > 0).any()
        return _Search(jnp.where(free, u, 0), free, jnp.where(going, steps_left - 1, 0))

    # Rounding can make the search cycle at the optimum, hence the limit.
    start = _Search(jnp.zeros_like(b), jnp.zeros(len(b), bool), jnp.int32(5 * len(b) + 5))
    with jax.default_matmul_precision("highest"):
        return scale * jax.lax.while_loop(lambda search: search.steps_left > 0, step, start).u


def gem_projection(
    gradient: PyTree, references: PyTree, *, margin: chex.Numeric = 0.5, ridge: chex.Numeric = 0.001
) -> PyTree:
    """g if Gg ≥ 0, and otherwise g + Gᵀv (Lopez-Paz & Ranzato 2017), where

        v minimises ½·vᵀ(GGᵀ + ridge·I)v + (Gg)ᵀv  subject to  v ≥ margin.

    `references` holds the rows of G along the leading axis of each leaf. Zero rows have no effect.
    """
    chex.assert_equal_shape_prefix(jax.tree.leaves(references), 1)

    def total(product: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        pairs = zip(jax.tree.leaves(references), jax.tree.leaves(gradient), strict=True)
        return jnp.asarray(sum(product(r.reshape(len(r), -1), g.ravel()) for r, g in pairs))

    with jax.default_matmul_precision("highest"):
        gram = total(lambda r, g: jnp.inner(r, r))  # On a CPU, `r @ r.T` would copy the rows.
        overlap = total(lambda r, g: r @ g)
        gram += ridge * jnp.eye(len(gram), dtype=gram.dtype)
        v = margin + _solve_nonnegative(gram, overlap + margin * gram.sum(axis=1))
        v = jnp.where((overlap < 0).any(), v, 0)
        return jax.tree.map(lambda g, r: g + jnp.tensordot(v, r, 1), gradient, references)
