"""Permuted-MNIST, class-incremental: ten permutations of the pixels, and 100 classes.

python launch/main.py --config configs/pmnist_icl.py

Expect about 97.5% from BCL (Raghavan & Balaprakash 2021), in 10 minutes on two CPU cores, and 98.2%
in 6 minutes with `:bcl_plus` after the file's name.
"""

from bcl_jax.configs._published import PROTOCOL, as_published
from bcl_jax.configs.smnist_icl import GDUMB, PLUS
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = PROTOCOL | {
    "name": "pmnist_icl",
    "scenario": "class",
    "data.source": "mnist",
    "data.padding": 2,
    "stream.kind": "permuted",
    "stream.tasks": 10,
    "model.width": 1000,
    "train.epochs": 2,
    "train.batch_size": 128,
    "optimizer.learning_rate": 0.0001,
}

# The methods' settings are those of Hsu et al. 2018 and of the BCL authors' logs, where they exist.
METHODS: dict[str, dict[str, object]] = {
    # The supplement's constant rate of 0.001 falls short on this benchmark. These, and those of
    # bcl_plus, are chosen on validation data by benchmarks/plus/sweeps.py.
    "bcl": {
        "optimizer.learning_rate": 0.0007,
        "optimizer.schedule": "linear",
        "optimizer.warmup": 0.1,
        "method.gamma": "half",
        "method.ascent_rate": 1.0,
        "method.radius": 2.0,
    },
    "bcl_plus": {
        **PLUS,
        "method.gamma": "half",
        "method.updates_per_batch": 1,
        "method.radius": 0.5,
        "method.features": 10.0,
    },
    "bcl_released": {"optimizer.learning_rate": 0.1},
    "dpmcl": {"optimizer.learning_rate": 0.1},
    "naive_rehearsal": {"method.memory_size": 16_000},
    "sgd": {"optimizer.learning_rate": 0.001},
    "adagrad": {"optimizer.learning_rate": 0.001},
    "l2": {"method.strength": 0.0},
    "ewc": {"method.strength": 10.0},
    "online_ewc": {"method.strength": 50.0},
    "si": {"method.strength": 0.3},
    "mas": {"method.strength": 0.003},
    "er": {"method.memory_size": 16_000},
    "derpp": {"method.memory_size": 16_000, "method.alpha": 0.5, "method.beta": 1.0},
    "er_ace": {"method.memory_size": 16_000},
    "agem": {"optimizer.learning_rate": 0.1, "method.memory_size": 16_000},
    "gem": {"optimizer.learning_rate": 0.1, "method.memory_size": 4000},
    "mer": {"optimizer.learning_rate": 0.1},
    "gdumb": GDUMB | {"method.memory_size": 16_000, "optimizer.learning_rate": 0.001},
    "icarl": {"method.memory_size": 16_000},
    "clser": {"method.memory_size": 16_000, "method.consistency": 1.0},
    "dgr": {"method.generator_width": 1000},
    "dgr_distill": {"method.generator_width": 1000},
    "rtf": {"method.generator_width": 1000},
}

OPTIONS: dict[str, dict[str, object]] = {
    # The protocol of van de Ven & Tolias 2018, behind the figures for LwF, DGR and RtF.
    "van_de_ven": {
        "data.normalize": False,
        "stream.randomize": True,
        "train.steps": 5000,
        "optimizer.head_start": "first_task",
    },
    # As many tasks as the BCL supplement states. Its authors' logs have ten.
    "hundred_tasks": {"stream.tasks": 100, "method.memory_size": 16_000, "score_ahead": 1},
    "bcl_plus,hundred_tasks": {"method.features": 30.0},  # Chosen by benchmarks/plus/hundred.py.
    # Player 1 keeps the pixels between black and white.
    "bounded": {"data.bounds": "0,255"},
    "quick": {
        "data.source": "mnist_sample",
        "model.width": 128,
        "train.epochs": 1,
        "method.memory_size": 4000,
        "method.generator_width": 128,
    },
    "gem,quick": {"method.memory_size": 500},  # Each of its steps passes over the whole memory.
    "gdumb,quick": {"method.retrain_steps": 200},
    # Ten times their full rates would be too high.
    "bcl,quick": {"optimizer.learning_rate": 0.0003},
    "bcl_plus,quick": {"optimizer.learning_rate": 0.0003},
    "van_de_ven,quick": {"train.steps": 100},
}


def with_quick_rate(config: ConfigDict) -> ConfigDict:
    """A quick run has a twentieth of the updates, too few for Adam at the published rates."""
    if config.quick and config.optimizer.name == "adam":
        config.optimizer.learning_rate *= 10
    return config


def get_config(variant: str = "") -> ConfigDict:
    return with_quick_rate(make_config(variant, SETTINGS, as_published(METHODS), OPTIONS))
