"""The sweeps on validation data that choose the hyper-parameters of bcl_plus, as a config.

python launch/main.py --config benchmarks/plus/sweeps.py:split_radius
"""

from ml_collections import ConfigDict

import bcl_jax
from bcl_jax.common.errors import check_choice
from bcl_jax.experiment.config import Settings, update

TRIAL = {"first_seed": 100, "validation.fraction": 0.1}
# Each sweep states all of the recipe, so that a new default changes none of them.
START = {
    "optimizer.schedule": "linear",
    "optimizer.learning_rate": 0.0015,
    "method.gamma": "equal",
    "method.updates_per_batch": 3,
    "method.radius": 2.0,
    "method.growth": 0.35,
    "method.teaching": 0.35,
    "method.temperature": 2.0,
    "method.smoothing": 0.1,
}
SMALL_RADIUS = {"method.radius": 1.5}
SMALL_BUFFER = {"method.memory_size": 500}
# Three tasks with a tenth of the full replay buffer each, and a third of the updates.
SHORT = {
    "stream.tasks": 3,
    "method.memory_size": 3200,
    "method.updates_per_batch": 1,
    "optimizer.learning_rate": 0.001,
}

SWEEPS: dict[str, tuple[str, Settings, Settings]] = {
    "split_radius": ("smnist_icl", {}, {"method.radius": [1.5, 2.0, 2.5]}),
    "split_smoothing": ("smnist_icl", {}, {"method.smoothing": [0.0]}),
    "split_repeats": ("smnist_icl", {}, {"method.updates_per_batch": [1]}),
    "split_schedule": ("smnist_icl", {}, {"optimizer.schedule": ["constant"]}),
    "small_growth": ("smnist_icl", SMALL_BUFFER, {"method.growth": [0.0, 0.35]}),
    "small_teaching": ("smnist_icl", SMALL_BUFFER, {"method.teaching": [0.0]}),
    "domain_radius": ("smnist_idl", {}, {"method.radius": [1.0, 1.5]}),
    "domain_smoothing": ("smnist_idl", SMALL_RADIUS, {"method.smoothing": [0.0]}),
    "domain_rate": ("smnist_idl", SMALL_RADIUS, {"optimizer.learning_rate": [0.0007, 0.003]}),
    "task_radius": ("smnist_itl", {}, {"method.radius": [1.0, 2.0]}),
    "permuted_radius": ("pmnist_icl", SHORT, {"method.radius": [1.0, 1.5]}),
    "permuted_teaching": ("pmnist_icl", SHORT | SMALL_RADIUS, {"method.teaching": [0.0]}),
}


def get_config(variant: str = "") -> ConfigDict:
    check_choice("sweep", variant, SWEEPS)
    benchmark, settings, sweep = SWEEPS[variant]
    config = bcl_jax.load_config(f"{benchmark}:bcl_plus")
    update(config, {**TRIAL, **START, **settings, "sweep": sweep})
    return config
