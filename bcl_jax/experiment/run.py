"""Runs a config, once all of it has been checked."""

import dataclasses
import functools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from bcl_jax.common.curves import write_images
from bcl_jax.common.errors import UserError, check_choice, check_count, check_range
from bcl_jax.common.results import Results, RunRecord, write_results
from bcl_jax.common.seeds import MAX_SEED
from bcl_jax.experiment.build import Data, load_data, make_plan, seed_groups
from bcl_jax.experiment.config import checked
from bcl_jax.experiment.curve_log import CurveLog, make_watch
from bcl_jax.experiment.records import Stage, empty_results, records_of, with_finished
from bcl_jax.experiment.references import is_reference
from bcl_jax.experiment.selection import select
from bcl_jax.experiment.sweep import Group, sweep_groups, sweep_values
from bcl_jax.experiment.workdir import checkpoint_folder, claim, identity, results_so_far
from bcl_jax.learning.learner import check_learner
from bcl_jax.report.writing import write_main_figures
from bcl_jax.training.cohort import Progress
from bcl_jax.training.devices import all_agree, is_leader, on_leader
from bcl_jax.training.job import Job, RunSpec, make_job
from bcl_jax.training.memory_estimate import Footprint, estimate_footprint
from bcl_jax.training.resumable import Finished, Saving, tidy, train_resumably
from bcl_jax.training.signals import stop_requests

PRECISIONS = ("default", "high", "highest")


class Work(NamedTuple):
    job: Job
    footprint: Footprint


@dataclasses.dataclass(frozen=True)
class Study:
    """All the runs that a config asks for."""

    config: ConfigDict
    data: Data
    groups: Sequence[Group]

    @property
    def seeds(self) -> range:
        return range(self.config.first_seed, self.config.first_seed + self.config.seeds)

    @property
    def metrics(self) -> list[str]:
        """The name of each task's score in the longest stream."""
        tasks = max(group.config.stream.tasks for group in self.groups)
        return [self.data[task % len(self.data)].head.metric for task in range(tasks)]

    def work(self, group: Group, seed: int, first_tasks: int | None = None) -> Work:
        """What trains a group's runs with this seed, on all tasks or on the first few."""
        make_learner, stream = make_plan(group.config, self.data, seed)
        if first_tasks is not None:
            check_count("validation.first_tasks", first_tasks, 1, len(stream.heads))
            stream = stream.first(first_tasks)
        if is_reference(group.config.method.name):
            check_learner(make_learner(), stream)
        watch = make_watch(self.config) if first_tasks is None else None
        job = make_job(make_learner, stream, group.grid, watch=watch, **group.config.train)
        return Work(job, estimate_footprint(job, self.config.runs_at_once))


def make_study(config: ConfigDict) -> Study:
    config = checked(config)
    config.sweep = sweep_values(config)
    check_count("first_seed", config.first_seed, 0, MAX_SEED - config.seeds + 1)
    check_choice("matmul_precision", config.matmul_precision, PRECISIONS)
    check_range("checkpoint.seconds", config.checkpoint.seconds)
    check_range("validation.fraction", config.validation.fraction, 0, 1)
    if config.validation.first_tasks is not None and not (
        config.validation.fraction and config.sweep
    ):
        raise UserError(
            "validation.first_tasks needs a sweep to choose from, and a validation.fraction."
        )
    groups = sweep_groups(config)
    study = Study(config, load_data(config), groups)
    for group in groups:
        for first_tasks in {None, config.validation.first_tasks}:
            study.work(group, config.first_seed, first_tasks)
    return study


_log = logging.getLogger(__name__)


def run_experiment(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> Results:
    """Trains those of the config's runs that `workdir` lacks, going on from its checkpoints.

    Returns the folder's results, with the runs that this config asks for alone.

    Raises:
        UserError: for a mistake, before anything compiles.
        Stopped: after SIGTERM, SIGINT or SIGUSR1, once a checkpoint is written.
        StorageError: if the disk is full or checkpoints are damaged.
    """
    study, workdir = make_study(config), Path(workdir).expanduser()
    config, fresh = study.config, empty_results(study)
    shared = identity(config), config.sweep, config.curves.to_dict(), study.seeds
    if not all_agree((shared, fresh["data_sha256"])):
        raise UserError("The processes differ in their config or data. Give all of them the same.")
    with (
        claim(workdir),
        stop_requests() as stop,
        jax.default_matmul_precision(config.matmul_precision),
    ):
        results = on_leader(lambda: results_so_far(workdir, fresh))
        runner = _Runner(study, workdir, results, stop, on_progress)
        # Saved at once, since it says which config the checkpoints belong to.
        runner.save(results)
        on_leader(lambda: CurveLog(workdir, config).keep(results["runs"]))
        trials = runner.complete("trials", study.groups) if config.validation.first_tasks else []
        winners = [choice["overrides"] for choice in select(trials, config.sweep)]
        chosen = [
            group.narrowed(winner)
            for winner in winners
            for group in study.groups
            if group.overrides.items() <= winner.items()
        ]
        runs = runner.complete("runs", chosen if trials else study.groups)
        selection = select(trials or runs, config.sweep) if config.sweep else []
        runner.save({**runner.results, "selection": selection})
    if config.figures and is_leader():
        write_main_figures(workdir)
    return {**runner.results, "config": config.to_dict(), "runs": runs, "trials": trials}


@dataclasses.dataclass
class _Runner:
    """Fills a workdir. Every process holds the same results, and the leader writes them."""

    study: Study
    workdir: Path
    results: Results
    stop: threading.Event
    on_progress: Callable[[Progress], None]
    runs_done: int = 0
    runs: int = 0

    def save(self, results: Results) -> None:
        on_leader(lambda: write_results(self.workdir, results))
        self.results = results

    def complete(self, stage: Stage, groups: Sequence[Group]) -> list[RunRecord]:
        """The records of the groups' runs, after training those that have none."""
        seeds = self.study.seeds
        missing = [self._missing(stage, group) for group in groups]
        self.runs = sum(len(group.specs(seeds)) for group in groups)
        self.runs_done = self.runs - sum(map(len, missing))
        if self.runs_done:
            _log.info(
                "%s already holds %d of %d %s.", self.workdir, self.runs_done, self.runs, stage
            )
        records: list[RunRecord] = []
        for group, specs in zip(groups, missing, strict=True):
            for together in seed_groups(group.config, sorted({spec.seed for spec in specs})):
                members = set(together)
                self._train(stage, group, [spec for spec in specs if spec.seed in members])
            records += map(records_of(self.results[stage], group).__getitem__, group.specs(seeds))
        return records

    def _missing(self, stage: Stage, group: Group) -> list[RunSpec]:
        held = records_of(self.results[stage], group)
        return [spec for spec in group.specs(self.study.seeds) if spec not in held]

    def _report(self, progress: Progress) -> None:
        self.on_progress(progress._replace(runs_done=self.runs_done, runs=self.runs))

    def _keep_images(self, group: Group, finished: Finished) -> None:
        """Keeps those of each point's first seed."""
        for row, (seed, settings) in enumerate(finished.specs):
            if finished.images and seed == self.study.seeds[0] and finished.scores.healthy[row]:
                images = {name: array[row] for name, array in finished.images.items()}
                write_images(self.workdir, {**group.overrides, **settings}, images)

    def _train(self, stage: Stage, group: Group, specs: Sequence[RunSpec]) -> None:
        config, trial = self.study.config, stage == "trials"
        job, footprint = self.study.work(
            group, specs[0].seed, config.validation.first_tasks if trial else None
        )
        folder = checkpoint_folder(self.workdir, stage, group.overrides)
        log = functools.partial(
            CurveLog(self.workdir, config).add, group.overrides, job.stream.metrics
        )
        saving = Saving(folder, config.checkpoint.seconds, self.stop, log)
        keep_task = len(job.stream) if config.checkpoint.keep_final and not trial else None
        for finished in train_resumably(job, specs, footprint, saving, self._report):
            on_leader(functools.partial(self._keep_images, group, finished))
            self.save(with_finished(self.results, stage, group, finished))
            self.runs_done += len(finished.specs)
            on_leader(lambda: tidy(folder, records_of(self.results[stage], group), keep_task))
