"""The quadratic penalty that holds important weights near their earlier values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.data.tasks import Task
from bcl_jax.errors import UserError, check_range
from bcl_jax.game.cost import PyTree
from bcl_jax.learning.learner import Learner, State
from bcl_jax.learning.problem import Problem
from bcl_jax.models.network import Weights


class Penalty(NamedTuple):
    """Σ_i Ω_i (θ_i − θ*_i)², with no factor ½ (Hsu et al. 2018, arXiv:1810.12488)."""

    importance: PyTree
    """Ω"""
    anchor: PyTree
    """θ*"""

    def value(self, params: PyTree) -> jax.Array:
        """The penalty at θ."""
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
    """What `penalized` keeps around the state of an optimiser."""

    penalty: Penalty
    path: PyTree | None
    """−Σ g·Δθ over the task so far, if asked for: g without the penalty, Δθ the step taken."""
    inner: optax.OptState


Consolidate = Callable[[PenaltyState, Weights, Task, jax.Array], Penalty]
"""`(state, weights, task, key) → Penalty`: the penalty that holds after `task`."""

Base = Callable[[Problem, optax.GradientTransformation], Learner]
"""A method with its settings filled in."""


def _with_penalty(
    optimizer: optax.GradientTransformation, strength: chex.Numeric, track_path: bool
) -> optax.GradientTransformationExtraArgs:
    inner = optax.with_extra_args_support(optimizer)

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

    return optax.GradientTransformationExtraArgs(init, update)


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

    The penalty's gradient joins the method's on its way into the optimiser, so the method need
    not know of it. The reported loss leaves it out.

    Args:
        problem: what is learned.
        optimizer: takes the summed gradient.
        base: a method without a penalty, whose optimiser trains just the network's parameters.
        consolidate: renews the penalty as each task ends. It starts as Ω = 0 at the first weights.
        strength: λ.
        track_path: whether `PenaltyState.path` is kept.
    """
    check_range("strength", strength)
    if not callable(base):
        raise UserError(
            "base must be a function (problem, optimizer) → Learner, such as bcl_jax.er, not a "
            f"{type(base).__name__}. Give λ by name: strength=100.0."
        )
    learner = base(problem, _with_penalty(optimizer, strength, track_path))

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
