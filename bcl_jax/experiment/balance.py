"""The balance check on a finished run."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bcl_jax.data.tasks import shuffled
from bcl_jax.errors import UserError, check_count
from bcl_jax.experiment.finished import reopen
from bcl_jax.game.balance import Balance, check_balance
from bcl_jax.learning.learner import Clock


def check_run_balance(
    workdir: str | os.PathLike[str],
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    examples: int = 512,
    steps: int = 100,
    push: float = 1.0,
    data_dir: str | None = None,
) -> Balance:
    """`check_balance` at a run's final weights, on the game that its last task played.

    Args:
        workdir, seed, overrides, data_dir: as in `load_run`.
        examples: how many of the last task's training examples are joined with as many stored ones.
        steps, push: as in `check_balance`.
    """
    check_count("examples", examples, 1, 2**15)
    trained, stream, seed = reopen(workdir, seed, overrides or {}, data_dir)
    if trained.learner.position is None:
        raise UserError("That run's method does not play the game over H. Check a run of bcl.")
    *_, task = stream.train_tasks(seed)
    order_key, key = jax.random.split(jax.random.key(0))
    batch = task.take(
        shuffled(order_key, task.size, len(task.rows))[: min(examples, int(task.size))]
    )
    clock = Clock(task.index, jnp.int32(0), jnp.int32(1))
    cost, params, x, game, _ = trained.learner.position(trained.state, batch, clock, key)
    return check_balance(cost, params, x, game=game, steps=steps, push=push)
