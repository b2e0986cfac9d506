"""From a config to the objects that train, with every setting checked on the way."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple

import chex
import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from bcl_jax.data.dataset import WHITE, Dataset
from bcl_jax.data.streams import MAX_TASKS, Stream, permuted_stream, split_stream
from bcl_jax.errors import UserError, check_choice, check_count, check_positive
from bcl_jax.experiment.config import Settings, flatten
from bcl_jax.learning.learner import Learner
from bcl_jax.learning.optimizers import scale_by_task_progress, with_late_heads
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.scenario import Scenario
from bcl_jax.methods.table import METHODS
from bcl_jax.models.mlp import MLP

OPTIMIZERS: dict[str, Callable[[float], optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "adam": optax.adam,
    # PyTorch's Adagrad, which the published figures used, starts its sum at 0 rather than 0.1.
    "adagrad": lambda rate: optax.adagrad(rate, initial_accumulator_value=0.0, eps=1e-20),
}
SCHEDULES = {"constant": lambda progress: 1.0, "linear": lambda progress: 1 - progress}
# The latest task, counted from 0, at which a head's optimiser state starts.
HEAD_STARTS = {"own_task": MAX_TASKS, "second_task": 1, "first_task": 0}


class Plan(NamedTuple):
    """The positional arguments of `train`."""

    make_learner: Callable[..., Learner]
    """Takes real-valued settings by dotted key, in place of the config's."""
    stream: Stream


def make_optimizer(settings: Settings, scenario: Scenario) -> optax.GradientTransformation:
    """The optimiser that a config's `optimizer` section describes."""
    config = types.SimpleNamespace(**settings)
    check_choice("optimizer.name", config.name, OPTIMIZERS)
    check_choice("optimizer.schedule", config.schedule, SCHEDULES)
    check_choice("optimizer.head_start", config.head_start, HEAD_STARTS)
    check_positive("optimizer.learning_rate", config.learning_rate)
    optimizer = OPTIMIZERS[config.name](config.learning_rate)
    starts = np.minimum(scenario.owners, HEAD_STARTS[config.head_start])
    if scenario.kind == "task" and starts.any():
        optimizer = with_late_heads(optimizer, starts)
    return optax.chain(optimizer, scale_by_task_progress(SCHEDULES[config.schedule]))


def seed_groups(config: ConfigDict, seeds: Sequence[int]) -> list[Sequence[int]]:
    """Seeds that can share a plan. A class order fixes the step counts, so each needs its own."""
    apart = config.stream.kind == "split" and config.stream.randomize
    return [[seed] for seed in seeds] if apart or not seeds else [seeds]


def _make_stream(config: ConfigDict, dataset: Dataset, seed: int) -> Stream:
    check_choice("stream.kind", config.kind, ("split", "permuted"))
    if config.kind == "permuted":
        return permuted_stream(dataset, config.tasks, permute_first=config.randomize)
    # NumPy promises that RandomState, unlike Generator, keeps its numbers across versions.
    order = np.random.RandomState(seed).permutation(dataset.classes).tolist()
    return split_stream(dataset, config.tasks, order=order if config.randomize else None)


@functools.lru_cache(maxsize=1)  # The groups of a sweep mostly share their data.
def _prepared(
    dataset: Dataset, validation: float, padding: int, normalize: bool
) -> tuple[Dataset, float, float]:
    dataset = (dataset.with_validation(validation) if validation else dataset).padded(padding)
    return dataset, *(dataset.moments() if normalize else (0.0, WHITE))


def make_plan(config: ConfigDict, dataset: Dataset, seed: int = 0) -> Plan:
    """Builds what `config` describes, for the group that `seed` is in. Nothing compiles."""
    check_count("model.width", config.model.width)
    check_count("model.depth", config.model.depth, 0, 100)
    dataset, mean, std = _prepared(
        dataset, config.validation.fraction, config.data.padding, config.data.normalize
    )
    stream = _make_stream(config.stream, dataset, seed)
    scenario = Scenario(config.scenario, stream.classes)
    model = MLP(scenario.outputs, config.model.width, config.model.depth)
    problem = Problem(model, scenario, stream.example, mean, std)
    method, values = METHODS[config.method.name], flatten(config)
    if config.method.name in OPTIMIZERS and config.method.name != config.optimizer.name:
        raise UserError(
            f"The method {config.method.name} is named after its optimiser, but optimizer.name is "
            f"{config.optimizer.name}. Choose the method after the config's colon."
        )

    def make_learner(**changes: chex.Numeric) -> Learner:
        sections = unflatten_dict(values | changes, sep=".")
        del sections["method"]["name"]
        return method.build(
            problem, make_optimizer(sections["optimizer"], scenario), sections["method"]
        )

    return Plan(make_learner, stream.merged() if method.merged else stream)
