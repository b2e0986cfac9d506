"""From what training gives to what results.json holds."""

import importlib.metadata
import os
import platform
from collections.abc import Sequence
from typing import Any, Literal

import jax

from bcl_jax.common.files import plain_numbers
from bcl_jax.common.results import FORMAT, GroupTime, Results, RunRecord
from bcl_jax.data.dataset import fingerprint
from bcl_jax.experiment.config import flatten
from bcl_jax.experiment.references import file_hashes
from bcl_jax.experiment.sweep import Group, method_configs
from bcl_jax.training import metrics
from bcl_jax.training.job import RunSpec
from bcl_jax.training.resumable import Finished

Stage = Literal["trials", "runs"]
"""The list that a record goes to. Trials learn only the first tasks."""


def _environment() -> dict[str, Any]:
    packages = ("bcl-jax", "jax", "jaxlib", "flax", "optax", "numpy")
    return {
        "versions": {name: importlib.metadata.version(name) for name in packages}
        | {"python": platform.python_version()},
        "devices": [device.device_kind for device in jax.devices()],
        "hosts": jax.process_count(),
        "cpu_count": os.cpu_count(),
        "matmul_precision": jax.config.values["jax_default_matmul_precision"] or "default",
    }


def empty_results(study: Any) -> Results:
    """The results before any run has ended."""
    settings = (item for group in study.groups for item in flatten(group.config).items())
    return Results(
        format=FORMAT,
        config=study.config.to_dict(),
        method_configs={name: c.to_dict() for name, c in method_configs(study.config).items()},
        metrics=study.metrics,
        runs=[],
        trials=[],
        selection=[],
        timing={},
        groups=[],
        environments=[],
        data_sha256=fingerprint(*study.data),
        code_sha256=file_hashes(value for key, value in settings if key not in ("name", "origin")),
    )


def records_of(records: Sequence[RunRecord], group: Group) -> dict[RunSpec, RunRecord]:
    """Those records that belong to a group, at any seed and any value of its grid's settings."""
    return {
        RunSpec(run["seed"], {key: run["overrides"][key] for key in group.grid}): run
        for run in records
        if {k: v for k, v in run["overrides"].items() if k not in group.grid} == group.overrides
    }


def _with_time(times: Sequence[GroupTime], group: Group, finished: Finished) -> list[GroupTime]:
    own = [time for time in times if time["overrides"] == group.overrides]
    total = GroupTime(
        overrides=group.overrides,
        runs=len(finished.specs) + sum(time["runs"] for time in own),
        train_seconds=finished.timing["train_seconds"] + sum(time["train_seconds"] for time in own),
    )
    return [*(time for time in times if time not in own), total]


def with_finished(results: Results, stage: Stage, group: Group, finished: Finished) -> Results:
    """`results` with some runs and their times added."""
    environment, environments = _environment(), list(results["environments"])
    if environment not in environments:
        environments.append(environment)
    runs = [
        RunRecord(
            seed=spec.seed,
            overrides={**group.overrides, **spec.settings},
            status="ok" if healthy else "diverged",
            updates=finished.updates,
            scores=plain_numbers(scores),
            initial_scores=plain_numbers(initial),
            final=plain_numbers(metrics.average_accuracy(scores)),
            forgetting=plain_numbers(metrics.forgetting(scores, finished.metrics)),
            backward_transfer=plain_numbers(metrics.backward_transfer(scores, finished.metrics)),
            forward_transfer=plain_numbers(
                metrics.forward_transfer(scores, initial, finished.metrics)
            ),
            validation=plain_numbers(metrics.as_gains(validation, finished.metrics).mean()),
            environment=environments.index(environment),
        )
        for spec, initial, scores, validation, healthy in zip(
            finished.specs, *finished.scores, strict=True
        )
    ]
    timing = {k: results["timing"].get(k, 0.0) + v for k, v in finished.timing.items()}
    added = results.copy()
    added[stage] = sorted(results[stage] + runs, key=lambda run: run["seed"])
    if stage == "runs":
        added["groups"] = _with_time(results["groups"], group, finished)
    return {**added, "timing": results["timing"] | timing, "environments": environments}
