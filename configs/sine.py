"""Sine regression, task-incremental: five waves, each with its own output.

python launch/main.py --config configs/sine.py

Scores are mean squared errors. It needs no data files.
"""

from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = {
    "name": "sine",
    "scenario": "task",
    "data.source": "bcl_jax:sine_tasks",
    "stream.kind": "given",
    "stream.tasks": 5,
    "model.width": 64,
    "train.epochs": 50,
    "train.batch_size": 32,
    "optimizer.learning_rate": 0.003,
    "method.memory_size": 500,
    # The waves have no noise, so any push moves an input off its target.
    "method.relative_radius": 0.01,
}

OPTIONS: dict[str, dict[str, object]] = {"quick": {"train.epochs": 15}}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, options=OPTIONS)
