"""Distillation losses against a frozen teacher's outputs."""

import chex
import jax
import jax.numpy as jnp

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
    """Each example's −τ² Σ_k p_k log q_k, with p = softmax(teacher/τ) and q = softmax(student/τ).

    Args:
        student, teacher: logits, `[examples, outputs]`. No gradient reaches the teacher.
        student_mask, teacher_mask: the logits in use, as from `Scenario.mask`. The student's
            must include the teacher's; p is 0 on the rest.
        temperature: τ.
        divide_by_classes: divides by the number of the student's active logits, as the code behind
            the figures of van de Ven & Tolias 2018 (arXiv:1809.10635) did. The usual form does not.
    """
    chex.assert_rank(student, 2)
    chex.assert_equal_shape([student, teacher, student_mask, teacher_mask])
    p = jax.nn.softmax(masked(jax.lax.stop_gradient(teacher) / temperature, teacher_mask))
    log_q = jax.nn.log_softmax(masked(student / temperature, student_mask))
    losses = -(temperature**2) * jnp.sum(p * log_q, axis=1)
    return losses / student_mask.sum(axis=1, dtype=losses.dtype) if divide_by_classes else losses


def logit_distance(student: jax.Array, stored: jax.Array, mask: jax.Array) -> jax.Array:
    """Each example's mean (student − stored)² over the logits in `mask` (Buzzega et al. 2020)."""
    chex.assert_equal_shape([student, stored, mask])
    return jnp.mean((student - jax.lax.stop_gradient(stored)) ** 2, axis=1, where=mask)


def blend(task: jax.Array, current: jax.Array, replay: jax.Array) -> jax.Array:
    """(1/t)·current + (1 − 1/t)·replay on the t-th task (van de Ven & Tolias 2018)."""
    share = 1 / (task + 1).astype(current.dtype)
    return share * current + (1 - share) * replay
