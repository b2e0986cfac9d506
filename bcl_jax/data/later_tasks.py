"""Tasks that reach a trained learner, as the sequel of those that it knows."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from bcl_jax.common.errors import UserError
from bcl_jax.data.columns import first_names, in_order
from bcl_jax.data.dataset import Dataset, is_pair, with_stand_in_test
from bcl_jax.data.inputs import pad_images
from bcl_jax.data.labels import Head, labels_recur
from bcl_jax.data.streams import (
    Part,
    Past,
    Room,
    Selection,
    Stream,
    padded_rows,
    task_stream,
    with_aligned_labels,
)
from bcl_jax.data.tasks import Transform


def later_stream(tasks: Iterable[Any], regression: bool) -> Stream:
    """As `task_stream`, but a task may also be `(x, y)` alone, as a regression if need be.

    Its first example then stands in for its tests, where it shows only whether outputs are finite.
    """
    untested = []

    def completed(number: int, task: Any) -> Any:
        if not is_pair(task):
            return task
        untested.append(number)
        try:
            return with_stand_in_test(task, regression)
        except UserError as error:
            raise UserError(f"Task {number + 1}: {error}") from None

    if is_pair(tasks) and all(hasattr(part, "shape") for part in tasks):
        raise UserError("Give a list of tasks, as in learn([(x, y)]).")
    listed = isinstance(tasks, Iterable) and not isinstance(tasks, Dataset)
    stream = task_stream(itertools.starmap(completed, enumerate(tasks)) if listed else tasks)
    return dataclasses.replace(stream, _untested=tuple(untested))


def _shifted(transform: Transform, start: jax.Array, x: jax.Array, task: jax.Array) -> jax.Array:
    return transform(x, task - start)


def following(stream: Stream, past: Past, padding: int) -> Stream:
    """`stream` as the sequel of `past`, with its order of columns and its padding of images."""
    names = first_names(own.inputs for own in stream.columns)
    wanted = first_names(own.inputs for own in past.columns) or names
    parts = {
        name: Part(pad_images(in_order(inputs, "inputs", names, wanted), padding), tasks)
        for name, (inputs, tasks) in stream._parts.items()
    }
    columns = tuple(own._replace(inputs=wanted) for own in stream.columns)

    def transform(seed: int | jax.Array) -> Transform:
        return Partial(_shifted, stream.transform(seed), np.int32(len(past.heads)))

    return with_aligned_labels(
        dataclasses.replace(stream, transform=transform, _parts=parts, past=past, columns=columns)
    )


def with_earlier_labels(stream: Stream) -> Stream:
    """For one shared head: a task with known labels takes an earlier task's, then its new ones."""
    heads, start = list(stream.past.heads), len(stream.past.heads)
    tasks = {name: list(part.tasks) for name, part in stream._parts.items()}
    for t, head in enumerate(stream.heads):
        known = next((h.labels for h in reversed(heads) if labels_recur([h, head])), ())
        if not known:
            heads.append(head)
            continue
        labels = tuple(dict.fromkeys((*known, *head.labels)))
        heads.append(Head(len(labels), labels=labels))
        moved = np.array([labels.index(label) for label in head.labels], np.int32)
        for selections in tasks.values():
            rows, targets = selections[t]
            selections[t] = Selection(rows, moved[targets])
    parts = {name: Part(part.inputs, tasks[name]) for name, part in stream._parts.items()}
    return dataclasses.replace(stream, heads=tuple(heads[start:]), _parts=parts)


def with_room(stream: Stream, room: Room) -> Stream:
    """`stream` with all of its arrays padded, so that streams of similar size share programs."""
    parts = {
        name: Part(padded_rows(inputs, room(f"{name} inputs", len(inputs))), tasks)
        for name, (inputs, tasks) in stream._parts.items()
    }
    return dataclasses.replace(stream, _parts=parts, _room=room)
