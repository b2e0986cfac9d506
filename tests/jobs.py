"""Jobs and batches of runs, for tests that share compiled programs or look inside them."""

from bcl_jax.store.workdir import Group
from bcl_jax.training.job import TrainingOptions, make_job
from bcl_jax.training.loop import run_sweep
from bcl_jax.training.trained import trained_run


def job_of(learner, stream, epochs=1, batch_size=8, grid=None, **fields):
    make_learner = learner if callable(learner) else lambda: learner
    options = TrainingOptions(epochs, batch_size)
    return make_job(make_learner, stream, options, Group(grid or {}), **fields)


def trained_batch(job, seeds=(0,), callbacks=(), start=None):
    """The first batch of runs, as it ends."""
    return next(run_sweep([(job, job.group.specs(seeds))], trained_run, callbacks, start=start))
