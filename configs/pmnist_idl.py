"""Permuted-MNIST, domain-incremental: ten permutations of the pixels, and ten outputs.

python launch/main.py --config configs/pmnist_idl.py
"""

from bcl_jax.configs import pmnist_icl as base
from bcl_jax.configs._published import as_published
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = base.SETTINGS | {"name": "pmnist_idl", "scenario": "domain"}

METHODS = base.METHODS | {
    "l2": {"method.strength": 0.02},
    "ewc": {"method.strength": 150.0, "method.fisher_form": "batch"},
    "online_ewc": {"method.strength": 250.0, "method.fisher_form": "batch"},
    "si": {"method.strength": 10.0},
    "mas": {"method.strength": 0.1},
}


def get_config(variant: str = "") -> ConfigDict:
    return base.with_quick_rate(make_config(variant, SETTINGS, as_published(METHODS), base.OPTIONS))
