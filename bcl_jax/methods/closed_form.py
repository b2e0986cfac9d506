"""Methods without gradients: a linear head in closed form, from the moments of fixed features.

Each reads a task's examples once, as the task ends. So epochs, batch sizes and the optimiser change
nothing.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from bcl_jax.common.errors import UserError, check_positive, check_range
from bcl_jax.data.tasks import Batch, Task
from bcl_jax.learning.learner import Clock, Info, Learner
from bcl_jax.learning.losses import unit_rows
from bcl_jax.learning.memory import Reservoir
from bcl_jax.learning.problem import Problem
from bcl_jax.models.backbone import Backbone
from bcl_jax.models.network import Weights

_CHUNK = 512
_LEAST_BLOCK, _MOST_BLOCKS = 512, 5
_UNSEEN = -1e30
"""The logit of a class without examples."""
_MOST_CANCELLED = 1e4
"""How many times a sum's terms may exceed the differences that matter, in float32's 7 digits."""

matmul = functools.partial(jnp.matmul, precision="highest")


class Moments(NamedTuple):
    """The counts, means and scatter of the examples so far, from which a head is solved.

    Centred sums lose far less to rounding than Σhhᵀ does, whose entries the means dominate.
    """

    counts: jax.Array
    """n_c, for each output."""
    means: jax.Array
    """μ_c: `[outputs, features]`."""
    scatter: Any
    """S = Σ (h − μ_c)(h − μ_c)ᵀ over all examples, a list while `in_blocks`, or None if unused."""

    def add(self, features: jax.Array, classes: jax.Array, weight: jax.Array) -> "Moments":
        """Merges examples into moments `in_blocks` (Chan et al. 1979). A weight of −1 removes."""
        chex.assert_rank([features, classes, weight], [2, 1, 1])
        members = jax.nn.one_hot(classes, len(self.counts)).T * weight[None]
        added = members.sum(axis=1)
        counts = self.counts + added
        # Measured from one member, a constant feature has an exact mean and no spread.
        firsts = features[jnp.abs(members).argmax(axis=1)]
        sums = matmul(members, features - firsts[classes])
        own_means = firsts + sums / jnp.where(added == 0, 1, added)[:, None]
        share, gaps = added / jnp.maximum(counts, 1), own_means - self.means
        means = jnp.where(counts[:, None] > 0, self.means + share[:, None] * gaps, 0)
        if self.scatter is None:
            return Moments(counts, means, None)
        rows = jnp.concatenate([features - own_means[classes], gaps])
        weights = jnp.concatenate([weight, jnp.where(counts > 0, self.counts * share, 0)])
        weighted, blocks = rows.T * weights[None], []
        for block in self.scatter:
            height, stop = block.shape
            blocks.append(block + matmul(weighted[stop - height : stop], rows[:, :stop]))
        return Moments(counts, means, blocks)

    def in_blocks(self) -> "Moments":
        """With S as blocks of rows that end at its diagonal, which saves 40% of `add`'s work."""
        if self.scatter is None:
            return self
        width = len(self.scatter)
        ends = np.linspace(0, width, 1 + min(1 + width // _LEAST_BLOCK, _MOST_BLOCKS), dtype=int)
        return self._replace(scatter=[self.scatter[a:b, :b] for a, b in itertools.pairwise(ends)])

    def whole(self) -> "Moments":
        """The inverse of `in_blocks`. S is then exactly symmetric."""
        if self.scatter is None:
            return self
        halves = []
        for block in self.scatter:
            height, stop = block.shape
            shares = np.repeat(np.array([[1, 0.5]], np.float32), [stop - height, height], axis=1)
            halves.append(jnp.pad(block * shares, ((0, 0), (0, self.means.shape[1] - stop))))
        lower = jnp.concatenate(halves)
        return self._replace(scatter=lower + lower.T)


class LinearHead(NamedTuple):
    """logits = h·kernelᵀ + bias"""

    kernel: jax.Array
    bias: jax.Array


class Projection(NamedTuple):
    """The random projection of `ranpac`, and its choice of λ."""

    matrix: jax.Array
    """W: `[features, width]`."""
    held_out: Reservoir | None
    """The examples that choose λ."""
    ridge: jax.Array
    """λ, as the last task chose it."""


class ClosedFormState(NamedTuple):
    weights: Weights
    """The model's weights, which never change."""
    moments: Moments
    head: LinearHead
    projection: Projection | None = None


def fixed_features(
    problem: Problem, from_model: bool, weights: Weights, inputs: jax.Array
) -> jax.Array:
    """f: the inputs, or what the model's output layer reads."""
    if from_model:
        inputs = problem.features(weights, inputs)[2][-1]
    return inputs.reshape(len(inputs), -1)


def projected(features: jax.Array, projection: Projection | None) -> jax.Array:
    return features if projection is None else jax.nn.relu(matmul(features, projection.matrix))


def _nearest_mean_logits(
    points: jax.Array, means: jax.Array, head: LinearHead, seen: jax.Array
) -> jax.Array:
    """The logits of a head whose boundary between any two classes lies midway between their means.

    Far from the origin, float32 would round the classes' differences away. The logits are then
    taken relative to that of a near class r, as (w_c − w_r)·(f − ½·(μ_c + μ_r)).
    """

    def linear(rows: jax.Array) -> jax.Array:
        return jnp.where(seen[None], matmul(rows, head.kernel.T) + head.bias[None], _UNSEEN)

    logits, at_means = linear(points), linear(means)
    margins = at_means.diagonal()[:, None] - at_means
    terms = jnp.abs(means * head.kernel).sum(axis=1, keepdims=True)
    pairs = seen[:, None] & ~jnp.eye(len(means), dtype=bool)
    rounded = (pairs & (terms > _MOST_CANCELLED * margins)).any()
    # A kernel that was solved about a distant origin has lost those digits for good.
    rounded &= (seen & (jnp.abs(head.bias) < _MOST_CANCELLED)).any()
    near = logits.argmax(axis=1)

    def relative(c: jax.Array, logits: jax.Array) -> jax.Array:
        from_midway = points - means[near] - 0.5 * (means[c][None] - means[near])
        own = jnp.sum((head.kernel[c][None] - head.kernel[near]) * from_midway, axis=1)
        return logits.at[:, c].set(jnp.where(seen[c], own, _UNSEEN))

    # Unlike a `cond` under `vmap`, a loop without turns costs nothing.
    return jax.lax.fori_loop(0, jnp.where(rounded, len(means), 0), relative, logits)


def closed_form_learner(
    name: str,
    problem: Problem,
    from_model: bool,
    solve: Callable[[ClosedFormState, Moments, jax.Array], ClosedFormState],
    *,
    scatter: bool = True,
    project: Callable[[jax.Array, int], Projection] | None = None,
    unit_length: bool = False,
) -> Learner:
    """A learner that adds each task to its moments, and solves for its head.

    `solve(state, earlier, key)` also gets the moments of the head that it replaces.
    """
    scenario = problem.scenario
    scenario.need_classes(name)
    if not from_model and (problem.tokens or isinstance(problem.model, Backbone)):
        given = "token ids" if problem.tokens else "a backbone's pixels"
        raise UserError(f"{name} needs features, not {given}. Set from_model=True.")
    features = functools.partial(fixed_features, problem, from_model)

    def init(key: jax.Array) -> ClosedFormState:
        weights = problem.init(key)
        width = jax.eval_shape(features, weights, problem.blank_inputs()).shape[1]
        projection = project(jax.random.fold_in(key, 1), width) if project else None
        width = projection.matrix.shape[1] if projection else width
        counts, means = jnp.zeros(scenario.outputs), jnp.zeros((scenario.outputs, width))
        moments = Moments(counts, means, jnp.zeros((width, width)) if scatter else None)
        return ClosedFormState(weights, moments, LinearHead(means, counts), projection)

    def wait(
        state: ClosedFormState, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[Any, Info]:
        return state, {"loss": jnp.zeros(())}

    def end_task(state: ClosedFormState, task: Task, key: jax.Array) -> ClosedFormState:
        size = min(_CHUNK, len(task.rows))

        def add(chunk: jax.Array, state: ClosedFormState) -> ClosedFormState:
            batch, projection = task.take(chunk * size + jnp.arange(size)), state.projection
            own = projected(features(state.weights, problem.inputs(batch.x)), projection)
            if projection and projection.held_out:
                held_out = projection.held_out.add(batch, jax.random.fold_in(key, chunk + 1))
                projection = projection._replace(held_out=held_out)
            moments = state.moments.add(own, scenario.units(batch), batch.weight)
            return state._replace(moments=moments, projection=projection)

        added = state._replace(moments=state.moments.in_blocks())
        added = jax.lax.fori_loop(0, -(-task.size // size), add, added)
        added = added._replace(moments=added.moments.whole())
        return solve(added, state.moments, jax.random.fold_in(key, 0))

    def after_drop(state: ClosedFormState, key: jax.Array) -> ClosedFormState:
        counts, means, total = state.moments
        kept = jnp.where(scenario.live, counts, 0)
        # S cannot be split by class. Scaled, it is right if all classes have one covariance.
        total = total * (kept.sum() / counts.sum()) if scatter else None
        moments = Moments(kept, jnp.where(scenario.live[:, None], means, 0), total)
        return solve(state._replace(moments=moments), state.moments, key)

    def predict(state: ClosedFormState, inputs: jax.Array) -> jax.Array:
        own = projected(features(state.weights, inputs), state.projection)
        head, means, seen = state.head, state.moments.means, state.moments.counts > 0
        if project:
            return jnp.where(seen[None], matmul(own, head.kernel.T) + head.bias[None], _UNSEEN)
        if unit_length:
            own, means = unit_rows(own), head.kernel
        return _nearest_mean_logits(own, means, head, seen)

    return Learner(
        problem,
        init,
        wait,
        weights=lambda state: state.weights,
        end_task=end_task,
        updates_per_batch=0,
        predict=predict,
        after_drop=after_drop,
    )


def ncm(
    problem: Problem, optimizer: optax.GradientTransformation, *, from_model: bool = False
) -> Learner:
    """The nearest class mean, as in SimpleCIL (Zhou et al. 2023, arXiv:2303.07338).

        logit_c = cos(f, μ_c)

    where μ_c is the mean of the features f of class c. If the means are so nearly parallel that
    float32 cannot tell their cosines apart, an example's logits all lose about their largest.

    Args:
        problem: the scenario and the normalisation, as from `Recipe.problem`.
        optimizer: not used.
        from_model: takes f from the model's last hidden features, at its initial weights. By
            default f is the input itself, such as an `Encoder`'s features, and the model is idle.

    Returns:
        The learner. Its state holds the class counts and means as `moments`.

    Raises:
        UserError: if a task is a regression.

    Examples:
        >>> import bcl_jax
        >>> pets = [[1.0, 0.0], [0.0, 1.0]], ["cat", "dog"]
        >>> trained = bcl_jax.Recipe(method=bcl_jax.ncm, normalize=False).fit([(pets, pets)])
        >>> trained.outputs([[3.0, 4.0]]).astype(float).round(3).tolist()
        [[0.6, 0.8]]
    """

    def solve(state: ClosedFormState, earlier: Moments, key: jax.Array) -> ClosedFormState:
        return state._replace(head=state.head._replace(kernel=unit_rows(state.moments.means)))

    return closed_form_learner("ncm", problem, from_model, solve, scatter=False, unit_length=True)


def slda(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    shrinkage: chex.Numeric = 1e-4,
    from_model: bool = False,
) -> Learner:
    """Streaming linear discriminant analysis (Hayes & Kanan 2020, arXiv:1909.01520).

        Λ       = ((1 − ε)·Σ + ε·σ²·I)⁻¹
        logit_c = fᵀΛμ_c − ½·μ_cᵀΛμ_c

    Σ is the covariance of the features f about their class means μ_c, and σ² the mean of its
    diagonal. The authors take σ² = 1, whatever the features' scale, and their running estimate of Σ
    depends on the order of the examples. If the features lie so far from the origin that float32
    cannot tell the logits apart, an example's logits are all shifted by one amount.

    Args:
        problem: the scenario and the normalisation, as from `Recipe.problem`.
        optimizer: not used.
        shrinkage: ε, above 0 and at most 1. Raise it if there are fewer examples than features.
        from_model: as in `ncm`.

    Returns:
        The learner. Its state holds the class means and their shared scatter as `moments`.

    Raises:
        UserError: if a task is a regression.

    Examples:
        >>> import bcl_jax
        >>> pets = [[0.0], [1.0], [4.0], [5.0]], ["cat", "cat", "dog", "dog"]
        >>> bcl_jax.Recipe(method=bcl_jax.slda).fit([(pets, pets)]).predict([2.4, 2.6]).tolist()
        ['cat', 'dog']
    """
    check_positive("shrinkage", shrinkage)
    check_range("shrinkage", shrinkage, 0, 1)

    def solve(state: ClosedFormState, earlier: Moments, key: jax.Array) -> ClosedFormState:
        counts, means, scatter = state.moments
        # Unlike a Cholesky factor, this survives eigenvalues that rounding took below 0.
        variances, axes = jnp.linalg.eigh(scatter / counts.sum())
        # With one example of each class Σ is 0, and any σ² gives the same predictions.
        scale = jnp.where(scatter.trace() > 0, scatter.diagonal().mean() / counts.sum(), 1)
        shrunk = (1 - shrinkage) * jnp.maximum(variances, 0) + shrinkage * scale
        # Any origin gives the same probabilities, but a distant one would cost the kernel digits.
        origin = means[counts.argmax()][None]
        origin *= jnp.sum(jnp.square(matmul(origin, axes)) / shrunk[None]) > _MOST_CANCELLED
        kernel = matmul(matmul(means - origin, axes) / shrunk[None], axes.T)
        bias = -0.5 * jnp.sum(kernel * (means + origin), axis=1)
        return state._replace(head=LinearHead(kernel, bias))

    return closed_form_learner("slda", problem, from_model, solve)
