"""Runs a config, once all of it has been checked."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from bcl_jax.common.errors import UserError, check_choice, check_count, check_range
from bcl_jax.common.files import user_path
from bcl_jax.common.hosts import all_agree, is_leader, largest, on_leader
from bcl_jax.common.seeds import MAX_SEED
from bcl_jax.data.dataset import fingerprint
from bcl_jax.experiment.build import Data, config_job, load_data, seed_groups
from bcl_jax.experiment.config import checked, flatten
from bcl_jax.experiment.identity import (
    check_results,
    identity,
    read_config_results,
)
from bcl_jax.experiment.registry import file_hashes
from bcl_jax.experiment.sweep import Group, method_configs, sweep_groups, sweep_values
from bcl_jax.report.plotting import load_in_background
from bcl_jax.report.writing import write_main_figures
from bcl_jax.store.keys import METHOD
from bcl_jax.store.results import Choice, Results, RunRecord, contest, empty_results, winners
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.training.callbacks import (
    Callback,
    Event,
    checked_callbacks,
    config_callbacks,
    sampling_of,
)
from bcl_jax.training.forecast import Backlog, survey
from bcl_jax.training.job import Job, Stage, group_records
from bcl_jax.training.loop import run_job
from bcl_jax.training.memory_estimate import check_state_fits
from bcl_jax.training.workdir import Workdir, open_workdir

PRECISIONS = ("default", "high", "highest")
MAX_SURVEYED = 32
"""The most groups that are compiled and timed in advance, for the time left."""

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """All the runs that a config asks for."""

    config: ConfigDict
    method_configs: Mapping[str, ConfigDict]
    data: Data
    groups: Sequence[Group]
    callbacks: Sequence[Callback]

    @property
    def seeds(self) -> range:
        return range(self.config.first_seed, self.config.first_seed + self.config.seeds)

    def job(self, group: Group, seed: int, stage: Stage) -> Job:
        """What trains a group's runs with this seed."""
        first_tasks = self.config.validation.first_tasks if stage == "trials" else None
        fields = {"overrides": group.overrides, "runs_at_once": self.config.runs_at_once}
        return config_job(group.config, self.data, seed, group.grid, first_tasks, **fields)

    def group_at(self, overrides: Mapping[str, Any]) -> Group:
        """The group of one point, which may be of an earlier command's sweep."""
        config = checked(self.config)
        config.sweep = {key: [value] for key, value in overrides.items()}
        methods = {name: self.method_configs[name] for name in config.sweep.get(METHOD, ())}
        return sweep_groups(config, methods)[0]

    @property
    def stages(self) -> tuple[Stage, ...]:
        return ("runs",) if self.config.validation.first_tasks is None else ("trials", "runs")

    def empty_results(self) -> Results:
        tasks = max(group.config.stream.tasks for group in self.groups)
        metrics = [self.data[task % len(self.data)].head.metric for task in range(tasks)]
        settings = (item for group in self.groups for item in flatten(group.config).items())
        return {
            **empty_results(self.config.to_dict(), metrics, fingerprint(*self.data)),
            "method_configs": {name: own.to_dict() for name, own in self.method_configs.items()},
            "code_sha256": file_hashes(v for key, v in settings if key not in ("name", "origin")),
        }


def make_experiment(
    config: ConfigDict, by_method: Mapping[str, ConfigDict] | None = None
) -> Experiment:
    """Loads the data and checks every group. `by_method` replaces the config file's methods."""
    config = checked(config)
    config.sweep = sweep_values(config)
    check_count("first_seed", config.first_seed, 0, MAX_SEED - config.seeds + 1)
    check_choice("matmul_precision", config.matmul_precision, PRECISIONS)
    check_range("validation.fraction", config.validation.fraction, 0, 1)
    if config.validation.first_tasks is not None and not (
        config.validation.fraction and config.sweep
    ):
        raise UserError(
            "validation.first_tasks needs a sweep to choose from, and a validation.fraction."
        )
    by_method = by_method or method_configs(config)
    groups = sweep_groups(config, by_method)
    callbacks = config_callbacks(config)
    experiment = Experiment(config, by_method, load_data(config), groups, callbacks)
    for group in groups:
        for stage in experiment.stages:
            check_state_fits(experiment.job(group, config.first_seed, stage))
    return experiment


def stored_config(workdir: Path) -> tuple[ConfigDict, dict[str, ConfigDict]]:
    """The config that last trained in a workdir, and that of each method that it sweeps."""
    results = on_leader(lambda: read_config_results(workdir, "Make the same call again to go on."))
    config = checked(results.get("request", results["config"]))
    methods = config.sweep.get(METHOD, ())
    return config, {name: checked(results["method_configs"][name]) for name in methods}


def run_experiment(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    callbacks: Iterable[Callback] = (),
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
    callbacks = checked_callbacks(callbacks, workdir)
    path = user_path(workdir, "the workdir")
    return fill_workdir(make_experiment(config), path, callbacks)


class _LoadPlotting(Callback):
    def on_start(self, event: Event) -> None:
        load_in_background()


def fill_workdir(experiment: Experiment, path: Path, callbacks: Sequence[Callback]) -> Results:
    """`run_experiment`, once the config has been checked."""
    config, fresh, groups = experiment.config, experiment.empty_results(), experiment.groups
    draws = config.figures and is_leader()
    callbacks = [*callbacks, *experiment.callbacks, *([_LoadPlotting()] if draws else [])]
    shared = identity(config), config.sweep, config.curves.to_dict(), experiment.seeds
    if not all_agree((shared, fresh["data_sha256"])):
        raise UserError("The processes differ in their config or data. Give all of them the same.")
    with (
        open_workdir(path, fresh, functools.partial(check_results, path, fresh)) as workdir,
        jax.default_matmul_precision(config.matmul_precision),
    ):
        trials, contests = [], [contest(group.overrides) for group in groups]

        def own_winners() -> list[Choice]:
            return [c for c in winners(workdir.results) if contest(c["overrides"]) in contests]

        if "trials" in experiment.stages:
            trials = _complete(experiment, "trials", groups, workdir, callbacks)
            groups = [experiment.group_at(choice["overrides"]) for choice in own_winners()]
        runs = _complete(experiment, "runs", groups, workdir, callbacks)
        workdir.update(selection=winners(workdir.results))
        selection = own_winners()
    if draws:
        write_main_figures(path)
    return {
        **workdir.results,
        "config": config.to_dict(),
        "runs": _with_winners(runs, workdir.results["runs"], selection),
        "trials": _with_winners(trials, workdir.results["trials"], selection),
        "selection": selection,
    }


def _with_winners(
    asked: list[RunRecord], held: Sequence[RunRecord], selection: Sequence[Choice]
) -> list[RunRecord]:
    """Adds the winners' runs that earlier commands made."""
    points = [choice["overrides"] for choice in selection]
    return asked + [run for run in held if run["overrides"] in points and run not in asked]


def _survey(
    experiment: Experiment,
    stage: Stage,
    parts: Sequence[tuple[Group, Sequence[RunSpec]]],
    workdir: Workdir,
) -> tuple[list[float], dict[int, dict[Any, Any]]]:
    """The seconds that each job will take, or none at all, and the programs that this compiled."""
    firsts = {id(group): index for index, (group, _) in reversed(list(enumerate(parts)))}
    each, compiled = dict.fromkeys(firsts, 0.0), dict[int, dict[Any, Any]]()
    if len(firsts) > MAX_SURVEYED:
        return [], compiled
    sampling = sampling_of(experiment.callbacks, stage)
    if len(firsts) > 1:
        _log.info("Compiling and timing %d groups of runs.", len(firsts))
        for index in sorted(firsts.values()):
            if largest(workdir.stop.is_set())[0]:
                return [], compiled
            group, specs = parts[index]
            job = experiment.job(group, specs[0].seed, stage)
            each[id(group)], compiled[index] = survey(job, specs, sampling), job.compiled
    return [each[id(group)] * len(specs) for group, specs in parts], compiled


def _complete(
    experiment: Experiment,
    stage: Stage,
    groups: Sequence[Group],
    workdir: Workdir,
    callbacks: Sequence[Callback],
) -> list[RunRecord]:
    """The records of the groups' runs, after training those that have none."""

    def records(group: Group) -> dict[RunSpec, RunRecord | None]:
        held = group_records(workdir.results[stage], group.overrides, group.grid)
        return {spec: held.get(spec) for spec in group.specs(experiment.seeds)}

    missing = [[spec for spec, run in records(group).items() if not run] for group in groups]
    total = sum(len(group.specs(experiment.seeds)) for group in groups)
    if done := total - sum(map(len, missing)):
        _log.info("%s already holds %d of %d %s.", workdir.path, done, total, stage)
    if done < total:
        workdir.update(request=workdir.config, selection=[])
    parts = [
        (group, [spec for spec in specs if spec.seed in seeds])
        for group, specs in zip(groups, missing, strict=True)
        for seeds in map(set, seed_groups(group.config, sorted({spec.seed for spec in specs})))
    ]
    forecasts = any(callback._forecasts for callback in callbacks)
    seconds, compiled = _survey(experiment, stage, parts, workdir) if forecasts else ([], {})
    for index, (group, specs) in enumerate(parts):
        backlog = Backlog(done, total, len(specs), later_seconds=None)
        if seconds:
            each, later = seconds[index] / len(specs), sum(seconds[index + 1 :])
            backlog = backlog._replace(seconds_each=each, later_seconds=later)
        job = experiment.job(group, specs[0].seed, stage)
        job.compiled.update(compiled.pop(index, {}))
        for cohort in run_job(job, specs, callbacks, workdir, backlog=backlog):
            done += len(cohort.specs)
    return [run for group in groups for run in records(group).values() if run]
