"""Split-MNIST, domain-incremental: five pairs of digits, each told apart as even or odd.

python launch/main.py --config configs/smnist_idl.py
"""

from bcl_jax.configs import smnist_icl as base
from bcl_jax.configs._published import as_published
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = base.SETTINGS | {"name": "smnist_idl", "scenario": "domain", "train.epochs": 4}

METHODS = base.METHODS | {
    # In the authors' logs the baselines get 4 epochs here, and BCL gets 2.
    "bcl": {"train.epochs": 2},
    "bcl_plus": base.METHODS["bcl_plus"] | {"train.epochs": 2},
    "bcl_released": {"train.epochs": 2, "optimizer.learning_rate": 0.01},
    "l2": {"method.strength": 0.5},
    "ewc": {"method.strength": 100.0},
    "online_ewc": {"method.strength": 700.0},
    "si": {"method.strength": 3000.0},
    "mas": {"method.strength": 10000.0},
}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, as_published(METHODS), base.OPTIONS)
