"""The methods, models and optimisers that a config can name."""

import types
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from bcl_jax.common.errors import UserError, check_choice, check_positive
from bcl_jax.data.streams import MAX_TASKS
from bcl_jax.experiment.references import look_up
from bcl_jax.learning.optimizers import scale_by_task_progress, with_late_heads
from bcl_jax.learning.scenario import Scenario
from bcl_jax.methods.table import METHODS, Method, settings_of
from bcl_jax.models.convolutional import ConvNet, WideResNet
from bcl_jax.models.mlp import MLP
from bcl_jax.models.network import is_module

MODELS = {"mlp": MLP, "convnet": ConvNet, "wide_resnet": WideResNet}
OPTIMIZERS: dict[str, Callable[[float], optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "adam": optax.adam,
    # PyTorch's Adagrad, which the published figures used, starts its sum at 0 rather than 0.1.
    "adagrad": lambda rate: optax.adagrad(rate, initial_accumulator_value=0.0, eps=1e-20),
}
SCHEDULES: dict[str, Callable[[jax.Array], Any]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "steps": lambda progress: jnp.select([progress < 0.5, progress < 0.75], [1.0, 0.1], 0.01),
}
# The latest task, counted from 0, at which a head's optimiser state starts.
HEAD_STARTS = {"own_task": MAX_TASKS, "second_task": 1, "first_task": 0}


def find_method(name: str) -> Method:
    found = look_up("method", name, METHODS)
    if not isinstance(found, Method) and not callable(found):
        raise UserError(f"{name} must be a function (problem, optimizer) → Learner.")
    return found if isinstance(found, Method) else Method(found, name)


def model_settings(name: str) -> dict[str, Any]:
    """The defaults of a model's arguments after its number of outputs."""
    model = look_up("model", name, MODELS)
    if is_module(model) or not callable(model):
        return {}
    return {k: v for k, v in settings_of(model, skip=1).items() if k not in ("name", "weights")}


def _base_optimizer(name: str, rate: chex.Numeric) -> optax.GradientTransformation:
    factory = look_up("optimizer.name", name, OPTIMIZERS)
    wanted = f"optimizer.name must be a function rate → optax optimiser, which {name} is not"
    try:
        optimizer = factory(rate)
    except TypeError as error:
        raise UserError(f"{wanted}: {error}.") from None
    if not isinstance(optimizer, optax.GradientTransformation):
        raise UserError(f"{wanted}.")
    return optimizer


def make_optimizer(
    settings: Mapping[str, Any], scenario: Scenario, model: str = "mlp"
) -> optax.GradientTransformation:
    """The optimiser that a config's `optimizer` section describes."""
    config = types.SimpleNamespace(**settings)
    check_choice("optimizer.head_start", config.head_start, HEAD_STARTS)
    check_positive("optimizer.learning_rate", config.learning_rate)
    optimizer = _base_optimizer(config.name, config.learning_rate)
    schedule = look_up("optimizer.schedule", config.schedule, SCHEDULES)
    starts = np.minimum(scenario.owners, HEAD_STARTS[config.head_start])
    # A user's model need not have our output layer, nor their optimiser treat each weight alone.
    if scenario.kind == "task" and starts.any() and model in MODELS and config.name in OPTIMIZERS:
        optimizer = with_late_heads(optimizer, starts)
    return optax.chain(optimizer, scale_by_task_progress(schedule))
