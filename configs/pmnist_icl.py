"""Permuted-MNIST, class-incremental: ten permutations of the pixels, and 100 classes.

python launch/main.py --config configs/pmnist_icl.py

Expect about 97.0% from BCL (Raghavan & Balaprakash 2021), in 16 minutes on two CPU cores.
"""

from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = {
    "name": "pmnist_icl",
    "scenario": "class",
    "data.source": "mnist",
    "stream.kind": "permuted",
    "stream.tasks": 10,
    "model.width": 1000,
    "train.epochs": 2,
    "train.batch_size": 128,
    "optimizer.learning_rate": 0.0001,
}

METHODS: dict[str, dict[str, object]] = {
    # These depart from the supplement, whose constant rate of 0.001 falls short on this benchmark.
    "bcl": {
        "optimizer.learning_rate": 0.0003,
        "optimizer.schedule": "linear",
        "method.gamma": "half",
        "method.radius": 5.0,
    },
    "bcl,quick": {"optimizer.learning_rate": 0.003},  # It has a twentieth of the updates.
    "bcl_released": {"optimizer.learning_rate": 0.1},
    "dpmcl": {"optimizer.learning_rate": 0.1},
    "naive_rehearsal": {"method.memory_size": 16_000},
    "sgd": {"optimizer.learning_rate": 0.001},
    "adagrad": {"optimizer.learning_rate": 0.001},
}

QUICK = {
    "data.source": "mnist_sample",
    "model.width": 128,
    "train.epochs": 1,
    "method.memory_size": 4000,
}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, METHODS, QUICK)
