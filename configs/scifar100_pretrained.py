"""CIFAR-100 in ten tasks of ten classes, on the features of DINOv2 (Oquab et al. 2023).

bcl-jax run --config scifar100_pretrained:ranpac --config.data.dir=FOLDER

The images are encoded once, at 112 pixels where the model's own size is 224, so that two cores can
do it. docs/pretrained.md has the results. It needs the extra `pretrained`.
"""

from bcl_jax.configs import banking77
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = banking77.SETTINGS | {
    "name": "scifar100_pretrained",
    "data.source": "cifar100",
    "data.label": None,
    "data.encoder": "facebook/dinov2-small",
    "data.image_size": 112,
    "stream.tasks": 10,
    "train.epochs": 3,
    "method.memory_size": 1000,
}

METHODS = banking77.METHODS

OPTIONS = banking77.OPTIONS | {
    "adapters": banking77.OPTIONS["adapters"] | {"data.max_length": None},
    "quick": banking77.OPTIONS["quick"] | {"data.image_size": None},
}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, METHODS, OPTIONS)
