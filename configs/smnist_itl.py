"""Split-MNIST, task-incremental: five tasks of two digits, each with its own head.

python launch/main.py --config configs/smnist_itl.py
"""

from bcl_jax.configs import smnist_icl as base
from bcl_jax.configs._published import as_published
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = base.SETTINGS | {"name": "smnist_itl", "scenario": "task"}

# In the reference code a penalty gives every head a gradient, and so starts its Adam count.
ALL_HEADS = {"optimizer.head_start": "second_task"}

METHODS = base.METHODS | {
    "l2": {"method.strength": 0.01, **ALL_HEADS},
    "ewc": {"method.strength": 100.0, **ALL_HEADS},
    "online_ewc": {"method.strength": 400.0, **ALL_HEADS},
    "si": {"method.strength": 300.0, **ALL_HEADS},
    "mas": {"method.strength": 1.0, **ALL_HEADS},
}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, as_published(METHODS), base.OPTIONS)
