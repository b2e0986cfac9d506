"""Tasks that reach a trained learner, as the sequel of those that it knows."""

import dataclasses
import itertools
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from bcl_jax.common.errors import UserError
from bcl_jax.data.cells import as_known, plain
from bcl_jax.data.columns import first_names, in_order, source_of
from bcl_jax.data.dataset import SPLIT_NAMES, Dataset, is_pair, splits_of
from bcl_jax.data.encoders import encoder_of
from bcl_jax.data.image_files import are_pictures, decode_like
from bcl_jax.data.inputs import pad_images
from bcl_jax.data.labels import Head, labels_recur
from bcl_jax.data.readers.tables import read_table
from bcl_jax.data.streams import (
    Part,
    Past,
    Room,
    Selection,
    Stream,
    lists_tasks,
    padded_rows,
    task_stream,
    with_aligned_labels,
)
from bcl_jax.data.tables import LABEL, as_pairs, is_table
from bcl_jax.data.tasks import Transform


def _as_pairs(task: Any, past: Past, tokens: bool, regression: bool) -> list[Any]:
    """A task's splits, with its tables and the files of its images read as the earlier ones."""
    source, encoded = source_of(past.columns), encoder_of(past.columns) is not None
    if isinstance(task, str | os.PathLike):
        task = read_table(Path(task).expanduser(), source.label or LABEL)
    pairs = splits = dict(zip(SPLIT_NAMES, splits_of(task), strict=False))
    if any(map(is_table, splits.values())):
        kinds = {"encoded": encoded, "tokens": tokens and not encoded, "regression": regression}
        pairs = as_pairs(splits, source.label, source.inputs or None, **kinds)[0]
        known = [label for head in past.heads for label in head.labels]
        pairs = {n: (x, as_known(y, known) if known else y) for n, (x, y) in pairs.items()}

    def decoded(x: Any) -> Any:
        files = not encoded and are_pictures(x)
        return decode_like(x, source.image_size, source.grey) if files else x

    return [(decoded(pair[0]), pair[1]) if is_pair(pair) else pair for pair in pairs.values()]


def later_stream(tasks: Iterable[Any], past: Past, tokens: bool, one_head: bool) -> Stream:
    """As `task_stream`, but inputs are read as those of `past` were."""
    encoder = encoder_of(past.columns)
    options: dict[str, Any] = {"encoder": encoder, "tokens": tokens and not encoder}
    regression = all(head.regression for head in past.heads)

    def completed(number: int, task: Any) -> Any:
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
    if lists_tasks(tasks):
        tasks = itertools.starmap(completed, enumerate(tasks))
    return task_stream(tasks)


def _shifted(transform: Transform, start: jax.Array, x: jax.Array, task: jax.Array) -> jax.Array:
    return transform(x, task - start)


def _warn_of_near_labels(past: Sequence[Head], heads: Sequence[Head]) -> None:
    known = {label for head in past for label in head.labels}
    spellings = {plain(label).casefold(): label for label in known}
    for label in (label for head in heads for label in head.labels if label not in known):
        if (near := spellings.get(plain(label).casefold())) is not None:
            warnings.warn(
                f"The label {label!r} becomes a new class beside {near!r}. If they are one, give "
                "them one spelling and type.",
                stacklevel=1,
            )


def following(stream: Stream, past: Past, padding: int) -> Stream:
    """`stream` as the sequel of `past`, with its order of columns and its padding of images."""
    names = first_names(own.inputs for own in stream.columns)
    wanted = first_names(own.inputs for own in past.columns) or names
    parts = {
        name: Part(pad_images(in_order(inputs, "inputs", names, wanted), padding), tasks)
        for name, (inputs, tasks) in stream._parts.items()
    }
    encoder = encoder_of(past.columns + stream.columns)
    columns = tuple(own._replace(inputs=wanted, encoder=encoder) for own in stream.columns)
    _warn_of_near_labels(past.heads, stream.heads)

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
