"""Chooses MER's rates on Split-MNIST ICL, scoring on held-out training data alone.

python benchmarks/tune_mer.py [--config.data.dir=FOLDER]
"""

import itertools
import sys

import bcl_jax
from bcl_jax.cli.flags import apply_flags
from bcl_jax.experiment.build import config_job

HELD_OUT = 6000
LEARNING_RATES = (0.03, 0.1, 0.3)
WITHIN_RATES = (0.2, 0.6)


def main() -> None:
    config = bcl_jax.load_config("smnist_icl:mer")
    apply_flags(config, sys.argv[1:])
    x, y = bcl_jax.load_dataset(config.data.source, config.data.dir).train
    kept, held_out = (bcl_jax.Split(x[s], y[s]) for s in (slice(-HELD_OUT), slice(-HELD_OUT, None)))
    for rate, within_rate in itertools.product(LEARNING_RATES, WITHIN_RATES):
        config.optimizer.learning_rate, config.method.within_rate = rate, within_rate
        job = config_job(config, (bcl_jax.Dataset(kept, held_out),))
        outcome = bcl_jax.train(job.learner, job.stream, **config.train)
        score = bcl_jax.average_accuracy(outcome.scores[0])
        print(f"learning_rate={rate} within_rate={within_rate}: {score:.2%}", flush=True)


if __name__ == "__main__":
    main()
