"""With a GPU: each method's first updates against the CPU's, and then timed sweeps."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import bcl_jax
from bcl_jax.common.files import plain_numbers, write_json
from bcl_jax.experiment.build import config_job, load_data
from bcl_jax.store.workdir import environment
from bcl_jax.training import programs
from bcl_jax.training.devices import Call, Devices
from bcl_jax.training.programs import first_call, later_calls

SECONDS, TRACE_SECONDS, TOLERANCE = 460.0, 200.0, 1e-3
"""All of it ends within eight minutes. The tolerance is relative to the distance moved."""
SWEEPS = [
    *(("pmnist_icl:bcl", seeds) for seeds in (5, 5, 1, 64)),  # The second has a warm cache.
    *(("pmnist_icl:bcl_plus", seeds) for seeds in (1, 64, 8)),
]
LAUNCHER = Path(__file__).parents[2] / "launch/main.py"


def first_updates(method: str, device: Any) -> Callable[[], np.ndarray]:
    """Starts to compile. The result gives how two seeds' weights move in two steps of two tasks."""
    config = bcl_jax.load_config(f"smnist_icl:{method},quick")
    if method not in ("adam", "adagrad"):  # Adam makes a whole step of a gradient's rounding error.
        config.optimizer.name, config.optimizer.learning_rate = "sgd", 0.01
    job = config_job(config, load_data(config))
    devices = Devices(job, 2, [device])
    calls = later_calls(devices, devices.prepare(first_call(devices)).results, 0)
    for name in ("first task", "last task", "end task"):
        devices.prepare(calls[name])

    def weights(runs: programs.Run) -> np.ndarray:
        leaves = jax.tree.leaves(devices.gather(job.learner.weights(runs.state).params))
        return np.concatenate([leaf.ravel() for leaf in leaves])

    def move() -> np.ndarray:
        runs = devices.queue(Call(programs.init, devices.scatter((np.arange(2, dtype="i4"), {}))))
        start, sizes = weights(runs), job.counts.epoch_sizes
        for index, task in zip(range(2), job.stream.train_tasks(put=devices.share), strict=False):
            span = programs.StepRange.of(job, [0, 2, 0, sizes[index], 0, 2])
            order = devices.scatter(np.tile(np.arange(max(sizes), dtype="i4"), (2, 1)))
            advance = Call(programs.advance_in(job, index), (runs, order), (task, span), True)
            runs = devices.queue(Call(programs.end_task, devices.queue(advance)[:1], (task,), True))
        return weights(runs) - start

    return move


def disagreement(ours: np.ndarray, reference: np.ndarray) -> float:
    """
    >>> disagreement(np.array([3.0, 5.0]), np.array([3.0, 4.0]))
    0.2
    """
    return float(np.linalg.norm(ours - reference) / np.linalg.norm(reference))


def check(methods: Sequence[str], start: float) -> dict[str, float]:
    """The `disagreement` with the CPU of each method that there was time for since `start`."""
    places = jax.devices()[0], jax.devices("cpu")[0]
    with jax.default_matmul_precision("highest"):
        # All are traced before any runs, so that they compile side by side.
        moves = {
            method: [first_updates(method, device) for device in places]
            for method in methods
            if time.monotonic() < start + TRACE_SECONDS
        }
        return {
            method: disagreement(*(move() for move in both))
            for method, both in moves.items()
            if time.monotonic() < start + SECONDS
        }


def time_sweep(config: str, seeds: int, folder: Path, deadline: float) -> dict[str, Any]:
    """One command from the start of its process, with the compilation cache in `folder`."""
    workdir, start = tempfile.mkdtemp(dir=folder), time.monotonic()
    flags = f"--config={config}", f"--config.seeds={seeds}", f"--workdir={workdir}"
    run = functools.partial(subprocess.run, stdout=sys.stderr, check=True)
    try:
        variables = os.environ | {"XDG_CACHE_HOME": str(folder)}
        run([sys.executable, str(LAUNCHER), *flags], env=variables, timeout=deadline - start)
    except subprocess.TimeoutExpired:
        return {"config": config, "seeds": seeds, "status": "out of time"}
    except subprocess.CalledProcessError as error:
        return {"config": config, "seeds": seeds, "status": f"exit code {error.returncode}"}
    seconds, results = time.monotonic() - start, bcl_jax.read_results(workdir)
    finals = np.array([record["final"] for record in results["runs"]], float)
    figures = {"seconds": seconds, **results["timing"], "accuracy": plain_numbers(finals.mean())}
    return {"config": config, "seeds": seeds, "status": "ok", **figures}


def main(methods: Sequence[str], out: Path, sweeps: Sequence[tuple[str, int]] = SWEEPS) -> int:
    start = time.monotonic()
    found = check(methods, start)
    failed = [method for method, distance in found.items() if not distance < TOLERANCE]
    report: dict[str, Any] = environment() | {
        "disagreement": {method: plain_numbers(distance) for method, distance in found.items()},
        "failed": failed,
        "not_checked": [method for method in methods if method not in found],
        "sweeps": [],
    }
    write_json(out, report)
    with tempfile.TemporaryDirectory() as folder:
        for config, seeds in sweeps:
            report["sweeps"].append(time_sweep(config, seeds, Path(folder), start + SECONDS))
            write_json(out, report)
    print(f"{len(found) - len(failed)} of {len(methods)} methods agree with the CPU. See {out}.")
    crashed = any(sweep["status"].startswith("exit") for sweep in report["sweeps"])
    return int(bool(failed) or crashed or not found)
