"""The sweeps on validation data that choose the shipped hyper-parameters, as a config.

python launch/main.py --config benchmarks/plus/sweeps.py:standin_rate
"""

import os
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from ml_collections import ConfigDict

import bcl_jax
from bcl_jax.common.errors import check_choice
from bcl_jax.experiment.config import Settings, update
from bcl_jax.store.keys import METHOD

TRIAL = {"first_seed": 100, "validation.fraction": 0.1}

RATE, DECAY, WARMUP = "optimizer.learning_rate", "optimizer.weight_decay", "optimizer.warmup"
RADIUS, GROWTH, REPEATS = "method.radius", "method.growth", "method.updates_per_batch"
TEACHING, SMOOTHING, FEATURES = "method.teaching", "method.smoothing", "method.features"
GAMMA, MEMORY, ASCENT = "method.gamma", "method.memory_size", "method.ascent_steps"

LEADS = {METHOD: f"{os.path.relpath(Path(__file__).with_name('leads.py'))}:leads"}
PLAYER_1 = {ASCENT: 1, RADIUS: 1.0}
BOUNDS = {"data.bounds": "0,255"}


class Start(NamedTuple):
    """A point that sweeps start from. It states all of its recipe, so no new default moves it."""

    config: str
    settings: Settings

    def but(self, changes: Settings, config: str = "") -> "Start":
        return Start(config or self.config, {**self.settings, **changes})


class Sweep(NamedTuple):
    key: str
    values: list[object]
    changes: Settings = MappingProxyType({})
    """What it changes in its start first."""


# All ten tasks of Permuted-MNIST, in a sixth of the time.
STANDIN = Start(
    "pmnist_icl",
    {
        METHOD: "bcl_plus",
        "model.width": 400,
        "optimizer.schedule": "linear",
        RATE: 0.002,
        WARMUP: 0.1,
        DECAY: 0.05,
        MEMORY: 4000,
        GAMMA: "half",
        REPEATS: 1,
        ASCENT: 0,
        RADIUS: 2.0,
        GROWTH: 0.0,
        TEACHING: 0.35,
        "method.temperature": 2.0,
        SMOOTHING: 0.1,
        FEATURES: 10.0,
    },
)
LEAN = STANDIN.but({DECAY: 0.0, SMOOTHING: 0.0, TEACHING: 1.0})
ONCE = LEAN.but({"model.width": 1000, RATE: 0.0015, MEMORY: 16_000})
SPLIT = LEAN.but(
    {
        "seeds": 2,
        RATE: 0.0015,
        MEMORY: 16_000,
        GAMMA: "equal",
        REPEATS: 4,
        ASCENT: 1,
        FEATURES: 1.0,
    },
    "smnist_icl",
)
SMALL = SPLIT.but({RATE: 0.001, MEMORY: 500, REPEATS: 1, RADIUS: 1.0, GROWTH: 0.35, TEACHING: 0.35})
# The paper's equations have no teacher, so their stand-in keeps the whole replay buffer.
PAPER = Start(
    "pmnist_icl",
    {
        METHOD: "bcl",
        "model.width": 400,
        "optimizer.schedule": "linear",
        RATE: 0.0007,
        WARMUP: 0.1,
        DECAY: 0.0,
        MEMORY: 16_000,
        GAMMA: "half",
        REPEATS: 1,
        "method.ascent_rate": 0.1,
        RADIUS: 2.0,
    },
)
STARTS = {
    "standin": STANDIN,
    "lean": LEAN,
    "once": ONCE,
    "full": ONCE.but({RATE: 0.001, REPEATS: 2}),
    "split": SPLIT,
    "medium": SPLIT.but({MEMORY: 4400}),
    "small": SMALL,
    "twice": SMALL.but({RATE: 0.0005, REPEATS: 2, TEACHING: 1.0}),
    "domain": SPLIT.but({}, "smnist_idl"),
    "task": SPLIT.but({"seeds": 1}, "smnist_itl"),
    "paper": PAPER,
}

# A sweep's first word names its start.
SWEEPS = {
    "standin_rate": Sweep(RATE, [0.002, 0.004]),
    "standin_low_rate": Sweep(RATE, [0.001]),
    "standin_features": Sweep(FEATURES, [0.0, 3.0]),
    "standin_decay": Sweep(DECAY, [0.0, 0.2]),
    "standin_smoothing": Sweep(SMOOTHING, [0.0, 0.3]),
    "standin_teaching": Sweep(TEACHING, [0.0, 1.0]),
    "standin_moves": Sweep("method.moves", ["all", "new", "stored"], {**LEADS, **PLAYER_1}),
    "standin_first_layer": Sweep("method.first_layer", [0.0], LEADS),
    "standin_last_layer": Sweep("method.last_layer", [0.0], LEADS),
    "standin_fall": Sweep("method.fall", [-0.8, 0.8], LEADS),
    "standin_centred": Sweep("method.centred", [True], LEADS),
    "standin_averaging": Sweep("method.averaging", [0.99], LEADS),
    "lean_warmup": Sweep(WARMUP, [0.1, 0.3]),
    "lean_no_warmup": Sweep(WARMUP, [0.0]),
    "lean_radius": Sweep(RADIUS, [0.5], PLAYER_1),
    "lean_new": Sweep(RADIUS, [0.5], {**LEADS, **PLAYER_1, "method.moves": "new"}),
    "lean_through": Sweep(
        "method.through_teacher", [True], {**LEADS, **PLAYER_1, "method.moves": "stored"}
    ),
    "once_off": Sweep(ASCENT, [0]),
    "once_radius": Sweep(RADIUS, [0.5], PLAYER_1),
    "full_rate": Sweep(RATE, [0.001]),
    "split_features": Sweep(FEATURES, [0.0, 1.0]),
    "split_off": Sweep(ASCENT, [0]),
    "split_wide": Sweep(RADIUS, [2.7]),
    "split_gentle": Sweep(RADIUS, [2.2], {GROWTH: 0.15, RADIUS: 2.2}),
    "split_smoothing": Sweep(SMOOTHING, [0.1]),
    "split_warmup": Sweep(WARMUP, [0.0]),
    "split_gamma": Sweep(GAMMA, ["half"]),
    "split_rate": Sweep(RATE, [0.003]),
    "split_teaching": Sweep(TEACHING, [0.35]),
    "split_radius": Sweep(RADIUS, [2.7], {TEACHING: 0.35}),
    "split_growth": Sweep(RADIUS, [1.5], {TEACHING: 0.35, GROWTH: 0.35}),
    "split_decay": Sweep(DECAY, [0.3], {TEACHING: 0.35}),
    "split_bounds": Sweep(RADIUS, [2.0, 3.5], {TEACHING: 0.35, **BOUNDS}),
    "split_shrink": Sweep("method.shrink", [-0.7, 0.7], {**LEADS, TEACHING: 0.35}),
    "split_spacing": Sweep("method.by_spacing", [True], {**LEADS, TEACHING: 0.35}),
    "medium_radius": Sweep(RADIUS, [2.7]),
    "medium_features": Sweep(FEATURES, [4.0], {RADIUS: 2.7}),
    "medium_gentle": Sweep(FEATURES, [0.0, 1.0], {GROWTH: 0.15, RADIUS: 2.2}),
    "medium_growth": Sweep(RADIUS, [1.5], {GROWTH: 0.35}),
    "medium_off": Sweep(ASCENT, [0]),
    "small_features": Sweep(FEATURES, [0.0, 1.0, 10.0]),
    "small_growth": Sweep(RADIUS, [2.0], {GROWTH: 0.0}),
    "small_repeats": Sweep(REPEATS, [4]),
    "small_smoothing": Sweep(SMOOTHING, [0.1]),
    "small_rate": Sweep(RATE, [0.0005, 0.002], {SMOOTHING: 0.1}),
    "small_radius": Sweep(RADIUS, [0.0, 0.7, 1.4], {SMOOTHING: 0.1}),
    "small_temperature": Sweep("method.temperature", [1.0, 4.0], {SMOOTHING: 0.1}),
    "small_label": Sweep(TEACHING, [0.2, 0.6], {SMOOTHING: 0.1}),
    "small_bounds": Sweep(RADIUS, [1.5], {SMOOTHING: 0.1, **BOUNDS}),
    "small_through": Sweep("method.through_teacher", [True], {**LEADS, SMOOTHING: 0.1}),
    "small_teaching": Sweep(TEACHING, [1.0]),
    "small_gamma": Sweep(GAMMA, ["half"], {TEACHING: 1.0}),
    "small_steep": Sweep(RADIUS, [0.6], {TEACHING: 1.0, GROWTH: 0.5}),
    "small_decay": Sweep(DECAY, [0.5], {TEACHING: 1.0}),
    "small_warmup": Sweep(WARMUP, [0.0, 0.4], {TEACHING: 1.0}),
    "small_more_features": Sweep(FEATURES, [0.3, 3.0], {TEACHING: 1.0}),
    "small_twice": Sweep(REPEATS, [2], {TEACHING: 1.0, RATE: 0.0005}),
    "small_often": Sweep(REPEATS, [4], {TEACHING: 1.0, RATE: 0.00025}),
    "twice_radius": Sweep(RADIUS, [0.0, 1.4]),
    "twice_smoothing": Sweep(SMOOTHING, [0.1]),
    "domain_radius": Sweep(RADIUS, [0.0, 1.5, 2.7]),
    "task_radius": Sweep(RADIUS, [0.0, 1.5, 2.7]),
    "paper_radius": Sweep(RADIUS, [0.0, 2.0, 5.0]),
    "paper_gamma": Sweep(GAMMA, ["equal"]),
    "paper_rate": Sweep(RATE, [0.0003]),
    "paper_ascent": Sweep("method.ascent_rate", [1.0]),
    "paper_high_rate": Sweep(RATE, [0.0015], {"method.ascent_rate": 1.0}),
    "paper_far": Sweep(RADIUS, [1.0, 4.0], {"method.ascent_rate": 1.0}),
    "paper_decay": Sweep(DECAY, [0.2], {"method.ascent_rate": 1.0}),
    "paper_full": Sweep(RATE, [0.0007], {"method.ascent_rate": 1.0, "model.width": 1000}),
}


def get_config(variant: str = "") -> ConfigDict:
    check_choice("sweep", variant, SWEEPS)
    key, values, changes = SWEEPS[variant]
    start = STARTS[variant.partition("_")[0]].but(changes)
    settings = dict(start.settings)
    config = bcl_jax.load_config(f"{start.config}:{settings.pop(METHOD)}")
    update(config, {**TRIAL, **settings, "sweep": {key: values}})
    return config
