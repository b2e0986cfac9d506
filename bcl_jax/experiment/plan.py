"""From a config to the objects that train, with every setting checked on the way."""

from collections.abc import Callable
from typing import NamedTuple

import optax
from ml_collections import ConfigDict

from bcl_jax.data.dataset import Dataset
from bcl_jax.data.streams import Stream, permuted_stream, split_stream
from bcl_jax.errors import check_choice, check_count, check_positive
from bcl_jax.learning.learner import Learner
from bcl_jax.learning.optimizers import scale_by_task_progress, with_late_heads
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.scenario import Scenario
from bcl_jax.methods.table import METHODS
from bcl_jax.models.mlp import MLP

STREAMS = {"split": split_stream, "permuted": permuted_stream}
OPTIMIZERS: dict[str, Callable[[float], optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "adam": optax.adam,
    # PyTorch's Adagrad, which the published figures used, starts its sum at 0 rather than 0.1.
    "adagrad": lambda rate: optax.adagrad(rate, initial_accumulator_value=0.0, eps=1e-20),
}
SCHEDULES = {"constant": lambda progress: 1.0, "linear": lambda progress: 1 - progress}


class Plan(NamedTuple):
    """The positional arguments of `train`."""

    learner: Learner
    problem: Problem
    stream: Stream


def make_optimizer(config: ConfigDict, scenario: Scenario) -> optax.GradientTransformation:
    """The optimiser that a config's `optimizer` section describes."""
    check_choice("optimizer.name", config.name, OPTIMIZERS)
    check_choice("optimizer.schedule", config.schedule, SCHEDULES)
    check_positive("optimizer.learning_rate", config.learning_rate)
    optimizer = OPTIMIZERS[config.name](config.learning_rate)
    if scenario.kind == "task":
        optimizer = with_late_heads(optimizer, scenario.owners)
    return optax.chain(optimizer, scale_by_task_progress(SCHEDULES[config.schedule]))


def make_plan(config: ConfigDict, dataset: Dataset) -> Plan:
    """Builds what `config` describes. Nothing compiles yet."""
    check_choice("stream.kind", config.stream.kind, STREAMS)
    check_count("model.width", config.model.width)
    check_count("model.depth", config.model.depth, 0, 100)
    dataset = dataset.padded(config.data.padding)
    stream = STREAMS[config.stream.kind](dataset, config.stream.tasks)
    scenario = Scenario(config.scenario, stream.classes)
    model = MLP(scenario.outputs, config.model.width, config.model.depth)
    problem = Problem(model, scenario, stream.example, *dataset.moments())
    settings = config.method.to_dict()
    method = METHODS[settings.pop("name")]
    learner = method.build(problem, make_optimizer(config.optimizer, scenario), settings)
    return Plan(learner, problem, stream)
