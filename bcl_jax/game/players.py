"""One move of each player. The float leaves of Δx have a leading example axis.

Player 1 moves within a Euclidean ball (`player1_step`), or within an ellipsoid in the data's own
units (`ellipsoid_step`). There E holds a batch's inputs less what their targets explain, so that
Σ = EᵀE is their covariance given the target, and Ω_x is ΔxᵀΣ⁺Δx ≤ r².
"""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import UserError, check_choice, check_range
from bcl_jax.common.pytrees import PyTree
from bcl_jax.game.perturbation import add, as_numbers, floats, keep_half_precision, with_zeros


def _divide(tree: PyTree, by: jax.Array) -> PyTree:
    """Divides each example by its own number."""
    return jax.tree.map(lambda a: a / jnp.expand_dims(by, range(1, a.ndim)), tree)


def _multiply(tree: PyTree, by: chex.Numeric) -> PyTree:
    """Multiplies all examples by one number, or each by its own."""
    if not jnp.ndim(by):
        return optax.tree.scale(by, tree)
    return jax.tree.map(lambda a: a * jnp.expand_dims(by, range(1, a.ndim)), tree)


def _norms(tree: PyTree) -> jax.Array:
    """Each example's L2 norm over all leaves, with a finite gradient at 0."""
    chex.assert_equal_shape_prefix(jax.tree.leaves(tree), 1)
    rows = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)]
    # Dividing by the largest entry keeps the squares from overflowing or vanishing.
    peak = functools.reduce(jnp.maximum, [jnp.abs(row).max(axis=1) for row in rows])
    peak = jax.lax.stop_gradient(peak)
    squares = sum(jnp.square(row).sum(axis=1) for row in _divide(rows, nonzero(peak)))
    return peak * jnp.sqrt(jnp.maximum(squares, 0.5))  # Only a zero row has squares below 1.


def nonzero(norm: jax.Array) -> jax.Array:
    """The norm, or 1 in place of 0, as a divisor."""
    return jnp.where(norm > 0, norm, 1)


def unit_length(g: PyTree) -> PyTree:
    """Each example scaled to an L2 norm of 1, or left at 0."""
    return _divide(g, nonzero(_norms(g)))


def _inverse(g: PyTree) -> PyTree:
    """g/‖g‖², with the norm over the whole batch."""
    norm = nonzero(_norms(_norms(g)[None])[0])
    # The step's length is 1/‖g‖. The floor holds it finite, and still far beyond any radius.
    floor = float(jnp.finfo(norm.dtype).max) ** -0.75
    # Without the barrier XLA would merge the two divisions into one by ‖g‖², which underflows.
    direction = jax.lax.optimization_barrier(jax.tree.map(lambda a: a / norm, g))
    return jax.tree.map(lambda a: a / jnp.maximum(norm, floor), direction)


RULES: dict[str, Callable[[PyTree], PyTree]] = {
    "paper": _inverse,
    "unit": unit_length,
    "sign": lambda g: jax.tree.map(jnp.sign, g),
}


def project(delta_x: PyTree, radius: chex.Numeric) -> PyTree:
    """Π: the nearest point at which each example's L2 norm is at most `radius`.

        Π(Δx)_i = Δx_i · min(1, r/‖Δx_i‖)

    Raghavan & Balaprakash 2021 ask only that Δx stay in a compact set Ω_x. The ball is this
    library's choice.

    Args:
        delta_x: Δx. An example's norm spans all float leaves, which have a leading example axis.
        radius: r, one number or one for each example.

    Returns:
        The projected Δx. A leaf that is not a float has zeros of its own dtype.

    Raises:
        UserError: if the radius is negative.

    Examples:
        >>> import bcl_jax, jax.numpy as jnp
        >>> bcl_jax.project(jnp.array([[0.0, 4.0], [0.5, 0.0]]), radius=2.0).tolist()
        [[0.0, 2.0], [0.5, 0.0]]
    """
    check_range("radius", radius)
    delta_x = as_numbers(delta_x)
    values = floats(delta_x)
    norms = _norms(values)
    outside = norms > radius
    projected = _divide(values, jnp.where(outside, norms, 1) / jnp.where(outside, radius, 1))
    return with_zeros(delta_x, keep_half_precision(projected, values))


def player1_step(
    delta_x: PyTree,
    gradient: PyTree,
    *,
    rate: chex.Numeric,
    radius: chex.Numeric | None,
    rule: str = "paper",
) -> PyTree:
    """Player 1 makes generalization harder, by one step of projected gradient ascent.

        Δx ← Π(Δx + α·step(g)),  g = ∇_Δx H

    Args:
        delta_x: Δx, or None for 0.
        gradient: g, from `delta_x_gradient`. Where it is 0, so is the step.
        rate: α, the step size. Like the radius, it is one number or one for each example.
        radius: that of `project`, or None for no projection.
        rule: "paper" steps by g/‖g‖² with the norm over the whole batch, which raises H by α to
            first order (Raghavan & Balaprakash 2021, Lemma 2). "unit" steps by g/‖g‖ with each
            example's own norm, and "sign" by the sign of g.

    Returns:
        The next Δx. A leaf that is not a float counts in no norm, and has zeros of its own dtype.

    Raises:
        UserError: if a hyper-parameter is out of range.

    Examples:
        >>> import bcl_jax, jax.numpy as jnp
        >>> gradient = jnp.array([[3.0, -4.0]])
        >>> bcl_jax.player1_step(None, gradient, rate=0.5, radius=1.0, rule="sign").tolist()
        [[0.5, -0.5]]
    """
    check_choice("rule", rule, RULES)
    check_range("rate", rate)
    gradient = as_numbers(gradient)
    moved = _multiply(RULES[rule](floats(gradient)), rate)
    if delta_x is not None:
        moved = add(moved, floats(delta_x, like=gradient))
    if radius is not None:
        moved = project(moved, radius)
    # `jax.grad` gives integers the dtype float0, so Δx is the better guide to the dtypes.
    like = gradient if delta_x is None else delta_x
    return with_zeros(like, keep_half_precision(moved, floats(like, like=gradient)))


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


def _first_members(same: jax.Array) -> jax.Array:
    """`same.argmax(axis=1)`, which on a CPU would take several times as long."""
    count = len(same)
    return jnp.where(same, jnp.arange(count)[None], count).min(axis=1) % count


def _less_group_means(rows: jax.Array, same: jax.Array) -> jax.Array:
    """Each row less its group's mean. `same[i, j]` joins two real rows, and others become 0."""
    first, sizes = _first_members(same), same.sum(axis=1, keepdims=True).astype(rows.dtype)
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
    freedom = jnp.sum(real & (_first_members(same) != jnp.arange(count)))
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


def ellipsoid_noise(key: jax.Array, x: PyTree, spread: jax.Array, radius: chex.Numeric) -> PyTree:
    """The control for `ellipsoid_step`, which moves a linear score as far in the mean square.

    It is Δx = r·Eᵀz, with a standard normal z for each example.
    """
    z = jax.random.normal(key, (len(spread),) * 2, spread.dtype)
    return from_rows(jnp.reshape(radius, (-1, 1)) * (z @ spread), x)


def sphere_noise(key: jax.Array, x: PyTree, radius: chex.Numeric) -> PyTree:
    """The control for `player1_step`: each example moves by r in a uniformly random direction."""
    rows = as_rows(x)
    z = jax.random.normal(key, rows.shape, rows.dtype)
    return from_rows(jnp.reshape(radius, (-1, 1)) * unit_length(z), x)


def player2_step(
    params: PyTree,
    gradient: PyTree,
    optimizer: optax.GradientTransformation,
    opt_state: optax.OptState,
) -> tuple[PyTree, optax.OptState]:
    """Player 2 forgets less: θ follows ∇_θ H through an optimiser.

    With `optax.sgd(α)` this is Lemma 3 of Raghavan & Balaprakash 2021:

        θ ← θ − α·∇_θ H

    Args:
        params: θ.
        gradient: ∇_θ H, from `params_gradient`.
        optimizer: any optax optimiser. One that takes extra arguments, such as a line search,
            needs them bound beforehand.
        opt_state: its state.

    Returns:
        The next θ and the next optimiser state.

    Examples:
        >>> import bcl_jax, optax
        >>> sgd = optax.sgd(0.25)
        >>> params, opt_state = bcl_jax.player2_step(1.0, 2.0, sgd, sgd.init(1.0))
        >>> float(params)
        0.5
    """
    chex.assert_trees_all_equal_shapes(*jax.tree.map(jnp.asarray, (params, gradient)))
    updates, opt_state = optimizer.update(gradient, opt_state, params)
    return optax.apply_updates(params, updates), opt_state
