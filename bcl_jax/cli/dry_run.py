"""What `--dry-run` prints."""

import itertools
from collections.abc import Iterator, Sequence

import jax

from bcl_jax.experiment.build import config_job, seed_groups
from bcl_jax.experiment.run import Experiment
from bcl_jax.report.names import settings_text
from bcl_jax.report.summary import title
from bcl_jax.training.devices import Devices
from bcl_jax.training.memory import device_bytes, measure_footprint, plan_batches


def _counts(values: Sequence[int]) -> str:
    """Numbers as text, with their repeats counted.

    >>> _counts([5000, 5000, 7])
    '2 × 5,000; 7'
    """
    repeats = ((len(list(same)), value) for value, same in itertools.groupby(values))
    return "; ".join(f"{n} × {value:,}" if n > 1 else f"{value:,}" for n, value in repeats)


def preview(experiment: Experiment) -> Iterator[str]:
    """Lines on the tasks, sizes, updates, groups and memory of an experiment, which it compiles."""
    config, device = experiment.config, jax.devices()[0].device_kind
    total = sum(len(group.specs(experiment.seeds)) for _, group in experiment.groups)
    yield f"{title(config.to_dict())} on {config.data.source}"
    yield f"Runs: {total}. Groups: {len(experiment.groups)}. Seeds: {len(experiment.seeds)}."
    yield f"Devices: {jax.device_count()} × {device}, with {device_bytes() / 1e9:,.1f} GB each."
    if config.validation.first_tasks:
        yield f"Runs stop after task {config.validation.first_tasks}. The winners then run in full."
    for number, (own, group) in enumerate(experiment.groups, 1):
        seeds = seed_groups(own, experiment.seeds)[0]
        job = config_job(own, experiment.data, seeds[0], group)
        updates = sum(job.counts.task_steps) * job.learner.updates_per_batch
        yield f"\nGroup {number}  {settings_text({**group.overrides, **group.grid})}".rstrip()
        sizes = [head.size for head in job.stream.heads]
        yield f"  Tasks: {len(sizes)}, with outputs {_counts(sizes)}"
        yield f"  Training examples: {_counts(job.stream.sizes)}"
        yield f"  Updates per run: {updates:,}"
        examples = config.curves.examples if config.curves.every and group.stage == "runs" else 0
        devices = Devices(job, len(plan_batches(job, len(group.specs(seeds)), examples)[0]))
        yield f"  Runs: {len(group.specs(experiment.seeds))}, of which {devices.runs} at once"
        if devices.layout.width > 1:
            yield f"  Devices per run: {devices.layout.width}"
        yield f"  Memory per device: {measure_footprint(devices, examples).total / 1e9:,.2f} GB"
