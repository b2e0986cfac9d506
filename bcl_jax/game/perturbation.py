"""The perturbation Δx: which leaves of x it moves, and the bounds that hold x + Δx.

Player 1 moves the float leaves of x. The game sets the others aside with `floats`, computes on
what is left, and puts them back with `with_floats` or `with_zeros`.
"""

import numbers
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import PyTree

Bounds = tuple[chex.Numeric, chex.Numeric]
"""The lowest and the highest value of x + Δx."""


def _is_float(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)


def floats(tree: PyTree, like: PyTree = None) -> PyTree:
    """`tree`, with None for each leaf that is not a float in `like`, or else in `tree` itself."""
    like = tree if like is None else like
    return jax.tree.map(lambda model, leaf: leaf if _is_float(model) else None, like, tree)


def has_floats(tree: PyTree) -> bool:
    """Whether any leaf is a float."""
    return any(map(_is_float, jax.tree.leaves(tree)))


def with_floats(tree: PyTree, values: PyTree) -> PyTree:
    """`tree`, with its float leaves taken from `values`."""
    return jax.tree.map(lambda leaf, value: leaf if value is None else value, tree, values)


def _zeros_like(leaf: Any) -> Any:
    # JAX would narrow a NumPy int64 to int32.
    return jnp.zeros_like(leaf) if isinstance(leaf, jax.Array) else np.zeros_like(leaf)


def with_zeros(tree: PyTree, values: PyTree) -> PyTree:
    """`values` at the float leaves of `tree`, and zeros of each other leaf's shape and dtype."""
    return jax.tree.map(
        lambda leaf, value: _zeros_like(leaf) if value is None else value, tree, values
    )


def check_movable(name: str, tree: PyTree) -> None:
    """Refuses a tree in which player 1 has nothing to move."""
    if not has_floats(tree):
        raise UserError(
            f"Player 1 moves only floats, and {name} has no float leaf. For token ids, perturb "
            "the embeddings instead: put them in x, and let the cost add their change. "
            "Convert integer pixels or measurements to floats."
        )


def keep_half_precision(tree: PyTree, like: PyTree) -> PyTree:
    """Undoes the promotion of the 16-bit floats of `like` by a float32 rate, radius or leaf."""

    def restore(leaf: jax.Array, model: chex.Numeric) -> jax.Array:
        dtype = jnp.result_type(model)
        return leaf.astype(dtype) if dtype in (jnp.bfloat16, jnp.float16) else leaf

    return jax.tree.map(restore, tree, like)


def add(one: PyTree, other: PyTree) -> PyTree:
    """The sum of two trees, whose leaves must not broadcast."""
    one, other = jax.tree.map(jnp.asarray, (one, other))
    chex.assert_trees_all_equal_shapes(one, other)
    return optax.tree.add(one, other)


def as_numbers(tree: PyTree) -> PyTree:
    """A Δx or a gradient that was written in integers alone, such as `[[3, 4]]`, in floats."""
    return tree if has_floats(tree) else jax.tree.map(lambda leaf: jnp.asarray(leaf, float), tree)


def perturb(x: PyTree, delta_x: PyTree | None) -> PyTree:
    """x + Δx, where None stands for Δx = 0. A leaf that is a float in neither stays as it is."""
    if delta_x is None:
        return x

    def move(leaf: Any, delta: Any) -> Any:
        if not (_is_float(leaf) or _is_float(delta)):
            return leaf
        return keep_half_precision(add(leaf, delta), leaf)

    return jax.tree.map(move, x, delta_x)


def _is_real(limit: object) -> bool:
    if isinstance(limit, jax.Array | np.ndarray | np.generic):
        return any(jnp.issubdtype(limit.dtype, kind) for kind in (jnp.floating, jnp.integer))
    return isinstance(limit, numbers.Real)


def check_bounds(bounds: Bounds | None) -> None:
    """Refuses anything but None or a pair with low ≤ high. Traced values cannot be compared."""
    if bounds is None:
        return
    if not isinstance(bounds, tuple | list) or len(bounds) != 2 or not all(map(_is_real, bounds)):
        raise UserError(
            f"bounds must be a pair (low, high) of numbers or arrays, not {bounds!r}. "
            "An infinite limit leaves that side open."
        )
    try:
        np.broadcast_shapes(*map(np.shape, bounds))
        low, high = (np.asarray(limit, float) for limit in bounds)
    except jax.errors.TracerArrayConversionError:
        return
    except ValueError as error:
        raise UserError(f"The low and high of bounds must broadcast: {error}") from None
    if not np.all(low <= high):
        raise UserError(f"bounds must have low ≤ high and no NaN, not low={low} and high={high}.")


def _broadcastable(limit: chex.Numeric, leaf: jax.Array) -> chex.Array:
    """A limit as floats of the leaf's rank. One on the host stays there, to keep its 64 bits."""
    shape = (1,) * (leaf.ndim - np.ndim(limit)) + np.shape(limit)
    if len(shape) > leaf.ndim or any(
        n not in (1, m) for n, m in zip(shape, leaf.shape, strict=True)
    ):
        raise UserError(
            f"bounds must broadcast against every float leaf of x, but a limit has shape "
            f"{np.shape(limit)} and a leaf {leaf.shape}. Their last axes are matched, so limits "
            "per channel have shape (channels,), or (channels, 1, 1) if channels come first."
        )
    if isinstance(limit, jax.Array):
        return limit.astype(float).reshape(shape)
    return np.asarray(limit, float).reshape(shape)


def _round_down(limit: chex.Array, dtype: np.dtype) -> jax.Array:
    """The largest number of `dtype` that does not exceed `limit`."""
    largest = float(jnp.finfo(dtype).max)
    limit = limit.clip(-largest, largest)
    nearest = limit.astype(dtype)
    if isinstance(nearest, jax.Array):
        # Without the barrier XLA may drop a cast down and up again, and so hide the rounding.
        nearest = jax.lax.optimization_barrier(nearest)
    fixed = jax.lax.stop_gradient(jnp.asarray(nearest))  # `nextafter` has no derivative.
    spacing = fixed - jnp.nextafter(fixed, jnp.full_like(fixed, -jnp.inf))
    return nearest - jnp.where(nearest.astype(limit.dtype) > limit, spacing, 0)


def _headroom(x: jax.Array, high: chex.Array) -> jax.Array:
    """How far each entry of x may rise, which is 0 at `high` and above."""
    room = jnp.maximum(_round_down(high, x.dtype) - x, 0)
    # The difference may have been rounded up, and x + room would then overshoot. Giving up its
    # last bit is safe however the compiler rounds or reorders, which testing x + room is not.
    return room * (1 - float(jnp.finfo(x.dtype).eps))


def clip_to_bounds(x: PyTree, delta_x: PyTree, bounds: Bounds | None) -> PyTree:
    """Clips Δx so that x + Δx lies within `bounds`, or no further outside than x does.

    All leaves are floats. Entries of Δx only shrink, so a radius that held before still holds.
    """
    if bounds is None or delta_x is None:
        return delta_x

    def clip(leaf: jax.Array, delta: jax.Array) -> jax.Array:
        chex.assert_equal_shape([leaf, delta])
        low, high = (_broadcastable(limit, leaf) for limit in bounds)
        return jnp.clip(delta, -_headroom(-leaf, -low), _headroom(leaf, high))

    return jax.tree.map(clip, *jax.tree.map(jnp.asarray, (x, delta_x)))
