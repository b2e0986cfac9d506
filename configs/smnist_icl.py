"""Split-MNIST, class-incremental: five tasks of two digits, and ten outputs.

python launch/main.py --config configs/smnist_icl.py

Expect about 97.4% from BCL (Raghavan & Balaprakash 2021), in a minute on two CPU cores.
"""

from bcl_jax.configs._published import PROTOCOL, as_published
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = PROTOCOL | {
    "name": "smnist_icl",
    "scenario": "class",
    "data.source": "mnist",
    "data.padding": 2,
    "stream.kind": "split",
    "stream.tasks": 5,
    "model.width": 400,
    "train.epochs": 2,
    "train.batch_size": 128,
    "optimizer.learning_rate": 0.001,
}

# The recipe of bcl_plus on MNIST. It and each benchmark's additions are chosen on validation data,
# by benchmarks/plus/sweeps.py.
PLUS: dict[str, object] = {
    "optimizer.learning_rate": 0.0015,
    "optimizer.schedule": "linear",
    "optimizer.warmup": 0.1,
    "method.growth": 0.0,
    "method.teaching": 1.0,
    "method.smoothing": 0.0,
}

# GDumb reads the stream once, and each point of a curve would train a network.
GDUMB: dict[str, object] = {"train.epochs": 1, "curves.every": 0, "optimizer.schedule": "linear"}

# The methods' settings are those of Hsu et al. 2018 and of the BCL authors' logs, where they exist.
METHODS: dict[str, dict[str, object]] = {
    "bcl_plus": {
        **PLUS,
        "method.updates_per_batch": 4,
        "method.radius": 2.7,
        "method.features": 1.0,
    },
    "bcl_released": {"optimizer.learning_rate": 0.01},
    "dpmcl": {"optimizer.learning_rate": 0.01},
    "naive_rehearsal": {"method.memory_size": 4400},
    "sgd": {"optimizer.learning_rate": 0.01},
    "adagrad": {"optimizer.learning_rate": 0.01},
    "l2": {"method.strength": 100.0},
    "ewc": {"method.strength": 600.0},
    "online_ewc": {"method.strength": 100.0},
    "si": {"method.strength": 600.0},
    "mas": {"method.strength": 1.0},
    "agem": {"optimizer.learning_rate": 0.01},
    "gem": {"optimizer.learning_rate": 0.01, "method.memory_size": 1100},
    "mer": {"optimizer.learning_rate": 0.1},  # Chosen by benchmarks/tune_mer.py.
    "gdumb": GDUMB,
    "clser": {"method.consistency": 2.0},
}

OPTIONS: dict[str, dict[str, object]] = {
    # The protocol of van de Ven & Tolias 2018, behind the figures for LwF, DGR and RtF.
    "van_de_ven": {
        "data.padding": 0,
        "data.normalize": False,
        "stream.randomize": True,
        "train.steps": 2000,
        "optimizer.head_start": "first_task",
    },
    # What GDumb's figures rest on (Prabhu et al. 2020): random crops, and 128 passes over 4,400.
    "prabhu": {"data.padding": 0, "data.augment": "crop", "method.retrain_steps": 4400},
    # The protocol behind CLS-ER's figure for 500 stored examples (Arani et al. 2022).
    "arani": {
        "softmax": "all",
        "data.padding": 0,
        "data.normalize": False,
        "model.width": 100,
        "model.xavier": True,
        "train.epochs": 1,
        "train.batch_size": 10,
        "optimizer.name": "sgd",
        "optimizer.learning_rate": 0.1,
        "method.memory_size": 500,
        "method.replay_size": 32,
    },
    # Player 1 keeps the pixels between black and white.
    "bounded": {"data.bounds": "0,255"},
    "quick": {
        "data.source": "mnist_sample",
        "model.width": 128,
        "train.batch_size": 32,
        "method.memory_size": 1000,
        "method.generator_width": 128,
    },
    "gem,quick": {"method.memory_size": 200},  # Each of its steps passes over the whole memory.
    "gdumb,quick": {"method.retrain_steps": 200},
    "van_de_ven,quick": {"train.steps": 200},
    # The buffer sizes of GDumb and CLS-ER. Player 1 moves examples further where few are stored.
    "memory_4400": {"method.memory_size": 4400},
    "memory_500": {"method.memory_size": 500},
    "bcl_plus,memory_4400": {"method.radius": 1.5, "method.growth": 0.35},
    "bcl_plus,memory_500": {
        "optimizer.learning_rate": 0.0005,
        "method.updates_per_batch": 2,
        "method.radius": 1.4,
        "method.growth": 0.35,
    },
}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, as_published(METHODS), OPTIONS)
