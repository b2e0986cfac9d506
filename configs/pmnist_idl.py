"""Permuted-MNIST, domain-incremental: ten permutations of the pixels, and ten outputs.

python launch/main.py --config configs/pmnist_idl.py
"""

from bcl_jax.configs import pmnist_icl as base
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = base.SETTINGS | {"name": "pmnist_idl", "scenario": "domain"}

METHODS = base.METHODS


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, METHODS, base.QUICK)
