"""One run after training: it predicts in the user's labels, learns further tasks, and is saved."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.files import pack, unpack, write_bytes
from bcl_jax.data.inputs import clean_inputs, conform, pad_images
from bcl_jax.data.labels import Head
from bcl_jax.data.streams import Past, Stream, following, task_stream
from bcl_jax.learning.learner import Learner, State
from bcl_jax.learning.scenario import Scenario
from bcl_jax.models.network import Weights
from bcl_jax.training.cohort import Cohort, Progress
from bcl_jax.training.job import RunSpec, make_job
from bcl_jax.training.memory_estimate import estimate_footprint
from bcl_jax.training.programs import EVALUATION_BATCH
from bcl_jax.training.snapshots import Scores, Snapshot, from_leaves, named_leaves

FORMAT = 1


class Saved(NamedTuple):
    """All of a `Trained` but its code."""

    scenario: Scenario
    example: jax.ShapeDtypeStruct
    mean: np.ndarray
    std: np.ndarray
    padding: int
    past: Past
    seed: int
    scores: np.ndarray
    leaves: dict[str, np.ndarray]


_ARRAYS = ("mean", "std", "scores", "leaves")


def write_saved(path: Path, saved: Saved) -> None:
    about = {
        "scenario": saved.scenario.kind,
        "heads": saved.scenario.heads,
        "shape": saved.example.shape,
        "dtype": saved.example.dtype.name,
        "padding": saved.padding,
        "learned": saved.past.heads,
        "sizes": saved.past.sizes,
        "seed": saved.seed,
    }
    arrays = {name: getattr(saved, name) for name in _ARRAYS}
    write_bytes(path, pack({"format": FORMAT, "about": json.dumps(about, default=int), **arrays}))


def _heads(rows: list[list]) -> tuple[Head, ...]:
    return tuple(Head(size, regression, tuple(labels)) for size, regression, labels in rows)


def read_saved(path: Path) -> Saved:
    try:
        fields = unpack(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise UserError(f"{path} is damaged, or was not written by Trained.save.") from None
    if fields["format"] > FORMAT:
        raise UserError(f"{path} has format {fields['format']}, which needs a newer bcl_jax.")
    about = json.loads(fields["about"])
    return Saved(
        scenario=Scenario(about["scenario"], _heads(about["heads"])),
        example=jax.ShapeDtypeStruct(tuple(about["shape"]), np.dtype(about["dtype"])),
        padding=about["padding"],
        past=Past(_heads(about["learned"]), tuple(about["sizes"])),
        seed=about["seed"],
        **{name: fields[name] for name in _ARRAYS},
    )


Tasks = Stream | Iterable[Any]
"""A stream, or what `task_stream` takes."""


def as_stream(tasks: Tasks) -> Stream:
    return tasks if isinstance(tasks, Stream) else task_stream(tasks)


def restored_state(learner: Learner, leaves: Mapping[str, np.ndarray]) -> State:
    """One run's state on the default device, from leaves with a run axis of length 1."""
    like = jax.eval_shape(lambda: jax.vmap(learner.init)(jax.random.key(0)[None]))
    return jax.tree.map(lambda leaf: jax.device_put(leaf[0]), from_leaves(leaves, like))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trained:
    """A learner with what it has learned. Made by `Recipe.fit`, `Recipe.load` or `load_run`.

    Attributes:
        learner: the method.
        state: its state, with the optimiser's and any memory.
        scores: `scores[t, j]` is the test score on task j after learning task t. It is NaN if the
            two came in different calls, since no test data is kept.
    """

    learner: Learner
    state: State
    scores: np.ndarray
    _past: Past
    _seed: int
    _schedule: Mapping[str, Any]
    _padding: int = 0

    @property
    def weights(self) -> Weights:
        """The network's parameters and statistics."""
        return self.learner.weights(self.state)

    @property
    def metrics(self) -> tuple[str, ...]:
        """The name of the score of each task so far."""
        return tuple(head.metric for head in self._past.heads)

    def _leaves(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(leaf)[None] for name, leaf in named_leaves(self.state).items()}

    def learn(
        self, tasks: Tasks, *, on_progress: Callable[[Progress], None] = lambda progress: None
    ) -> "Trained":
        """The learner after a list of further tasks, in its reserved heads. This one stays."""
        stream = following(as_stream(tasks), self._past, self._padding)
        job = make_job(lambda: self.learner, stream, {}, **self._schedule)
        estimate_footprint(job)
        start = Snapshot(0, 0, self._leaves(), Scores.blank(1, stream), {})
        cohort = Cohort(job, [RunSpec(self._seed, {})], start if self._past.heads else None)
        for progress in cohort.chunks():
            on_progress(progress)
        if not cohort.scores.healthy.all():
            raise UserError("Training diverged: the loss is not finite. Lower the learning rate.")
        (rows, columns), new = self.scores.shape, cohort.scores.test[0]
        scores = np.pad(new, ((rows, 0), (columns, 0)), constant_values=np.nan)
        scores[:rows, :columns] = self.scores
        return dataclasses.replace(
            self,
            state=restored_state(self.learner, cohort.snapshot().leaves),
            scores=scores,
            _past=Past(self._past.heads + stream.heads, self._past.sizes + stream.sizes),
        )

    @functools.cached_property
    def _apply(self) -> Callable[[Weights, np.ndarray], jax.Array]:
        problem = self.learner.problem
        return jax.jit(lambda weights, x: problem.predict(weights, problem.inputs(x)))

    def outputs(self, x: ArrayLike) -> np.ndarray:
        """All the network's outputs, for inputs that are like those it was trained on."""
        example = self.learner.problem.example
        x = pad_images(clean_inputs(x, "inputs"), self._padding)
        x, weights = conform(x, "inputs", example.shape, example.dtype), self.weights
        starts = range(0, len(x), EVALUATION_BATCH)
        return np.concatenate([self._apply(weights, x[i : i + EVALUATION_BATCH]) for i in starts])

    def predict(self, x: ArrayLike, task: int | None = None) -> np.ndarray:
        """Each example's label. For a regression, its value or row of values.

        Args:
            x: inputs as they were given for training. No stream's permutation or turn is applied.
            task: the task that they belong to, counted from 0. The class scenario needs none, nor
                does the domain scenario if all tasks have the same labels.
        """
        scenario, heads = self.learner.problem.scenario, self._past.heads
        if task is not None:
            check_count("task", task, 0, len(heads) - 1)
            tasks = [task]
        elif scenario.kind == "class":
            tasks = list(range(len(heads)))
        elif len(set(heads) if scenario.kind == "domain" else heads) == 1:
            tasks = [0]
        else:
            raise UserError(f"Say which task these examples are of: task=0 to {len(heads) - 1}.")
        units = np.concatenate([scenario.starts[t] + np.arange(heads[t].size) for t in tasks])
        outputs = self.outputs(x)[:, units]
        if heads[tasks[0]].regression:
            return outputs[:, 0] if len(units) == 1 else outputs
        labels = [label for t in tasks for label in heads[t].labels]
        mixed = len(set(map(type, labels))) > 1
        return np.array(labels, object if mixed else None)[outputs.argmax(axis=1)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, atomically, for `Recipe.load`. It holds any stored examples too."""
        problem = self.learner.problem
        moments = np.asarray(problem.mean, float), np.asarray(problem.std, float)
        saved = Saved(
            problem.scenario,
            problem.example,
            *moments,
            self._padding,
            self._past,
            self._seed,
            self.scores,
            self._leaves(),
        )
        write_saved(Path(path).expanduser(), saved)
