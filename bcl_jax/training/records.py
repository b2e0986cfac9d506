"""What a workdir keeps of finished runs: their records and their confusion matrices."""

from collections.abc import Sequence

import jax
import numpy as np

from bcl_jax.common.files import plain_numbers
from bcl_jax.common.pytrees import PyTree, tree_bytes
from bcl_jax.data.streams import tested_tasks
from bcl_jax.learning.scenario import outputs_of
from bcl_jax.store.confusion import Confusion
from bcl_jax.store.results import RunRecord
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.training import metrics
from bcl_jax.training.cohort import Cohort
from bcl_jax.training.job import Job


def _bytes_outside_optax(node: PyTree, counted: bool = True) -> int:
    """Those of the leaves whose nearest named tuple is not optax's. A penalty lies inside one."""
    if isinstance(node, jax.ShapeDtypeStruct):
        return counted * tree_bytes(node)
    if hasattr(node, "_fields"):
        counted = not type(node).__module__.startswith("optax.")
    children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
    return sum(_bytes_outside_optax(child, counted) for child in children)


def stored_bytes(job: Job) -> int:
    """What a run keeps of the past: its state, less one network and the optimisers' own."""
    learner, key = job.learner, jax.eval_shape(lambda: jax.random.key(0))
    state, weights = jax.eval_shape(lambda key: (learner.init(key), learner.problem.init(key)), key)
    merged = len(job.stream) < len(job.stream.heads)
    data = merged * job.stream.sizes[0] * tree_bytes(learner.problem.example)
    return data + max(_bytes_outside_optax(state) - tree_bytes(weights), 0)


def _anytime(cohort: Cohort) -> np.ndarray:
    """Each run's anytime accuracy, or NaN unless its curve covers every task."""
    stream, points = cohort.job.stream, cohort.points
    tasks, steps = ([int(point[name][0]) for point in points] for name in ("task", "total_step"))
    if len(set(tasks)) < len(stream):
        return np.full(len(cohort.specs), np.nan)
    scores = np.stack([point["scores"] for point in points], axis=1)
    latest = [stream.heads_after(task + 1) - 1 for task in tasks]
    return metrics.anytime_accuracy(scores, stream.test_sizes, steps=steps, tasks=latest)


def run_records(cohort: Cohort, rows: Sequence[int], environment: int) -> list[RunRecord]:
    """The records of some runs of a finished cohort."""
    job, names, sizes = cohort.job, cohort.job.stream.metrics, cohort.job.stream.test_sizes
    stored, anytime = stored_bytes(job), _anytime(cohort)

    def record(row: int) -> RunRecord:
        initial, scores, validation, healthy = (column[row] for column in cohort.scores)

        def pooled(value: np.ndarray) -> float | None:
            """Accuracies and errors cannot be pooled."""
            return plain_numbers(value) if healthy and len(set(names)) == 1 else None

        run = RunRecord(
            seed=cohort.specs[row].seed,
            overrides=job.overrides_of(cohort.specs[row]),
            status="ok" if healthy else "diverged",
            updates=cohort.updates,
            scoring=job.scoring,
            revision=cohort.revision,
            scores=plain_numbers(scores),
            initial_scores=plain_numbers(initial),
            test_sizes=list(sizes),
            final=plain_numbers(metrics.average_accuracy(scores)),
            pooled=pooled(metrics.pooled_accuracy(scores, sizes)),
            average_incremental=pooled(metrics.average_incremental_accuracy(scores, sizes)),
            anytime=pooled(anytime[row]),
            forgetting=plain_numbers(metrics.forgetting(scores, names)),
            backward_transfer=plain_numbers(metrics.backward_transfer(scores, names)),
            forward_transfer=plain_numbers(metrics.forward_transfer(scores, initial, names)),
            validation=plain_numbers(metrics.as_gains(validation, names).mean()),
            stored_bytes=stored,
            environment=environment,
        )
        if cohort.recorded:
            run["recorded"] = {k: plain_numbers(v[row]) for k, v in cohort.recorded.items()}
        return run

    return list(map(record, rows))


def _output_labels(job: Job) -> np.ndarray:
    """As text. An output that tasks share, as in the domain scenario, has all of their labels."""
    labels: dict[int, dict[str, None]] = {}
    for task, head in enumerate(job.stream.heads):
        units = outputs_of(job.learner.problem.scenario, task, head)
        for unit, label in zip(units.tolist(), head.labels, strict=True):
            labels.setdefault(unit, {})[str(label)] = None
    return np.array(["/".join(own) for own in labels.values()])


def confusions(cohort: Cohort, rows: Sequence[int]) -> dict[RunSpec, Confusion]:
    """The matrices of some finished runs that are healthy, if every task has classes and tests."""
    healthy = [row for row in rows if cohort.scores.healthy[row]]
    if (
        not healthy
        or "mse" in cohort.job.stream.metrics
        or not tested_tasks(cohort.job.stream).all()
    ):
        return {}
    labels = _output_labels(cohort.job)
    owners = cohort.job.learner.problem.scenario.owners
    true, predicted = cohort.predictions()
    # In the domain scenario a reserved output can win.
    labels = np.pad(labels, (0, max(predicted.max() + 1 - len(labels), 0)), constant_values="")

    def matrix(row: int) -> Confusion:
        shape = len(labels), len(labels)
        places = np.ravel_multi_index((true[row], predicted[row]), shape)
        cells, counts = np.unique(places, return_counts=True)
        classes, winners = np.unravel_index(cells, shape)
        return Confusion(classes, winners, counts, labels, owners[: len(labels)])

    return {cohort.specs[row]: matrix(row) for row in healthy}
