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
from bcl_jax.common.files import pack, unpack, user_path, write_bytes
from bcl_jax.common.pytrees import PyTree
from bcl_jax.common.seeds import seed_key
from bcl_jax.data.columns import Columns
from bcl_jax.data.inputs import align_inputs, conform, pad_images
from bcl_jax.data.labels import Head, Label, places, sorted_labels
from bcl_jax.data.one_hot import align_labels
from bcl_jax.data.streams import Past, Stream, following, task_stream
from bcl_jax.learning.learner import Learner, State
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.scenario import Scenario
from bcl_jax.models.network import Weights
from bcl_jax.training.callbacks import Callback, Progress, checked_callbacks
from bcl_jax.training.compiling import compile_hoisted
from bcl_jax.training.job import Job, RunSpec, make_job
from bcl_jax.training.loop import run_job
from bcl_jax.training.programs import EVALUATION_BATCH
from bcl_jax.training.snapshots import Scores, Snapshot, from_leaves, named_leaves

FORMAT = 1
"""That of a saved learner, which docs/checkpoints.md describes."""

Tasks = Stream | Iterable[Any]
"""A stream, or what `task_stream` takes."""


class Evaluation(NamedTuple):
    """What `Trained.evaluate` finds."""

    accuracy: float
    """The share of all examples that got their own label."""
    labels: tuple[Label, ...]
    """The classes, in the order of the two arrays."""
    per_class: np.ndarray
    """The accuracy on each class's examples, or NaN if it has none."""
    confusion: np.ndarray
    """`confusion[i, j]` counts the examples of class i that were predicted as class j."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trained:
    """A learner with what it has learned.

    Made by `Recipe.fit`, `Recipe.load`, `Outcome.trained` or `load_run`.

    Examples:
        >>> import bcl_jax, optax
        >>> pets = [[0.0], [1.0]], ["cat", "dog"]
        >>> recipe = bcl_jax.Recipe(method=bcl_jax.finetune, epochs=20)
        >>> trained = recipe.fit([(*pets, *pets)])
        >>> trained.predict([[0.9]]).tolist(), trained.labels()
        (['dog'], ('cat', 'dog'))
        >>> trained.probabilities([[0.9]]).shape
        (1, 2)
        >>> trained.evaluate(*pets).confusion.tolist()
        [[1, 0], [0, 1]]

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
    _protocol: Mapping[str, Any]
    _padding: int = 0

    @property
    def weights(self) -> Weights:
        """The network's parameters, the frozen ones included, and its statistics."""
        return self.learner.problem.complete(self.learner.weights(self._ready))

    @property
    def metrics(self) -> tuple[str, ...]:
        """The name of the score of each task so far."""
        return tuple(head.metric for head in self._past.heads)

    def learn(
        self,
        tasks: Tasks,
        *,
        on_progress: Callable[[Progress], None] = lambda progress: None,
        callbacks: Iterable[Callback] = (),
    ) -> "Trained":
        """Learns further tasks, in the heads that `Recipe.fit` reserved for them.

        Args:
            tasks: a stream, or what `task_stream` takes.
            on_progress: called every few seconds.
            callbacks: hear of training as it goes, and may stop it.

        Returns:
            The learner after those tasks. This one stays as it is.
        """
        callbacks = checked_callbacks(callbacks, on_progress, None)
        stream = following(as_stream(tasks), self._past, self._padding)
        past: dict[str, Any] = {"padding": self._padding, "earlier": self.scores}
        job = make_job(lambda: self.learner, stream, {}, **self._protocol, **past)
        spec = RunSpec(self._seed, {})
        start = Snapshot(0, 0, _leaves(self.state), Scores.blank(1, stream))
        (trained,) = (
            trained_run(job, spec, cohort.state(), 0, learned_scores(cohort.scores, 0))
            for cohort in run_job(job, [spec], callbacks, start=start)
        )
        return trained

    @functools.cached_property
    def _ready(self) -> State:
        """The state after the method's step before evaluation, as the scores had it."""
        if self.learner.before_evaluation is None:
            return self.state
        task = np.int32(len(self._past.heads) - 1)
        arguments = self.state, task, seed_key(self._seed, "evaluate", task)
        return compile_hoisted(self.learner.ready, arguments)(*arguments)

    @functools.cached_property
    def _programs(self) -> dict[int, Callable[..., jax.Array]]:
        return {}

    def _logits(self, x: np.ndarray) -> jax.Array:
        if len(x) not in self._programs:
            self._programs[len(x)] = compile_hoisted(self.learner.logits, (self._ready, x))
        return self._programs[len(x)](self._ready, x)

    def outputs(self, x: ArrayLike) -> np.ndarray:
        """All of the network's outputs, or those of the method's own prediction rule.

        Args:
            x: inputs as they were given for training. No stream's permutation or rotation is
                applied. A data frame's columns may come in any order.

        Returns:
            `[examples, outputs]`: logits, or a regression's values. See `output_labels`.
        """
        example = self.learner.problem.example
        x = pad_images(align_inputs(x, "inputs", self._past.columns), self._padding)
        x = conform(x, "inputs", example.shape, example.dtype)
        starts = range(0, len(x), EVALUATION_BATCH)
        return np.concatenate([self._logits(x[i : i + EVALUATION_BATCH]) for i in starts])

    def _tasks(self, task: int | None) -> list[int]:
        """The tasks whose outputs compete."""
        kind, heads = self.learner.problem.scenario.kind, self._past.heads
        if task is not None:
            check_count("task", task, 0, len(heads) - 1)
            return [task]
        if kind == "class":
            return list(range(len(heads)))
        if len(set(heads) if kind == "domain" else heads) == 1:
            return [0]
        raise UserError(f"Say which task these examples are of: task=0 to {len(heads) - 1}.")

    def _columns(self, tasks: list[int]) -> tuple[np.ndarray, list[Label]]:
        """The outputs of some tasks, and their labels. A regression has none."""
        starts, heads = self.learner.problem.scenario.starts, self._past.heads
        units = np.concatenate([starts[t] + np.arange(heads[t].size) for t in tasks])
        return units, [label for t in tasks for label in heads[t].labels]

    def _classes(self, task: int | None) -> tuple[np.ndarray, np.ndarray, tuple[Label, ...]]:
        """The competing outputs, each one's place among the distinct labels, and those labels."""
        units, labels = self._columns(self._tasks(task))
        if not labels:
            raise UserError("That task is a regression, which has no classes. Use predict.")
        index = {label: place for place, label in enumerate(dict.fromkeys(labels))}
        return units, np.array([index[label] for label in labels]), tuple(index)

    def output_labels(self, task: int | None = None) -> tuple[Label | None, ...]:
        """The label of each column of `outputs`.

        Args:
            task: gives that task's labels alone. The domain scenario needs it if tasks differ in
                their labels.

        Returns:
            One label per output, and None for an output that is reserved or a regression's.
        """
        scenario, every = self.learner.problem.scenario, range(len(self._past.heads))
        named: dict[int, Label] = {}
        for t in every if task is None and scenario.kind == "task" else self._tasks(task):
            named.update(zip(*self._columns([t]), strict=False))
        return tuple(map(named.get, range(scenario.outputs)))

    def labels(self, task: int | None = None) -> tuple[Label, ...]:
        """The classes learned so far, in the order of the columns of `probabilities`.

        Args:
            task: as in `predict`.

        Returns:
            Each label once.
        """
        return self._classes(task)[2]

    def predict(self, x: ArrayLike, task: int | None = None) -> np.ndarray:
        """Each example's label. For a regression, its value or row of values.

        Args:
            x: inputs as they were given for training. No stream's permutation or rotation is
                applied. A data frame's columns may come in any order.
            task: lets only that task's outputs compete, counted from 0. The task scenario needs it,
                as does the domain scenario if tasks differ in their labels. In the class scenario
                leave it out, or the result is task-incremental and hides forgetting.

        Returns:
            One entry per example.
        """
        units, labels = self._columns(self._tasks(task))
        outputs = self.outputs(x)[:, units]
        if not labels:
            return outputs[:, 0] if len(units) == 1 else outputs
        mixed = len(set(map(type, labels))) > 1
        return np.array(labels, object if mixed else None)[outputs.argmax(axis=1)]

    def probabilities(self, x: ArrayLike, task: int | None = None) -> np.ndarray:
        """The softmax over the classes learned so far. Outputs that share a label are added up.

        Args:
            x: as in `predict`.
            task: as in `predict`.

        Returns:
            `[examples, classes]`, in the order of `labels(task)`. Each row sums to 1.
        """
        units, classes, labels = self._classes(task)
        shares = np.asarray(jax.nn.softmax(self.outputs(x)[:, units]))
        totals = np.zeros((len(labels), len(shares)), shares.dtype)
        np.add.at(totals, classes, shares.T)
        return totals.T

    def evaluate(self, x: ArrayLike, y: ArrayLike, task: int | None = None) -> Evaluation:
        """Compares `predict` with the true labels.

        Args:
            x: as in `predict`.
            y: their labels, all among `labels(task)`. A one-hot frame is read by column name.
            task: as in `predict`.

        Returns:
            The accuracy, that on each class, and the confusion matrix.
        """
        units, classes, labels = self._classes(task)
        own = slice(None) if task is None else slice(task, task + 1)
        y = align_labels(y, "labels", self._past.heads[own], self._past.columns[own])
        predicted = classes[self.outputs(x)[:, units].argmax(axis=1)]
        if len(y) != len(predicted):
            raise UserError(f"There are {len(predicted)} inputs, but {len(y)} labels.")
        # An array that mixes the text of one task with the numbers of another holds all as text.
        as_text = y.dtype.kind == "U" and len(set(map(type, labels))) > 1
        known = tuple(map(str, labels)) if as_text else labels
        if strangers := [label for label in sorted_labels(y) if label not in set(known)]:
            whose = "learned so far" if task is None else f"of task={task}"
            raise UserError(f"Label {strangers[0]!r} is not among those {whose}: {labels[:20]}.")
        confusion = np.zeros((len(labels), len(labels)), int)
        np.add.at(confusion, (places(y, known), predicted), 1)
        counts = confusion.sum(axis=1)
        per_class = confusion.diagonal() / np.where(counts, counts, np.nan)
        return Evaluation(float(confusion.trace() / len(y)), labels, per_class, confusion)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, atomically, for `Recipe.load`. It holds any stored examples too.

        Args:
            path: the file.
        """
        problem = self.learner.problem
        about = {
            "scenario": problem.scenario.kind,
            "heads": problem.scenario.heads,
            "shape": problem.example.shape,
            "dtype": problem.example.dtype.name,
            "padding": self._padding,
            "learned": self._past.heads,
            "sizes": self._past.sizes,
            "columns": self._past.columns,
            "seed": self._seed,
        }
        fields = {
            "format": FORMAT,
            "about": json.dumps(about, default=int),
            "mean": np.asarray(problem.mean, float),
            "std": np.asarray(problem.std, float),
            "scores": self.scores,
            "leaves": _leaves(self.state),
        }
        if problem.frozen:  # The state lacks them.
            fields["weights"] = _leaves(self.weights)
        write_bytes(user_path(path, "the file"), pack(fields))


def as_stream(tasks: Tasks) -> Stream:
    return tasks if isinstance(tasks, Stream) else task_stream(tasks)


def _leaves(tree: PyTree) -> dict[str, np.ndarray]:
    """One run's arrays by path, with a run axis of length 1."""
    return {name: np.asarray(leaf)[None] for name, leaf in named_leaves(tree).items()}


def restored(init: Callable[[jax.Array], PyTree], leaves: Mapping[str, np.ndarray]) -> PyTree:
    """Arrays by path, with a leading run axis, in the structure that `init(key)` gives."""
    return from_leaves(leaves, jax.eval_shape(lambda: jax.vmap(init)(jax.random.key(0)[None])))


def _of_run(tree: PyTree, run: int) -> PyTree:
    return jax.tree.map(lambda leaf: jax.device_put(leaf[run]), tree)


def learned_scores(scores: Scores, run: int) -> np.ndarray:
    """A run's row of test scores for each task that it has learned."""
    if not scores.healthy[run]:
        raise UserError("Training diverged: the loss is not finite. Lower the learning rate.")
    return scores.test[run][~np.isnan(scores.test[run]).all(axis=1)]


def trained_run(job: Job, spec: RunSpec, states: State, run: int, scores: np.ndarray) -> Trained:
    """Row `run` of a job's `states`, which has learned one task for each row of `scores`."""
    stream, (rows, columns) = job.stream, job.earlier.shape
    heads = stream.heads[: stream.heads_after(len(scores))]
    whole = np.pad(scores[:, : len(heads)], ((rows, 0), (columns, 0)), constant_values=np.nan)
    whole[:rows, :columns] = job.earlier
    past = Past(
        stream.past.heads + heads,
        stream.past.sizes + stream.sizes[: len(scores)],
        stream.past.columns + stream.columns[: len(heads)],
    )
    return Trained(
        job.make_learner(**spec.settings) if spec.settings else job.learner,
        _of_run(states, run),
        whole,
        past,
        spec.seed,
        job.schedule.arguments | {"scoring": job.scoring},
        job.padding,
    )


def _heads(rows: list[list]) -> tuple[Head, ...]:
    return tuple(Head(size, regression, tuple(labels)) for size, regression, labels in rows)


def _saved_past(about: Mapping[str, Any]) -> Past:
    heads = _heads(about["learned"])
    # Earlier versions saved no names, so their learners take columns by position.
    names = about.get("columns", [Columns()] * len(heads))
    columns = tuple(Columns(tuple(inputs), tuple(labels)) for inputs, labels in names)
    return Past(heads, tuple(about["sizes"]), columns)


def load_trained(
    path: Path,
    make_problem: Callable[..., Problem],
    make_learner: Callable[[Problem], Learner],
    protocol: Mapping[str, Any],
) -> Trained:
    """The inverse of `Trained.save`, given the code that the file lacks."""
    try:
        fields = unpack(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise UserError(f"{path} is damaged, or was not written by Trained.save.") from None
    if fields["format"] > FORMAT:
        raise UserError(f"{path} has format {fields['format']}, which needs a newer bcl_jax.")
    about = json.loads(fields["about"])
    scenario = Scenario(about["scenario"], _heads(about["heads"]))
    example = jax.ShapeDtypeStruct(tuple(about["shape"]), np.dtype(about["dtype"]))
    problem = make_problem(scenario, example, fields["mean"], fields["std"])
    if "weights" in fields:
        whole = restored(dataclasses.replace(problem, trainable=None).init, fields["weights"])
        problem = dataclasses.replace(problem, initial=_of_run(whole, 0))
    learner, past = make_learner(problem), _saved_past(about)
    state = _of_run(restored(learner.init, fields["leaves"]), 0)
    return Trained(
        learner, state, fields["scores"], past, about["seed"], protocol, about["padding"]
    )
