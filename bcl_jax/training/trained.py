"""One run after training: it predicts in the user's labels, learns further tasks, and is saved."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError, check_count, errors_in
from bcl_jax.common.files import user_path
from bcl_jax.common.seeds import seed_key
from bcl_jax.data.arrays import conform
from bcl_jax.data.building import append_to_past, join_datasets, with_earlier_labels
from bcl_jax.data.labels import Label, is_dropped
from bcl_jax.data.preparation import pad_stream
from bcl_jax.data.streams import PastTasks, Stream, first_inputs, is_transformed
from bcl_jax.learning.learner import Learner, State
from bcl_jax.learning.scenario import Scenario, outputs_of
from bcl_jax.models.network import Weights
from bcl_jax.sources.arrays import clean_targets
from bcl_jax.sources.dataset import Pair
from bcl_jax.sources.encoders import encoder_of
from bcl_jax.sources.labels import align_labels
from bcl_jax.sources.later import read_examples, read_inputs, read_tasks, reading_after
from bcl_jax.sources.pairs import Reading
from bcl_jax.sources.streams import task_stream
from bcl_jax.store.learner_file import write_learner
from bcl_jax.store.snapshots import RunSpec, Scores, Snapshot, as_one_run, of_run
from bcl_jax.training import calibration, corrections, growth
from bcl_jax.training.calibration import Confidences, Deferred
from bcl_jax.training.callbacks import Callback, Event, checked_callbacks
from bcl_jax.training.growth import LearnerFactory, ProgramCache
from bcl_jax.training.inference import Inference
from bcl_jax.training.job import Job, TrainingOptions, make_job
from bcl_jax.training.loop import run_sweep

Tasks = Stream | Iterable[Any]
"""A stream, or what `task_stream` takes."""
DIVERGED = "Training diverged: the loss is not finite. Lower the learning rate."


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

    Made by `Recipe.fit`, `load`, `Outcome.trained` or `load_run`.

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
        scores: `scores[t, j]` is the test score on task j after learning task t. No test data is
            kept, so it is NaN unless the call that learned task t was given task j's.
    """

    learner: Learner
    state: State
    scores: np.ndarray
    _past: PastTasks
    _seed: int
    _options: TrainingOptions
    _factory: LearnerFactory | None = None
    _programs: ProgramCache = dataclasses.field(default_factory=ProgramCache)
    _confidences: Deferred = dataclasses.field(default_factory=Deferred)

    @property
    def weights(self) -> Weights:
        """The network's parameters, the frozen ones included, and its statistics."""
        return self.learner.problem.complete(self.learner.weights(self._inference.ready))

    @property
    def metrics(self) -> tuple[str, ...]:
        """The name of the score of each task so far."""
        return tuple(head.metric for head in self._past.heads)

    def learn(
        self,
        tasks: Tasks,
        *,
        earlier_tests: Sequence[Pair | None] | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> "Trained":
        """Learns further tasks, whose labels may be new, known or both.

        A model that the `Recipe` has as a class or function grows as it needs to, with room to
        spare. So after the first call, those of similar size compile nothing.

        Args:
            tasks: a stream, or a list. A list's tasks have any form that `task_stream` takes, and
                are read as the first task was.
            earlier_tests: for each task learned so far, its test examples or None. They
                fill in the new rows of `scores`, and any gap in the last row so far.
            callbacks: hear of training as it goes, and may stop it.

        Returns:
            The learner after those tasks. This one stays as it is.

        Raises:
            UserError: if the learner needs to grow and cannot, as when its model is a module of
                fixed size, or its memory is smaller than the number of tasks.
        """
        callbacks = checked_callbacks(callbacks, None)
        if not isinstance(tasks, Stream):
            one_head = self._scenario.kind == "domain"
            tasks = join_datasets(read_tasks(tasks, self._reading(), one_head))
        encoder_of(self._past.columns + tasks.columns)  # Refuses tasks of different encoders.
        scorer, earlier = _EarlierTests(self, earlier_tests), self.scores.copy()
        earlier[-1] = np.where(np.isnan(earlier[-1]), scorer.row(self), earlier[-1])
        larger, stream = self._grown_for(append_to_past(tasks, self._past, self._options.padding))
        job, spec = larger._job(stream), RunSpec(self._seed, {})
        before, start = dataclasses.replace(larger, scores=earlier), larger._start(stream)
        later_run = functools.partial(trained_run, before=before)
        for batch in run_sweep([(job, [spec])], later_run, [scorer, *callbacks], start=start):
            scores = learned_scores(batch.scores, 0, batch.task)
            trained = later_run(job, spec, batch.state(), 0, scores)
        for task, row in enumerate(scorer.rows, len(earlier)):
            trained.scores[task, : len(row)] = row
        train_due_twins(trained, stream)
        for own in self, trained:  # Or the later call in which its twin trains would compile.
            if own._confidences.waiting:
                own._inference.compile()
        return trained

    @property
    def _scenario(self) -> Scenario:
        return self.learner.problem.scenario

    def _start(self, stream: Stream) -> Snapshot:
        return Snapshot(0, 0, as_one_run(self.state), Scores.blank(1, stream))

    def drop(self, label: Label) -> "Trained":
        """Takes a class out of all tasks, with its stored examples. `learn` can teach it anew.

        What a network has learned from it stays in the weights. docs/classifiers.md has the rest.

        Args:
            label: the class.

        Returns:
            The learner without it. This one stays as it is.
        """
        if self._factory is None:
            raise UserError("Only a learner from a Recipe or a config can drop a class.")
        scenario, past = corrections.dropped(self._scenario, self._past, label)
        learner = self._factory.learner(growth.on_scenario(self.learner.problem, scenario))
        state = corrections.state_after_drop(learner, self.state, seed_key(self._seed, "end_task"))
        return dataclasses.replace(
            self, learner=learner, state=state, _past=past, _programs=ProgramCache()
        )

    def rename(self, label: Label, new: Label) -> "Trained":
        """Gives a class another label, in all tasks.

        Args:
            label: the class.
            new: a label that no other class has.

        Returns:
            The learner with the new label. This one stays as it is.
        """
        scenario, past = corrections.renamed(self._scenario, self._past, label, new)
        learner = self.learner._replace(problem=growth.on_scenario(self.learner.problem, scenario))
        return dataclasses.replace(self, learner=learner, _past=past)

    def _reading(self, task: int | None = None) -> Reading:
        """How to read further data, with the labels of one task or of all."""
        heads = self._past.heads if task is None else self._past.heads[task : task + 1]
        return reading_after(heads, self._past.columns, self.learner.problem.example)

    def _grown_for(self, stream: Stream) -> tuple["Trained", Stream]:
        """This learner with outputs for the stream's classes, and the stream as it takes it."""
        problem, factory = self.learner.problem, self._factory
        if growth.fits_reserved_heads(problem.scenario, stream):
            return self, stream
        if factory is None:
            raise UserError(
                "This learner has no room for these tasks, and only one from a Recipe or a config "
                "can grow. Give its Scenario heads for them, or use Recipe.fit."
            )
        stream = with_earlier_labels(stream) if problem.scenario.kind == "domain" else stream
        needed = growth.extended_scenario(problem.scenario, stream)
        if scenario := growth.in_same_shapes(problem.scenario, needed):
            learner = factory.learner(growth.on_scenario(problem, scenario))
            return dataclasses.replace(self, learner=learner), stream
        x = conform(first_inputs(stream, 8), "inputs", problem.example.shape, problem.example.dtype)
        learner, state = growth.grow(
            factory, self.learner, self.state, needed, self._past.heads, self._seed, x
        )
        return dataclasses.replace(
            self, learner=learner, state=state, _programs=ProgramCache()
        ), stream

    @functools.cached_property
    def _inference(self) -> Inference:
        traced, last = growth.traced_learner(self._factory, self.learner), len(self._past.heads) - 1
        return Inference(traced, self.state, self._seed, last, self._programs)

    def _job(self, stream: Stream) -> Job:
        make_learner, settings, built_in = self._inference.traced
        example = self.learner.problem.example
        padded = pad_stream(stream, functools.partial(self._programs.padded_size, example))
        job = make_job(
            make_learner, padded, self._options, factory=self._factory, shared_settings=settings
        )
        if is_transformed(stream):  # Its permutations or angles are part of its programs.
            return job
        fixed = job.counts.capacity, job.last_competing(None), built_in
        return dataclasses.replace(job, compiled=self._programs.compiled.setdefault(fixed, {}))

    def outputs(self, x: Any) -> np.ndarray:
        """All of the network's outputs, or those of the method's own prediction rule.

        Args:
            x: as in `predict`.

        Returns:
            `[examples, outputs]`: logits, or a regression's values in your units. See
                `output_labels`.
        """
        problem = self.learner.problem
        x = read_inputs(x, self._past, problem.example, self._options.padding)
        raw = self._inference.logits(x)
        outputs = raw.copy()
        for task, scale in enumerate(self._past.target_scales):
            if scale.std:
                units = outputs_of(problem.scenario, task, self._past.heads[task])
                outputs[:, units] = scale.unscaled(raw[:, units])
        return outputs

    def _tasks(self, task: int | None) -> list[int]:
        """The tasks whose outputs compete."""
        kind, heads = self._scenario.kind, self._past.heads
        if task is not None:
            check_count("task", task, 0, len(heads) - 1)
            if heads[task].labels and all(map(is_dropped, heads[task].labels)):
                raise UserError(f"All classes of task {task} have been dropped.")
            return [task]
        if kind == "class":
            return list(range(len(heads)))
        last = heads[-1].labels
        if kind == "domain" and all(head.labels == last[: head.size] for head in heads):
            return [len(heads) - 1]
        if len(set(heads) if kind == "domain" else heads) == 1:
            return [0]
        raise UserError(f"Say which task these examples are of: task=0 to {len(heads) - 1}.")

    def _columns(self, tasks: list[int]) -> tuple[np.ndarray, list[Label]]:
        """The outputs of some tasks, and their labels. A regression has none."""
        scenario, heads = self._scenario, self._past.heads
        units = np.concatenate([outputs_of(scenario, t, heads[t]) for t in tasks])
        labels = [label for t in tasks for label in heads[t].labels]
        firsts = np.sort(np.unique(units, return_index=True)[1])  # Tasks may share outputs.
        firsts = firsts[[not (labels and is_dropped(labels[first])) for first in firsts]]
        return units[firsts], [labels[first] for first in firsts] if labels else []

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
            One label per output, and None for one that is reserved, dropped or a regression's.
        """
        scenario, every = self._scenario, range(len(self._past.heads))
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

    def predict(self, x: Any, task: int | None = None) -> np.ndarray:
        """Each example's label. For a regression, its value or row of values.

        Args:
            x: inputs as they were given for training, such as texts for an encoder, a table or
                its file. No stream's permutation or rotation is applied.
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
        mixed = len({isinstance(label, str) for label in labels}) > 1
        return np.array(labels, object if mixed else None)[outputs.argmax(axis=1)]

    def probabilities(self, x: Any, task: int | None = None) -> np.ndarray:
        """Calibrated probabilities of the classes learned so far.

        They are the softmax of `outputs` at a temperature, added up over outputs that share a
        label. The first call after training takes up to as long again to find that temperature.

        Args:
            x: as in `predict`.
            task: as in `predict`.

        Returns:
            `[examples, classes]`, in the order of `labels(task)`. Each row sums to 1.
        """
        units, classes, labels = self._classes(task)
        logits = self.learner.link(self.outputs(x)[:, units])
        shares = calibration.softmax(logits, self._confidences().temperature)
        totals = np.zeros((len(labels), len(shares)), shares.dtype)
        np.add.at(totals, classes, shares.T)
        return totals.T

    def evaluate(self, x: Any, y: ArrayLike | None = None, task: int | None = None) -> Evaluation:
        """Compares `predict` with the true labels.

        Args:
            x: as in `predict`. Without `y`, a data set in any form, such as a table's file. Its
                test examples count if it has any.
            y: their labels, all among `labels(task)`. A one-hot frame is read by column name.
            task: as in `predict`.

        Returns:
            The accuracy, that on each class, and the confusion matrix.
        """
        units, classes, labels = self._classes(task)
        if y is None:
            x, y = read_examples(x, self._reading(task))
        own = slice(None) if task is None else slice(task, task + 1)
        y = align_labels(y, "labels", labels, self._past.columns[own])
        predicted = classes[self.outputs(x)[:, units].argmax(axis=1)]
        if len(y) != len(predicted):
            raise UserError(f"There are {len(predicted)} inputs, but {len(y)} labels.")
        confusion = np.zeros((len(labels), len(labels)), int)
        np.add.at(confusion, (y, predicted), 1)
        counts = confusion.sum(axis=1)
        per_class = confusion.diagonal() / np.where(counts, counts, np.nan)
        return Evaluation(float(confusion.trace() / len(y)), labels, per_class, confusion)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, atomically, for `load`. It holds any stored training examples too.

        Args:
            path: the file.
        """
        path, padding = user_path(path, "the file"), self._options.padding
        learned = self.learner, self.state, self.scores, self._past, self._seed
        recipe = self._factory.recipe() if self._factory else None
        write_learner(path, *learned, padding, recipe, self._confidences())


class _EarlierTests(Callback):
    """Scores the tasks from before a call of `learn`, as each of its own ends."""

    def __init__(self, trained: Trained, tests: Sequence[Pair | None] | None) -> None:
        count = len(trained._past.heads)
        tests = [None] * count if tests is None else tests
        if not isinstance(tests, Sequence) or len(tests) != count or isinstance(tests, str):
            raise UserError(
                f"earlier_tests must list (x, y) or None for each of the {count} tasks so far."
            )
        self.tests, self.rows = list(tests), list[np.ndarray]()
        for task, test in enumerate(tests):  # Files are read once, and scored after every task.
            if test is not None:
                with errors_in(f"earlier_tests[{task}]"):
                    self.tests[task] = read_examples(test, trained._reading(task))

    def row(self, trained: Trained) -> np.ndarray:
        return np.array([_score(trained, task, test) for task, test in enumerate(self.tests)])

    def on_task_end(self, event: Event) -> None:
        if any(test is not None for test in self.tests):
            self.rows.append(self.row(event.trained()))


def _score(trained: Trained, task: int, test: Pair | None) -> float:
    if test is None:
        return np.nan
    (x, y), scenario = test, trained._scenario
    with errors_in(f"earlier_tests[{task}]"):
        if not scenario.regressions[task]:
            return trained.evaluate(x, y, None if scenario.kind == "class" else task).accuracy
        names, predicted = trained._past.columns[task].labels, trained.predict(x, task)
        targets = clean_targets(y, "targets", names)
        if targets.size != predicted.size or len(targets) != len(predicted):
            raise UserError(
                f"There are {predicted.shape} predictions, but {targets.shape} targets."
            )
        return float(np.mean((predicted.reshape(targets.shape) - targets) ** 2))


def as_stream(tasks: Tasks) -> Stream:
    return tasks if isinstance(tasks, Stream) else task_stream(tasks)


def learned_scores(scores: Scores, run: int, tasks: int) -> np.ndarray:
    """A run's row of test scores for each of the `tasks` that it has learned."""
    if not scores.healthy[run]:
        raise UserError(DIVERGED)
    return scores.test[run, :tasks]


def _measure_confidences(
    trained: Trained, job: Job, spec: RunSpec, tasks: int, before: Trained | None
) -> Confidences:
    """Adds examples held out of the job's first tasks to the sums of the learner `before` it."""
    sums, scenario = before._confidences() if before else Confidences(), trained._scenario
    # One process of several cannot train alone, as it would if it alone saves.
    if not tasks or scenario.regressions.all() or jax.process_count() > 1:
        return sums
    # A learner that had seen fewer examples needed another temperature.
    sums = sums.discounted((sum(job.stream.past.sizes) / sum(trained._past.sizes)) ** 2)
    if job.stream.has_validation:
        held = job.stream.first(job.stream.heads_after(tasks))._splits["validation"]
    else:
        job, held = calibration.twin_job(job, tasks)
        if not any(len(rows) for rows, _ in held.tasks):
            return sums
        start = before._start(job.stream) if before else None
        for batch in run_sweep([(job, [spec])], trained_run, start=start):
            trained = dataclasses.replace(trained, state=of_run(batch.state(), 0))
    for task, x, y in calibration.held_examples(job.stream, held, spec.seed):
        units = trained._classes(None if scenario.kind == "class" else task)[0]
        logits = trained.learner.link(trained._inference.logits(x, sizes=())[:, units])
        true = outputs_of(scenario, task, trained._past.heads[task])[y]
        if np.isfinite(logits).all():  # A twin may have diverged.
            sums = sums.add(logits, units[logits.argmax(axis=1)] == true)
    return sums


def train_due_twins(trained: Trained, stream: Stream) -> None:
    """Trains the calibration's twins that cannot wait until the caller asks for probabilities."""
    if calibration.is_on_disk(stream):
        trained._confidences()
    trained._confidences.catch_up()


def trained_run(
    job: Job,
    spec: RunSpec,
    states: State,
    run: int,
    scores: np.ndarray,
    before: Trained | None = None,
) -> Trained:
    """Row `run` of a job's `states`, which has learned one task for each row of `scores`.

    A job of `Trained.learn` goes on from the learner `before` it.
    """
    stream, earlier = job.stream, before.scores if before else np.zeros((0, 0))
    rows, columns = earlier.shape
    heads = stream.heads[: stream.heads_after(len(scores))]
    whole = np.pad(scores[:, : len(heads)], ((rows, 0), (columns, 0)), constant_values=np.nan)
    whole[:rows, :columns] = earlier
    past = PastTasks(
        stream.past.heads + heads,
        stream.past.sizes + stream.sizes[: len(scores)],
        stream.past.columns + stream.columns[: len(heads)],
        stream.past.target_scales + stream.target_scales[: len(heads)],
    )
    learner = job.make_learner(**spec.settings) if spec.settings else job.learner
    factory = job.factory and job.factory.at(spec.settings)
    state, programs = of_run(states, run), before._programs if before else ProgramCache()
    trained = Trained(learner, state, whole, past, spec.seed, job.options, factory, programs)
    measure = functools.partial(_measure_confidences, trained, job, spec, len(scores), before)
    return dataclasses.replace(
        trained, _confidences=Deferred(measure, before._confidences if before else None)
    )
