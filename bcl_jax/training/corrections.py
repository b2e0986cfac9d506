"""Which corrections since version 0.1 bear on a run. docs/results.md describes them."""

import json
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import children, write_json
from bcl_jax.common.marks import marks_in
from bcl_jax.data.streams import Stream
from bcl_jax.data.tasks import Task
from bcl_jax.learning.learner import Clock
from bcl_jax.learning.memory import TaskMemory
from bcl_jax.training.checkpoints import find_series
from bcl_jax.training.job import Job, RunSpec

EARLIER_FILE = "earlier_checkpoints.json"
Earlier = dict[tuple[str, RunSpec], int]
"""The tasks that a run had finished under an earlier version, by its group's folder and itself."""


class _Traced(NamedTuple):
    """A learner's marks, the capacity of each `TaskMemory`, and whether the last share is used."""

    marks: set[str]
    capacities: set[int]
    reads_last: bool


_TRACED: weakref.WeakKeyDictionary[Job, _Traced] = weakref.WeakKeyDictionary()


def _trace(job: Job) -> _Traced:
    learner, capacities, reads_last = job.learner, set[int](), False

    def program(task: Task, key: jax.Array) -> None:
        nonlocal reads_last
        state = learner.init(key)
        nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, TaskMemory))
        capacities.update(node.capacity for node in nodes if isinstance(node, TaskMemory))
        batch = learner.epoch.take(state, task, jnp.arange(job.schedule.batch_size))
        learner.update(state, batch, Clock(task.index, task.index, task.size), key)
        ended = learner.ready(learner.end_task(state, task, key), task.index, key)
        # The last task's share counts only if something uses the memory once that task has ended.
        before, after = (list(map(id, jax.tree.leaves(learner.weights(s)))) for s in (state, ended))
        reads_last = before != after or learner.predict is not None

    task = next(job.stream.train_tasks(put=lambda arrays: arrays))
    jaxpr = jax.make_jaxpr(program)(task, jax.eval_shape(lambda: jax.random.key(0)))
    return _Traced(set(marks_in(jaxpr)), capacities, reads_last)


def traced(job: Job) -> _Traced:
    """It traces once per job, so the loop asks early, while it waits for the devices."""
    if job not in _TRACED:
        _TRACED[job] = _trace(job)
    return _TRACED[job]


def _extreme_sizes(stream: Stream) -> tuple[int, int]:
    """The least and the greatest size that a task of a split can have under any class order."""
    tasks = stream.train_tasks(put=lambda arrays: arrays)
    counts = np.sort(np.hstack([np.bincount(t.labels[: int(t.size)]) for t in tasks]))
    classes = [head.size for head in stream.heads]
    return int(counts[: min(classes)].sum()), int(counts[-max(classes) :].sum())


def _shares_differ(stream: Stream, capacity: int, reads_last: bool, any_order: bool) -> bool:
    """Whether a `TaskMemory` in use holds more than with min(size, ⌊M/t⌋) examples of each task."""
    sizes = stream.past.sizes + stream.sizes
    stages = range(2, len(sizes) + reads_last)
    if any_order:
        least, greatest = _extreme_sizes(stream)
        return any(least < capacity // t < greatest for t in stages)
    return any(
        TaskMemory.size_after(capacity, sizes[:t]) > sum(min(n, capacity // t) for n in sizes[:t])
        for t in stages
    )


def corrections(job: Job, earlier_tasks: int | None = None, any_order: bool = False) -> list[str]:
    """Those that can change the scores of this job's runs. Nothing compiles.

    Args:
        job: what the runs train.
        earlier_tasks: for a run that an earlier version began, the tasks that it finished there.
        any_order: whether each seed draws a class order. All then get one list, and stay pooled.
    """
    names, capacities, reads_last = traced(job)
    if any(_shares_differ(job.stream, size, reads_last, any_order) for size in capacities):
        names = names | {"memory_shares"}
    if earlier_tasks is not None:
        names = {f"partial_{name}" for name in names if earlier_tasks < len(job.stream)}
    # A workdir keeps its normalisation, so that holds for the whole of any run.
    return sorted(names | {"first_task_normalization"} if job.normalized_by_first else names)


def earlier_checkpoints(workdir: Path, checkpoints: Path) -> Earlier:
    """The runs that an earlier version left with a checkpoint, in a workdir that it began.

    The first call notes them in a file, since their next checkpoints look like any others.
    """
    path = workdir / EARLIER_FILE
    saved = {
        (group.name, spec): series.positions()[-1][0]
        for group in children(checkpoints)
        for series in reversed(find_series(group))  # A run goes on from the furthest.
        if series.positions()
        for spec in series.specs
    }
    noted = _read(path) if path.exists() else saved
    # A run whose checkpoints were deleted starts again, under today's rules.
    earlier = {run: tasks for run, tasks in noted.items() if run in saved}
    if earlier != noted or not path.exists():
        rows = [{"group": g, **spec._asdict(), "tasks": n} for (g, spec), n in earlier.items()]
        write_json(path, rows)
    return earlier


def _read(path: Path) -> Earlier:
    try:
        rows: Any = json.loads(path.read_bytes())
        return {(r["group"], RunSpec(r["seed"], dict(r["settings"]))): r["tasks"] for r in rows}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Restore it, or delete it to count all unfinished runs "
            "as begun under an earlier version."
        ) from None
