"""Methods that minimise L + λ Σ_i Ω_i (θ_i − θ*_i)², in the forms of Hsu et al. 2018."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import UserError, check_choice, check_count, check_positive, check_range
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Task
from bcl_jax.learning.heads import HoldsIdleHeads, hold_idle_heads
from bcl_jax.learning.learner import Learner, State
from bcl_jax.learning.optimizers import with_extra_args
from bcl_jax.learning.problem import Problem
from bcl_jax.methods import importance
from bcl_jax.methods.finetune import finetune
from bcl_jax.models.network import Weights


class Penalty(NamedTuple):
    """A quadratic penalty that holds important weights near an anchor.

        Σ_i Ω_i (θ_i − θ*_i)²

    It has no factor ½, as in Hsu et al. 2018 (arXiv:1810.12488).

    Attributes:
        importance: Ω, shaped like the parameters.
        anchor: θ*, shaped like the parameters.

    Examples:
        >>> import bcl_jax, numpy as np
        >>> penalty = bcl_jax.Penalty(importance=np.array([1.0, 10.0]), anchor=np.zeros(2))
        >>> float(penalty.value(np.array([2.0, 1.0])))
        14.0
    """

    importance: PyTree
    anchor: PyTree

    def value(self, params: PyTree) -> jax.Array:
        """The penalty at θ = `params`, a scalar."""
        chex.assert_trees_all_equal_shapes(params, *self)
        terms = jax.tree.map(lambda p, omega, anchor: omega * (p - anchor) ** 2, params, *self)
        return jnp.asarray(optax.tree.sum(terms))

    def plus(self, other: "Penalty") -> "Penalty":
        """One penalty with the gradient of the sum of two: Ω = ΣΩ_k and θ* = ΣΩ_k θ*_k / Ω.

        Importances must not be negative.
        """
        importance = optax.tree.add(self.importance, other.importance)

        def blend(total: jax.Array, own: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
            return new + own / jnp.where(total > 0, total, 1) * (old - new)

        return Penalty(importance, jax.tree.map(blend, importance, *self, other.anchor))


class PenaltyState(NamedTuple):
    """The state that `penalized` wraps around that of an optimiser.

    Attributes:
        penalty: the penalty in force.
        path: −Σ g·Δθ over the task so far, where g is the gradient without the penalty and Δθ the
            step taken. None without `track_path`.
        inner: the state of the optimiser itself.
    """

    penalty: Penalty
    path: PyTree | None
    inner: optax.OptState


Consolidate = Callable[[PenaltyState, Weights, Task, jax.Array], Penalty]
"""`(state, weights, task, key) → Penalty`: the penalty that holds after `task`."""

Base = Callable[[Problem, optax.GradientTransformation], Learner]
"""A method with its settings filled in."""


def _with_penalty(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    strength: chex.Numeric,
    track_path: bool,
) -> optax.GradientTransformationExtraArgs:
    # Inside the penalty, since a head that the penalty pulls on is not idle.
    inner = with_extra_args(hold_idle_heads(problem, optimizer))

    def init(params: PyTree) -> PenaltyState:
        zeros, inner_state = optax.tree.zeros_like(params), inner.init(params)
        if _anchored(inner_state):
            raise UserError("A penalty's base cannot be a penalty too. Use `Penalty.plus` in one.")
        return PenaltyState(Penalty(zeros, params), zeros if track_path else None, inner_state)

    def update(
        gradient: PyTree, state: PenaltyState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, PenaltyState]:
        total = optax.tree.add_scale(gradient, strength, jax.grad(state.penalty.value)(params))
        step, inner_state = inner.update(total, state.inner, params, **extra)
        path = optax.tree.sub(state.path, optax.tree.mul(gradient, step)) if track_path else None
        return step, PenaltyState(state.penalty, path, inner_state)

    return HoldsIdleHeads(init, update)


def penalized(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    base: Base,
    consolidate: Consolidate,
    *,
    strength: chex.Numeric,
    track_path: bool = False,
) -> Learner:
    """Adds λ times a `Penalty` to whatever the method `base` minimises.

        loss = L + λ Σ_i Ω_i (θ_i − θ*_i)²

    The penalty's gradient joins the method's on its way into the optimiser, so the method need
    not know of it. The reported loss leaves it out.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: takes the summed gradient.
        base: `(problem, optimizer) → Learner`, a method without a penalty, whose optimiser trains
            just the network's parameters.
        consolidate: `(penalty_state, weights, task, key) → Penalty`, which renews the penalty as
            each task ends. It starts as Ω = 0 at the first weights.
        strength: λ.
        track_path: whether `PenaltyState.path` is kept.

    Returns:
        The learner of `base`, with a `PenaltyState` around its optimiser's state.

    Examples:
        A method in which large weights count as important:

        >>> import bcl_jax, jax
        >>> def by_magnitude(problem, optimizer, *, strength=1.0):
        ...     def renew(state, weights, task, key):
        ...         return bcl_jax.Penalty(jax.tree.map(abs, weights.params), weights.params)
        ...
        ...     base = bcl_jax.finetune
        ...     return bcl_jax.penalized(problem, optimizer, base, renew, strength=strength)
        >>> recipe = bcl_jax.Recipe(method=by_magnitude)
    """
    check_range("strength", strength)
    if not callable(base):
        raise UserError(
            "base must be a function (problem, optimizer) → Learner, such as bcl_jax.er, not a "
            f"{type(base).__name__}. Give λ by name: strength=100.0."
        )
    learner = base(problem, _with_penalty(problem, optimizer, strength, track_path))

    def init(key: jax.Array) -> State:
        state = learner.init(key)
        if jax.tree.structure(learner.weights(state).params) not in _anchored(state):
            raise UserError("A penalty needs a base method that trains just the network itself.")
        return state

    def end_task(state: State, task: Task, key: jax.Array) -> State:
        weights, own_key = learner.weights(state), jax.random.fold_in(key, 2**31 - 1)

        def renew(node: Any) -> Any:
            if not _is_penalty(node):
                return node
            penalty = consolidate(node, weights, task, own_key)
            return PenaltyState(penalty, optax.tree.zeros_like(node.path), node.inner)

        return jax.tree.map(renew, learner.end_task(state, task, key), is_leaf=_is_penalty)

    return learner._replace(init=init, end_task=end_task)


def _is_penalty(node: Any) -> bool:
    return isinstance(node, PenaltyState)


def _anchored(state: State) -> list[Any]:
    nodes = filter(_is_penalty, jax.tree.leaves(state, _is_penalty))
    return [jax.tree.structure(node.penalty.anchor) for node in nodes]


_Estimate = Callable[[Weights, Task, jax.Array], PyTree]


def _fisher(problem: Problem, form: str, labels: str, batch_size: int) -> _Estimate:
    check_choice("fisher_form", form, importance.FISHER_FORMS)
    check_choice("fisher_labels", labels, importance.FISHER_LABELS)
    check_count("importance_batch", batch_size)
    return functools.partial(
        importance.fisher, problem, form=form, labels=labels, batch_size=batch_size
    )


def _accumulate(estimate: _Estimate, decay: chex.Numeric = 1.0) -> Consolidate:
    """Ω ← decay·Ω + estimate, anchored at the latest weights."""

    def consolidate(state: PenaltyState, weights: Weights, task: Task, key: jax.Array) -> Penalty:
        omega = optax.tree.add_scale(estimate(weights, task, key), decay, state.penalty.importance)
        return Penalty(omega, weights.params)

    return consolidate


def l2(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    base: Base = finetune,
    *,
    strength: chex.Numeric = 1.0,
) -> Learner:
    """Pulls all weights alike towards the previous task's (Hsu et al. 2018, arXiv:1810.12488).

        loss = L + λ Σ_i (θ_i − θ*_i)²

    θ* is the weights as the previous task left them. The first task has no penalty.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser.
        base: the method whose loss gets the penalty, as in `penalized`.
        strength: λ.

    Returns:
        The learner of `base`, with a `PenaltyState` around its optimiser's state.
    """
    ones = _accumulate(lambda weights, task, key: optax.tree.ones_like(weights.params), decay=0.0)
    return penalized(problem, optimizer, base, ones, strength=strength)


def ewc(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    base: Base = finetune,
    *,
    strength: chex.Numeric = 100.0,
    fisher_form: str = "per_example",
    fisher_labels: str = "argmax",
    importance_batch: int = 128,
) -> Learner:
    """Elastic weight consolidation (Kirkpatrick et al. 2017): a penalty weighted by the Fisher.

        loss = L + λ Σ_t Σ_i F_t,i (θ_i − θ*_t,i)²

    Each task t adds its own `fisher` estimate F_t and anchor θ*_t. They are merged exactly into one
    pair, so time and memory do not grow with the tasks. As in Hsu et al. 2018 there is no factor ½,
    and the Fisher's labels are the network's own predictions. Other forms need another λ.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser.
        base: the method whose loss gets the penalty, as in `penalized`: `er` adds replay.
        strength: λ.
        fisher_form: "per_example" or "batch", the `form` of `fisher`.
        fisher_labels: "argmax", "true" or "sampled", the `labels` of `fisher`.
        importance_batch: the `batch_size` of `fisher`.

    Returns:
        The learner of `base`, with a `PenaltyState` around its optimiser's state.
    """
    estimate = _fisher(problem, fisher_form, fisher_labels, importance_batch)

    def consolidate(state: PenaltyState, weights: Weights, task: Task, key: jax.Array) -> Penalty:
        return state.penalty.plus(Penalty(estimate(weights, task, key), weights.params))

    return penalized(problem, optimizer, base, consolidate, strength=strength)


def online_ewc(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    base: Base = finetune,
    *,
    strength: chex.Numeric = 100.0,
    decay: chex.Numeric = 1.0,
    fisher_form: str = "per_example",
    fisher_labels: str = "argmax",
    importance_batch: int = 128,
) -> Learner:
    """Online EWC (Schwarz et al. 2018): a running Fisher, anchored at the latest weights.

        loss = L + λ Σ_i Ω_i (θ_i − θ*_i)²
        as task t ends:  Ω ← decay·Ω + F_t,  θ* ← θ

    F_t is the `fisher` estimate on task t.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser.
        base: the method whose loss gets the penalty, as in `penalized`.
        strength: λ.
        decay: the share of the earlier importance that is kept, from 0 to 1.
        fisher_form: "per_example" or "batch", the `form` of `fisher`.
        fisher_labels: "argmax", "true" or "sampled", the `labels` of `fisher`.
        importance_batch: the `batch_size` of `fisher`.

    Returns:
        The learner of `base`, with a `PenaltyState` around its optimiser's state.
    """
    check_range("decay", decay, 0, 1)
    consolidate = _accumulate(_fisher(problem, fisher_form, fisher_labels, importance_batch), decay)
    return penalized(problem, optimizer, base, consolidate, strength=strength)


def si(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    base: Base = finetune,
    *,
    strength: chex.Numeric = 1.0,
    damping: chex.Numeric = 0.1,
) -> Learner:
    """Synaptic intelligence (Zenke et al. 2017): a weight matters by how much it lowered the loss.

        loss = L + λ Σ_i Ω_i (θ_i − θ*_i)²
        as a task ends:  Ω ← Ω + w / ((θ − θ*)² + damping),  θ* ← θ

    w = −Σ g·Δθ over the task's steps, where g is the gradient without the penalty and Δθ is the
    step that the optimiser took with it. Negative values are kept. `mer` takes part of each step
    back, which w does not see, so it is no base for this method.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser.
        base: the method whose loss gets the penalty, as in `penalized`.
        strength: λ.
        damping: keeps Ω finite for a weight that hardly moved. It must be positive.

    Returns:
        The learner of `base`, with a `PenaltyState` around its optimiser's state.
    """
    check_positive("damping", damping)

    def grow(omega: jax.Array, anchor: jax.Array, path: jax.Array, theta: jax.Array) -> jax.Array:
        return omega + path / ((theta - anchor) ** 2 + damping)

    def consolidate(state: PenaltyState, weights: Weights, task: Task, key: jax.Array) -> Penalty:
        return Penalty(
            jax.tree.map(grow, *state.penalty, state.path, weights.params), weights.params
        )

    return penalized(problem, optimizer, base, consolidate, strength=strength, track_path=True)


def mas(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    base: Base = finetune,
    *,
    strength: chex.Numeric = 1.0,
    importance_batch: int = 128,
) -> Learner:
    """Memory aware synapses (Aljundi et al. 2018): a weight matters by its effect on the logits.

        loss = L + λ Σ_i Ω_i (θ_i − θ*_i)²
        as a task ends:  Ω ← Ω + mas_importance,  θ* ← θ

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: any optax optimiser.
        base: the method whose loss gets the penalty, as in `penalized`.
        strength: λ.
        importance_batch: the `batch_size` of `mas_importance`.

    Returns:
        The learner of `base`, with a `PenaltyState` around its optimiser's state.
    """
    check_count("importance_batch", importance_batch)
    estimate = functools.partial(importance.mas_importance, problem, batch_size=importance_batch)
    return penalized(problem, optimizer, base, _accumulate(estimate), strength=strength)
