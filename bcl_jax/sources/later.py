"""Tasks, inputs and labels that come after others, read as the earlier ones were."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bcl_jax.common.errors import UserError, check_count, errors_in
from bcl_jax.data.arrays import TOKENS, conform, pad_images
from bcl_jax.data.columns import Columns, align_columns, first_names, source_of
from bcl_jax.data.dataset import ArrayDataset, Split
from bcl_jax.data.labels import Head, is_dropped
from bcl_jax.data.streams import MAX_TASKS, PastTasks
from bcl_jax.sources.dataset import as_dataset
from bcl_jax.sources.encoders import encoder_of
from bcl_jax.sources.folders import images_below, subfolders
from bcl_jax.sources.images import decode_like, is_picture
from bcl_jax.sources.loading import is_pair, is_path, splits_of
from bcl_jax.sources.pairs import Reading, is_tabular
from bcl_jax.sources.reading import as_pair, read_splits, stored_inputs


def reading_after(heads: Sequence[Head], columns: Sequence[Columns], example: Any) -> Reading:
    """How to read what follows these tasks, whose stored inputs are like `example`."""
    encoder, source = encoder_of(columns), source_of(columns)
    source = source._replace(grey=len(example.shape) > 1 and example.shape[2:] in ((), (1,)))
    return Reading(
        Columns(first_names(own.inputs for own in columns), (), encoder, source),
        tokens=example.dtype == TOKENS and not encoder,
        regression=all(head.regression for head in heads) or None,
        known=tuple(dict.fromkeys(k for head in heads for k in head.labels if not is_dropped(k))),
        later=True,
    )


def _read_task(task: Any, reading: Reading, one_head: bool) -> ArrayDataset:
    if isinstance(task, ArrayDataset):
        source, x = reading.columns.source, task.train.x
        coloured = x.dtype == np.uint8 and x.shape[3:] == (3,)
        if not (coloured if source.grey else task.columns.source.grey):
            return task
        # Photos that were decoded alone, in other colours than the earlier ones.
        pairs = {n: Split(decode_like(list(x), source), y) for n, (x, y) in task.splits.items()}
        return ArrayDataset(pairs, task.head, task.columns)
    splits = splits_of(task, reading.columns.source.label is not None)
    # With a head of its own, a task of arrays that brings test examples may also bring classes.
    if not one_head and "test" in splits and not is_tabular(splits["training"]):
        reading = reading._replace(regression=None)
    return read_splits(splits, reading)


def read_tasks(
    tasks: Iterable[Any], reading: Reading | None = None, one_head: bool = False, **options: Any
) -> tuple[Any, ...]:
    """Each task's data set. Without a `reading`, the first has these `Dataset` arguments."""
    if isinstance(tasks, str) or is_tabular(tasks) or not isinstance(tasks, Iterable):
        raise UserError("Give a list of tasks, or cut one data set into tasks with split_stream.")
    if is_pair(tasks) and all(hasattr(part, "shape") for part in tasks):
        raise UserError("Give a list of tasks, such as [(x, y)] for one.")
    if isinstance(tasks, tuple) and len(tasks) == 2 and all(map(is_pair, tasks)):
        raise UserError("Two pairs may be one task's training and test data. Give a list of tasks.")
    datasets = []
    for number, task in enumerate(tasks, 1):
        check_count("The number of tasks", number, 1, MAX_TASKS)
        with errors_in(f"Task {number}"):
            if reading is None or isinstance(task, ArrayDataset):
                task = as_dataset(task, **options)
            data = task if reading is None else _read_task(task, reading, one_head)
        reading = reading or reading_after([data.head], [data.columns], data.train.x[0])
        known = tuple(dict.fromkeys(reading.known + data.head.labels))
        reading = reading._replace(known=known, regression=None if known else reading.regression)
        datasets.append(data)
    check_count("The number of tasks", len(datasets), 1, MAX_TASKS)
    return tuple(datasets)


def _scored_split(data: Any, reading: Reading) -> Any:
    """A data set's test examples if it has any, or else all."""
    splits = splits_of(data, reading.columns.source.label is not None)
    return splits["test" if "test" in splits else "training"]


def read_examples(data: Any, reading: Reading) -> tuple[Any, Any]:
    """`(x, y)` of the `_scored_split` of a data set in any form."""
    if isinstance(data, ArrayDataset):
        encoder_of([reading.columns, data.columns])  # Refuses another encoder's features.
        x, y = _scored_split(data, reading)
        return align_columns(x, "inputs", data.columns.inputs, reading.columns.inputs), y
    return as_pair(_scored_split(data, reading), "test", reading)[0]


def read_inputs(x: Any, past: PastTasks, example: jax.ShapeDtypeStruct, padding: int) -> np.ndarray:
    """Inputs in any accepted form, in the shape and type of a learner's `example`."""
    reading = reading_after(past.heads, past.columns, example)
    if is_path(x) and (is_picture(x) or (reading.columns.encoder and not os.path.exists(x))):  # noqa: PTH110
        raise UserError("Give a table, a folder or a list of inputs, even if there is only one.")
    if is_path(x) and (folder := Path(x).expanduser()).is_dir() and not subfolders(folder):
        x = list(images_below(folder)) or x  # Images without classes.
    if is_path(x):
        split = _scored_split(x, reading)
        x = split if is_tabular(split) else split[0]
    if isinstance(x, ArrayDataset):
        x = read_examples(x, reading)[0]
    (x, _), _ = as_pair((x, None), "given", reading)
    x = stored_inputs(x, "inputs", reading)
    return conform(pad_images(x, padding), "inputs", example.shape, example.dtype)
