"""A stream's preparation for one learner: scales, shapes, padding, and checks."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError
from bcl_jax.data.arrays import TOKENS, WHITE, LazyRows, conform, padded_rows, row_chunks
from bcl_jax.data.labels import RECURRING_REMEDY, Head, target_columns
from bcl_jax.data.scaling import TargetScale, has_columns, robust_moments
from bcl_jax.data.streams import PaddingRule, Stream, by_first_task, is_transformed, map_inputs

_UNIT_RATIO = 10
"""The ratio of standard deviations beyond which tasks are taken to be in different units."""
_SAMPLE_ROWS = 1000
"""The rows of each task that `warn_of_unscaled_columns` looks at."""


def fit_normalization(
    stream: Stream, normalize: bool, per_channel: bool | None, by: str, robust: bool
) -> tuple[ArrayLike, ArrayLike, bool]:
    """`Problem`'s mean, std and compress, from the training inputs and a `Recipe`'s settings."""
    if stream.example.dtype == TOKENS:
        return 0.0, 1.0, False
    if not normalize:
        return 0.0, WHITE if stream.example.dtype == np.uint8 else 1.0, False
    training, first_task = stream._splits["training"], by_first_task(stream, by)
    if robust and per_channel in (None, True) and training.inputs.ndim <= 3:
        x = training.scaling_inputs(first_task)
        if has_columns(x, named=bool(per_channel or any(own.inputs for own in stream.columns))):
            return *robust_moments(x), True
    mean, std = stream.moments(per_channel=bool(per_channel), by=by)
    if stream.kind == "given" and first_task:
        _warn_of_other_units(std, stream.moments(per_channel=bool(per_channel), by="all_tasks")[1])
    return mean, std, False


def _warn_of_other_units(first: np.ndarray, whole: np.ndarray) -> None:
    """Warns of tasks in different units, such as images of which only some were divided by 255."""
    if (ratio := np.maximum(first / whole, whole / first).max()) > _UNIT_RATIO:
        warnings.warn(
            f"The inputs' standard deviation differs {ratio:,.0f}-fold between the first task and "
            "all tasks. Check that all are in the same units.",
            stacklevel=1,
        )


def warn_of_unscaled_columns(stream: Stream, std: ArrayLike) -> None:
    """Names a column that the first task could not scale, if its units turn out far from 1.

    A scale from a later task would let the future change earlier scores.
    """
    inputs, tasks = stream._splits["training"]
    unscaled = np.flatnonzero(np.asarray(std) == 1)
    for rows, _ in tasks if len(unscaled) else ():
        sample = inputs[rows[:: 1 + len(rows) // _SAMPLE_ROWS]]
        spreads = robust_moments(sample[..., unscaled])[1]
        if (gaps := np.abs(np.log10(spreads))).max() > 2:
            warnings.warn(
                f"The input column at index {unscaled[gaps.argmax()]} has no scale, since it was "
                f"constant in the first task. Later it varies by {spreads[gaps.argmax()]:.2g}, and "
                "may not be learned. Give it in units in which it varies by about 1.",
                stacklevel=1,
            )
            return


def with_target_scales(stream: Stream, one_head: bool, scale: bool) -> Stream:
    """Standardises each regression head's targets by its first task, if `scale` is set."""
    scales = list(stream.past.target_scales)
    for head, (_, targets) in zip(stream.heads, stream._splits["training"].tasks, strict=True):
        if one_head and scales:
            scales.append(scales[0])
        else:
            scales.append(TargetScale.of(targets) if scale and head.regression else TargetScale())
    return dataclasses.replace(stream, target_scales=tuple(scales[len(stream.past.heads) :]))


def conform_stream(stream: Stream, heads: Sequence[Head], example: jax.ShapeDtypeStruct) -> Stream:
    """`stream` in the shapes and types that a learner of `heads` and `example` stores."""
    stream = map_inputs(stream, lambda _, x: conform(x, "inputs", example.shape, example.dtype))
    return dataclasses.replace(stream, _target_columns=target_columns(heads))


def pad_stream(stream: Stream, rule: PaddingRule) -> Stream:
    """`stream` with all of its arrays padded, so that streams of similar size share programs."""
    stream = map_inputs(stream, lambda name, x: padded_rows(x, rule(f"{name} inputs", len(x))))
    return dataclasses.replace(stream, _padding_rule=rule)


def with_lazy_inputs(stream: Stream) -> Stream:
    """`stream` with its training inputs as if mapped, so that one task at a time is on a device."""

    def lazy(name: str, x: np.ndarray) -> Any:
        return LazyRows([x], np.arange(len(x)), x.dtype) if name == "training" else x

    return map_inputs(stream, lazy)


def check_value_range(stream: Stream, low: float, high: float) -> None:
    """Refuses a range that does not hold the training inputs, such as (0, 1) for uint8 images."""
    chunks = row_chunks(stream._splits["training"].inputs)
    ends = np.array([(chunk.min(), chunk.max()) for chunk in chunks])
    if ends.min() < np.float32(low) or ends.max() > np.float32(high):
        raise UserError(
            f"The bounds are {low:g} to {high:g}, but the training inputs run from "
            f"{ends.min():g} to {ends.max():g}. Give the bounds in the inputs' stored units."
        )


def check_new_classes(stream: Stream) -> None:
    """Refuses a task with an earlier one's labels, unless the stream's transform sets it apart."""
    first: dict[Head, int] = {}
    heads = stream.past.heads + stream.heads
    for task, head in enumerate(() if is_transformed(stream) else heads):
        if task >= len(stream.past.heads) and head in first:
            raise UserError(
                f"Task {task + 1} has the labels of task {first[head] + 1}, but {RECURRING_REMEDY}"
            )
        first.setdefault(head, task)
