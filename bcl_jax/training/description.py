"""A job from Python as the config that results.json holds, so that it resumes and is reported.

An optimiser or a closure has no settings to compare. So such a workdir is tied to a hash of the
traced computation, in which every hyper-parameter, weight and layer takes part.
"""

import dataclasses
import functools
import hashlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.extend.core import Literal

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import digest
from bcl_jax.common.hosts import all_agree
from bcl_jax.data.streams import fingerprint, validation_fraction
from bcl_jax.data.tasks import Task
from bcl_jax.learning.learner import Clock
from bcl_jax.store.results import Results, empty_results, from_python
from bcl_jax.store.snapshots import named_leaves
from bcl_jax.training.job import Job, dotted
from bcl_jax.training.workdir import REMEDY, Workdir, check_same, environment, open_workdir

_log = logging.getLogger(__name__)


def plain_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are text, or a finite number."""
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
        batch = learner.epoch.take(state, task, jnp.arange(job.schedule.batch_size))
        state, _ = learner.update(state, batch, Clock(task.index, step, step), key)
        state = learner.ready(learner.end_task(state, task, key), task.index, key)
        return state, learner.logits(state, batch.x)

    task = next(job.stream.train_tasks(put=lambda arrays: arrays))
    key = jax.eval_shape(lambda: jax.random.key(0))
    traced = jax.make_jaxpr(program)(dict.fromkeys(job.grid, 0.0), task, key, task.index)
    text = re.sub(
        r"0x[0-9a-f]+", "", f"{traced.jaxpr}{job.schedule.epoch_sizes}"
    )  # Addresses of functions.
    sha256 = hashlib.sha256(text.encode())
    for constant in named_leaves(list(_constants(traced))).values():
        sha256.update(np.asarray(constant).tobytes())
    return sha256.hexdigest()[:12]


@functools.cache
def _libraries_hash() -> str:
    """Stands for all that may trace the same method into another program."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    own = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return digest([own, environment()["versions"]])


def _model(job: Job) -> dict[str, Any]:
    problem = job.learner.problem
    weights = jax.eval_shape(lambda: problem.complete(problem.init(jax.random.key(0))))
    fields = vars(problem.model) if dataclasses.is_dataclass(problem.model) else {}
    sizes = {k: v for k, v in fields.items() if k != "outputs" and not k.startswith("_")}
    if dataclasses.is_dataclass(problem.model):
        return plain_settings(sizes) | {"name": type(problem.model).__name__}
    return {"name": "nnx", "parameters": sum(leaf.size for leaf in jax.tree.leaves(weights.params))}


def _config(job: Job, method: Mapping[str, Any], first_seed: int) -> dict[str, Any]:
    problem, stream = job.learner.problem, job.stream
    stored = {"memory_size": "all"} if len(stream) < len(stream.heads) else {}
    return {
        "name": "python",
        "quick": False,
        "first_seed": int(first_seed),
        "matmul_precision": environment()["matmul_precision"],
        "compute_dtype": problem.compute_dtype,
        "scenario": problem.scenario.kind,
        "scoring": job.scoring,
        "softmax": problem.scenario.softmax,
        "data": {
            "source": "arrays",
            "normalize_by": "first_task" if job.normalized_by_first else "all_tasks",
            "robust": problem.compress,
            "scale_targets": any(scale.std for scale in stream.target_scales),
        },
        "stream": {"kind": stream.kind, "tasks": len(stream.heads)},
        "model": _model(job),
        "train": job.schedule.arguments,
        "method": {**method, **stored},
        "validation": {"fraction": validation_fraction(stream), "first_tasks": None},
        "checkpoint": {"keep_final": True},
        "sweep": {dotted(name): list(values) for name, values in job.grid.items()},
        "program": {"sha256": _program_hash(job), "libraries": _libraries_hash()},
    }


def _identity(config: Mapping[str, Any]) -> dict[str, Any]:
    sections = {k: config[k] for k in ("scenario", "data", "stream", "model", "train", "method")}
    if config["scenario"] == "class":
        sections["scoring"] = config["scoring"]
    values = flatten_dict(sections, sep=".") | {"sweep": sorted(config["sweep"])}
    del values["method.name"]  # It may be the folder's, which can move.
    return values


def open_python_workdir(
    path: Path, job: Job, method: Mapping[str, Any], seeds: Sequence[int]
) -> AbstractContextManager[Workdir]:
    """Opens the workdir of a job. A `method` without a name gets the folder's."""
    config = _config(job, {"name": path.resolve().name, **method}, seeds[0])
    fresh = empty_results(config, job.stream.metrics, fingerprint(job.stream))
    if not all_agree((_identity(config), config["program"], list(seeds), fresh["data_sha256"])):
        raise UserError("The processes differ in their method or data. Give all of them the same.")

    def check(stored: Results) -> None:
        if not from_python(stored["config"]):
            raise UserError(f"{path} holds the runs of a config. {REMEDY}")
        check_same(path, _identity(stored["config"]), _identity(config))
        there, here = stored["config"]["program"], config["program"]
        if stored["data_sha256"] != fresh["data_sha256"]:
            return  # `open_workdir` names that cause.
        if there["sha256"] == here["sha256"]:
            there["libraries"] = here["libraries"]  # The hash holds under these too.
            return
        if there["libraries"] == here["libraries"]:
            raise UserError(
                f"{path} holds a run of another computation: the method, the optimiser, the model, "
                f"its initial weights or one of their hyper-parameters differs. {REMEDY}"
            )
        # Only a warning, since an upgrade must not strand a long run.
        _log.warning(
            "Warning: %s began under other versions of the libraries, so a change of optimiser or "
            "method would go unnoticed. If there is one, choose another workdir.",
            path,
        )

    return open_workdir(path, fresh, check)
