"""`train`: seeds and grids of real-valued settings as one compiled program, in memory."""

import collections
import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.seeds import MAX_SEED
from bcl_jax.data.streams import Stream
from bcl_jax.learning.learner import Learner, State
from bcl_jax.training.cohort import Cohort, Progress
from bcl_jax.training.job import MAX_RUNS, RunSpec, combinations, make_job
from bcl_jax.training.memory_estimate import estimate_footprint


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What `train` gives, on the host. Arrays, and the leaves of `state`, lead with the run axis.

    Attributes:
        seeds: the seed of each run.
        settings: each run's point of the grid. The runs of one point stand together.
        state: the learner's final state.
        scores: `scores[r, t, j]` is the test score on task j after learning task t: an accuracy
            from 0 to 1, or a mean squared error. It is NaN from the task at which a run diverged.
        initial_scores: `initial_scores[r, j]` is that of the untrained network.
        validation_scores: `validation_scores[r, j]` is the final score on task j's validation
            examples, and NaN if the data set has none.
        updates: the optimiser steps of one run.
        timing: `compile_seconds`, `train_seconds` and `evaluate_seconds`, for all runs together.
    """

    seeds: tuple[int, ...]
    settings: tuple[Mapping[str, float], ...]
    state: State
    scores: np.ndarray
    initial_scores: np.ndarray
    validation_scores: np.ndarray
    updates: int
    timing: dict[str, float]

    def state_of(self, run: int) -> State:
        """One run's state on the default device, as the learner's own functions take it."""
        return jax.tree.map(lambda leaf: jax.device_put(leaf[run]), self.state)


def _specs(seeds: Sequence[int], grid: Mapping[str, Sequence[float]]) -> list[RunSpec]:
    if not np.ndim(seeds) or not len(seeds):
        raise UserError(f"seeds must list the seeds to run, as range(5) does, not be {seeds}.")
    for name, values in grid.items():
        if (
            np.ndim(values) != 1
            or not len(values)
            or not all(isinstance(v, numbers.Real) for v in np.asarray(values))
        ):
            raise UserError(f"The grid's {name} must list at least one number, not be {values!r}.")
    check_count("The number of runs", len(seeds) * math.prod(map(len, grid.values())), 1, MAX_RUNS)
    for seed in seeds:
        check_count("A seed", seed, 0, MAX_SEED)
    points = combinations({name: list(map(float, values)) for name, values in grid.items()})
    return [RunSpec(seed, point) for point in points for seed in seeds]


def _join(*parts: np.ndarray) -> np.ndarray | jax.Array:
    # Random keys are the one kind of leaf that NumPy cannot hold.
    return (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts)


def train(
    learner: Learner | Callable[..., Learner],
    stream: Stream,
    *,
    seeds: Sequence[int] = (0,),
    grid: Mapping[str, Sequence[float]] | None = None,
    epochs: int = 2,
    batch_size: int = 128,
    steps: int | None = None,
    runs_at_once: int | None = None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> Outcome:
    """Learns the stream's tasks in turn and tests on all of them after each, on every device.

    Args:
        learner: the method. With a grid, a function that makes it from one value of each setting,
            given by keyword. The values are traced, so they cannot fix a shape or a loop count.
        stream: the tasks.
        seeds: each fixes a run's initial weights, permutations, batches and memory.
        grid: the values of each real-valued setting. Every combination is run with every seed.
        epochs: the passes over each task. Each keeps its short last batch.
        batch_size: the examples in one batch.
        steps: if given, each task gets this many full batches instead of `epochs`.
        runs_at_once: the most runs that train side by side. By default, as many as fit.
        on_progress: called every few seconds.
    """
    if grid and not callable(learner):
        raise UserError(f"With a grid, learner must be a function of {', '.join(grid)}.")
    make_learner = learner if callable(learner) else lambda: learner
    try:
        inspect.signature(make_learner).bind(**grid or {})
    except TypeError as error:
        raise UserError(f"The grid must name the learner function's arguments: {error}.") from None
    specs = _specs(seeds, grid or {})
    job = make_job(
        make_learner, stream, grid or {}, epochs=epochs, batch_size=batch_size, steps=steps
    )
    parts, batches, timing = [], 0, collections.Counter[str]()
    for rows in estimate_footprint(job, runs_at_once).cohorts(len(specs)):
        cohort = Cohort(job, specs[rows.start : rows.stop])
        for progress in cohort.chunks():
            on_progress(progress._replace(runs_done=rows.start, runs=len(specs)))
        parts.append((cohort.state(), cohort.scores))
        batches = max(batches, cohort.batches)
        timing.update(cohort.timing)
        del cohort  # The next one needs its memory.
    state, scores = jax.tree.map(_join, *parts)
    return Outcome(
        seeds=tuple(spec.seed for spec in specs),
        settings=tuple(spec.settings for spec in specs),
        state=state,
        scores=scores.test,
        initial_scores=scores.initial,
        validation_scores=scores.validation,
        updates=batches * job.learner.updates_per_batch,
        timing=dict(timing),
    )
