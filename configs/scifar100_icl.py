"""Split-CIFAR-100, class-incremental: five tasks of twenty classes, on WideResNet-28-2.

python launch/main.py --config configs/scifar100_icl.py

It needs an accelerator. The protocol is that of Hsu et al. 2018; no full run has been made.
"""

from bcl_jax.configs._published import PROTOCOL, as_published
from bcl_jax.configs.smnist_icl import GDUMB
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = PROTOCOL | {
    "name": "scifar100_icl",
    "scenario": "class",
    "data.source": "cifar100",
    "data.per_channel": True,
    "data.augment": "crop_and_flip",
    "stream.kind": "split",
    "stream.tasks": 5,
    "model.name": "wide_resnet",
    "train.epochs": 160,
    "train.batch_size": 128,
    "optimizer.learning_rate": 0.001,
    "optimizer.schedule": "steps",
    "method.fisher_form": "batch",
}

# The methods' settings are those of Hsu et al. 2018, where they exist. The rest are untuned.
METHODS: dict[str, dict[str, object]] = {
    "bcl_released": {"optimizer.learning_rate": 0.01},
    "dpmcl": {"optimizer.learning_rate": 0.01},
    "naive_rehearsal": {"method.memory_size": 5600},
    "sgd": {"optimizer.learning_rate": 0.1},
    "adagrad": {"optimizer.learning_rate": 0.1},
    "l2": {"method.strength": 500.0},
    "ewc": {"method.strength": 2.0},
    "online_ewc": {"method.strength": 2.0},
    "si": {"method.strength": 0.001},
    "mas": {"method.strength": 0.001},
    "er": {"method.memory_size": 5600},
    "derpp": {"method.memory_size": 5600, "method.alpha": 0.1, "method.beta": 0.5},
    "er_ace": {"method.memory_size": 5600},
    "agem": {"optimizer.learning_rate": 0.01, "method.memory_size": 5600},
    "gem": {"optimizer.learning_rate": 0.01, "method.memory_size": 1400},
    "mer": {"optimizer.learning_rate": 0.1},
    "gdumb": GDUMB | {"method.memory_size": 5600, "method.retrain_steps": 10_000},
    "icarl": {"method.memory_size": 5600},
    "clser": {"method.memory_size": 5600},
}

OPTIONS: dict[str, dict[str, object]] = {
    # Player 1 keeps the pixels between black and white.
    "bounded": {"data.bounds": "0,255"},
    # No CIFAR images are bundled, so this runs the same pipeline on MNIST digits.
    "quick": {
        "data.source": "mnist_sample",
        "model.name": "convnet",
        "model.channels": 8,
        "train.epochs": 3,
        "train.batch_size": 32,
        "method.memory_size": 1000,
        "method.generator_width": 128,
    },
    "gem,quick": {"method.memory_size": 200},  # Each of its steps passes over the whole memory.
    "gdumb,quick": {"method.retrain_steps": 200},
}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, as_published(METHODS), OPTIONS)
