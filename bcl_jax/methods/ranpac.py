"""RanPAC: ridge regression in closed form on random features, and the choice of its ridge."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from bcl_jax.common.errors import check_count, check_positive
from bcl_jax.data.tasks import shuffled
from bcl_jax.learning.learner import Learner
from bcl_jax.learning.memory import Reservoir
from bcl_jax.learning.problem import Problem
from bcl_jax.methods.closed_form import (
    ClosedFormState,
    Moments,
    Projection,
    closed_form_learner,
    fixed_features,
    matmul,
    projected,
)

_LOWEST, _FIRST, _HIGHEST = -4, -1, 1
"""The powers of ten by which λ may exceed the mean of G's diagonal. Below, rounding takes over."""
_HELD_OUT_SHARE = 0.2


def ridge_head(moments: Moments, ridge: chex.Numeric) -> jax.Array:
    """((G + λI)⁻¹Q)ᵀ, without forming G, whose condition float32 cannot take.

    Let B have the rows √n_c·(μ_c − μ), and a last row √n·μ that alone holds the features' offset.
    Then G = S + BᵀB, and Q = BᵀR where R is diag(√n_c) above a row n_c/√n. So for A = S + λI,
    Woodbury's identity gives (G + λI)⁻¹Q = A⁻¹Bᵀ(I + BA⁻¹Bᵀ)⁻¹R.
    """
    counts, means, scatter = moments
    roots, total = jnp.sqrt(counts), jnp.maximum(counts.sum(), 1)
    origin = means[counts.argmax()][None]
    shift = matmul(counts[None] / total, means - origin)
    rows = jnp.vstack([roots[:, None] * (means - origin - shift), total**0.5 * (origin + shift)])
    # LAPACK reads by columns, so the transpose of the symmetric matrix saves a copy.
    ridged = scatter.T + ridge * jnp.eye(len(scatter))
    factor = jax.lax.linalg.cholesky(ridged, symmetrize_input=False)
    solved = jax.scipy.linalg.cho_solve((factor, True), rows.T)
    inner = jax.scipy.linalg.cho_factor(jnp.eye(len(rows)) + matmul(rows, solved), lower=True)
    targets = jnp.vstack([jnp.diag(roots), counts[None] / total**0.5])
    return matmul(solved, jax.scipy.linalg.cho_solve(inner, targets)).T


def _mean_diagonal(moments: Moments) -> jax.Array:
    """That of G, which is the unit of λ."""
    counts, means, scatter = moments
    return jnp.maximum((jnp.diagonal(scatter) + matmul(counts, jnp.square(means))).mean(), 1e-12)


def _search_is_due(power: jax.Array, before: jax.Array, now: jax.Array) -> jax.Array:
    """Whether to choose λ anew, as the examples go from `before` to `now`.

    The usual power is kept for a while, since it is never far off. A lower one, as a clean task
    asks for, would fit the noise of the next.
    """
    marks = 4.0 ** np.arange(32)
    return (power != _FIRST) | (now > 2 * before) | ((before < marks) & (marks <= now)).any()


def best_power(
    moments: Moments, features: jax.Array, classes: jax.Array, held: jax.Array, start: chex.Numeric
) -> jax.Array:
    """The power of ten for λ with the least squared error on `held` examples, fitted without them.

    Each try takes a factorisation, so the search walks downhill from `start`: up, and then down.
    """
    rest, unit = moments.in_blocks().add(features, classes, -held).whole(), _mean_diagonal(moments)
    targets = jax.nn.one_hot(classes, len(moments.counts))

    def walk(search: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        best, least, power = search  # A `power` below the lowest ends the search.
        gaps = matmul(features, ridge_head(rest, 10**power * unit).T) - targets
        # A factorisation that rounding has spoiled gives NaN, which any larger λ must beat.
        error = jnp.nan_to_num(matmul(held, jnp.square(gaps).sum(axis=1)), nan=jnp.inf)
        better = (error < least) | jnp.isinf(least)
        best, least = jnp.where(better, power, best), jnp.minimum(error, least)
        rises = better & (power >= start) & (power < _HIGHEST)
        falls = (best <= start) & (better | (power > start))
        return best, least, jnp.where(rises, power + 1, jnp.where(falls, best - 1, -jnp.inf))

    first = jnp.asarray(start, float)
    tried = jnp.where(held.any(), first, -jnp.inf)
    search: tuple[jax.Array, ...] = first, jnp.full_like(first, jnp.inf), tried
    return jax.lax.while_loop(lambda search: search[2] >= _LOWEST, walk, search)[0]


def ranpac(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    width: int = 5000,
    ridge: float | None = None,
    held_out: int = 1000,
    from_model: bool = False,
) -> Learner:
    """Ridge regression on random features, RanPAC (McDonnell et al. 2023, arXiv:2307.02251).

        h      = relu(f·W),  W normal and fixed
        logits = hᵀ(G + λI)⁻¹Q,  G = Σhhᵀ,  Q = Σhyᵀ

    The sums run over all examples so far, and y is one-hot. λ is one of six powers of ten, times
    the mean of G's diagonal. After each task the power is chosen by the squared error on a held-out
    fifth of the examples, or on `held_out` of them if that is less. The head is then fitted to all.
    The usual choice, 0.1, is kept until a task more than doubles the examples, or they reach a
    power of four. The authors hold out of the latest task alone, which a small task would mislead,
    and adapt the backbone on the first.

    Args:
        problem: the scenario and the normalisation, as from `Recipe.problem`.
        optimizer: not used.
        width: the number of random features. G takes 4·width² bytes: 100 MB by default.
        ridge: a fixed λ. No example is then stored. Scale the inputs, since float32 loses a λ
            below about a millionth of the features' summed squared deviations.
        held_out: the capacity of the reservoir whose examples choose λ.
        from_model: as in `ncm`.

    Returns:
        The learner. Its state holds `moments`, from which G and Q follow, and as `projection` the
            `matrix` W and the `ridge` λ.

    Raises:
        UserError: if a task is a regression.

    Examples:
        >>> import functools, bcl_jax
        >>> xor = [[0, 0], [0, 1], [1, 0], [1, 1]], ["even", "odd", "odd", "even"]
        >>> method = functools.partial(bcl_jax.ranpac, width=64, ridge=0.1)
        >>> bcl_jax.Recipe(method=method).fit([(xor, xor)]).scores.tolist()
        [[1.0]]
    """
    check_count("width", width)
    check_count("held_out", held_out)
    check_positive("ridge", ridge)

    def project(key: jax.Array, features: int) -> Projection:
        reservoir = Reservoir.empty(problem, held_out) if ridge is None else None
        return Projection(jax.random.normal(key, (features, width)), reservoir, jnp.zeros(()))

    def choose(state: Any, start: jax.Array, due: jax.Array, key: jax.Array) -> jax.Array:
        reservoir, batch = state.projection.held_out, state.projection.held_out.examples
        inputs = fixed_features(problem, from_model, state.weights, problem.inputs(batch.x))
        ranks = jnp.argsort(shuffled(key, reservoir.size, held_out))
        count = jnp.minimum(_HELD_OUT_SHARE * reservoir.offered, reservoir.size)
        # Under `vmap` this runs whether it is due or not, but without examples it searches nothing.
        held = (due & (ranks + 1 <= count)).astype(float) * batch.weight
        features, classes = projected(inputs, state.projection), problem.scenario.units(batch)
        return best_power(state.moments, features, classes, held, start)

    def solve(state: Any, earlier: Moments, key: jax.Array) -> ClosedFormState:
        chosen: chex.Numeric | None = ridge
        if chosen is None:
            before, now = earlier.counts.sum(), state.moments.counts.sum()
            last = jnp.round(jnp.log10(state.projection.ridge / _mean_diagonal(earlier)))
            power = jnp.where(before > 0, last.clip(_LOWEST, _HIGHEST), _FIRST)
            due = _search_is_due(power, before, now)
            power = jax.lax.cond(due, lambda: choose(state, power, due, key), lambda: power)
            chosen = 10**power * _mean_diagonal(state.moments)
        return state._replace(
            head=state.head._replace(kernel=ridge_head(state.moments, chosen)),
            projection=state.projection._replace(ridge=jnp.asarray(chosen, float)),
        )

    learner = closed_form_learner("ranpac", problem, from_model, solve, project=project)
    # The scores estimate probabilities. This is their logarithm, continued through 0.
    return learner._replace(link=lambda scores: np.arcsinh(10 * scores))
