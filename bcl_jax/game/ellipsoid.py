"""Player 1 in the data's own units: it moves an example as those with the same target differ.

E holds a batch's inputs less what their targets explain, so that Σ = EᵀE is their covariance given
the target. Ω_x is then the ellipsoid ΔxᵀΣ⁺Δx ≤ r², which does not depend on the inputs' units.
"""

import chex
import jax
import jax.numpy as jnp

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import PyTree
from bcl_jax.game.perturbation import floats
from bcl_jax.game.players import unit_length


def as_rows(tree: PyTree) -> jax.Array:
    """All leaves side by side, `[examples, entries]`, in at least float32."""
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    chex.assert_equal_shape_prefix(leaves, 1)
    dtype = jnp.result_type(jnp.float32, *leaves)
    return jnp.hstack([leaf.reshape(len(leaf), -1).astype(dtype) for leaf in leaves])


def from_rows(rows: jax.Array, like: PyTree) -> PyTree:
    """The inverse of `as_rows`."""
    leaves, start = [], 0
    for leaf in map(jnp.asarray, jax.tree.leaves(like)):
        size = leaf.size // len(leaf)
        leaves.append(rows[:, start : start + size].reshape(leaf.shape).astype(leaf.dtype))
        start += size
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _less_group_means(rows: jax.Array, same: jax.Array) -> jax.Array:
    """`same[i, j]` says that examples i and j are real and in one group. Other rows become 0."""
    first, sizes = same.argmax(axis=1), same.sum(axis=1, keepdims=True).astype(rows.dtype)
    # Relative to a group's first member a constant column is exactly 0, and a large mean is gone.
    rows = jnp.where(sizes > 0, rows - rows[first], 0)
    means = jax.ops.segment_sum(rows, first, len(rows))[first] / jnp.maximum(sizes, 1)
    return jnp.where(sizes > 0, rows - means, 0)


def _basis(columns: jax.Array) -> jax.Array:
    """Orthonormal columns with the span of `columns`, padded with columns of zeros."""
    basis, sizes, _ = jnp.linalg.svd(unit_length(columns.T).T, full_matrices=False)
    return jnp.where(sizes[None] > 1e-4, basis, 0)


def deviations(x: PyTree, targets: PyTree = None, mask: jax.Array | None = None) -> jax.Array:
    """E, `[examples, entries]`: what the targets leave unexplained of the float leaves of x.

        E = (x − its least-squares fit) / √(degrees of freedom)

    The fit is on the classes, which are the integer and boolean leaves of `targets`, and on the
    values of its float leaves. If that explains every example, as when no two share a class, the
    fit is the batch's mean. Rows outside `mask` count for nothing, and are 0.
    """
    rows = as_rows(floats(x))
    targets = jax.tree.map(jnp.asarray, targets, is_leaf=lambda node: type(node) is list)
    count, values = len(rows), jax.tree.leaves(floats(targets))
    real = jnp.ones(count, bool) if mask is None else jnp.asarray(mask) != 0
    if any(leaf.shape[:1] != (count,) for leaf in jax.tree.leaves((targets, real))):
        raise UserError(f"targets and mask need a leading axis of {count} examples, as x has.")
    chex.assert_rank(real, 1)
    same = everyone = real[:, None] & real[None]
    for leaf in jax.tree.leaves(targets):
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            same &= (leaf[:, None] == leaf[None]).reshape(count, count, -1).all(axis=2)
    freedom = jnp.sum(real & (same.argmax(axis=1) != jnp.arange(count)))
    if values:
        basis = _basis(_less_group_means(as_rows(values), same)).astype(rows.dtype)
        freedom -= basis.any(axis=0).sum()
    residuals = _less_group_means(rows, jnp.where(freedom > 0, same, everyone))
    if values:
        residuals -= jnp.where(freedom > 0, basis @ (basis.T @ residuals), 0)
    freedom = jnp.where(freedom > 0, freedom, jnp.maximum(real.sum() - 1, 1))
    return jax.lax.stop_gradient(residuals / jnp.sqrt(freedom.astype(rows.dtype)))


def ellipsoid_step(
    delta_x: PyTree | None, gradient: PyTree, spread: jax.Array, radius: chex.Numeric
) -> PyTree:
    """A Frank–Wolfe step of player 1, given E as `spread` and each example's gradient g.

        s = r·Σg/√(gᵀΣg) = r·Eᵀ(Eg)/‖Eg‖

    s is the point of the ellipsoid that raises H most, to first order. An example at Δx = 0 moves
    there, and any other half of the way, so Δx needs no projection. All leaves are floats.
    """
    # A confident network's gradient is so small that its product with E could vanish.
    weights = unit_length(unit_length(as_rows(gradient)) @ spread.T)
    best = jnp.reshape(radius, (-1, 1)) * (weights @ spread)
    if delta_x is not None:
        rows = as_rows(delta_x)
        best = jnp.where(rows.any(axis=1)[:, None], (rows + best) / 2, best)
    return from_rows(best, gradient)
