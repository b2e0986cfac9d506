"""`train`: seeds and grids of real-valued hyper-parameters as one compiled program."""

import collections
import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.files import user_path
from bcl_jax.data.streams import Stream
from bcl_jax.learning.learner import Learner, State
from bcl_jax.store.results import is_unfinished, winners
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.training.callbacks import Callback, checked_callbacks
from bcl_jax.training.description import open_python_workdir
from bcl_jax.training.job import Job, make_job, run_specs
from bcl_jax.training.loop import run_job
from bcl_jax.training.memory_estimate import check_state_fits
from bcl_jax.training.trained import Trained, as_stream, learned_scores, trained_run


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
            for tasks that a callback kept it from, and for those without test examples.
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

    def __getstate__(self) -> dict[str, Any]:
        # The method is made of closures, which cannot be pickled.
        return {name: value for name, value in vars(self).items() if name != "_trained"}

    def state_of(self, run: int) -> State:
        """One run's state on the default device, as the learner's own functions take it.

        Args:
            run: its place in `seeds` and `settings`.

        Returns:
            The state, without the run axis.
        """
        return jax.tree.map(lambda leaf: jax.device_put(leaf[run]), self.state)

    def trained(self, run: int) -> Trained:
        """One run as a learner that predicts, learns further tasks and can be saved.

        Args:
            run: its place in `seeds` and `settings`.

        Returns:
            The learner.
        """
        check_count("run", run, -len(self.seeds), len(self.seeds) - 1)
        if "_trained" not in vars(self):
            raise UserError("A copied or pickled Outcome holds no method. Use Trained.save.")
        return vars(self)["_trained"](run)


def _gather(parts: Sequence[Any], rows: Sequence[int]) -> Any:
    """Joins the cohorts' arrays along the run axis, and puts the runs in order."""

    def join(*leaves: np.ndarray) -> np.ndarray | jax.Array:
        # Random keys are the one kind of leaf that NumPy cannot hold.
        return (np if isinstance(leaves[0], np.ndarray) else jnp).concatenate(leaves)[
            np.array(rows)
        ]

    return jax.tree.map(join, *parts)


def train_job(
    job: Job,
    seeds: Sequence[int],
    method: Mapping[str, Any],
    workdir: Path | None,
    callbacks: Sequence[Callback],
) -> Outcome:
    """All of a job's runs. `method` describes it in the workdir's results."""
    specs = run_specs(seeds, job.grid)
    check_state_fits(job)
    parts, recorded, order = [], [], list[RunSpec]()
    updates, timing = 0, collections.Counter[str]()
    with (
        contextlib.nullcontext()
        if workdir is None
        else open_python_workdir(workdir, job, method, seeds)
    ) as folder:
        if folder and job.grid and not folder.records(job).keys() >= set(specs):
            # A report tells by the request whether the sweep was stopped.
            request = {**folder.config, "seeds": [int(seed) for seed in seeds]}
            folder.update(request=request, selection=[])
        for cohort in run_job(job, specs, callbacks, folder):
            parts.append((cohort.state(), cohort.scores, np.full(len(cohort.specs), cohort.task)))
            recorded.append((cohort.recorded, np.full(cohort.scores.test.shape[:2], np.nan)))
            order += cohort.specs
            updates = max(updates, cohort.updates)
            timing.update(cohort.timing)
        if folder and job.grid and not is_unfinished(folder.results):
            folder.update(selection=winners(folder.results))
    job.compiled.clear()  # The outcome keeps the job, but needs none of its device memory.
    places = {spec: row for row, spec in enumerate(order)}
    rows, names = [places[spec] for spec in specs], {name for own, _ in recorded for name in own}
    state, scores, learned = _gather(parts, rows)
    outcome = Outcome(
        seeds=tuple(spec.seed for spec in specs),
        settings=tuple(spec.settings for spec in specs),
        state=state,
        scores=scores.test,
        initial_scores=scores.initial,
        validation_scores=scores.validation,
        updates=updates,
        timing=dict(timing),
        recorded=_gather([{n: own.get(n, blank) for n in names} for own, blank in recorded], rows),
    )
    vars(outcome)["_trained"] = lambda run: trained_run(
        job, specs[run], state, run, learned_scores(scores, run, learned[run])
    )
    return outcome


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
    runs_at_once: int | None = None,
    callbacks: Iterable[Callback] = (),
    workdir: str | os.PathLike[str] | None = None,
) -> Outcome:
    """Learns the stream's tasks in turn and tests on all of them after each, on every device.

    It is `Recipe.sweep` for a learner that you have built yourself. Its `Problem` scales the
    inputs, and a regression's targets stay as they are.

    Examples:
        >>> import bcl_jax, optax
        >>> stream = bcl_jax.task_stream(bcl_jax.sine_tasks(2, examples=64))
        >>> problem = bcl_jax.Recipe(scenario="task").problem(stream)
        >>> learner = lambda rate: bcl_jax.finetune(problem, optax.sgd(rate))
        >>> outcome = bcl_jax.train(learner, stream, seeds=range(3), grid={"rate": [0.001, 0.01]})
        >>> outcome.scores.shape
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
        runs_at_once: the most runs that train side by side. By default, as many as fit.
        callbacks: hear of training as it goes, and may stop it.
        workdir: a folder or a bucket's URL for checkpoints, curves and results. The same call goes
            on from it, and `bcl-jax report` shows it, with the folder's name as the method's.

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
    callbacks = checked_callbacks(callbacks, workdir)
    folder = None if workdir is None else user_path(workdir, "the workdir")
    job = make_job(
        make_learner,
        as_stream(stream),
        grid or {},
        epochs=epochs,
        batch_size=batch_size,
        steps=steps,
        shuffle=shuffle,
        scoring=scoring,
        runs_at_once=runs_at_once,
    )
    return train_job(job, seeds, {"memory_size": None}, folder, callbacks)
