"""Writes stopped workdirs, a saved learner and the state layouts, for later releases to open.

python scripts/make_format_samples.py tests/format_N
"""

import contextlib
import functools
import json
import signal
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import bcl_jax
from bcl_jax.experiment.build import config_job
from bcl_jax.experiment.config import update
from bcl_jax.methods.table import METHODS
from bcl_jax.training import cohort
from bcl_jax.training.snapshots import named_leaves

SETTINGS = {
    "seeds": 2,
    "figures": False,
    "data.padding": 0,
    "stream.tasks": 2,
    "model.width": 2,
    "train.steps": 10,
    "optimizer.schedule": "linear",
    "method.memory_size": 4,
}


def stop(progress: bcl_jax.Progress) -> None:
    if progress.step == 17:
        signal.raise_signal(signal.SIGTERM)


def fit_sample(**arguments: Any) -> bcl_jax.Trained:
    """A recipe with frozen weights, whose workdir is kept stopped in its second task."""
    method = functools.partial(bcl_jax.er, memory_size=8)
    model = functools.partial(bcl_jax.MLP, width=8, depth=1)
    recipe = bcl_jax.Recipe(model, scenario="task", method=method, steps=10, trainable="head")
    x = np.arange(16) / 8
    tasks = [bcl_jax.Dataset(*[(x, slope * x)] * 2, regression=True) for slope in (1, -1)]
    return recipe.fit(tasks, **arguments)


def grown_recipe() -> bcl_jax.Recipe:
    """The recipe of a learner that has grown, and whose labels came back."""
    method = functools.partial(bcl_jax.er, memory_size=16)
    model = functools.partial(bcl_jax.MLP, width=8, depth=1)
    return bcl_jax.Recipe(model, method=method, optimizer=optax.adam(0.05), epochs=100)


def write_grown(path: Path) -> None:
    first = grown_recipe().fit([([-1.0, 0.0], ["low", "middle"]) * 2])
    first.learn([(np.array([0.0, 1.0]), np.array(["middle", "high"]))]).save(path)


def layout(method: str, dataset: bcl_jax.Dataset) -> str:
    learner = config_job(bcl_jax.load_config(f"smnist_itl:{method},quick"), (dataset,)).learner
    leaves = jax.eval_shape(lambda: named_leaves(learner.init(jax.random.key(0))))
    return " ".join(f"{name}:{leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items())


if __name__ == "__main__":
    folder, config = Path(sys.argv[1]), bcl_jax.load_config("smnist_icl:er,quick")
    update(config, SETTINGS)
    cohort.CHUNK_SECONDS = 0.0
    with contextlib.suppress(bcl_jax.Stopped):
        bcl_jax.run_experiment(config, folder / "workdir", on_progress=stop)
    with contextlib.suppress(bcl_jax.Stopped):
        fit_sample(workdir=folder / "fit", on_progress=stop)
    for marker in folder.rglob("commit_success.txt"):
        marker.write_bytes(b"")  # Orbax notes the absolute path there, and never reads it.
    x, values = np.linspace(-1, 1, 8), np.linspace(0, 2, 8)
    tasks = [
        (x, np.where(x > 0, "up", "down")) * 2,
        bcl_jax.Dataset(*[(x, values)] * 2, regression=True),
    ]
    method = functools.partial(bcl_jax.er, memory_size=8)
    model = functools.partial(bcl_jax.MLP, width=8, depth=1)
    recipe = bcl_jax.Recipe(
        model, scenario="task", method=method, optimizer=optax.adam(0.02), epochs=200
    )
    recipe.fit(tasks, reserve=[2]).save(folder / "learner.bcl")
    write_grown(folder / "grown.bcl")
    sample = bcl_jax.load_dataset("mnist_sample")
    layouts = {method: layout(method, sample) for method in METHODS}
    (folder / "states.json").write_text(json.dumps(layouts, indent=0), "utf-8")
