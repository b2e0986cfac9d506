"""Runs a config in its workdir, once all of it has been checked."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from bcl_jax.common.errors import UserError, check_choice, check_count, check_range
from bcl_jax.common.files import digest, slug, user_path
from bcl_jax.common.hosts import is_leader, on_leader
from bcl_jax.common.seeds import MAX_SEED
from bcl_jax.data.dataset import fingerprint
from bcl_jax.experiment.build import Data, config_job, load_data, seed_groups
from bcl_jax.experiment.config import checked, config_values, default_config
from bcl_jax.experiment.registry import code_hashes
from bcl_jax.experiment.sweep import method_configs, sweep_groups, sweep_values
from bcl_jax.game.settings import NEEDS_RADIUS
from bcl_jax.report.plotting import load_in_background
from bcl_jax.report.writing import write_main_figure
from bcl_jax.store.identity import check_settings, config_identity, stored_results
from bcl_jax.store.keys import METHOD
from bcl_jax.store.results import (
    Choice,
    Results,
    RunRecord,
    empty_results,
    from_python,
    read_results,
)
from bcl_jax.store.selection import compared_settings, winners
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.store.workdir import Group, Workdir, open_workdir
from bcl_jax.training.builtin_callbacks import Checkpoints, Curves, TensorBoard
from bcl_jax.training.callbacks import Callback, Event, checked_callbacks
from bcl_jax.training.job import Job
from bcl_jax.training.loop import run_sweep
from bcl_jax.training.memory import check_state_fits
from bcl_jax.training.trained import trained_run

PRECISIONS = ("default", "high", "highest")

_log = logging.getLogger(__name__)


class Experiment(NamedTuple):
    """All the runs that a config asks for. Its groups are trials if it has that stage."""

    config: ConfigDict
    method_configs: Mapping[str, ConfigDict]
    data: Data
    groups: Sequence[tuple[ConfigDict, Group]]
    callbacks: Sequence[Callback]

    @property
    def seeds(self) -> range:
        return range(self.config.first_seed, self.config.first_seed + self.config.seeds)


def make_experiment(
    config: ConfigDict, by_method: Mapping[str, ConfigDict] | None = None
) -> Experiment:
    """Loads the data and checks every group. `by_method` replaces the config file's methods."""
    config = checked(config)
    config.sweep, trials = sweep_values(config), config.validation.first_tasks is not None
    check_count("first_seed", config.first_seed, 0, MAX_SEED - config.seeds + 1)
    check_choice("matmul_precision", config.matmul_precision, PRECISIONS)
    check_range("validation.fraction", config.validation.fraction, 0, 1)
    if trials and not (config.validation.fraction and config.sweep):
        raise UserError(
            "validation.first_tasks needs a sweep to choose from, and a validation.fraction."
        )
    if periods := config.stream.kind == "periods":
        if swept := [key for key in config.sweep if key.startswith("stream.")]:
            raise UserError(f"Periods are cut once, so give each {swept[0]} its own workdir.")
        config.stream.tasks = len(data := load_data(config))
        if data[0].head.regression and config.scenario == "class":
            config.scenario = "domain"  # As a `Recipe` takes it, since there are no classes.
    by_method = by_method or method_configs(config)
    groups = sweep_groups(config, by_method, "trials" if trials else "runs")
    callbacks = [
        Curves(config.curves.every, config.curves.examples),
        Checkpoints(config.checkpoint.seconds),
        *([TensorBoard()] if config.curves.tensorboard else []),
    ]
    data = data if periods else load_data(config)
    for own, group in groups:
        for stage in dict.fromkeys((group.stage, "runs")):
            check_state_fits(config_job(own, data, config.first_seed, group._replace(stage=stage)))
    return Experiment(config, by_method, data, groups, callbacks)


def _defaults(config: ConfigDict) -> dict[str, Any]:
    return config_values(default_config(config.method.name, config.model.name))


def default_workdir(config: ConfigDict) -> Path:
    """A folder under `runs/` that is named after the config, and differs when its settings do."""
    # Defaults are left out, so that the name survives a release that adds keys.
    own, usual = (
        config_identity(c.to_dict()) for c in (config, default_config(config.method.name))
    )
    changed = {key: value for key, value in own.items() if value != usual.get(key)}
    quick = ["quick"] if config.quick else []
    words = [config.name, config.method.name.rpartition(":")[2], *quick, digest(changed)]
    return Path("runs", "-".join(map(slug, words)))


def config_results(workdir: Path, config: ConfigDict) -> Results | None:
    """The folder's results, if it has any. Another config's are refused, with the difference."""
    if results := stored_results(workdir):
        check_settings(workdir, results["config"], checked(config).to_dict(), _defaults(config))
    return results


def final_results(workdir: Path, config: ConfigDict) -> Results | None:
    """`config_results` for a table of final scores, which are the same under either `scoring`.

    `config` takes the folder's rule in place, so that its further seeds go there too.
    """
    if results := stored_results(workdir):
        config.scoring = results["config"]["scoring"]
        check_settings(workdir, results["config"], checked(config).to_dict(), _defaults(config))
    return results


def read_config_results(workdir: Path, remedy: str) -> Results:
    """The results of a workdir whose runs a config can rebuild."""
    if from_python((results := read_results(workdir))["config"]):
        raise UserError(f"{workdir} was started from Python, so it holds no config. {remedy}")
    return results


def stored_config(workdir: Path) -> tuple[ConfigDict, dict[str, ConfigDict]]:
    """The config that last trained in a workdir, and that of each method that it sweeps."""
    results = on_leader(lambda: read_config_results(workdir, "Make the same call again to go on."))
    config = checked(results.get("request", results["config"]))
    methods = config.sweep.get(METHOD, ())
    return config, {name: checked(results["method_configs"][name]) for name in methods}


def run_experiment(
    config: ConfigDict, workdir: str | os.PathLike[str], *, callbacks: Iterable[Callback] = ()
) -> Results:
    """Trains those of the config's runs that `workdir` lacks, going on from its checkpoints.

    Examples:
        >>> import tempfile, bcl_jax
        >>> config = bcl_jax.load_config("sine:adam,quick")
        >>> config.figures = False
        >>> with tempfile.TemporaryDirectory() as workdir:
        ...     results = bcl_jax.run_experiment(config, workdir)
        >>> results["runs"][0]["status"]
        'ok'

    Args:
        config: from `load_config` or `make_config`.
        workdir: the folder, or a bucket's URL, for results, curves, checkpoints and figures.
        callbacks: hear of training as it goes, and may stop it.

    Returns:
        The folder's results, with those finished runs alone that this config asks for. Validation
        data chooses among all the folder's runs, so a winner's are there too.

    Raises:
        UserError: for a mistake, before anything compiles.
        Stopped: after SIGTERM, SIGINT, SIGHUP or SIGUSR1, once a checkpoint is written.
        StorageError: if the disk is full or checkpoints are damaged.
    """
    callbacks, path = checked_callbacks(callbacks, workdir), user_path(workdir, "the workdir")
    return fill_workdir(make_experiment(config), path, callbacks)


class _LoadPlotting(Callback):
    """Imports matplotlib while the devices train."""

    def on_start(self, event: Event) -> None:
        load_in_background()


def _empty_results(experiment: Experiment) -> Results:
    config, by_method, data, groups, _ = experiment
    tasks = max(own.stream.tasks for own, _ in groups)
    metrics = [data[task % len(data)].head.metric for task in range(tasks)]
    return {
        **empty_results(config.to_dict(), metrics, fingerprint(*data)),
        "method_configs": {name: own.to_dict() for name, own in by_method.items()},
        "code_sha256": code_hashes(config_values(own) for own, _ in groups),
    }


def _check_ascent(config: ConfigDict, group: Group) -> None:
    """Refuses settings of player 1's step that its relative radius would leave without effect."""
    if config.method.get("relative_radius") is None:
        return
    defaults = _defaults(config)
    for key in defaults.keys() & {"method.rule", "method.ascent_rate"}:
        if set(group.grid.get(key, [config[key]])) != {defaults[key]}:
            raise UserError(NEEDS_RADIUS)


def fill_workdir(experiment: Experiment, path: Path, callbacks: Sequence[Callback]) -> Results:
    """`run_experiment`, once the config has been checked."""
    config, by_method, _, groups, usual = experiment
    if not on_leader(lambda: stored_results(path)):  # A workdir goes on with the settings it has.
        for own, group in groups:
            _check_ascent(own, group)
    draws = config.figures and is_leader()
    usual = [own for own in usual if not any(isinstance(c, type(own)) for c in callbacks)]
    callbacks = [*callbacks, *usual, *([_LoadPlotting()] if draws else [])]
    defaults = {own.method.name: _defaults(own) for own in (config, *by_method.values())}
    asked = [compared_settings(group.overrides) for _, group in groups]

    def own_winners() -> list[Choice]:
        return [c for c in winners(workdir.results) if compared_settings(c["overrides"]) in asked]

    with (
        open_workdir(path, _empty_results(experiment), defaults) as workdir,
        jax.default_matmul_precision(config.matmul_precision),
    ):
        trials = []
        if config.validation.first_tasks:
            trials = _complete(experiment, groups, workdir, callbacks)
            groups = [_group_at(experiment, choice["overrides"]) for choice in own_winners()]
        runs = _complete(experiment, groups, workdir, callbacks)
    if draws:
        write_main_figure(path)
    selection, results = own_winners(), workdir.results
    best = [choice["overrides"] for choice in selection]
    runs += [run for run in results["runs"] if run["overrides"] in best and run not in runs]
    trials += [run for run in results["trials"] if run["overrides"] in best and run not in trials]
    return {
        **results,
        "config": config.to_dict(),
        "runs": runs,
        "trials": trials,
        "selection": selection,
    }


def _group_at(experiment: Experiment, overrides: Mapping[str, Any]) -> tuple[ConfigDict, Group]:
    """The group of one point, which may be of an earlier command's sweep."""
    config = checked(experiment.config)
    config.sweep = {key: [value] for key, value in overrides.items()}
    return sweep_groups(config, experiment.method_configs)[0]


def _complete(
    experiment: Experiment,
    groups: Sequence[tuple[ConfigDict, Group]],
    workdir: Workdir,
    callbacks: Sequence[Callback],
) -> list[RunRecord]:
    """The records of the groups' runs, after training those that have none."""

    def records(group: Group) -> dict[RunSpec, RunRecord | None]:
        held = group.records(workdir.results)
        return {spec: held.get(spec) for spec in group.specs(experiment.seeds)}

    def jobs() -> Iterator[tuple[Job, list[RunSpec]]]:
        for config, group in groups:
            missing = [spec for spec, run in records(group).items() if not run]
            for seeds in map(set, seed_groups(config, sorted({spec.seed for spec in missing}))):
                job = config_job(config, experiment.data, min(seeds), group)
                yield job, [spec for spec in missing if spec.seed in seeds]

    held = [run for _, group in groups for run in records(group).values()]
    if done := sum(map(bool, held)):
        _log.info(
            "%s already holds %d of %d %s.", workdir.path, done, len(held), groups[0][1].stage
        )
    for _ in run_sweep(jobs(), trained_run, callbacks, workdir, done=done, total=len(held)):
        pass
    return [run for _, group in groups for run in records(group).values() if run]
