"""Permuted-MNIST, task-incremental: ten permutations of the pixels, each with its own head.

python launch/main.py --config configs/pmnist_itl.py
"""

from bcl_jax.configs import pmnist_icl as base
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = base.SETTINGS | {"name": "pmnist_itl", "scenario": "task"}

METHODS = base.METHODS | {"sgd": {"optimizer.learning_rate": 0.01}}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, METHODS, base.QUICK)
