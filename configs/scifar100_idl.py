"""Split-CIFAR-100, domain-incremental: five tasks of twenty classes, which share one head.

python launch/main.py --config configs/scifar100_idl.py

It needs an accelerator. The protocol is that of Hsu et al. 2018; no full run has been made.
"""

from bcl_jax.configs import scifar100_icl as base
from bcl_jax.configs._published import as_published
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = base.SETTINGS | {"name": "scifar100_idl", "scenario": "domain"}

METHODS = base.METHODS | {
    "sgd": {"optimizer.learning_rate": 0.01},
    "adagrad": {"optimizer.learning_rate": 0.01},
    "l2": {"method.strength": 0.0001},
    "ewc": {"method.strength": 10.0},
    "online_ewc": {"method.strength": 20.0},
    "si": {"method.strength": 10_000.0},
    "mas": {"method.strength": 1_000_000.0},
}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, as_published(METHODS), base.OPTIONS)
