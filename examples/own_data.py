"""Your own data and model: from Python, and as a config that sweeps and resumes.

python examples/own_data.py
bcl-jax run --config examples/own_data.py --config.seeds=3 --sweep model.hidden=16,64
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

import bcl_jax

SPECIES = ["ash", "beech", "birch", "elm", "oak", "yew"]


def measurements() -> Iterator[tuple[np.ndarray, ...]]:
    """Three tasks of made-up feature vectors, each with two new species and its own size."""
    random = np.random.default_rng(0)
    for task, size in enumerate([600, 400, 200]):
        kinds = 2 * task + random.integers(2, size=size)
        x, y = 6 * np.eye(6)[kinds] + random.normal(size=(size, 6)), np.array(SPECIES)[kinds]
        yield x[100:], y[100:], x[:100], y[:100]


class Network(nnx.Module):
    def __init__(self, outputs: int, hidden: int = 32, *, rngs: nnx.Rngs) -> None:
        self.first = nnx.Linear(6, hidden, rngs=rngs)
        self.norm = nnx.BatchNorm(hidden, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.last = nnx.Linear(hidden, outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.last(self.dropout(nnx.relu(self.norm(self.first(x)))))


def get_config(variant: str = "") -> ConfigDict:
    settings = {
        "name": "trees",
        "data.source": f"{__file__}:measurements",
        "stream.kind": "given",
        "stream.tasks": 3,
        "model.name": f"{__file__}:Network",
    }
    return bcl_jax.make_config(variant, settings)


if __name__ == "__main__":
    *known, later = measurements()
    with tempfile.TemporaryDirectory() as folder:
        bcl_jax.Recipe(Network).fit(known).save(Path(folder, "trees.bcl"))
        trained = bcl_jax.load(Path(folder, "trees.bcl"), model=Network).learn([later])
    hits = [trained.predict(x_test) == y_test for _, _, x_test, y_test in measurements()]
    print(f"Accuracy: {np.mean(hits):.3f}")
