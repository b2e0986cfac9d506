"""Optimisers that treat the heads of the task scenario as PyTorch's treat separate tensors.

They add nothing to the optimiser's state. They find a head's part of it by the paths of the head's
parameters, which optax repeats in its moments.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import GetAttrKey, KeyPath

from bcl_jax.common.pytrees import PyTree, depends_on_first
from bcl_jax.learning.learner import Clock
from bcl_jax.learning.optimizers import with_extra_args
from bcl_jax.learning.problem import Problem, once_per_problem
from bcl_jax.models.ownership import SHARED, input_owners

Owners = dict[KeyPath, np.ndarray]
"""By the path of a leaf, the head of each of its entries. The array broadcasts against the leaf."""

_COUNT = GetAttrKey("count")
# Where `optax.MultiSteps` and `optax.apply_every` keep gradients that are yet to be applied.
_PENDING = GetAttrKey("acc_grads"), GetAttrKey("grad_acc")


class HoldsIdleHeads(optax.GradientTransformationExtraArgs):
    """An optimiser that holds idle heads already, and is not wrapped again."""


def has_heads(problem: Problem) -> bool:
    return problem.scenario.kind == "task" and problem.scenario.tasks > 1


@once_per_problem
def head_owners(problem: Problem) -> Owners:
    """The trainable parameters of which each entry serves one head alone. Nothing compiles."""
    if not has_heads(problem):
        return {}
    weights = jax.eval_shape(lambda: problem.complete(problem.init(jax.random.key(0))))
    inputs = jax.eval_shape(problem.blank_inputs)
    jaxpr = jax.make_jaxpr(problem.predict)(weights, inputs).jaxpr
    found = input_owners(jaxpr, [problem.scenario.owners[None]])
    heads = {
        path: owners
        for (path, _), owners in zip(jax.tree.leaves_with_path(weights.params), found, strict=False)
        if owners is not None and SHARED not in owners
    }
    if not heads:
        warnings.warn(
            "No parameter of this model was found to serve one head alone. So momentum and weight "
            "decay also move the heads of other tasks, and optimizer.head_start has no effect. "
            "End the model in a dense layer, or join one output array per head.",
            stacklevel=1,
        )
    frozen = dict(jax.tree.leaves_with_path(problem.frozen))
    return {path: owners for path, owners in heads.items() if path not in frozen}


def _owners_in(tree: PyTree, params: PyTree, owners: Owners) -> Owners:
    """The owners of the leaves of `tree` that have the path and shape of a head's parameter."""
    shapes = {path: jnp.shape(leaf) for path, leaf in jax.tree.leaves_with_path(params)}
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        # The longest ending counts, since a generator beside the network has a "head" too.
        own = next((path[n:] for n in range(len(path)) if path[n:] in shapes), ())
        if own in owners and jnp.shape(leaf) == shapes[own]:
            found[path] = owners[own]
    return found


def _fields(path: KeyPath) -> KeyPath:
    """A path in an optimiser's state, up to the field that holds a tree like the parameters."""
    ends = [n + 1 for n, key in enumerate(path) if isinstance(key, GetAttrKey)]
    return path[: max(ends, default=0)]


def _map_owned(function: Callable[..., Any], owners: Owners, tree: PyTree, other: PyTree) -> PyTree:
    """`tree`, with `function(owners, leaf, other leaf)` in place of each leaf that has owners."""
    others = dict(jax.tree.leaves_with_path(other))
    return jax.tree.map_with_path(
        lambda path, leaf: function(owners[path], leaf, others[path]) if path in owners else leaf,
        tree,
    )


def _nonzero_heads(leaf: jax.Array, owners: np.ndarray, heads: int) -> jax.Array:
    axes = tuple(axis for axis, size in enumerate(owners.shape) if size == 1)
    nonzero = jnp.any(leaf != 0, axes).reshape(-1, 1)
    return jnp.any(nonzero & (owners.reshape(-1, 1) == np.arange(heads)[None]), axis=0)


def hold_idle_heads(
    problem: Problem, optimizer: optax.GradientTransformation
) -> optax.GradientTransformation:
    """An optimiser under which a head whose whole gradient is 0 keeps its weights and moments.

    Otherwise weight decay and momentum would move it while other tasks are learned. Outside the
    task scenario, and if it holds idle heads already, this is `optimizer` itself.
    """
    if not has_heads(problem) or isinstance(optimizer, HoldsIdleHeads):
        return optimizer
    inner, scenario = with_extra_args(optimizer), problem.scenario

    def update(
        gradient: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        updates, stepped = inner.update(gradient, state, params, **extra)
        if not (in_gradient := _owners_in(gradient, gradient, head_owners(problem))):
            return updates, stepped
        in_state = _owners_in(state, gradient, in_gradient)
        pending = {path: own for path, own in in_state.items() if set(path) & set(_PENDING)}
        active = jnp.zeros(scenario.tasks, bool)
        for tree, owners in (gradient, in_gradient), (state, pending):
            for path, leaf in jax.tree.leaves_with_path(tree):
                if path in owners:
                    active |= _nonzero_heads(leaf, owners[path], scenario.tasks)

        def hold(owners: np.ndarray, new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(active[owners], new, old)

        def hold_count(path: KeyPath, new: jax.Array, old: jax.Array) -> jax.Array:
            if path[-1:] != (_COUNT,) or jnp.shape(new) != (scenario.outputs,):
                return new
            # `with_late_heads` counts by output, and itself rules the steps before a head's task.
            waiting = scenario.owners > extra["clock"].task
            return jnp.where(active[scenario.owners] | waiting, new, old)

        # A head that the optimiser freezes must keep showing that its update depends on nothing.
        moves = depends_on_first(
            lambda own: inner.update(*own, **extra)[0], (gradient, state, params)
        )
        paths = (path for path, _ in jax.tree.leaves_with_path(updates))
        moving = {
            p: in_gradient[p] for p, m in zip(paths, moves, strict=True) if m and p in in_gradient
        }
        updates = _map_owned(hold, moving, updates, optax.tree.zeros_like(updates))
        stepped = _map_owned(hold, in_state, stepped, state)
        return updates, jax.tree.map_with_path(hold_count, stepped, state)

    return HoldsIdleHeads(optimizer.init, update)


def with_late_counts(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    starts: np.ndarray,
    updates_per_batch: Callable[[], int],
) -> optax.GradientTransformation:
    """Counts each head's steps from its start, for any model and optimiser.

    It does the job of `with_late_heads` with one count for all. Each head's update is the one that
    the optimiser gives when the steps before the head's start are taken off that count.

    Args:
        problem: the network and its scenario.
        optimizer: any optax optimiser. A schedule in it keeps counting all steps, and so does all
            that is inside `optax.MultiSteps`.
        starts: for each head, the task at which it starts.
        updates_per_batch: gives `Learner.updates_per_batch` of the learner that gets the result.
    """
    inner = with_extra_args(optimizer)
    tasks, start_of_head = np.unique(starts, return_inverse=True)

    def counts_in(state: PyTree, params: PyTree) -> set[KeyPath]:
        """The counts beside the heads' moments, such as that of Adam's bias correction."""
        moments = _owners_in(state, params, head_owners(problem))
        beside = {(*_fields(path)[:-1], _COUNT) for path in moments}
        beside = {path for path in beside if GetAttrKey("inner_opt_state") not in path}
        return beside & dict(jax.tree.leaves_with_path(state)).keys()

    def update(
        gradient: PyTree, state: PyTree, params: PyTree = None, *, clock: Clock, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        def step(state: PyTree) -> tuple[PyTree, PyTree]:
            return inner.update(gradient, state, params, clock=clock, **extra)

        def step_from(task: jax.Array) -> tuple[PyTree, PyTree]:
            assert clock.starts is not None
            each = max(updates_per_batch(), 1)
            batches = clock.starts[clock.task] - clock.starts[task] + clock.step

            def shift(path: KeyPath, leaf: jax.Array) -> jax.Array:
                if path not in counts:
                    return leaf
                # A method that resets its optimiser has a lower count itself.
                own = jnp.minimum(leaf, each * batches + leaf % each).astype(leaf.dtype)
                return jnp.where((task > 0) & (task <= clock.task), own, leaf)

            return step(jax.tree.map_with_path(shift, state))

        def own(owners: np.ndarray, leaf: jax.Array, by_start: jax.Array) -> jax.Array:
            return jnp.take_along_axis(by_start, start_of_head[owners[None]], axis=0)[0]

        result = step(state)
        if clock.starts is None or not (counts := counts_in(state, gradient)):
            return result
        # The compiler drops all that this computes for the shared layers.
        by_start = jax.vmap(step_from)(jnp.asarray(tasks))
        return _map_owned(own, _owners_in(result, gradient, head_owners(problem)), result, by_start)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)
