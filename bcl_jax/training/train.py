"""`train`: seeds and grids of real-valued hyper-parameters as one compiled program."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.files import user_path
from bcl_jax.common.seeds import MAX_SEED
from bcl_jax.data.streams import Stream
from bcl_jax.learning.learner import Learner, State
from bcl_jax.store.keys import METHOD, SCORE_AHEAD
from bcl_jax.store.snapshots import RunSpec, of_run
from bcl_jax.store.workdir import Group, open_workdir
from bcl_jax.training.callbacks import Callback, checked_callbacks
from bcl_jax.training.description import describe
from bcl_jax.training.job import MAX_RUNS, Job, TrainingOptions, checked_grid, make_job
from bcl_jax.training.loop import run_sweep
from bcl_jax.training.memory import check_state_fits
from bcl_jax.training.trained import (
    Trained,
    as_stream,
    learned_scores,
    train_due_twins,
    trained_run,
)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Many runs, on the host. Arrays, and the leaves of `state`, lead with the run axis.

    Made by `train` and `Recipe.sweep`.

    Attributes:
        seeds: the seed of each run.
        settings: each run's point of the grid. The runs of one point stand together.
        state: the learner's final state.
        scores: `scores[r, t, j]` is the test score on task j after learning task t: an accuracy
            from 0 to 1, or a mean squared error. It is NaN from the task at which a run diverged,
            for tasks that a callback kept it from, for those without test examples, and for those
            more than `score_ahead` tasks after t.
        initial_scores: `initial_scores[r, j]` is that of the untrained network.
        validation_scores: `validation_scores[r, j]` is the final score on task j's validation
            examples, and NaN if the data set has none.
        updates: the optimiser steps of one run.
        timing: `compile_seconds`, `train_seconds` and `evaluate_seconds`, for all runs together.
        recorded: `recorded[name][r, t]` is what a callback gave `Event.record` in task t.
    """

    seeds: tuple[int, ...]
    settings: tuple[Mapping[str, float], ...]
    state: State
    scores: np.ndarray
    initial_scores: np.ndarray
    validation_scores: np.ndarray
    updates: int
    timing: dict[str, float]
    recorded: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    _trained: Callable[[int], Trained] | None = dataclasses.field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        # The method is made of closures, which cannot be pickled.
        return vars(self) | {"_trained": None}

    def state_of(self, run: int) -> State:
        """One run's state on the default device, as the learner's own functions take it.

        Args:
            run: its place in `seeds` and `settings`.

        Returns:
            The state, without the run axis.
        """
        return of_run(self.state, run)

    def trained(self, run: int) -> Trained:
        """One run as a learner that predicts, learns further tasks and can be saved.

        With memory-mapped data, this trains the twin that calibrates its probabilities.

        Args:
            run: its place in `seeds` and `settings`.

        Returns:
            The learner.
        """
        check_count("run", run, -len(self.seeds), len(self.seeds) - 1)
        if self._trained is None:
            raise UserError("A copied or pickled Outcome holds no method. Use Trained.save.")
        return self._trained(run)


def _gather(parts: Sequence[Any], rows: Sequence[int]) -> Any:
    """Joins the batches' arrays along the run axis, and puts the runs in order."""
    if len(parts) == 1 and list(rows) == list(range(len(rows))):
        return parts[0]

    def join(*leaves: np.ndarray) -> np.ndarray | jax.Array:
        # Random keys are the one kind of leaf that NumPy cannot hold.
        library = np if isinstance(leaves[0], np.ndarray) else jnp
        return library.concatenate(leaves)[np.array(rows)]

    return jax.tree.map(join, *parts)


def train_job(
    job: Job,
    seeds: Sequence[int],
    callbacks: Iterable[Callback],
    workdir: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
) -> Outcome:
    """Trains a job with these seeds. `settings` describe it in the workdir, by dotted key."""
    callbacks = checked_callbacks(callbacks, workdir)
    if not np.ndim(seeds) or not len(seeds):
        raise UserError(f"seeds must list the seeds to run, as range(5) does, not be {seeds}.")
    check_count("The number of runs", len(seeds) * len(job.group.specs([0])), 1, MAX_RUNS)
    for seed in seeds:
        check_count("A seed", seed, 0, MAX_SEED)
    check_state_fits(job)
    specs, parts, recorded, order = job.group.specs(seeds), [], [], list[RunSpec]()
    updates, timing = 0, collections.Counter[str]()
    with contextlib.ExitStack() as stack:
        folder = None
        if workdir is not None:
            path = user_path(workdir, "the workdir")
            call = {"seeds": list(map(int, seeds)), "first_seed": int(seeds[0])}
            fresh = describe(job, {METHOD: path.resolve().name, **call, **settings})
            folder = stack.enter_context(open_workdir(path, fresh))
        for batch in run_sweep([(job, specs)], trained_run, callbacks, folder, total=len(specs)):
            parts.append((batch.state(), batch.scores, np.full(len(batch.specs), batch.task)))
            recorded.append((batch.recorded, np.full(batch.scores.test.shape[:2], np.nan)))
            order += batch.specs
            updates = max(updates, batch.updates)
            timing.update(batch.timing)
    if len(specs) > 1:  # The twin that calibrates a single run takes these programs again.
        job.compiled.clear()
    places = {spec: row for row, spec in enumerate(order)}
    rows, names = [places[spec] for spec in specs], {name for own, _ in recorded for name in own}
    state, scores, learned = _gather(parts, rows)

    @functools.lru_cache(1)  # To keep all of them would hold each run's state on the device.
    def trained(run: int) -> Trained:
        own = trained_run(job, specs[run], state, run, learned_scores(scores, run, learned[run]))
        train_due_twins(own, job.stream)
        return own

    return Outcome(
        seeds=tuple(spec.seed for spec in specs),
        settings=tuple(spec.settings for spec in specs),
        state=state,
        scores=scores.test,
        initial_scores=scores.initial,
        validation_scores=scores.validation,
        updates=updates,
        timing=dict(timing),
        recorded=_gather([{n: own.get(n, blank) for n in names} for own, blank in recorded], rows),
        _trained=trained,
    )


def train(
    learner: Learner | Callable[..., Learner],
    stream: Stream,
    *,
    seeds: Sequence[int] = (0,),
    grid: Mapping[str, Sequence[float]] | None = None,
    epochs: int | None = None,
    batch_size: int = 64,
    steps: int | None = None,
    shuffle: bool = True,
    scoring: str = "seen",
    score_ahead: int = SCORE_AHEAD,
    runs_at_once: int | None = None,
    callbacks: Iterable[Callback] = (),
    workdir: str | os.PathLike[str] | None = None,
    same_code: bool = False,
) -> Outcome:
    """Learns the stream's tasks in turn and tests after each, on every device.

    It is `Recipe.sweep` for a learner that you have built yourself. Its `Problem` scales the
    inputs, and a regression's targets stay as they are.

    Examples:
        >>> import bcl_jax, optax
        >>> stream = bcl_jax.task_stream(bcl_jax.sine_tasks(2, examples=64))
        >>> problem = bcl_jax.Recipe(scenario="task").problem(stream)
        >>> learner = lambda rate: bcl_jax.finetune(problem, optax.sgd(rate))
        >>> grid = {"rate": [0.001, 0.01]}
        >>> bcl_jax.train(learner, stream, seeds=range(3), grid=grid, epochs=5).scores.shape
        (6, 2, 2)

    Args:
        learner: the method. With a grid, a function that makes it from one value of each setting,
            given by keyword. The values are traced, so they cannot fix a shape or a loop count.
        stream: the tasks.
        seeds: each fixes a run's initial weights, permutations, batches and memory.
        grid: the values of each real-valued setting. Every combination is run with every seed.
        epochs: the passes over each task, as in `Recipe`.
        batch_size: the examples in one batch.
        steps: if given, each task gets this many full batches instead of `epochs`.
        shuffle: False trains on each task's examples in the order in which they were given.
        scoring: which classes compete in a test of the class scenario, as in `Recipe`.
        score_ahead: how many of the tasks to come are tested after each task.
        runs_at_once: the most runs that train side by side. By default, as many as fit.
        callbacks: hear of training as it goes, and may stop it.
        workdir: a folder or a bucket's URL for checkpoints, curves and results. The same call goes
            on from it, and `bcl-jax report` shows it, with the folder's name as the method's.
        same_code: as in `Recipe.sweep`.

    Returns:
        The scores and final states of all runs.

    Raises:
        Stopped: in a workdir, after a signal such as SIGTERM, once a checkpoint is written.
    """
    if grid and not callable(learner):
        raise UserError(f"With a grid, learner must be a function of {', '.join(grid)}.")
    make_learner = learner if callable(learner) else lambda: learner
    try:
        inspect.signature(make_learner).bind(**grid or {})
    except TypeError as error:
        raise UserError(f"The grid must name the learner function's arguments: {error}.") from None
    options = TrainingOptions(epochs, batch_size, steps, shuffle, scoring, score_ahead=score_ahead)
    group = Group(checked_grid(grid or {}))
    job = make_job(make_learner, as_stream(stream), options, group, runs_at_once=runs_at_once)
    settings = {"method.memory_size": None, "same_code": bool(same_code)}
    return train_job(job, seeds, callbacks, workdir, settings)
