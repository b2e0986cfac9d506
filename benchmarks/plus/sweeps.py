"""The sweeps on validation data that choose the shipped hyper-parameters, as a config.

python launch/main.py --config benchmarks/plus/sweeps.py:standin_rate
"""

import os
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

import bcl_jax
from bcl_jax.common.errors import check_choice
from bcl_jax.experiment.config import Settings, update

TRIAL = {"first_seed": 100, "validation.fraction": 0.1}
LEADS = f"{os.path.relpath(Path(__file__).with_name('leads.py'))}:leads"


class Start(NamedTuple):
    """A point that sweeps start from. It states all of its recipe, so no new default moves it."""

    config: str
    settings: Settings

    def but(self, changes: Settings, config: str = "") -> "Start":
        return Start(config or self.config, {**self.settings, **changes})


NO_PLAYER_1 = {"method.ascent_steps": 0}
PLAYER_1 = {"method.ascent_steps": 1, "method.radius": 1.0}

# All ten tasks of Permuted-MNIST, in a sixth of the time.
STANDIN = Start(
    "pmnist_icl:bcl_plus",
    {
        "model.width": 400,
        "optimizer.learning_rate": 0.002,
        "optimizer.schedule": "linear",
        "optimizer.warmup": 0.1,
        "optimizer.weight_decay": 0.05,
        "method.memory_size": 4000,
        "method.gamma": "half",
        "method.updates_per_batch": 1,
        "method.ascent_steps": 0,
        "method.radius": 2.0,
        "method.growth": 0.0,
        "method.teaching": 0.35,
        "method.temperature": 2.0,
        "method.smoothing": 0.1,
        "method.features": 10.0,
    },
)
STANDIN_LEADS = STANDIN.but({}, f"pmnist_icl:{LEADS}")
LEAN = STANDIN.but({"optimizer.weight_decay": 0.0, "method.smoothing": 0.0, "method.teaching": 1.0})
LEAN_LEADS = LEAN.but({}, f"pmnist_icl:{LEADS}")
FULL = LEAN.but(
    {
        "model.width": 1000,
        "optimizer.learning_rate": 0.001,
        "method.memory_size": 16_000,
        "method.updates_per_batch": 2,
    }
)
SPLIT = LEAN.but(
    {
        "seeds": 2,
        "optimizer.learning_rate": 0.0015,
        "method.memory_size": 16_000,
        "method.gamma": "equal",
        "method.updates_per_batch": 4,
        "method.ascent_steps": 1,
        "method.features": 1.0,
    },
    "smnist_icl:bcl_plus",
)
SPLIT2 = SPLIT.but({"method.teaching": 0.35})
SMALL = SPLIT2.but(
    {
        "optimizer.learning_rate": 0.001,
        "method.memory_size": 500,
        "method.updates_per_batch": 1,
        "method.radius": 1.0,
        "method.growth": 0.35,
    }
)
SPLIT_LEADS = SPLIT2.but({}, f"smnist_icl:{LEADS}")
SMALL2 = SMALL.but({"method.smoothing": 0.1})
SMALL_LEADS = SMALL2.but({}, f"smnist_icl:{LEADS}")
ONCE = FULL.but({"optimizer.learning_rate": 0.0015, "method.updates_per_batch": 1})
# The paper's equations have no teacher, so their stand-in keeps the whole replay buffer.
PAPER = Start(
    "pmnist_icl:bcl",
    {
        "model.width": 400,
        "optimizer.learning_rate": 0.0007,
        "optimizer.schedule": "linear",
        "optimizer.warmup": 0.1,
        "optimizer.weight_decay": 0.0,
        "method.memory_size": 16_000,
        "method.gamma": "half",
        "method.updates_per_batch": 1,
        "method.ascent_rate": 0.1,
        "method.radius": 2.0,
    },
)
SMALL3 = SMALL.but({"method.teaching": 1.0})
MEDIUM = SPLIT.but({"method.memory_size": 4400})
DOMAIN = SPLIT.but({}, "smnist_idl:bcl_plus")
SMALL4 = SMALL3.but({"optimizer.learning_rate": 0.0005, "method.updates_per_batch": 2})
PAPER2 = PAPER.but({"method.ascent_rate": 1.0})
GENTLE = {"method.growth": 0.15, "method.radius": 2.2}

SWEEPS: dict[str, tuple[Start, Settings]] = {
    "standin_rate": (STANDIN, {"optimizer.learning_rate": [0.002, 0.004]}),
    "standin_low_rate": (STANDIN, {"optimizer.learning_rate": [0.001]}),
    "standin_centred": (STANDIN_LEADS, {"method.centred": [True]}),
    "standin_averaging": (STANDIN_LEADS, {"method.averaging": [0.99]}),
    "standin_moves": (STANDIN_LEADS.but(PLAYER_1), {"method.moves": ["all", "new", "stored"]}),
    "standin_decay": (STANDIN, {"optimizer.weight_decay": [0.0, 0.2]}),
    "standin_features": (STANDIN, {"method.features": [0.0, 3.0]}),
    "standin_first_layer": (STANDIN_LEADS, {"method.first_layer": [0.0]}),
    "standin_last_layer": (STANDIN_LEADS, {"method.last_layer": [0.0]}),
    "standin_fall": (STANDIN_LEADS, {"method.fall": [-0.8, 0.8]}),
    "standin_smoothing": (STANDIN, {"method.smoothing": [0.0, 0.3]}),
    "standin_teaching": (STANDIN, {"method.teaching": [0.0, 1.0]}),
    "lean_warmup": (LEAN, {"optimizer.warmup": [0.1, 0.3]}),
    "full_rate": (FULL, {"optimizer.learning_rate": [0.001]}),
    "lean_new": (LEAN_LEADS.but(PLAYER_1 | {"method.moves": "new"}), {"method.radius": [0.5]}),
    "lean_through": (
        LEAN_LEADS.but(PLAYER_1 | {"method.moves": "stored"}),
        {"method.through_teacher": [True]},
    ),
    "split_features": (SPLIT, {"method.features": [0.0, 1.0]}),
    "split_smoothing": (SPLIT, {"method.smoothing": [0.1]}),
    "split_teaching": (SPLIT, {"method.teaching": [0.35]}),
    "split_gamma": (SPLIT, {"method.gamma": ["half"]}),
    "split_rate": (SPLIT, {"optimizer.learning_rate": [0.003]}),
    "split_off": (SPLIT, {"method.ascent_steps": [0]}),
    "split_bounds": (SPLIT2.but({"data.bounds": "0,255"}), {"method.radius": [2.0, 3.5]}),
    "split_decay": (SPLIT2, {"optimizer.weight_decay": [0.3]}),
    "split_growth": (SPLIT2.but({"method.growth": 0.35}), {"method.radius": [1.5]}),
    "small_features": (SMALL, {"method.features": [0.0, 1.0, 10.0]}),
    "small_smoothing": (SMALL, {"method.smoothing": [0.1]}),
    "small_growth": (SMALL.but({"method.growth": 0.0}), {"method.radius": [2.0]}),
    "small_repeats": (SMALL, {"method.updates_per_batch": [4]}),
    "small_teaching": (SMALL, {"method.teaching": [1.0]}),
    "split_shrink": (SPLIT_LEADS, {"method.shrink": [-0.7, 0.7]}),
    "split_radius": (SPLIT2, {"method.radius": [2.7]}),
    "split_spacing": (SPLIT_LEADS, {"method.by_spacing": [True]}),
    "small_through": (SMALL_LEADS, {"method.through_teacher": [True]}),
    "small_rate": (SMALL2, {"optimizer.learning_rate": [0.0005, 0.002]}),
    "small_radius": (SMALL2, {"method.radius": [0.0, 0.7, 1.4]}),
    "small_temperature": (SMALL2, {"method.temperature": [1.0, 4.0]}),
    "small_label": (SMALL2, {"method.teaching": [0.2, 0.6]}),
    "small_bounds": (SMALL2.but({"data.bounds": "0,255"}), {"method.radius": [1.5]}),
    "lean_radius": (LEAN.but(PLAYER_1), {"method.radius": [0.5]}),
    "once_off": (ONCE, {"method.ascent_steps": [0]}),
    "once_radius": (ONCE.but(PLAYER_1), {"method.radius": [0.5]}),
    "paper_radius": (PAPER, {"method.radius": [0.0, 2.0, 5.0]}),
    "paper_gamma": (PAPER, {"method.gamma": ["equal"]}),
    "paper_rate": (PAPER, {"optimizer.learning_rate": [0.0003]}),
    "paper_ascent": (PAPER, {"method.ascent_rate": [1.0]}),
    "small_gamma": (SMALL3, {"method.gamma": ["half"]}),
    "small_steep": (SMALL3.but({"method.growth": 0.5}), {"method.radius": [0.6]}),
    "small_decay": (SMALL3, {"optimizer.weight_decay": [0.5]}),
    "small_warmup": (SMALL3, {"optimizer.warmup": [0.0, 0.4]}),
    "small_twice": (
        SMALL3.but({"optimizer.learning_rate": 0.0005}),
        {"method.updates_per_batch": [2]},
    ),
    "small_more_features": (SMALL3, {"method.features": [0.3, 3.0]}),
    "medium_radius": (MEDIUM, {"method.radius": [2.7]}),
    "medium_growth": (MEDIUM.but({"method.growth": 0.35}), {"method.radius": [1.5]}),
    "medium_features": (MEDIUM.but({"method.radius": 2.7}), {"method.features": [4.0]}),
    "domain_radius": (DOMAIN, {"method.radius": [0.0, 1.5, 2.7]}),
    "split_wide": (SPLIT, {"method.radius": [2.7]}),
    "twice_smoothing": (SMALL4, {"method.smoothing": [0.1]}),
    "twice_radius": (SMALL4, {"method.radius": [0.0, 1.4]}),
    "small_often": (
        SMALL3.but({"optimizer.learning_rate": 0.00025}),
        {"method.updates_per_batch": [4]},
    ),
    "paper_high_rate": (PAPER2, {"optimizer.learning_rate": [0.0015]}),
    "split_gentle": (SPLIT.but(GENTLE), {"method.radius": [2.2]}),
    "medium_gentle": (MEDIUM.but(GENTLE), {"method.features": [0.0, 1.0]}),
    "task_radius": (
        SPLIT.but({"seeds": 1}, "smnist_itl:bcl_plus"),
        {"method.radius": [0.0, 1.5, 2.7]},
    ),
    "paper_far": (PAPER2, {"method.radius": [1.0, 4.0]}),
    "paper_decay": (PAPER2, {"optimizer.weight_decay": [0.2]}),
    "paper_full": (PAPER2.but({"model.width": 1000}), {"optimizer.learning_rate": [0.0007]}),
}


def get_config(variant: str = "") -> ConfigDict:
    check_choice("sweep", variant, SWEEPS)
    start, sweep = SWEEPS[variant]
    config = bcl_jax.load_config(start.config)
    update(config, {**TRIAL, **start.settings, "sweep": sweep})
    return config
