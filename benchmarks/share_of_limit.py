"""BCL's training speed on Split-MNIST, as a share of the machine's float32 matrix-product rate.

    python benchmarks/share_of_limit.py [--config.data.dir=FOLDER]

The rate is that of a 2048³ product, timed between the chunks of the same run, so that both
figures see the same machine.
"""

import statistics
import sys
import time

import jax
import jax.numpy as jnp

import bcl_jax
from bcl_jax.experiment.feeding import load_data
from bcl_jax.experiment.flags import apply_flags
from bcl_jax.experiment.plan import make_plan

# Three forward and three backward passes of 256 examples through MLP400, and one input gradient.
# The first task has no memory half.
GFLOP_PER_UPDATE = 2.2
SIDE = 2048


def main() -> None:
    config = bcl_jax.load_config("smnist_icl")
    apply_flags(config, sys.argv[1:])
    plan = make_plan(config, load_data(config))
    matrix = jax.random.normal(jax.random.key(0), (SIDE, SIDE))
    product = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    product(matrix).block_until_ready()
    rates, last_steps = [], {}

    def time_product(progress: bcl_jax.Progress) -> None:
        start = time.perf_counter()
        product(matrix).block_until_ready()
        rates.append(2 * SIDE**3 / 1e9 / (time.perf_counter() - start))
        last_steps[progress.task] = progress.step

    outcome = bcl_jax.train(
        *plan, seeds=range(config.seeds), **config.train, on_progress=time_product
    )
    seconds, limit = outcome.timing["train_seconds"], statistics.median(rates)
    achieved = config.seeds * GFLOP_PER_UPDATE * (outcome.updates - last_steps[0] / 2) / seconds
    print(f"Matrix products: {limit:.0f} GFLOP/s (median of {len(rates)})")
    print(f"Training: {achieved:.0f} GFLOP/s ({outcome.updates} updates a seed, {seconds:.1f} s)")
    print(f"Share of the limit: {achieved / limit:.0%}")


if __name__ == "__main__":
    main()
