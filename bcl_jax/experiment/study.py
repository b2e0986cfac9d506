"""A config with its data and groups, checked whole before anything compiles or is written."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from bcl_jax.errors import UserError, check_choice, check_count, check_range
from bcl_jax.experiment.config import checked
from bcl_jax.experiment.curve_log import make_watch
from bcl_jax.experiment.feeding import Data, load_data
from bcl_jax.experiment.plan import make_plan
from bcl_jax.experiment.references import is_reference
from bcl_jax.experiment.sweep import Group, sweep_groups, sweep_values
from bcl_jax.learning.conformance import check_learner
from bcl_jax.seeds import MAX_SEED
from bcl_jax.training.footprint import Footprint, estimate_footprint
from bcl_jax.training.job import Job, make_job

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
