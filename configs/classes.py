"""Your own table, images or arrays as tasks of new classes, with the default settings.

bcl-jax run --config classes --config.data.source=fruit.csv --config.data.label=kind

docs/data.md lists the sources. Unless told otherwise, this learns the MNIST sample in five tasks.
"""

from bcl_jax.configs.periods import QUICK
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = {"name": "classes", "data.source": "mnist_sample"}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, options={"quick": QUICK})
