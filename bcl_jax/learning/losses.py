"""Distillation losses against a frozen teacher's outputs and hidden features."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from bcl_jax.common.errors import UserError, check_positive
from bcl_jax.common.pytrees import PyTree
from bcl_jax.learning.scenario import masked


def distillation(
    student: jax.Array,
    teacher: jax.Array,
    student_mask: jax.Array,
    teacher_mask: jax.Array,
    *,
    temperature: chex.Numeric = 2.0,
    divide_by_classes: bool,
) -> jax.Array:
    """The knowledge-distillation loss: the cross-entropy against a teacher's softened logits.

        −τ² Σ_k p_k log q_k,  p = softmax(teacher/τ),  q = softmax(student/τ)

    Args:
        student: the student's logits, `[examples, outputs]`.
        teacher: the teacher's logits, of the same shape. No gradient reaches them.
        student_mask: the student's logits in use, as from `Scenario.mask`. They must include the
            teacher's.
        teacher_mask: the teacher's logits in use. p is 0 on the rest.
        temperature: τ.
        divide_by_classes: divides by the number of the student's active logits, as the code behind
            the figures of van de Ven & Tolias 2018 (arXiv:1809.10635) did. The usual form does not.

    Returns:
        Each example's loss.

    Examples:
        >>> import functools, bcl_jax, jax, numpy as np
        >>> logits, mask = np.zeros((1, 2)), np.ones((1, 2), bool)
        >>> losses = jax.jit(functools.partial(bcl_jax.distillation, divide_by_classes=False))
        >>> round(losses(logits, logits, mask, mask).item(), 3)  # τ²·log 2
        2.773
    """
    chex.assert_rank(student, 2)
    chex.assert_equal_shape([student, teacher, student_mask, teacher_mask])
    p = jax.nn.softmax(masked(jax.lax.stop_gradient(teacher) / temperature, teacher_mask))
    log_q = jax.nn.log_softmax(masked(student / temperature, student_mask))
    losses = -(temperature**2) * jnp.sum(p * log_q, axis=1)
    return losses / student_mask.sum(axis=1, dtype=losses.dtype) if divide_by_classes else losses


def distillation_at(temperature: chex.Numeric, divide_by_classes: bool) -> Callable[..., jax.Array]:
    """`distillation` with a method's settings, which are checked at once."""
    check_positive("temperature", temperature)
    return functools.partial(
        distillation, temperature=temperature, divide_by_classes=divide_by_classes
    )


def logit_distance(student: jax.Array, stored: jax.Array, mask: jax.Array) -> jax.Array:
    """The mean squared error between logits, as in dark experience replay (Buzzega et al. 2020).

        the mean over k in the mask of  (student_k − stored_k)²

    Args:
        student: the network's logits, `[examples, outputs]`.
        stored: the target logits, of the same shape. No gradient reaches them.
        mask: the logits that count, as from `Scenario.mask`.

    Returns:
        Each example's loss.

    Examples:
        >>> import bcl_jax, jax, numpy as np
        >>> student, mask = np.array([[1.0, 3.0, 9.0]]), np.array([[True, True, False]])
        >>> jax.jit(bcl_jax.logit_distance)(student, np.zeros((1, 3)), mask).tolist()
        [5.0]
    """
    chex.assert_equal_shape([student, stored, mask])
    return jnp.mean((student - jax.lax.stop_gradient(stored)) ** 2, axis=1, where=mask)


def feature_distillation(
    student: PyTree, teacher: PyTree, *, weight: jax.Array | None = None
) -> jax.Array:
    """The squared distance from a teacher's hidden features, relative to their size.

        Σ over layers of  ‖h − h_teacher‖² / (the batch's mean of ‖h_teacher‖²)

    The distance is that of FitNets (Romero et al. 2015, arXiv:1412.6550). Dividing by the size lets
    one coefficient suit layers of any width and scale. A layer that is all 0 in the teacher has no
    size, and counts for nothing. One that is nearly 0 counts for much.

    Args:
        student: one layer's features, or a pytree of layers as from `Problem.features`. Each has a
            leading example axis.
        teacher: the teacher's features at the same inputs, shaped alike. No gradient reaches them.
        weight: each example's weight in the batch's mean, such as `Batch.weight`, which leaves
            padding out.

    Returns:
        Each example's loss.

    Raises:
        UserError: if there are no features.

    Examples:
        >>> import bcl_jax, jax, numpy as np
        >>> teacher = np.array([[2.0, 0.0], [0.0, 2.0]])
        >>> student = np.array([[2.0, 1.0], [0.0, 2.0]])
        >>> jax.jit(bcl_jax.feature_distillation)(student, teacher).tolist()
        [0.25, 0.0]
    """
    if not (layers := jax.tree.leaves(student)):
        raise UserError("feature_distillation needs the features of at least one layer.")
    chex.assert_trees_all_equal_shapes(student, teacher)
    chex.assert_equal_shape_prefix(layers, 1)
    weight = jnp.ones(len(layers[0])) if weight is None else jnp.asarray(weight, float)
    chex.assert_shape(weight, (len(layers[0]),))

    def squared_norms(h: jax.Array) -> jax.Array:
        return jnp.square(jnp.asarray(h, float)).reshape(len(h), -1).sum(axis=1)

    def distance(h: jax.Array, target: jax.Array) -> jax.Array:
        total = jnp.sum(weight * squared_norms(target))
        scale = jnp.where(total > 0, weight.sum() / jnp.where(total > 0, total, 1), 0)
        return scale * squared_norms(h - target)

    distances = jax.tree.map(distance, student, jax.lax.stop_gradient(teacher))
    return jax.tree.reduce(jnp.add, distances)


def blend(task: jax.Array, current: jax.Array, replay: jax.Array) -> jax.Array:
    """(1/t)·current + (1 − 1/t)·replay on the t-th task (van de Ven & Tolias 2018)."""
    share = 1 / (task + 1).astype(current.dtype)
    return share * current + (1 - share) * replay


def unit_rows(vectors: jax.Array) -> jax.Array:
    """Each row scaled to length 1, or left at 0."""
    return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
