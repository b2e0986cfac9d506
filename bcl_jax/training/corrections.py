"""What renaming or dropping a class changes in a learner's scenario, past and state."""

import dataclasses

import jax
import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.columns import listing
from bcl_jax.data.labels import DROPPED, Label, is_dropped, match_labels
from bcl_jax.data.streams import PastTasks
from bcl_jax.learning.dropping import without_dropped
from bcl_jax.learning.learner import Learner, State
from bcl_jax.learning.scenario import Scenario, outputs_of
from bcl_jax.training.growth import run_once


def _outputs_by_label(scenario: Scenario, past: PastTasks) -> dict[Label, set[int]]:
    """The outputs of each class that is not dropped."""
    found: dict[Label, set[int]] = {}
    for task, head in enumerate(past.heads):
        for label, unit in zip(head.labels, outputs_of(scenario, task, head), strict=False):
            if not is_dropped(label):
                found.setdefault(label, set()).add(int(unit))
    return found


def _known(label: Label, outputs: dict[Label, set[int]]) -> Label:
    if np.ndim(label) or (own := match_labels([label], outputs)[0]) not in outputs:
        raise UserError(f"There is no class {label!r}. The classes are {listing(list(outputs))}.")
    return own


def _relabelled(
    scenario: Scenario, past: PastTasks, label: Label, new: Label
) -> tuple[Scenario, PastTasks]:
    labels = [tuple(new if own == label else own for own in head.labels) for head in past.heads]
    # The scenario may have reserved further heads, and larger ones.
    learned, reserved = (
        tuple(head._replace(labels=own) for head, own in zip(heads, labels, strict=False))
        for heads in (past.heads, scenario.heads)
    )
    heads = reserved + scenario.heads[len(learned) :]
    return dataclasses.replace(scenario, heads=heads), past._replace(heads=learned)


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
    return _relabelled(scenario, past, label, new)


def dropped(scenario: Scenario, past: PastTasks, label: Label) -> tuple[Scenario, PastTasks]:
    """The scenario and the past, with `label` marked as dropped."""
    outputs = _outputs_by_label(scenario, past)
    units = outputs.pop(label := _known(label, outputs))
    if sharing := [other for other, own in outputs.items() if own & units]:
        raise UserError(f"{label!r} shares its output with {listing(sharing)}, so it must stay.")
    emptied = any(label in h.labels and outputs.keys().isdisjoint(h.labels) for h in past.heads)
    if not outputs or (emptied and scenario.kind != "class"):
        raise UserError(f"{label!r} is the last class of its task, so it must stay.")
    earlier = {own for head in past.heads for own in head.labels if is_dropped(own)}
    return _relabelled(scenario, past, label, f"{DROPPED}{len(earlier)}")


def state_after_drop(learner: Learner, state: State, key: jax.Array) -> State:
    """`state` without what it holds of the learner's dropped classes."""

    def clear(state: State, key: jax.Array) -> State:
        state = without_dropped(learner.problem.scenario, state)
        return learner.after_drop(state, key) if learner.after_drop else state

    return run_once(clear, state, key)
