"""Optimisers and schedules by name, as the `optimizer` section of a config has them."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import check_positive, check_range
from bcl_jax.learning.optimizers import (
    scale_by_task_progress,
    with_extra_args,
    with_weight_decay,
)

OPTIMIZERS: dict[str, Callable[[float], optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "adam": optax.adam,
    # PyTorch's Adagrad, which the published figures used, starts its sum at 0 rather than 0.1.
    "adagrad": lambda rate: optax.adagrad(rate, initial_accumulator_value=0.0, eps=1e-20),
}
SCHEDULES: dict[str, Callable[[jax.Array], Any]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "steps": lambda progress: jnp.select([progress < 0.5, progress < 0.75], [1.0, 0.1], 0.01),
}


def make_optimizer(
    name: Any,
    learning_rate: chex.Numeric,
    schedule: Any,
    warmup: chex.Numeric,
    weight_decay: chex.Numeric,
) -> list[optax.GradientTransformation]:
    """An optimiser and its schedule. Each is given by its key above, or as a function."""
    check_positive("optimizer.learning_rate", learning_rate)
    check_range("optimizer.weight_decay", weight_decay)
    optimizer = (OPTIMIZERS[name] if isinstance(name, str) else name)(learning_rate)
    decayed = with_weight_decay(with_extra_args(optimizer), learning_rate * weight_decay)
    progress = SCHEDULES[schedule] if isinstance(schedule, str) else schedule
    return [decayed, scale_by_task_progress(progress, warmup=warmup)]
