"""What renaming or dropping a class changes in a learner's scenario, past and state."""

import dataclasses

import jax
import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.columns import listing
from bcl_jax.data.labels import Head, Label, match_labels
from bcl_jax.data.streams import PastTasks, Stream
from bcl_jax.learning.dropping import without_dropped
from bcl_jax.learning.learner import Learner, State
from bcl_jax.learning.scenario import Scenario, outputs_of
from bcl_jax.training.growth import run_once


def _outputs_by_label(scenario: Scenario, past: PastTasks) -> dict[Label, set[int]]:
    """The outputs of each class that is not dropped."""
    found: dict[Label, set[int]] = {}
    for task, head in enumerate(past.heads):
        for label, unit in zip(head.labels, outputs_of(scenario, task, head), strict=False):
            if unit not in scenario.dropped:
                found.setdefault(label, set()).add(int(unit))
    return found


def _known(label: Label, outputs: dict[Label, set[int]]) -> Label:
    if np.ndim(label) or (own := match_labels([label], outputs)[0]) not in outputs:
        raise UserError(f"There is no class {label!r}. The classes are {listing(list(outputs))}.")
    return own


def dropped_with(scenario: Scenario, past: PastTasks, label: Label) -> set[int]:
    """The outputs that are out of use once this class is dropped too."""
    outputs = _outputs_by_label(scenario, past)
    own = outputs.pop(_known(label, outputs))
    if sharing := [other for other, units in outputs.items() if units & own]:
        raise UserError(f"{label!r} shares its output with {listing(sharing)}, so it must stay.")
    dropped = own | set(scenario.dropped)
    heads = [set(outputs_of(scenario, t, head).tolist()) for t, head in enumerate(past.heads)]
    if not outputs or (scenario.kind != "class" and any(head <= dropped for head in heads)):
        raise UserError(f"{label!r} is the last class of its task, so it must stay.")
    return dropped


def still_dropped(scenario: Scenario, stream: Stream) -> set[int]:
    """The dropped outputs for which the stream brings no examples."""
    dropped, first = set(scenario.dropped), len(stream.past.heads)
    for task, (_, y) in enumerate(stream._splits["training"].tasks):
        if not (head := stream.heads[task]).regression:
            dropped -= set(outputs_of(scenario, first + task, head)[np.unique(y)].tolist())
    return dropped


def cleared(learner: Learner, state: State, key: jax.Array) -> State:
    """`state` without what it holds of the learner's dropped classes."""

    def clear(state: State, key: jax.Array) -> State:
        state = without_dropped(learner.problem.scenario, state)
        return learner.after_drop(state, key) if learner.after_drop else state

    return run_once(clear, state, key)


def renamed(
    scenario: Scenario, past: PastTasks, label: Label, new: Label
) -> tuple[Scenario, PastTasks]:
    """The scenario and the past, with `new` in place of `label`."""
    outputs = _outputs_by_label(scenario, past)
    label, new = _known(label, outputs), new.item() if isinstance(new, np.generic) else new
    if not isinstance(new, Label) or new != new or not str(new).strip():
        raise UserError(f"A label is a text or a number, not {new!r}.")
    if (other := match_labels([new], outputs)[0]) in outputs and other != label:
        raise UserError(f"There is a class {other!r} already. Drop one of the two.")
    if any(own.labels and head.labels for own, head in zip(past.columns, past.heads, strict=True)):
        raise UserError("These classes are the numbers of one-hot columns, and keep them.")
    swap = {new: label, label: new}  # A dropped class may have had the new label.

    def relabelled(heads: tuple[Head, ...]) -> tuple[Head, ...]:
        return tuple(h._replace(labels=tuple(swap.get(k, k) for k in h.labels)) for h in heads)

    scenario = dataclasses.replace(scenario, heads=relabelled(scenario.heads))
    return scenario, past._replace(heads=relabelled(past.heads))
