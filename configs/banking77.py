"""Banking77 (Casanueva et al. 2020): 77 intents of customers' messages, in seven tasks.

bcl-jax run --config banking77:ranpac --config.data.source=FOLDER

FOLDER holds the authors' train.csv and test.csv, or tables of your own. The methods learn from the
features of all-MiniLM-L6-v2, and with the option `adapters` they train it. docs/pretrained.md has
the results. It needs the extra `pretrained`.
"""

from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = {
    "name": "banking77",
    "data.source": "banking77/",
    "data.label": "category",
    "data.encoder": "sentence-transformers/all-MiniLM-L6-v2",
    "stream.tasks": 7,
    "model.depth": 1,
    "method.memory_size": 770,
}

# These read each task once, as it ends, so a curve would show nothing.
WITHOUT_GRADIENTS: dict[str, object] = {"curves.every": 0}
METHODS: dict[str, dict[str, object]] = {
    **dict.fromkeys(("ncm", "slda", "ranpac"), WITHOUT_GRADIENTS),
    # Chosen on validation data by benchmarks/plus/pretrained.py.
    "bcl_plus": {"method.relative_radius": 0.4},
    "derpp": {"method.alpha": 1.5},
}

OPTIONS: dict[str, dict[str, object]] = {
    "adapters": {
        "data.max_length": 32,
        "model.name": "backbone",
        "model.rank": 8,
        "train.epochs": 2,
        "train.batch_size": 32,
        "optimizer.learning_rate": 0.001,
        "curves.every": 0,
    },
    # No texts are bundled, so this runs the same methods on the pixels of MNIST digits.
    "quick": {
        "data.source": "mnist_sample",
        "data.label": None,
        "data.encoder": None,
        "stream.tasks": 5,
        "train.epochs": 1,
    },
    "ranpac,quick": {"method.width": 500},
}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, METHODS, OPTIONS)
