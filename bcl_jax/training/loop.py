"""The training loop: compiled chunks of steps, with all seeds under one `vmap`."""

import collections
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bcl_jax.data.streams import Stream
from bcl_jax.errors import UserError, check_count
from bcl_jax.learning.learner import Learner, State
from bcl_jax.seeds import MAX_SEED
from bcl_jax.training.footprint import check_footprint
from bcl_jax.training.programs import Chunk, Programs, Run
from bcl_jax.training.schedule import make_schedule

CHUNK_SECONDS = 2.0


class Progress(NamedTuple):
    """What the host hears after each chunk."""

    task: int
    """The task being learned, counted from 0."""
    tasks: int
    step: int
    """The batches done in all tasks so far."""
    steps: int
    info: dict[str, np.ndarray]
    """The learner's diagnostics, such as "loss": each seed's mean over the chunk."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What `train` gives. Arrays, and the leaves of `state`, lead with the seed axis.

    Attributes:
        seeds: the seed of each run.
        state: the learner's final state.
        scores: `scores[s, t, j]` is the test accuracy on task j after learning task t, from 0 to
            1. It is NaN from the task at which a run diverged.
        initial_scores: `initial_scores[s, j]` is that of the untrained network.
        updates: the optimiser steps of one run.
        timing: `compile_seconds`, `train_seconds` and `evaluate_seconds`, for all seeds together.
    """

    seeds: tuple[int, ...]
    state: State
    scores: np.ndarray
    initial_scores: np.ndarray
    updates: int
    timing: dict[str, float]

    def state_of(self, run: int) -> State:
        """One run's state on the default device, as the learner's own functions take it."""
        return jax.tree.map(lambda leaf: jax.device_put(leaf[run]), self.state)


class _Device:
    """Runs `Programs` over the seed axis, compiling each on first use and timing both."""

    def __init__(self) -> None:
        self.timing: dict[str, float] = collections.defaultdict(float)
        self.last_seconds = 0.0
        self._compiled: dict[Callable[..., Any], Any] = {}

    def call(
        self,
        program: Callable[..., Any],
        per_seed: tuple[Any, ...],
        shared: tuple[Any, ...] = (),
        *,
        donate: bool = False,
        account: str = "train_seconds",
    ) -> Any:
        start = time.perf_counter()
        if program not in self._compiled:
            over_seeds = jax.vmap(program, (0,) * len(per_seed) + (None,) * len(shared))
            jitted = jax.jit(over_seeds, donate_argnums=0 if donate else ())
            self._compiled[program] = jitted.lower(*per_seed, *shared).compile()
        compiled = time.perf_counter()
        result = jax.block_until_ready(self._compiled[program](*per_seed, *shared))
        self.timing["compile_seconds"] += compiled - start
        self.last_seconds = time.perf_counter() - compiled
        self.timing[account] += self.last_seconds
        return result


def train(
    learner: Learner,
    stream: Stream,
    *,
    seeds: Sequence[int] = (0,),
    epochs: int = 2,
    batch_size: int = 128,
    steps: int | None = None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> Outcome:
    """Learns the stream's tasks in turn, once per seed, and tests on all tasks after each.

    Args:
        learner: the method.
        stream: the tasks.
        seeds: each fixes a run's initial weights, permutations, batches and memory.
        epochs: the passes over each task. Each keeps its short last batch.
        batch_size: the examples in one batch.
        steps: if given, each task gets this many full batches instead of `epochs`.
        on_progress: called every few seconds.
    """
    if not np.ndim(seeds) or not len(seeds):
        raise UserError(f"seeds must list the seeds to run, as range(5) does, not be {seeds}.")
    for seed in seeds:
        check_count("A seed", seed, 0, MAX_SEED)
    if learner.problem.scenario.classes != stream.classes:
        raise UserError("The scenario does not fit the stream. Make it from `stream.classes`.")
    schedule = make_schedule(learner, stream, epochs=epochs, batch_size=batch_size, steps=steps)
    check_footprint(learner, stream, schedule, len(seeds))
    programs, device = Programs(learner, stream, schedule), _Device()
    tests = list(stream.test_tasks())

    def evaluate(runs: Run) -> np.ndarray:
        scores = []
        for test in tests:
            hits, finite = device.call(
                programs.evaluate, (runs,), (test,), account="evaluate_seconds"
            )
            scores.append(np.where(finite, np.asarray(hits) / int(test.size), np.nan))
        return np.stack(scores, axis=1)

    runs = device.call(programs.init, (np.asarray(seeds, np.int32),))
    initial_scores = evaluate(runs)
    scores = np.full((len(seeds), len(stream), len(tests)), np.nan)
    healthy = np.ones(len(seeds), bool)
    done, length = 0, 1
    for t, task in enumerate(stream):
        step, steps, per_epoch = 0, schedule.task_steps[t], schedule.epoch_steps[t]
        while step < steps and healthy.any():
            epoch, offset = divmod(step, per_epoch)
            stop = min(step + length, step - offset + per_epoch, steps)
            bounds = step, stop, epoch, schedule.epoch_sizes[t], step - offset, steps
            chunk = Chunk(*np.array(bounds, np.int32))
            if offset == 0:
                order = device.call(programs.shuffle, (runs.seed,), (task, chunk))
            runs, info = device.call(programs.advance, (runs, order), (task, chunk), donate=True)
            length = max(1, round(CHUNK_SECONDS * (stop - step) / device.last_seconds))
            done, step = done + stop - step, stop
            healthy &= np.isfinite(info["loss"])
            on_progress(
                Progress(t, len(stream), done, sum(schedule.task_steps), jax.device_get(info))
            )
        if not healthy.any():
            break
        runs = device.call(programs.end_task, (runs,), (task,), donate=True)
        row = evaluate(runs)
        healthy &= np.isfinite(row).all(axis=1)
        scores[healthy, t] = row[healthy]
    updates = done * learner.updates_per_batch
    return Outcome(tuple(seeds), runs.state, scores, initial_scores, updates, dict(device.timing))
