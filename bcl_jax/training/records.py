"""What a workdir keeps of finished runs: their records and their confusion matrices."""

from collections.abc import Sequence

import jax
import numpy as np

from bcl_jax.common.files import plain_numbers
from bcl_jax.common.pytrees import PyTree, tree_bytes
from bcl_jax.data.streams import tested_tasks
from bcl_jax.learning.problem import weight_shapes
from bcl_jax.learning.scenario import outputs_of
from bcl_jax.store.arrays import Confusion, write_confusion, write_images
from bcl_jax.store.checkpoints import CheckpointFolder, find_checkpoint_folders
from bcl_jax.store.results import GroupTime, RunRecord
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.store.workdir import Workdir, environment
from bcl_jax.training import metrics
from bcl_jax.training.job import Job
from bcl_jax.training.run_batch import RunBatch


def _bytes_outside_optax(node: PyTree, counted: bool = True) -> int:
    """The bytes of the leaves whose nearest named tuple is not optax's, such as a penalty's."""
    if isinstance(node, jax.ShapeDtypeStruct):
        return counted * tree_bytes(node)
    if hasattr(node, "_fields"):
        counted = not type(node).__module__.startswith("optax.")
    children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
    return sum(_bytes_outside_optax(child, counted) for child in children)


def stored_bytes(job: Job) -> int:
    """What a run keeps of the past: its state, less one network and the optimisers' own."""
    state, weights = job.state_shapes, weight_shapes(job.learner.problem)
    merged = len(job.stream) < len(job.stream.heads)
    data = merged * job.stream.sizes[0] * tree_bytes(job.learner.problem.example)
    return data + max(_bytes_outside_optax(state) - tree_bytes(weights), 0)


def _anytime(batch: RunBatch) -> np.ndarray:
    """Each run's anytime accuracy, or NaN unless its curve covers every task."""
    stream, points = batch.job.stream, batch.points
    tasks, steps = ([int(point[name][0]) for point in points] for name in ("task", "total_step"))
    if len(set(tasks)) < len(stream):
        return np.full(len(batch.specs), np.nan)
    scores = np.stack([point["scores"] for point in points], axis=1)
    latest = [stream.heads_after(task + 1) - 1 for task in tasks]
    return metrics.anytime_accuracy(scores, stream.test_sizes, steps=steps, tasks=latest)


def _records(batch: RunBatch, rows: Sequence[int], environment: int) -> list[RunRecord]:
    """The records of some runs of a finished batch."""
    job, names, sizes = batch.job, batch.job.stream.metrics, batch.job.stream.test_sizes
    stored, anytime = stored_bytes(job), _anytime(batch)

    def record(row: int) -> RunRecord:
        initial, scores, validation, healthy = (column[row] for column in batch.scores)

        def pooled(value: np.ndarray) -> float | None:
            """Accuracies and errors cannot be pooled."""
            return plain_numbers(value) if healthy and len(set(names)) == 1 else None

        run = RunRecord(
            seed=batch.specs[row].seed,
            overrides=job.group.overrides_of(batch.specs[row]),
            status="ok" if healthy else "diverged",
            updates=batch.updates,
            scoring=job.options.scoring,
            revision=batch.revision,
            scores=plain_numbers(scores),
            initial_scores=plain_numbers(initial),
            test_sizes=list(sizes),
            final=plain_numbers(metrics.average_accuracy(scores)),
            pooled=pooled(metrics.pooled_accuracy(scores, sizes)),
            average_incremental=pooled(metrics.average_incremental_accuracy(scores, sizes)),
            anytime=pooled(anytime[row]),
            forgetting=plain_numbers(metrics.forgetting(scores, names)),
            generalization=pooled(metrics.generalization(scores)),
            backward_transfer=plain_numbers(metrics.backward_transfer(scores, names)),
            forward_transfer=plain_numbers(metrics.forward_transfer(scores, initial, names)),
            validation=plain_numbers(metrics.as_gains(validation, names).mean()),
            stored_bytes=stored,
            environment=environment,
        )
        if batch.recorded:
            run["recorded"] = {k: plain_numbers(v[row]) for k, v in batch.recorded.items()}
        return run

    return list(map(record, rows))


def _output_labels(job: Job) -> np.ndarray:
    """Each output's label as text. An output that tasks share has all of their labels."""
    labels: dict[int, dict[str, None]] = {}
    for task, head in enumerate(job.stream.heads):
        units = outputs_of(job.learner.problem.scenario, task, head)
        for unit, label in zip(units.tolist(), head.labels, strict=True):
            labels.setdefault(unit, {})[str(label)] = None
    return np.array(["/".join(own) for own in labels.values()])


def _confusions(batch: RunBatch, rows: Sequence[int]) -> dict[RunSpec, Confusion]:
    """The matrices of some finished runs that are healthy, if every task has classes and tests."""
    healthy, stream = [row for row in rows if batch.scores.healthy[row]], batch.job.stream
    if not healthy or "mse" in stream.metrics or not tested_tasks(stream).all():
        return {}
    labels = _output_labels(batch.job)
    owners = batch.job.learner.problem.scenario.owners
    true, predicted = batch.predictions()
    # In the domain scenario a reserved output can win.
    labels = np.pad(labels, (0, max(predicted.max() + 1 - len(labels), 0)), constant_values="")

    def matrix(row: int) -> Confusion:
        shape = len(labels), len(labels)
        places = np.ravel_multi_index((true[row], predicted[row]), shape)
        cells, counts = np.unique(places, return_counts=True)
        classes, winners = np.unravel_index(cells, shape)
        return Confusion(classes, winners, counts, labels, owners[: len(labels)])

    return {batch.specs[row]: matrix(row) for row in healthy}


def _group_times(times: Sequence[GroupTime], batch: RunBatch) -> list[GroupTime]:
    """The groups' training times, with the batch's added."""
    overrides = dict(batch.job.group.overrides)
    own = [time for time in times if time["overrides"] == overrides]
    total = GroupTime(
        overrides=overrides,
        runs=len(batch.specs) + sum(time["runs"] for time in own),
        train_seconds=batch.timing["train_seconds"] + sum(time["train_seconds"] for time in own),
    )
    return [*(time for time in times if time not in own), total]


def add_runs(workdir: Workdir, batch: RunBatch, last: bool) -> None:
    """Records the runs of a finished batch, and drops the checkpoints that nothing needs.

    Only the job's `last` batch looks at the others' checkpoints, which costs a request for each.
    """
    group, results, path = batch.job.group, workdir.results, workdir.path
    known, is_trial = group.records(results), group.stage == "trials"
    rows = [row for row, spec in enumerate(batch.specs) if spec not in known]
    matrices = {} if is_trial else _confusions(batch, rows)

    def write_arrays() -> None:
        for spec, matrix in matrices.items():
            write_confusion(path, group.overrides_of(spec), spec.seed, matrix)
        for row, spec in enumerate(batch.specs if batch.images else ()):
            if spec.seed == workdir.config["first_seed"] and batch.scores.healthy[row]:
                images = {name: array[row] for name, array in batch.images.items()}
                write_images(path, group.overrides_of(spec), images)

    def drop_checkpoints() -> None:
        root, finished = group.checkpoint_root(path), group.records(workdir.results)
        keep_final = workdir.config["checkpoint"]["keep_final"] and not is_trial
        for saved in (
            find_checkpoint_folders(root) if last else [CheckpointFolder.of(root, batch.specs)]
        ):
            final = saved.positions()[-1:] == [(len(batch.job.stream), 0)]
            if finished.keys() >= set(saved.specs) and not (keep_final and final):
                saved.remove()

    environments = list(results["environments"])
    if (here := environment()) not in environments:
        environments.append(here)
    runs = results[group.stage] + _records(batch, rows, environments.index(here))
    timing = {name: results["timing"].get(name, 0.0) + own for name, own in batch.timing.items()}
    workdir.write(write_arrays)
    workdir.update(
        **{group.stage: sorted(runs, key=lambda run: run["seed"])},
        timing=results["timing"] | timing,
        groups=results["groups"] if is_trial else _group_times(results["groups"], batch),
        environments=environments,
    )
    workdir.write(drop_checkpoints)
