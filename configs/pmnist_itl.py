"""Permuted-MNIST, task-incremental: ten permutations of the pixels, each with its own head.

python launch/main.py --config configs/pmnist_itl.py
"""

from bcl_jax.configs import pmnist_icl as base
from bcl_jax.configs._published import as_published
from bcl_jax.configs.smnist_itl import ALL_HEADS
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = base.SETTINGS | {"name": "pmnist_itl", "scenario": "task"}

METHODS = base.METHODS | {
    "sgd": {"optimizer.learning_rate": 0.01},
    "l2": {"method.strength": 0.001, **ALL_HEADS},
    "ewc": {"method.strength": 500.0, **ALL_HEADS},
    "online_ewc": {"method.strength": 500.0, **ALL_HEADS},
    "si": {"method.strength": 1.0, **ALL_HEADS},
    "mas": {"method.strength": 0.01, **ALL_HEADS},
}


def get_config(variant: str = "") -> ConfigDict:
    return base.with_quick_rate(make_config(variant, SETTINGS, as_published(METHODS), base.OPTIONS))
