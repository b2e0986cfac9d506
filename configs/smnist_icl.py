"""Split-MNIST, class-incremental: five tasks of two digits, and ten outputs.

python launch/main.py --config configs/smnist_icl.py

Expect about 97.4% from BCL (Raghavan & Balaprakash 2021), in a minute on two CPU cores.
"""

from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = {
    "name": "smnist_icl",
    "scenario": "class",
    "data.source": "mnist",
    "stream.kind": "split",
    "stream.tasks": 5,
    "model.width": 400,
    "train.epochs": 2,
    "train.batch_size": 128,
    "optimizer.learning_rate": 0.001,
}

METHODS: dict[str, dict[str, object]] = {
    "bcl_released": {"optimizer.learning_rate": 0.01},
    "dpmcl": {"optimizer.learning_rate": 0.01},
    "naive_rehearsal": {"method.memory_size": 4400},
    "sgd": {"optimizer.learning_rate": 0.01},
    "adagrad": {"optimizer.learning_rate": 0.01},
}

QUICK = {"data.source": "mnist_sample", "model.width": 128, "method.memory_size": 1000}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, METHODS, QUICK)
