"""Tasks, inputs and labels that reach a trained learner, read as its earlier ones were."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError
from bcl_jax.data.arrays import conform, pad_images
from bcl_jax.data.building import append_to_past
from bcl_jax.data.dataset import SPLIT_NAMES, is_numbered, source_of
from bcl_jax.data.labels import Label, label_indices, sorted_labels
from bcl_jax.data.streams import PastTasks, Stream
from bcl_jax.sources.arrays import name_of
from bcl_jax.sources.dataset import Dataset, is_pair, splits_of, stored_inputs
from bcl_jax.sources.encoders import encoder_of
from bcl_jax.sources.images import are_pictures, decode_like
from bcl_jax.sources.labels import align_labels, respell_as_known, warn_of_near_labels
from bcl_jax.sources.streams import is_task_list, task_stream
from bcl_jax.sources.tables import LABEL, as_pairs, is_table, read_table


def read_inputs(
    x: Any, past: PastTasks, example: jax.ShapeDtypeStruct, tokens: bool, padding: int
) -> np.ndarray:
    """Inputs in any accepted form, in the shape and type of a learner's `example`."""
    x = stored_inputs(x, "inputs", past.columns, tokens)
    return conform(pad_images(x, padding), "inputs", example.shape, example.dtype)


def read_classes(
    y: ArrayLike, past: PastTasks, task: int | None, classes: Sequence[Label]
) -> np.ndarray:
    """Each label's index in `classes`, which are those of `task`, or of all tasks if it is None."""
    own = slice(None) if task is None else slice(task, task + 1)
    labels = align_labels(y, "labels", past.heads[own], past.columns[own])
    # An array that mixes the text of one task with the numbers of another holds all as text.
    as_text = labels.dtype.kind == "U" and len(set(map(type, classes))) > 1
    known = tuple(map(str, classes)) if as_text else classes
    if strangers := [label for label in sorted_labels(labels) if label not in set(known)]:
        whose = "learned so far" if task is None else f"of task={task}"
        raise UserError(f"Label {strangers[0]!r} is not among those {whose}: {classes[:20]}.")
    return label_indices(labels, known)


def _as_pairs(task: Any, past: PastTasks, tokens: bool, regression: bool) -> list[Any]:
    """A task's splits, with its tables and the files of its images read as the earlier ones."""
    source, encoded = source_of(past.columns), encoder_of(past.columns) is not None
    if isinstance(task, str | os.PathLike):
        task = read_table(Path(task).expanduser(), source.label or LABEL)
    pairs = splits = dict(zip(SPLIT_NAMES, splits_of(task), strict=False))
    if any(map(is_table, splits.values())):
        kinds = {"encoded": encoded, "tokens": tokens and not encoded, "regression": regression}
        pairs = as_pairs(splits, source.label, source.inputs or None, **kinds)[0]
        known = [label for head in past.heads for label in head.labels]
        pairs = {n: (x, respell_as_known(y, known) if known else y) for n, (x, y) in pairs.items()}

    def decoded(x: Any) -> Any:
        files = not encoded and are_pictures(x)
        return decode_like(x, source.image_size, source.grey) if files else x

    return [(decoded(pair[0]), pair[1]) if is_pair(pair) else pair for pair in pairs.values()]


def later_stream(tasks: Iterable[Any], past: PastTasks, tokens: bool, one_head: bool) -> Stream:
    """The stream of a list of tasks, whose inputs are read as those of `past` were."""
    encoder = encoder_of(past.columns)
    options: dict[str, Any] = {"encoder": encoder, "tokens": tokens and not encoder}
    regression = all(head.regression for head in past.heads)

    def read_task(number: int, task: Any) -> Any:
        try:
            if isinstance(task, Dataset):
                return task
            train, *tests = _as_pairs(task, past, tokens, regression)
            # With a head of its own, a task that brings test examples may also bring classes.
            return Dataset(
                train, *tests, regression=regression and (one_head or not tests), **options
            )
        except UserError as error:
            raise UserError(f"Task {number + 1}: {error}") from None

    if is_pair(tasks) and all(hasattr(part, "shape") for part in tasks):
        raise UserError("Give a list of tasks, as in learn([(x, y)]).")
    if is_task_list(tasks):
        tasks = itertools.starmap(read_task, enumerate(tasks))
    return task_stream(tasks)


def continue_stream(stream: Stream, past: PastTasks, padding: int) -> Stream:
    """`stream` as the continuation of `past`, in its numbering, columns and padding of images."""
    encoder_of(past.columns + stream.columns)  # Refuses tasks of different encoders.
    stream = _with_column_numbers(stream, past)
    warn_of_near_labels(past.heads, stream.heads)
    return append_to_past(stream, past, padding)


def _with_column_numbers(stream: Stream, past: PastTasks) -> Stream:
    """`stream` with numbers for its labels, where `past` numbers one-hot columns of those names."""
    earlier = zip(past.heads, past.columns, strict=True)
    named = [c.labels for head, c in earlier if not head.regression and not is_numbered(c.labels)]
    heads, columns = list(stream.heads), list(stream.columns)
    for task, head in enumerate(stream.heads):
        own = list(map(name_of, head.labels))
        known = next((names for names in reversed(named) if set(names) & set(own)), ())
        if known and not columns[task].labels:
            named.append(names := tuple(dict.fromkeys((*known, *own))))
            heads[task] = head._replace(labels=tuple(map(names.index, own)))
            columns[task] = columns[task]._replace(labels=names)
    return dataclasses.replace(stream, heads=tuple(heads), columns=tuple(columns))
