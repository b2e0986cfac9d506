"""Split-MNIST, task-incremental: five tasks of two digits, each with its own head.

python launch/main.py --config configs/smnist_itl.py
"""

from bcl_jax.configs import smnist_icl as base
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = base.SETTINGS | {"name": "smnist_itl", "scenario": "task"}

METHODS = base.METHODS


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, METHODS, base.QUICK)
