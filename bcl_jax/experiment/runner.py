"""Runs a config."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

from bcl_jax.data.sources import load_dataset
from bcl_jax.errors import check_count
from bcl_jax.experiment.config import checked
from bcl_jax.experiment.plan import make_plan, seed_groups
from bcl_jax.experiment.records import with_outcome
from bcl_jax.experiment.workdir import check_writable, results_so_far
from bcl_jax.results import Results, write_results
from bcl_jax.seeds import MAX_SEED
from bcl_jax.training.cohort import Progress
from bcl_jax.training.loop import train

MAX_SEEDS = 100_000

_log = logging.getLogger(__name__)


def run_experiment(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> Results:
    """Trains those of the config's seeds that `workdir` lacks, and adds them to its results.json.

    Returns the folder's results, with the runs of the config's seeds alone.
    """
    config, workdir = checked(config), Path(workdir).expanduser()
    check_count("seeds", config.seeds, 1, MAX_SEEDS)
    check_count("first_seed", config.first_seed, 0, MAX_SEED - config.seeds + 1)
    seeds = range(config.first_seed, config.first_seed + config.seeds)
    dataset = load_dataset(config.data.source, config.data.dir)
    fingerprint = dataset.fingerprint()
    results = results_so_far(workdir, config, fingerprint)
    missing = sorted(set(seeds) - {run["seed"] for run in results["runs"]})
    if len(missing) < len(seeds):
        _log.info(
            "%s already holds %d of %d seeds.", workdir, len(seeds) - len(missing), len(seeds)
        )
    for group in seed_groups(config, missing):
        plan = make_plan(config, dataset, group[0])
        check_writable(workdir)
        outcome = train(*plan, seeds=group, **config.train, on_progress=on_progress)
        # Read again, since another process may have saved other seeds here in the meantime.
        results = with_outcome(results_so_far(workdir, config, fingerprint), outcome)
        workdir.mkdir(parents=True, exist_ok=True)
        write_results(workdir, results)
    return {**results, "runs": [run for run in results["runs"] if run["seed"] in seeds]}
