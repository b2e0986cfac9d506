"""Online Split-CIFAR-100: twenty tasks of five classes, in one pass, on the slim ResNet-18.

python launch/main.py --config configs/scifar100_online.py:er --config.data.dir=FOLDER

This is protocol A of benchmarks/reproduction/README.md, that of Soutif-Cormerais et al. 2023
(arXiv:2308.10328), whose replay reaches 28.15%. The option protocol_b is that of Avalanche's
baselines.
"""

from bcl_jax.configs._published import PROTOCOL, as_published
from ml_collections import ConfigDict

from bcl_jax import make_config

MEMORY_SIZE = 2000
SETTINGS = PROTOCOL | {
    "name": "scifar100_online",
    "scenario": "class",
    "data.source": "cifar100",
    "data.per_channel": True,
    "data.augment": "crop_and_flip",
    "stream.kind": "split",
    "stream.tasks": 20,
    "stream.randomize": True,
    "validation.fraction": 0.05,
    "model.name": "slim_resnet",
    "train.epochs": 1,
    "train.batch_size": 10,
    "optimizer.name": "sgd",
    "optimizer.learning_rate": 0.0599,
    "method.memory_size": MEMORY_SIZE,
    "method.balanced": True,
    "method.task_free": True,
    "method.updates_per_batch": 3,
    # A point of the curves costs as much as twenty batches.
    "curves.every": 0,
}

METHODS: dict[str, dict[str, object]] = {
    "adam": {"optimizer.name": "adam", "optimizer.learning_rate": 0.001},
    "adagrad": {"optimizer.name": "adagrad", "optimizer.learning_rate": 0.01},
    "gdumb": {"optimizer.schedule": "linear"},
    # These three are the best trials on validation data in benchmarks/plus/README.md.
    "bcl_plus": {"optimizer.learning_rate": 0.06, "method.radius": 0.1, "method.teaching": 0.1},
    "derpp": {"optimizer.learning_rate": 0.02, "method.alpha": 0.3},
    "er_ace": {"optimizer.learning_rate": 0.02},
}

OPTIONS: dict[str, dict[str, object]] = {
    # github.com/ContinualAI/continual-learning-baselines
    "protocol_b": {
        "data.augment": "none",
        "stream.randomize": False,
        "optimizer.learning_rate": 0.1,
        "method.memory_size": 10_000,
        "method.updates_per_batch": 1,
    },
    "er,protocol_b": {"softmax": "all"},
    # Avalanche takes the mean of ER-ACE's two losses at a rate of 0.1, and er_ace takes their sum.
    "er_ace,protocol_b": {
        "validation.fraction": 0.0,
        "optimizer.learning_rate": 0.05,
        "method.task_free": False,
        "method.separate_passes": True,
    },
    # No CIFAR images are bundled, so this runs the same pipeline on MNIST digits.
    "quick": {
        "data.source": "mnist_sample",
        "stream.tasks": 5,
        "model.name": "convnet",
        "model.channels": 8,
        "method.memory_size": 200,
        "method.generator_width": 128,
    },
    "gdumb,quick": {"method.retrain_steps": 200},
}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, as_published(METHODS, MEMORY_SIZE), OPTIONS)
