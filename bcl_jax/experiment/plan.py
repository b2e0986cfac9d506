"""From a config to the objects that train, with every setting checked on the way."""

from collections.abc import Callable
from typing import NamedTuple

import chex
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from bcl_jax.data.streams import Stream
from bcl_jax.data.transforms import crop_and_flip
from bcl_jax.errors import UserError
from bcl_jax.experiment.config import flatten
from bcl_jax.experiment.feeding import Data, Feed, make_feed
from bcl_jax.experiment.parts import MODELS, OPTIMIZERS, find_method, make_optimizer
from bcl_jax.experiment.references import look_up
from bcl_jax.learning.learner import Learner
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.scenario import Scenario
from bcl_jax.models.modules import sized

AUGMENTATIONS = {"none": None, "crop_and_flip": crop_and_flip}


class Plan(NamedTuple):
    """The positional arguments of `train`."""

    make_learner: Callable[..., Learner]
    """Takes real-valued settings by dotted key, in place of the config's."""
    stream: Stream


def _make_problem(config: ConfigDict, feed: Feed) -> Problem:
    scenario, settings = Scenario(config.scenario, feed.stream.heads), config.model.to_dict()
    model, weights = look_up("model", settings.pop("name"), MODELS), settings.pop("weights")
    initial = weights and look_up("model.weights", weights, {})
    return Problem(
        sized(model, scenario.outputs, **settings),
        scenario,
        feed.stream.example,
        feed.mean,
        feed.std,
        augment=look_up("data.augment", config.data.augment, AUGMENTATIONS),
        initial=initial() if callable(initial) else initial,
        compute_dtype=config.compute_dtype,
    )


def make_plan(config: ConfigDict, data: Data, seed: int = 0) -> Plan:
    """Builds what `config` describes, for the group that `seed` is in. Nothing compiles."""
    feed = make_feed(config, data, seed)
    problem, method, values = (
        _make_problem(config, feed),
        find_method(config.method.name),
        flatten(config),
    )
    if config.method.name in OPTIMIZERS and config.method.name != config.optimizer.name:
        raise UserError(
            f"The method {config.method.name} is named after its optimiser, but optimizer.name is "
            f"{config.optimizer.name}. Choose the method after the config's colon. "
            "Fine-tuning with any optimiser is the method bcl_jax:finetune."
        )

    def make_learner(**changes: chex.Numeric) -> Learner:
        sections = unflatten_dict(values | changes, sep=".")
        del sections["method"]["name"]
        optimizer = make_optimizer(sections["optimizer"], problem.scenario, config.model.name)
        return method.build(problem, optimizer, sections["method"])

    return Plan(make_learner, feed.stream.merged() if method.merged else feed.stream)
