"""Checks that the PyTorch baseline takes this library's steps from the same data and weights."""

import json
from collections.abc import Iterable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from ml_collections import ConfigDict

import bcl_jax
from bcl_jax.data.tasks import Batch, Task
from bcl_jax.experiment.config import config_values
from bcl_jax.methods import bcl_released
from benchmarks.speed.cases import BATCH, Case
from benchmarks.speed.jax_run import job_of, shortened
from benchmarks.speed.torch_methods import Baseline, Examples

TOLERANCE = 1e-3
"""The largest distance between the two frameworks' weights, relative to the distance moved."""


def _examples(problem: bcl_jax.Problem, batch: Batch) -> Examples:
    x, y = problem.inputs(batch.x).reshape(len(batch.y), -1), problem.scenario.units(batch)
    return Examples(torch.tensor(np.asarray(x)), torch.tensor(np.asarray(y), dtype=torch.long))


def _whole(task: Task) -> Batch:
    return task.take(jnp.arange(int(task.size)))


def _flat(params: Iterable[object]) -> np.ndarray:
    return np.concatenate([np.ravel(np.asarray(p)) for p in params])


def _listed(weights: bcl_jax.Weights) -> list[np.ndarray]:
    layers = map(weights.params.get, ("hidden_0", "hidden_1", "head"))
    return [np.asarray(layer[name]) for layer in layers for name in ("kernel", "bias")]


def write_settings(config: ConfigDict, folder: Path) -> None:
    (folder / "settings.json").write_text(json.dumps(config_values(config)))


def write_tasks(network: str, folder: Path) -> None:
    """Every task as ready tensors, so that the baseline neither permutes nor normalises."""
    job = job_of(shortened(Case(network, "adam")))
    problem, stream = job.learner.problem, job.stream
    arrays: dict[str, np.ndarray] = {}
    for part, tasks in ("train", stream.train_tasks()), ("test", stream.test_tasks()):
        for index, task in enumerate(tasks):
            x, y = _examples(problem, _whole(task))
            arrays |= {f"{part}_x{index}": x.numpy(), f"{part}_y{index}": y.numpy()}
    np.savez(folder / "tasks.npz", allow_pickle=False, **arrays)


def disagreement(case: Case) -> float:
    """The distance after two tasks' ends and three updates, since a penalty is 0 at the first.

    It is the median of three seeds, as rounding can put a unit on the other side of a ReLU's kink.
    """
    config = shortened(case)
    config.model.width, config.optimizer.schedule = 32, "constant"
    if "memory_size" in config.method:  # Then BCL's replay batch is the whole buffer.
        config.method.memory_size = BATCH
    if "updates_per_batch" in config.method:
        config.method.updates_per_batch = 1
    job = job_of(config)
    learner, problem, stream = job.learner, job.learner.problem, job.stream
    *earlier, task = list(stream.train_tasks())[:3]
    init = jax.jit(learner.init)
    end_task, update = jax.jit(learner.end_task), jax.jit(learner.update)

    def distance(key: jax.Array) -> float:
        state = init(key)
        start = _listed(learner.weights(state))
        baseline = Baseline(list(map(torch.tensor, start)), config_values(config))
        for old in earlier:
            state = end_task(state, old, key)
            baseline.classes += stream.heads[0].size
            baseline.end_task(_examples(problem, _whole(old)))
        baseline.classes += stream.heads[0].size
        if memory := getattr(state, "memory", None):
            stored = _examples(problem, memory.examples)
            baseline.slots = [stored.take(rows) for rows in torch.arange(BATCH).chunk(2)]
        for step in range(3):
            batch = task.take(step * BATCH + jnp.arange(BATCH))
            drawn = stored if case.method == "bcl" else None
            if memory and case.method == "bcl_released":
                own_key = jax.random.split(jax.random.fold_in(key, 0))[0]
                drawn = _examples(problem, jax.jit(bcl_released._draw)(memory, batch, own_key))
            state, _ = update(state, batch, bcl_jax.Clock(*map(jnp.int32, (2, step, 3))), key)
            baseline.update(_examples(problem, batch), drawn)
        ours = _flat(_listed(learner.weights(state)))
        moved = np.linalg.norm(ours - _flat(start))
        return float(np.linalg.norm(ours - _flat(baseline.params)) / moved)

    return float(np.median([distance(jax.random.key(seed)) for seed in range(3)]))
