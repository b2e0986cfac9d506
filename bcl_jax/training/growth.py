"""Makes room in a learner for further tasks and classes, in steps so large that compiling is rare.

Compiled programs know only how many tasks, outputs and examples there is room for. Which label has
which output reaches them as an argument.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.common.pytrees import PyTree, tree_bytes
from bcl_jax.common.seeds import seed_key
from bcl_jax.data.labels import Head, labels_recur
from bcl_jax.data.streams import MAX_TASKS, Stream, classes_recur, is_transformed
from bcl_jax.learning.learner import Learner, State
from bcl_jax.learning.problem import Problem, weight_shapes
from bcl_jax.learning.scenario import Layout, Scenario, Spare, padded_layout
from bcl_jax.models.network import Model, Weights
from bcl_jax.store.snapshots import named_leaves, with_leaves
from bcl_jax.training.compiling import compile_hoisted

LEAST_ROOM = 16
"""The fewest tasks, and the fewest classes, that a learner grows to."""
_LEAST_EXAMPLES, _LEAST_BYTES, _MOST_BYTES = 1024, 2**25, 2**28


class LearnerFactory(NamedTuple):
    """The code that makes a learner of another size."""

    model: Callable[[int], Model]
    """`(outputs) → model`"""
    learner: Callable[..., Learner]
    """`(problem, **settings) → learner`"""
    recipe: Callable[..., dict[str, Any] | None] = lambda **settings: None
    """`(**settings) → data`, from which `load` makes that code again"""

    def at(self, settings: Mapping[str, float]) -> "LearnerFactory":
        """The factory at one point of a grid."""
        return self._replace(
            learner=functools.partial(self.learner, **settings),
            recipe=functools.partial(self.recipe, **settings),
        )


@dataclasses.dataclass(eq=False)
class ProgramCache:
    """What has been compiled for a learner. Its successors share it for as long as they fit."""

    compiled: dict[Any, Any] = dataclasses.field(default_factory=dict)
    sizes: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    def padded_size(self, example: jax.ShapeDtypeStruct, name: str, count: int) -> int:
        """The size to pad `count` examples or batches to: an earlier size, or twice the count."""
        if count * (each := tree_bytes(example)) > _MOST_BYTES:
            return count  # Such a call takes longer than compiling, and memory matters more.
        least = 1 if name.endswith("batches") else min(_LEAST_EXAMPLES, _LEAST_BYTES // each)
        sizes = self.sizes.setdefault(name, [])
        if not (fitting := [size for size in sizes if count <= size <= max(8 * count, least)]):
            sizes.append(max(2 * count, least))
        return fitting[0] if fitting else sizes[-1]


def _brings_known_labels(scenario: Scenario, stream: Stream) -> bool:
    heads = stream.past.heads
    returns = any(labels_recur([earlier, new]) for earlier in heads for new in stream.heads)
    apart = is_transformed(stream) and not scenario.shared_labels
    return (returns or labels_recur(stream.heads)) and not apart


def fits_reserved_heads(scenario: Scenario, stream: Stream) -> bool:
    """Whether the heads that `Recipe.fit` reserved take these tasks as they are."""
    if scenario.kind == "class" and _brings_known_labels(scenario, stream):
        return False
    if scenario.kind == "domain" and not scenario.live.all():  # They may take those outputs.
        return False
    try:
        scenario.check(stream.past.heads + stream.heads)
    except UserError:
        return False
    return True


def extended_scenario(scenario: Scenario, stream: Stream) -> Scenario:
    """The scenario of the past tasks and these, with nothing to spare. No label moves."""
    past, shared = stream.past.heads, scenario.shared_labels
    if scenario.kind == "class" and not shared and classes_recur(stream):
        if not labels_recur(past):
            shared = True
        elif _brings_known_labels(scenario, stream):
            raise UserError(
                "The earlier tasks were permuted or rotated, and each has its own outputs for the "
                "same labels. So it is unclear which a known label means. Use new labels."
            )
    # A task may have been given more outputs than it has classes.
    heads = [head._replace(size=own.size) for head, own in zip(past, scenario.heads, strict=False)]
    return Scenario(
        scenario.kind, (*heads, *stream.heads), shared_labels=shared, softmax=scenario.softmax
    )


def _filled_to(scenario: Scenario, tasks: int, outputs: int) -> Scenario:
    outputs = max(outputs - scenario.outputs, 0) if scenario.kind == "class" else 0
    return dataclasses.replace(scenario, spare=Spare(max(tasks - scenario.tasks, 0), outputs))


def _compiled_shapes(scenario: Scenario) -> Any:
    """All of a scenario that its compiled programs depend on."""
    heads = scenario.sizes.tolist() if scenario.kind == "task" else ()
    return scenario.tasks, scenario.live.tolist(), scenario.regressions.tolist(), heads


def in_same_shapes(old: Scenario, needed: Scenario) -> Scenario | None:
    """`needed` in the shapes of `old`, if it fits them."""
    scenario = _filled_to(needed, old.tasks, old.outputs)
    return scenario if _compiled_shapes(scenario) == _compiled_shapes(old) else None


def _larger_scenarios(old: Scenario, needed: Scenario) -> Iterator[Scenario]:
    """Scenarios to grow to, the largest first, since a model may be fixed or a memory small."""
    tasks = min(max(2 * needed.tasks, LEAST_ROOM), MAX_TASKS)
    yield _filled_to(needed, tasks, max(2 * needed.outputs, LEAST_ROOM))
    yield _filled_to(needed, tasks, old.outputs)
    yield _filled_to(needed, needed.tasks, old.outputs)


def on_scenario(problem: Problem, scenario: Scenario) -> Problem:
    """The same problem, frozen weights and all, on a scenario of the same shapes."""
    other = copy.copy(problem)
    vars(other).pop("in_float32", None)
    vars(other)["scenario"] = scenario
    return other


class TracedLearner(NamedTuple):
    """How compiled programs make a learner: as `make_learner(**settings)`, with traced settings."""

    make_learner: Callable[..., Learner]
    settings: dict[str, Layout]
    built_in: Scenario | None
    """The scenario, if its layout is part of the programs and may differ from call to call."""


def traced_learner(factory: LearnerFactory | None, learner: Learner) -> TracedLearner:
    problem, scenario = learner.problem, learner.problem.scenario
    if factory is None or scenario.kind == "task" or not any(scenario.spare):
        return TracedLearner(lambda: learner, {}, None if scenario.kind == "task" else scenario)

    def make_learner(layout: Layout | None = None) -> Learner:
        if layout is None:
            return learner
        traced = dataclasses.replace(scenario, traced_layout=layout)
        return factory.learner(on_scenario(problem, traced))

    return TracedLearner(make_learner, {"layout": padded_layout(scenario)}, None)


def copy_into_corners(old: PyTree, fresh: PyTree) -> PyTree:
    """`fresh`, with each leaf of `old` in its leading corner."""
    before, leaves = jax.device_get((named_leaves(old), named_leaves(fresh)))
    if strays := sorted(before.keys() ^ leaves.keys()):
        raise UserError(
            f"This learner cannot grow, since only one of its two sizes has state{strays[0]}. "
            "Give Recipe.fit room for all tasks with `reserve`."
        )
    for name, leaf in before.items():
        larger = leaves[name] = np.array(leaves[name])
        # Stored labels gain an axis with the first regression, and a class stands in its column 0.
        leaf = np.expand_dims(leaf, tuple(range(leaf.ndim, larger.ndim)))
        corner = tuple(map(slice, np.minimum(leaf.shape, larger.shape)))
        larger[corner] = leaf[corner]
    return jax.device_put(with_leaves(leaves, fresh))


def run_once(function: Callable[..., Any], *arguments: PyTree) -> Any:
    return compile_hoisted(function, arguments)(*arguments)


def _enlarged(old: PyTree, init: Callable[[jax.Array], PyTree], seed: int) -> PyTree:
    """`old` in the corners of what `init` gives. Only leaves of another shape are drawn."""

    def fresh(seed: jax.Array, kept: dict[str, jax.Array]) -> PyTree:
        whole = init(seed_key(seed, "init"))
        leaves = named_leaves(whole)
        same = [name for name in leaves if name in kept and kept[name].shape == leaves[name].shape]
        return with_leaves(leaves | {n: kept[n].astype(leaves[n].dtype) for n in same}, whole)

    return copy_into_corners(old, run_once(fresh, np.int32(seed), named_leaves(old)))


def _resized(factory: LearnerFactory, problem: Problem, scenario: Scenario, seed: int) -> Learner:
    model = factory.model(scenario.outputs)
    larger = dataclasses.replace(problem, model=model, scenario=scenario, initial=None)
    try:
        weight_shapes(larger)
    except UserError:
        raise UserError(
            f"These tasks need {scenario.outputs} outputs, but the model has "
            f"{problem.scenario.outputs} and cannot grow. Give the Recipe its class, or a function "
            "of the number of outputs, in place of the module."
        ) from None
    if problem.frozen:  # The state lacks them, so they go into the problem.
        kept = problem.complete(run_once(problem.init, seed_key(seed, "init")))
        whole = _enlarged(kept, dataclasses.replace(larger, trainable=None).init, seed)
        larger = dataclasses.replace(larger, initial=whole)
    learner = factory.learner(larger)
    jax.eval_shape(lambda: learner.init(jax.random.key(0)))  # A memory checks its size here.
    return learner


def _check_unchanged(sizes: Sequence[tuple[Learner, State]], x: np.ndarray, used: int) -> None:
    """Refuses a model in which more than the output layer depends on the number of outputs."""

    def logits(weights: Sequence[Weights], x: jax.Array) -> list[jax.Array]:
        problems = [learner.problem for learner, _ in sizes]
        return [p.predict(w, p.inputs(x))[:, :used] for p, w in zip(problems, weights, strict=True)]

    before, after = jax.device_get(run_once(logits, [own.weights(s) for own, s in sizes], x))
    # Other shapes round otherwise, most of all in bfloat16.
    if np.abs(after - before).max() > 0.03 * np.abs(before).max():
        raise UserError(
            "This model cannot grow: with more outputs, those that it has change. Let only its "
            "last layer depend on their number, or give Recipe.fit room with `reserve`."
        )


def grow(
    factory: LearnerFactory,
    learner: Learner,
    state: State,
    needed: Scenario,
    past: Sequence[Head],
    seed: int,
    x: np.ndarray,
) -> tuple[Learner, State]:
    """The learner with room for `needed` and more. What is new starts as the seed has it.

    The outputs of the `past` tasks must stay as they are, which is checked on the inputs `x`.
    """
    old = learner.problem.scenario
    *spacious, tightest = _larger_scenarios(old, needed)
    for scenario in spacious:
        try:
            larger = _resized(factory, learner.problem, scenario, seed)
            break
        except UserError:
            continue
    else:
        larger = _resized(factory, learner.problem, tightest, seed)
    larger_state = _enlarged(state, larger.init, seed)
    if larger.problem.scenario.outputs != old.outputs:
        used = int((old.owners < len(past)).sum())
        _check_unchanged([(learner, state), (larger, larger_state)], x, used)
    return larger, larger_state
