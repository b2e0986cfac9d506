"""The random keys of a run.

Every draw is folded from the seed, a purpose and counters. Nothing is carried from step to step,
so a seed draws the same numbers alone, beside other seeds, and however its steps are chunked.
"""

from typing import Literal, get_args

import chex
import jax

# A purpose's place in this list selects its numbers, so new ones go at the end.
Purpose = Literal["stream", "init", "shuffle", "update", "end_task", "observe", "evaluate"]

MAX_SEED = 2**31 - 1


def seed_key(seed: chex.Numeric, purpose: Purpose, *counters: chex.Numeric) -> jax.Array:
    """The key that the run with `seed` uses for `purpose` at `counters`, such as task and step."""
    # Unlike other generators, threefry draws the same numbers with and without `vmap`.
    key = jax.random.key(seed, impl="threefry2x32")
    for number in (get_args(Purpose).index(purpose), *counters):
        key = jax.random.fold_in(key, number)
    return key
