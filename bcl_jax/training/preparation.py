"""All of a job's programs from shapes alone, so that they compile at once, before any runs."""

import numpy as np

from bcl_jax.data.streams import sampled_task
from bcl_jax.learning.learner import check_same_diagnostics
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.training import programs
from bcl_jax.training.devices import Call, Devices, Program


def first_call(devices: Devices) -> Call:
    """The call that makes the runs."""
    seeds = np.zeros(len(devices.rows), np.int32)
    settings = devices.job.traced_settings([RunSpec(0, {})] * len(seeds))
    return Call(programs.init, (seeds, settings), rare=True)


def later_calls(devices: Devices, runs: programs.Run, curve_examples: int) -> dict[str, Call]:
    """The others, given the shapes of the runs. Those that take longest to compile come first."""
    job, stream, latest = devices.job, devices.job.stream, np.int32(0)
    task, span = (
        next(stream.train_tasks(put=lambda arrays: arrays)),
        programs.Span.of(job, [0] * 6),
    )
    order = np.broadcast_to(latest, (len(devices.rows), job.schedule.capacity))
    calls = {
        name: Call(programs.advance_in(job, index), (runs, order), (task, span), donate=True)
        for name, index in (("last task", len(stream) - 1), ("first task", 0))
    }
    if curve_examples:
        shared = task, span, sampled_task(stream, curve_examples)
        calls["observe"] = Call(programs.observe, (runs, order), shared, rare=True)
    calls["end task"] = Call(programs.end_task, (runs,), (task,), donate=True)
    if job.learner.before_evaluation is not None:
        calls["before evaluation"] = Call(programs.before_evaluation, (runs,), (latest,))
    for name in ("test", "validation") if stream.has_validation else ("test",):
        part = next(programs.Tests.of(stream, name).parts(stream))
        calls[name] = Call(programs.evaluate, (runs,), (part, latest))
    return calls | {"shuffle": Call(programs.shuffle, (runs.seed,), (task, span))}


def prepare(devices: Devices, curve_examples: int) -> dict[str, Program]:
    """Starts to compile each program that is not compiled yet."""
    prepared = {"init": devices.prepare(first_call(devices))}
    for name, call in later_calls(devices, prepared["init"].results, curve_examples).items():
        prepared[name] = devices.prepare(call)
    check_same_diagnostics(prepared["first task"].results[1], prepared["last task"].results[1])
    return prepared
