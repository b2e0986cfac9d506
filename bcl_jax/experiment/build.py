"""From a config to its stream, problem and learner, with every setting checked on the way."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError, check_choice
from bcl_jax.data import streams
from bcl_jax.data.dataset import Dataset, as_dataset
from bcl_jax.data.sources import load_dataset, refuse_directory
from bcl_jax.data.streams import Stream, normalization
from bcl_jax.data.transforms import crop_and_flip
from bcl_jax.experiment.config import flatten
from bcl_jax.experiment.parts import MODELS, OPTIMIZERS, find_method, make_optimizer
from bcl_jax.experiment.references import is_reference, look_up, resolve
from bcl_jax.learning.learner import Learner
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.scenario import Scenario
from bcl_jax.models.network import sized

KINDS = ("split", "permuted", "rotated", "given")
Data = tuple[Dataset, ...]
"""One data set, or for a given stream one per task."""


class Feed(NamedTuple):
    stream: Stream
    mean: ArrayLike
    std: ArrayLike
    padding: int


def load_data(config: ConfigDict) -> Data:
    source, given = config.data.source, config.stream.kind == "given"
    if not is_reference(source):
        if given:
            raise UserError("A given stream needs a data.source of tasks, as path.py:name.")
        return (load_dataset(source, config.data.dir),)
    refuse_directory(source, config.data.dir)
    data = resolve(source)
    if callable(data):
        counted = "tasks" in inspect.signature(data).parameters
        data = data(tasks=config.stream.tasks) if counted else data()
    try:
        return streams.as_tasks(data) if given else (as_dataset(data),)
    except UserError as error:
        hint = "" if given else " If it is a list of tasks, set stream.kind=given."
        raise UserError(f"{source}: {error}{hint}") from None


def seed_groups(config: ConfigDict, seeds: Sequence[int]) -> list[Sequence[int]]:
    """Seeds that can share a stream. A class order fixes the step counts, so each needs its own."""
    return [[seed] for seed in seeds] if _own_orders(config) or not seeds else [seeds]


def _own_orders(config: ConfigDict) -> bool:
    return config.stream.kind == "split" and config.stream.randomize


def _split(dataset: Dataset, config: Any, seed: int) -> Stream:
    if config.randomize and (config.order or config.order_seed is not None):
        raise UserError("stream.randomize gives each seed its own class order. Fix no other.")
    labels = {str(label): label for label in dataset.head.labels}
    # Spaces serve as commas do, since a sweep is cut at those.
    words = (config.order or "").split("," if "," in (config.order or "") else None)
    return streams.split_stream(
        dataset,
        config.tasks,
        order=[labels.get(word.strip(), word) for word in words] or None,
        order_seed=seed if config.randomize else config.order_seed,
        first_classes=config.first_classes,
    )


def _stream(data: Data, config: Any, seed: int) -> Stream:
    check_choice("stream.kind", config.kind, KINDS)
    if config.kind == "given":
        if len(data) != config.tasks:
            raise UserError(f"The data has {len(data)} tasks, so set stream.tasks={len(data)}.")
    elif len(data) > 1:
        raise UserError("The data is a list of tasks, so stream.kind must stay given.")
    if config.kind == "split":
        return _split(data[0], config, seed)
    for key in ("order", "order_seed", "first_classes"):
        if getattr(config, key) is not None:
            raise UserError(f"stream.{key} is for split streams, but this one is {config.kind}.")
    if config.kind == "permuted":
        return streams.permuted_stream(data[0], config.tasks, permute_first=config.randomize)
    if config.kind == "rotated":
        return streams.rotated_stream(
            data[0], config.tasks, degrees=config.degrees, random_angles=config.randomize
        )
    return streams.task_stream(data)


@functools.lru_cache(maxsize=1)  # The groups of a sweep mostly share their stream.
def _feed(data: Data, settings: tuple[tuple[str, Any], ...], validation: float, seed: int) -> Feed:
    config = types.SimpleNamespace(**dict(settings))
    padding = config.padding if data[0].train.x.ndim > 2 else 0
    data = tuple((d.with_validation(validation) if validation else d).padded(padding) for d in data)
    stream = _stream(data, config, seed)
    return Feed(stream, *normalization(stream, config.normalize, config.per_channel), padding)


def make_feed(config: ConfigDict, data: Data, seed: int) -> Feed:
    """The stream of the group that `seed` is in, with its normalisation."""
    settings = (*config.data.items(), *config.stream.items())
    return _feed(data, settings, config.validation.fraction, seed if _own_orders(config) else 0)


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
