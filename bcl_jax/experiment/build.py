"""From a config to its data, its stream and its `Recipe`, with every setting checked on the way."""

import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from bcl_jax.common.errors import UserError, check_choice, check_count
from bcl_jax.data.hold_out import DRAWS, check_fraction
from bcl_jax.data.streams import Stream
from bcl_jax.data.transforms import crop_and_flip, random_crop
from bcl_jax.experiment.registry import MODELS, find_method, is_reference, look_up, resolve
from bcl_jax.experiment.values import list_entries
from bcl_jax.learning.named_optimizers import OPTIMIZERS, SCHEDULES, make_optimizer
from bcl_jax.learning.optimizers import is_optimizer
from bcl_jax.models.network import sized
from bcl_jax.sources.dataset import Dataset, as_dataset, load_dataset, refuse_test_fraction
from bcl_jax.sources.encoders import Encoder
from bcl_jax.sources.later import read_tasks
from bcl_jax.sources.loading import is_pair, is_path, refuse_directory, standard_name
from bcl_jax.sources.pairs import ALL, is_tabular
from bcl_jax.sources.periods import read_periods
from bcl_jax.sources.streams import (
    permuted_stream,
    rotated_stream,
    split_stream,
    task_stream,
)
from bcl_jax.store.keys import KEYS
from bcl_jax.store.workdir import Group
from bcl_jax.training.job import Job
from bcl_jax.training.recipe import Recipe, recipe_job

KINDS = ("split", "permuted", "rotated", "given", "periods")
PERIOD_KEYS = "time", "every", "history", "horizon"
AUGMENTATIONS = {"none": None, "crop": random_crop, "crop_and_flip": crop_and_flip}
Data = tuple[Any, ...]
"""One data set, or one per task for a given stream and for periods."""


def _encoder(config: ConfigDict) -> Encoder | None:
    """The config's encoder, which stops before its network if that network is the model."""
    data, trains = config.data, config.model.name == "backbone"
    given = [f"data.{name}" for name in ("max_length", "prefix") if data[name] is not None]
    if data.encoder is None and (trains or given):
        key = "The model backbone" if trains else given[0]
        raise UserError(f"{key} needs a pretrained model in data.encoder.")
    if data.encoder is None:
        return None
    sizes = {"image_size": data.image_size, "max_length": data.max_length}
    return Encoder(data.encoder, features=not trains, prefix=data.prefix, **sizes)


def _draw(config: ConfigDict) -> str:
    """How examples are held out. The standard data sets never grow, and protocols rest on them."""
    usual = "position" if standard_name(config.data.source) else "content"
    return config.data.hold_out or usual


def load_data(config: ConfigDict) -> Data:
    """The config's data. An experiment is run for its scores, so it always has a test split."""
    check_fraction("test", fraction := config.data.test_fraction)
    check_choice("data.hold_out", draw := _draw(config), DRAWS)
    if config.stream.kind == "periods":
        return _read_periods(config)
    data = _read_data(config)
    refuse_test_fraction(config.data.source, all("test" in d.splits for d in data), fraction)
    return tuple(dataset.with_test(fraction, draw) for dataset in data)


def _check_options(dataset: Dataset, options: dict[str, Any]) -> None:
    """Refuses options that would have no effect on data that is read already."""
    uses = {"label": "a table", "inputs": "a table", "regression": "data that is not read yet"}
    if options["encoder"] is None or dataset.columns.encoder:
        uses |= {"image_size": "a folder of images", "encoder": "data that is not encoded yet"}
    for key, use in uses.items():
        if options[key] not in (None, list(ALL)):
            raise UserError(f"data.{key} is for {use}, but the source is a Dataset.")


def _options(config: ConfigDict) -> dict[str, Any]:
    """The arguments of `Dataset`."""
    options = {key: config.data[key] for key in ("image_size", "label", "regression")}
    return options | {
        "inputs": list_entries(config.data.inputs) or None,
        "encoder": _encoder(config),
    }


def _own_data(config: ConfigDict) -> Any:
    """What the reference in `data.source` names or, if that is a function, gives."""
    if not callable(data := resolve(config.data.source)):
        return data
    counted = "tasks" in inspect.signature(data).parameters
    return data(tasks=config.stream.tasks) if counted else data()


def _read_periods(config: ConfigDict) -> Data:
    """The periods, with their validation examples. `stream.tasks` cuts a single table."""
    source, stream = config.data.source, config.stream
    refuse_directory(source, config.data.dir)
    if config.data.hold_out:
        raise UserError("Each period is tested on its end, so leave data.hold_out unset.")
    data = read_periods(
        _own_data(config) if is_reference(source) else source,
        time=stream.time and stream.time.split(","),
        every=stream.every,
        usual_tasks=stream.tasks,
        history=stream.history,
        horizon=stream.horizon,
        test_fraction=config.data.test_fraction,
        validation_fraction=config.validation.fraction,
        **_options(config),
    )
    if stream.tasks not in (len(data), KEYS["stream.tasks"].default):
        raise UserError(f"The data has {len(data)} periods, so set stream.tasks={len(data)}.")
    return tuple(data)


def _read_data(config: ConfigDict) -> Data:
    source, given, options = config.data.source, config.stream.kind == "given", _options(config)
    if not is_reference(source):
        return (load_dataset(source, config.data.dir, **options),)
    refuse_directory(source, config.data.dir)
    data = _own_data(config)
    try:
        if isinstance(data, Dataset) and not given:
            _check_options(data, options)
        return read_tasks(data, **options) if given else (as_dataset(data, **options),)
    except UserError as error:
        if not given and _starts_with_task(data):
            raise UserError(f"{source} is a list of tasks, so set stream.kind=given.") from None
        raise UserError(f"{source}: {error}") from None


def _starts_with_task(data: Any) -> bool:
    if is_tabular(data) or is_pair(data) or is_path(data):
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


def _split(dataset: Dataset, config: Any, seed: int) -> Stream:
    if config.randomize and (config.order or config.order_seed is not None):
        raise UserError("stream.randomize gives each seed its own class order. Fix no other.")
    labels = {str(label): label for label in dataset.head.labels}
    return split_stream(
        dataset,
        config.tasks,
        order=[labels.get(word, word) for word in list_entries(config.order)] or None,
        order_seed=seed if config.randomize else config.order_seed,
        first_classes=config.first_classes,
        classes_per_task=config.classes_per_task,
        blur=config.blur,
    )


def _stream(data: Data, config: Any, seed: int) -> Stream:
    check_choice("stream.kind", config.kind, KINDS)
    if config.kind == "given" and len(data) != config.tasks:
        raise UserError(f"The data has {len(data)} tasks, so set stream.tasks={len(data)}.")
    if config.kind not in ("given", "periods") and len(data) > 1:
        raise UserError("The data is a list of tasks, so stream.kind must stay given.")
    for key in PERIOD_KEYS if config.kind != "periods" else ():
        if getattr(config, key) != KEYS[f"stream.{key}"].default:
            raise UserError(f"stream.{key} is for periods, so set stream.kind=periods.")
    if config.kind == "split":
        return _split(data[0], config, seed)
    for key in ("order", "order_seed", "first_classes", "classes_per_task", "blur"):
        if getattr(config, key) != (0 if key == "blur" else None):
            raise UserError(f"stream.{key} is for split streams, but this one is {config.kind}.")
    if config.kind == "permuted":
        return permuted_stream(data[0], config.tasks, permute_first=config.randomize)
    if config.kind == "rotated":
        return rotated_stream(
            data[0], config.tasks, degrees=config.degrees, random_angles=config.randomize
        )
    return task_stream(data)


def _padding(config: Any, data: Data) -> int:
    return config.padding if data[0].train.x.ndim > 2 else 0


@functools.lru_cache(maxsize=1)  # The groups of a sweep mostly share their stream.
def _cached_stream(
    data: Data, settings: tuple[tuple[str, Any], ...], validation: float, draw: str, seed: int
) -> Stream:
    config = types.SimpleNamespace(**dict(settings))
    held_out = (d.with_validation(validation, draw) if validation else d for d in data)
    return _stream(tuple(d.padded(_padding(config, data)) for d in held_out), config, seed)


def make_stream(config: ConfigDict, data: Data, seed: int = 0) -> Stream:
    """The config's stream, as the runs with this seed see it."""
    settings = (("padding", config.data.padding), *config.stream.items())
    own_seed = seed if _own_orders(config) else 0
    validation = 0 if config.stream.kind == "periods" else config.validation.fraction
    return _cached_stream(data, settings, validation, _draw(config), own_seed)


def _bounds(text: str) -> tuple[float, float] | None:
    if text == "none":
        return None
    try:
        low, high = map(float, list_entries(text))
    except ValueError:
        raise UserError(f"data.bounds takes none or low,high, as in 0,255, not {text!r}.") from None
    return low, high


def _section(section: ConfigDict, *leaving: str) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in leaving}


def _own_optimizer(reference: str, factory: Any, rate: float) -> Any:
    wanted = f"optimizer.name must be a function rate → optax optimiser, which {reference} is not"
    try:
        optimizer = factory(rate)
    except TypeError as error:
        raise UserError(f"{wanted}: {error}.") from None
    if not is_optimizer(optimizer):
        raise UserError(f"{wanted}.")
    return optimizer


def _optimizer(section: ConfigDict) -> functools.partial:
    """`make_optimizer` with the section's settings, and any of the user's code resolved."""
    settings = _section(section, "head_start", "trainable")
    if section.name not in OPTIMIZERS:
        factory = look_up("optimizer.name", section.name, OPTIMIZERS)
        settings["name"] = functools.partial(_own_optimizer, section.name, factory)
    if section.schedule not in SCHEDULES:
        settings["schedule"] = look_up("optimizer.schedule", section.schedule, SCHEDULES)
    return functools.partial(make_optimizer, **settings)


def make_recipe(config: ConfigDict) -> Recipe:
    """The recipe that a config describes."""
    method, optimizer, data = config.method, config.optimizer, config.data
    if method.name in OPTIMIZERS and method.name != optimizer.name:
        raise UserError(
            f"The method {method.name} is named after its optimiser, but optimizer.name is "
            f"{optimizer.name}. Choose the method after the config's colon. "
            "Fine-tuning with any optimiser is the method bcl_jax:finetune."
        )
    model = look_up("model", config.model.name, MODELS)
    sizes = _section(config.model, "name", "weights")
    if config.model.name == "backbone":
        sizes["encoder"] = _encoder(config)
    settings = _section(method, "name")
    if is_reference(settings.get("player")):
        settings["player"] = resolve(method.player)
    return Recipe(
        functools.partial(model, **sizes)
        if config.model.name in MODELS
        else lambda outputs: sized(model, outputs, **sizes),
        scenario=config.scenario,
        method=find_method(method.name).bind(settings),
        optimizer=_optimizer(optimizer),
        head_start=optimizer.head_start,
        # A user's model may lack our output layer, and their optimiser may couple the weights.
        count_idle_steps=config.model.name not in MODELS or optimizer.name not in OPTIMIZERS,
        **config.train,
        normalize=data.normalize,
        normalize_by=data.normalize_by,
        per_channel=data.per_channel,
        robust=data.robust,
        scale_targets=data.scale_targets,
        augment=look_up("data.augment", data.augment, AUGMENTATIONS),
        compute_dtype=config.compute_dtype,
        trainable=list_entries(optimizer.trainable) or None,
        bounds=_bounds(data.bounds),
        scoring=config.scoring,
        score_ahead=config.score_ahead,
        softmax=config.softmax,
    )


def config_job(config: ConfigDict, data: Data, seed: int = 0, group: Group = Group()) -> Job:
    """The job that trains a group of a config's runs with this seed. Nothing compiles."""
    recipe, stream = make_recipe(config), make_stream(config, data, seed)
    initial = config.model.weights and look_up("model.weights", config.model.weights, {})
    problem = recipe.problem(stream, initial=initial() if callable(initial) else initial)
    if find_method(config.method.name).merged:
        stream = stream.merged()
    if group.stage == "trials":
        check_count("validation.first_tasks", config.validation.first_tasks, 1, len(stream.heads))
        stream = stream.first(config.validation.first_tasks)
    own_method = any(map(is_reference, config.method.values()))
    padding = _padding(config.data, data)
    return recipe_job(
        recipe, problem, stream, group, config.runs_at_once, check=own_method, padding=padding
    )
