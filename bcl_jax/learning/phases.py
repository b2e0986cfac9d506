"""Updates that do less on the first task, when there is nothing to replay yet."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax

from bcl_jax.learning.learner import Clock, Info

T = TypeVar("T")


def in_phases(
    step: Callable[[bool, T, jax.Array], tuple[T, Info]],
    state: T,
    clock: Clock,
    key: jax.Array,
    times: int = 1,
) -> tuple[T, Info]:
    """Takes `step(first, state, key)` `times` times, and returns the last one's diagnostics.

    `first` is a Python bool that says whether this is the first task, so `step` may branch on it.
    """

    step = jax.jit(step, static_argnums=0, inline=True)  # `eval_shape` and a loop share a trace.

    def once(first: bool, index: jax.Array, carry: tuple[T, Info]) -> tuple[T, Info]:
        return step(first, carry[0], jax.random.fold_in(key, index))

    _, info = jax.eval_shape(functools.partial(step, True), state, key)
    carry = state, optax.tree.zeros_like(info)
    # One of these loops runs. A `lax.cond` would copy the weights and the optimiser's state.
    for first in (True, False):
        count = jnp.where((clock.task == 0) == first, times, 0)
        carry = jax.lax.fori_loop(0, count, functools.partial(once, first), carry)
    return carry
