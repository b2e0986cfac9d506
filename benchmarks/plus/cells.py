"""Runs that are kept in named folders, and the figures that tables take from them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

import bcl_jax
from bcl_jax.experiment.config import Settings, update
from bcl_jax.experiment.run import final_results
from bcl_jax.report.measures import Errors, mean_and_error, rounded
from bcl_jax.store.results import Choice, Results, RunRecord

NOT_RUN = "not run"
# Curves would add to the times. One run at a time gives the same digits for any number of seeds.
_BARE = {"figures": False, "curves.every": 0, "checkpoint.keep_final": False, "runs_at_once": 1}


Cell = tuple[Path, ConfigDict]


def folder(workdir: Path, *words: object) -> Path:
    return workdir / "-".join(map(str, words)).replace(",", "").replace(" ", "_")


def configured(spec: str, settings: Settings) -> ConfigDict:
    """A config, by its name or file, with these changes."""
    config = bcl_jax.load_config(spec)
    update(config, {**_BARE, **settings})
    return config


def finished(folder: Path, config: ConfigDict) -> Results | None:
    """The folder's results, if it has all of the config's runs."""
    results = final_results(folder, config)
    runs = config.seeds * np.prod([len(values) for values in config.sweep.values()])
    return results if results and len(results["runs"]) >= runs else None


def choice(folder: Path, config: ConfigDict) -> Choice | None:
    """The trial that did best on validation data, once all have run."""
    results = finished(folder, config)
    return results["selection"][0] if results and results["selection"] else None


def complete(folder: Path, config: ConfigDict) -> None:
    """Trains the runs that the folder lacks."""
    if not finished(folder, config):
        bcl_jax.run_experiment(config, folder, callbacks=[bcl_jax.ProgressBar(folder.name)])


def accuracies(results: Results) -> np.ndarray:
    """The final test accuracy of each seed, in percent. NaN stands for a run that diverged."""
    return 100 * np.array([run["final"] for run in results["runs"]], float)


def seconds(results: Results) -> float:
    """The training time of one run, without compiling and testing."""
    return results["timing"]["train_seconds"] / len(results["runs"])


def format_key(key: str) -> str:
    """A config key without its section."""
    return key.partition(".")[2]


def format_accuracy(results: Results | None) -> str:
    """The mean ± standard deviation over seeds."""
    return _mean_and_error(accuracies(results), "std") if results else NOT_RUN


def format_validation(run: RunRecord) -> str:
    return "diverged" if run["validation"] is None else rounded(100 * run["validation"])


def format_trials(
    results: Results | None, fixed: Settings, key: str, values: Sequence[object]
) -> list[str]:
    """The validation accuracy at each value of `key`, among the trials with the `fixed` values."""
    runs = [
        r for r in (results["runs"] if results else []) if fixed.items() <= r["overrides"].items()
    ]
    scores = {run["overrides"][key]: format_validation(run) for run in runs}
    return [scores.get(value, NOT_RUN) for value in values]


def format_difference(one: Results | None, other: Results | None) -> str:
    """The mean difference in accuracy, paired by seed, ± half of its 95% t-interval."""
    if not (one and other):
        return NOT_RUN
    return _mean_and_error(accuracies(one) - accuracies(other), "ci95", sign="+")


def _mean_and_error(values: ArrayLike, errors: Errors, sign: str = "") -> str:
    mean, error = map(float, mean_and_error(values, errors))
    return rounded(mean, sign=sign) + ("" if np.isnan(error) else f" ± {rounded(error)}")
