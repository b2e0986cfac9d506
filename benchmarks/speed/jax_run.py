"""This library's side of a case: a shortened run, and then timed updates on its last task."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import bcl_jax
from bcl_jax.experiment.build import config_job, load_data
from bcl_jax.training import programs
from bcl_jax.training.devices import Call, Devices
from bcl_jax.training.job import Job
from bcl_jax.training.loop import run_sweep
from bcl_jax.training.trained import trained_run
from benchmarks.speed.cases import BATCH, CONFIGS, EPOCHS, STEPS, TASKS, Case


def shortened(case: Case) -> ConfigDict:
    config = bcl_jax.load_config(f"{CONFIGS[case.network]}:{case.method}")
    config.data.source, config.stream.tasks = "mnist_sample", TASKS
    config.optimizer.warmup = 0.0  # The PyTorch baseline has none.
    if case.ellipsoid:
        config.method.radius, config.method.relative_radius = None, bcl_jax.Game().relative_radius
    return config


def job_of(config: ConfigDict, runs_at_once: int | None = None) -> Job:
    config.runs_at_once = runs_at_once
    return config_job(config, load_data(config))


class Runner:
    def __init__(self, case: Case, folder: Path) -> None:
        precision = {"float32": "highest", "tf32": "tensorfloat32", "bfloat16": "default"}
        jax.config.update("jax_default_matmul_precision", precision[case.precision])
        jax.config.update("jax_enable_compilation_cache", False)
        config = shortened(case)
        if case.precision == "bfloat16":
            config.compute_dtype = "bfloat16"
        self._case = case
        config.train.batch_size, config.train.steps = BATCH, STEPS
        self._job = job_of(config, case.runs_at_once)
        trained = run_sweep([(self._job, self._job.group.specs(range(case.seeds)))], trained_run)
        sizes, seconds = zip(
            *((len(runs.specs), runs.timing["compile_seconds"]) for runs in trained),
            strict=True,
        )
        self.at_once, self.compile_seconds = sizes[0], sum(seconds)
        self._devices = Devices(self._job, self.at_once)
        self._runs: Any = None

    def _start_last_task(self) -> None:
        devices, seeds = self._devices, np.arange(self.at_once, dtype=np.int32)
        self._runs = devices.queue(Call(programs.init, devices.scatter((seeds, {}))))
        *earlier, self._task = self._job.stream.train_tasks(put=devices.share)
        for task in earlier:
            self._runs = devices.queue(Call(programs.end_task, (self._runs,), (task,), donate=True))

    def seconds_per_update(self, batches: int) -> float:
        """Per seed of the first that train together, through the programs that the run compiled."""
        if self._runs is None:
            self._start_last_task()
        devices, job, task = self._devices, self._job, self._task
        # Batches past the epoch's end wrap around with weight 0, and take the same matmuls.
        bounds = 0, batches, 0, job.counts.epoch_sizes[-1], 0, batches
        shared = task, programs.StepRange.of(job, bounds)
        order = devices.queue(Call(programs.shuffle, (self._runs.seed,), shared))
        devices.wait()
        self._runs, *_ = devices.queue(
            Call(programs.advance, (self._runs, order), shared, donate=True)
        )
        seconds = devices.wait() / (batches * job.learner.updates_per_batch)
        if self._case.method == "ewc":
            self._runs = devices.queue(Call(programs.end_task, (self._runs,), (task,), donate=True))
            seconds += devices.wait() / (EPOCHS * job.stream.sizes[-1] / BATCH)
        return seconds / self.at_once
