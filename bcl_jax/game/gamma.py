"""The weights γ with which tasks enter the cost J = Σ_τ γ_τ ℓ_τ."""

from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp

from bcl_jax.errors import UserError, check_choice, check_range

Gamma = str | Sequence[float] | jax.Array | Callable[[jax.Array, jax.Array], jax.Array]


def task_weights(
    gamma: Gamma, task: chex.Numeric, tasks: int, *, discount: chex.Numeric = 0.9
) -> jax.Array:
    """The weight γ_τ of each of `tasks` tasks while `task` (counted from 0) is learned.

    With k = task + 1 tasks seen:

        "equal"      1/k each
        "half"       ½ for the new task, and ½ shared by the earlier ones
        "discount"   proportional to discount^(task − τ)

    These sum to 1, since weights of 1 make J diverge as tasks accumulate (Lemma 1) and summable
    ones do not (Corollary 1). A vector with one weight per task, or a function `(τ, task) → γ_τ`
    of an array of indices, is taken as it is. Tasks not yet seen always weigh 0.

    >>> task_weights("half", task=2, tasks=4).tolist()
    [0.25, 0.25, 0.5, 0.0]
    """
    check_range("discount", discount, 0, 1)
    check_range("task", task, 0, tasks - 1)
    tau = jnp.arange(tasks)
    age = jnp.maximum(task - tau, 0).astype(float)
    if isinstance(gamma, str):
        rules = {
            "equal": jnp.ones(tasks),
            "half": jnp.where(age == 0, jnp.maximum(age[0], 1), 1),
            "discount": discount**age,
        }
        check_choice("gamma", gamma, rules)
        weights = jnp.where(tau <= task, rules[gamma], 0)
        return weights / weights.sum()
    check_range("gamma", gamma)
    weights = jnp.asarray(gamma(tau, jnp.asarray(task)) if callable(gamma) else gamma, float)
    if weights.shape != (tasks,):
        raise UserError(f"gamma must give {tasks} weights, one per task, not {weights.shape}.")
    return jnp.where(tau <= task, weights, 0)
