"""Describes a job from Python as a config, so that its workdir resumes and is reported.

An optimiser or a closure has no settings to compare. So such a workdir is tied to a hash of the
traced computation, in which every hyper-parameter, weight and layer takes part.
"""

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.extend.core import Literal

from bcl_jax.data.streams import fingerprint, validation_fraction
from bcl_jax.data.tasks import Task
from bcl_jax.learning.learner import Clock
from bcl_jax.store.results import Results, empty_results
from bcl_jax.store.snapshots import named_leaves
from bcl_jax.store.workdir import dotted, environment
from bcl_jax.training.job import Job


def plain_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are text, or a finite number."""
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, str) or (isinstance(value, int | float) and np.isfinite(value))
    }


def _constants(traced: Any) -> Iterator[Any]:
    """The arrays that a jaxpr closes over, with those of the `jit` calls inside it."""
    yield from getattr(traced, "consts", ())
    for equation in getattr(traced, "eqns", ()):
        yield from (v.val for v in equation.invars if isinstance(v, Literal) and np.ndim(v.val))
        for inner in jax.tree.leaves(equation.params):
            yield from _constants(inner)


def _program_hash(job: Job) -> str:
    def program(settings: dict[str, jax.Array], task: Task, key: jax.Array, step: jax.Array) -> Any:
        learner = job.make_learner(**settings)
        state = learner.init(key)
        batch = learner.epoch.take(state, task, jnp.arange(job.options.batch_size))
        state, _ = learner.update(state, batch, Clock(task.index, step, step), key)
        state = learner.ready(learner.end_task(state, task, key), task.index, key)
        return state, learner.logits(state, batch.x)

    task = next(job.stream.train_tasks(put=lambda arrays: arrays))
    key = jax.eval_shape(lambda: jax.random.key(0))
    traced = jax.make_jaxpr(program)(dict.fromkeys(job.group.grid, 0.0), task, key, task.index)
    addresses = r"0x[0-9a-f]+"  # Of functions, which differ from process to process.
    text = re.sub(addresses, "", f"{traced.jaxpr}{job.counts.epoch_sizes}")
    sha256 = hashlib.sha256(text.encode())
    for constant in named_leaves(list(_constants(traced))).values():
        sha256.update(np.asarray(constant).tobytes())
    return sha256.hexdigest()[:12]


def _model(job: Job) -> dict[str, Any]:
    problem = job.learner.problem
    weights = jax.eval_shape(lambda: problem.complete(problem.init(jax.random.key(0))))
    fields = vars(problem.model) if dataclasses.is_dataclass(problem.model) else {}
    sizes = {k: v for k, v in fields.items() if k != "outputs" and not k.startswith("_")}
    if dataclasses.is_dataclass(problem.model):
        return plain_settings(sizes) | {"name": type(problem.model).__name__}
    return {"name": "nnx", "parameters": sum(leaf.size for leaf in jax.tree.leaves(weights.params))}


def describe(job: Job, known: Mapping[str, Any]) -> Results:
    """The job's results before any run has ended. `known` adds settings by dotted key."""
    problem, stream, options = job.learner.problem, job.stream, job.options
    values = {
        "name": "python",
        "quick": False,
        "matmul_precision": environment()["matmul_precision"],
        "compute_dtype": problem.compute_dtype,
        "scenario": problem.scenario.kind,
        "scoring": options.scoring,
        "softmax": problem.scenario.softmax,
        "data.source": "arrays",
        "data.normalize_by": "all_tasks",
        "data.robust": problem.compress,
        "data.scale_targets": any(scale.std for scale in stream.target_scales),
        "stream": {"kind": stream.kind, "tasks": len(stream.heads)},
        "model": _model(job),
        "train.epochs": options.epochs and int(options.epochs),
        "train.batch_size": int(options.batch_size),
        "train.steps": options.steps and int(options.steps),
        "train.shuffle": bool(options.shuffle),
        "validation": {"fraction": validation_fraction(stream), "first_tasks": None},
        "checkpoint.keep_final": True,
        "sweep": {dotted(name): list(values) for name, values in job.group.grid.items()},
        "program.sha256": _program_hash(job),
        **known,
        **({"method.memory_size": "all"} if len(stream) < len(stream.heads) else {}),
    }
    return empty_results(unflatten_dict(values, sep="."), stream.metrics, fingerprint(stream))
