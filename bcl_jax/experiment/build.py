"""From a config to its stream, problem and learner, with every setting checked on the way."""

import functools
import inspect
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import chex
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from bcl_jax.common.errors import UserError, check_choice, check_count
from bcl_jax.data import streams
from bcl_jax.data.dataset import Dataset, as_dataset, is_untested
from bcl_jax.data.encoders import Encoder
from bcl_jax.data.sources import completed, load_dataset, refuse_directory
from bcl_jax.data.splitting import split_stream
from bcl_jax.data.streams import Stream
from bcl_jax.data.transforms import crop_and_flip, random_crop
from bcl_jax.experiment.config import flatten
from bcl_jax.experiment.registry import (
    MODELS,
    OPTIMIZERS,
    configured_learner,
    find_method,
    is_reference,
    look_up,
    resolve,
)
from bcl_jax.learning.learner import Learner, check_learner
from bcl_jax.learning.problem import Problem
from bcl_jax.models.network import Model, sized
from bcl_jax.training.growth import Factory
from bcl_jax.training.job import Grid, Job, make_job
from bcl_jax.training.recipe import Recipe

KINDS = ("split", "permuted", "rotated", "given")
AUGMENTATIONS = {"none": None, "crop": random_crop, "crop_and_flip": crop_and_flip}
Data = tuple[Dataset, ...]
"""One data set, or for a given stream one per task."""


def _encoder(config: ConfigDict) -> Encoder | None:
    """It stops before its network if that is the model."""
    data, trains = config.data, config.model.name == "backbone"
    if data.encoder is None and (trains or data.max_length is not None):
        key = "The model backbone" if trains else "data.max_length"
        raise UserError(f"{key} needs a pretrained model in data.encoder.")
    if data.encoder is None:
        return None
    sizes = {"image_size": data.image_size, "max_length": data.max_length}
    return Encoder(data.encoder, features=not trains, **sizes)


def load_data(config: ConfigDict) -> Data:
    """An experiment is run for its scores, so data without a test split gets one."""
    return tuple(dataset.with_test(config.data.test_fraction) for dataset in _read_data(config))


def _read_data(config: ConfigDict) -> Data:
    source, given = config.data.source, config.stream.kind == "given"
    options = {key: config.data[key] for key in ("image_size", "test_fraction", "label")}
    options |= {"inputs": _listed(config.data.inputs) or None, "encoder": _encoder(config)}
    if not is_reference(source):
        if given:
            raise UserError("A given stream needs a data.source of tasks, as path.py:name.")
        return (load_dataset(source, config.data.dir, **options),)
    refuse_directory(source, config.data.dir)
    data = resolve(source)
    if callable(data):
        counted = "tasks" in inspect.signature(data).parameters
        data = data(tasks=config.stream.tasks) if counted else data()
    try:
        if isinstance(data, Dataset) and not given:
            return (completed(data, "a Dataset", options),)
        return streams.as_tasks(data, **options) if given else (as_dataset(data, **options),)
    except UserError as error:
        if not given and _starts_with_task(data):
            raise UserError(f"{source} is a list of tasks, so set stream.kind=given.") from None
        raise UserError(f"{source}: {error}") from None


def _starts_with_task(data: Any) -> bool:
    if is_untested(data):
        return False
    try:
        as_dataset(next(iter(data)))
    except (UserError, TypeError, StopIteration):
        return False
    return True


def seed_groups(config: ConfigDict, seeds: Sequence[int]) -> list[Sequence[int]]:
    """Seeds that can share a stream. A class order fixes the step counts, so each needs its own."""
    return [[seed] for seed in seeds] if _own_orders(config) or not seeds else [seeds]


def _own_orders(config: ConfigDict) -> bool:
    return config.stream.kind == "split" and config.stream.randomize


def _listed(text: str | None) -> list[str]:
    """The words of a list, bare or as Python and NumPy print it.

    >>> _listed("3,1"), _listed("[3 1]"), _listed("('a b', 'c')"), _listed("block_[12]*")
    (['3', '1'], ['3', '1'], ['a b', 'c'], ['block_[12]*'])
    """
    text = re.sub(r"\bnp\.\w+\((.*?)\)(?=[],)]|$)", r"\1", (text or "").strip())
    # The outer brackets must be one pair, which those of the patterns "[ab]*,c[12]" are not.
    if re.fullmatch(r"\[([^][]|\[[^][]*])*]|\(([^()]|\([^()]*\))*\)", text):
        text = text[1:-1]
    quoted = r"""(?<![^\s,])(?:'([^']*)'|"([^"]*)")(?![^\s,])"""
    # Spaces serve as commas do, since a sweep is cut at those.
    bare = r"([^\s,][^,]*)" if "," in re.sub(quoted, "", text) else r"(\S+)"
    return [one or two or word.strip() for one, two, word in re.findall(f"{quoted}|{bare}", text)]


def _split(dataset: Dataset, config: Any, seed: int) -> Stream:
    if config.randomize and (config.order or config.order_seed is not None):
        raise UserError("stream.randomize gives each seed its own class order. Fix no other.")
    labels = {str(label): label for label in dataset.head.labels}
    return split_stream(
        dataset,
        config.tasks,
        order=[labels.get(word, word) for word in _listed(config.order)] or None,
        order_seed=seed if config.randomize else config.order_seed,
        first_classes=config.first_classes,
        classes_per_task=config.classes_per_task,
        blur=config.blur,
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
    for key in ("order", "order_seed", "first_classes", "classes_per_task", "blur"):
        if getattr(config, key) != (0 if key == "blur" else None):
            raise UserError(f"stream.{key} is for split streams, but this one is {config.kind}.")
    if config.kind == "permuted":
        return streams.permuted_stream(data[0], config.tasks, permute_first=config.randomize)
    if config.kind == "rotated":
        return streams.rotated_stream(
            data[0], config.tasks, degrees=config.degrees, random_angles=config.randomize
        )
    return streams.task_stream(data)


def _padding(config: Any, data: Data) -> int:
    return config.padding if data[0].train.x.ndim > 2 else 0


@functools.lru_cache(maxsize=1)  # The groups of a sweep mostly share their stream.
def _cached_stream(
    data: Data, settings: tuple[tuple[str, Any], ...], validation: float, seed: int
) -> Stream:
    config = types.SimpleNamespace(**dict(settings))
    held_out = (d.with_validation(validation) if validation else d for d in data)
    return _stream(tuple(d.padded(_padding(config, data)) for d in held_out), config, seed)


def make_stream(config: ConfigDict, data: Data, seed: int = 0) -> Stream:
    """The stream of the group that `seed` is in."""
    settings = (("padding", config.data.padding), *config.stream.items())
    own_seed = seed if _own_orders(config) else 0
    return _cached_stream(data, settings, config.validation.fraction, own_seed)


def _bounds(text: str) -> tuple[float, float] | None:
    if text == "none":
        return None
    try:
        low, high = map(float, _listed(text))
    except ValueError:
        raise UserError(f"data.bounds takes none or low,high, as in 0,255, not {text!r}.") from None
    return low, high


def _model(config: ConfigDict) -> Callable[[int], Model]:
    settings = {key: value for key, value in config.model.items() if key != "weights"}
    if settings["name"] == "backbone":
        settings["encoder"] = _encoder(config)
    model = look_up("model", settings.pop("name"), MODELS)
    return lambda outputs: sized(model, outputs, **settings)


def _problem(config: ConfigDict, stream: Stream) -> Problem:
    initial = config.model.weights and look_up("model.weights", config.model.weights, {})
    recipe = Recipe(
        _model(config),
        scenario=config.scenario,
        softmax=config.softmax,
        normalize=config.data.normalize,
        normalize_by=config.data.normalize_by,
        per_channel=config.data.per_channel,
        robust=config.data.robust,
        augment=look_up("data.augment", config.data.augment, AUGMENTATIONS),
        compute_dtype=config.compute_dtype,
        trainable=_listed(config.optimizer.trainable) or None,
        bounds=_bounds(config.data.bounds),
    )
    return recipe.problem(stream, initial=initial() if callable(initial) else initial)


def config_job(
    config: ConfigDict,
    data: Data,
    seed: int = 0,
    grid: Grid | None = None,
    first_tasks: int | None = None,
    **fields: Any,
) -> Job:
    """Builds what `config` describes, for the group that `seed` is in. Nothing compiles.

    The grid's settings go by dotted key. With `first_tasks` the job is one of trials.
    """
    stream, method = make_stream(config, data, seed), find_method(config.method.name)
    problem, values = _problem(config, stream), flatten(config)
    if config.method.name in OPTIMIZERS and config.method.name != config.optimizer.name:
        raise UserError(
            f"The method {config.method.name} is named after its optimiser, but optimizer.name is "
            f"{config.optimizer.name}. Choose the method after the config's colon. "
            "Fine-tuning with any optimiser is the method bcl_jax:finetune."
        )

    def learner_on(problem: Problem, /, **changes: chex.Numeric) -> Learner:
        sections = unflatten_dict(values | changes, sep=".")
        del sections["method"]["name"]
        return configured_learner(method, problem, sections)

    make_learner = functools.partial(learner_on, problem)
    stream = stream.merged() if method.merged else stream
    if first_tasks is not None:
        check_count("validation.first_tasks", first_tasks, 1, len(stream.heads))
        stream, fields["stage"] = stream.first(first_tasks), "trials"
    if is_reference(config.method.name):
        check_learner(make_learner(), stream)
    by_first = streams.by_first_task(stream, config.data.normalize_by)
    return make_job(
        make_learner,
        stream,
        grid or {},
        factory=Factory(_model(config), learner_on),
        scoring=config.scoring,
        scale_targets=config.data.scale_targets,
        normalized_by_first=by_first and config.data.normalize,
        padding=_padding(config.data, data),
        **config.train,
        **fields,
    )
