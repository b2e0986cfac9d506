"""Split-CIFAR-100, task-incremental: five tasks of twenty classes, each with its own head.

python launch/main.py --config configs/scifar100_itl.py

It needs an accelerator. The protocol is that of Hsu et al. 2018; no full run has been made.
"""

from bcl_jax.configs import scifar100_icl as base
from bcl_jax.configs._published import as_published
from bcl_jax.configs.smnist_itl import ALL_HEADS
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = base.SETTINGS | {"name": "scifar100_itl", "scenario": "task"}

METHODS = base.METHODS | {
    "sgd": {"optimizer.learning_rate": 0.01},
    "adagrad": {"optimizer.learning_rate": 0.01},
    "l2": {"method.strength": 1.0, **ALL_HEADS},
    "ewc": {"method.strength": 100.0, **ALL_HEADS},
    "online_ewc": {"method.strength": 3000.0, **ALL_HEADS},
    "si": {"method.strength": 2.0, **ALL_HEADS},
    "mas": {"method.strength": 10.0, **ALL_HEADS},
}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, as_published(METHODS), base.OPTIONS)
