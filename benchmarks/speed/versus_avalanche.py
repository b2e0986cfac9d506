"""Full Split-MNIST runs of `er` and of Avalanche's `Replay`, on the same arrays and settings."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import bcl_jax
from bcl_jax.report.markup import markdown_grid
from benchmarks.speed.waiting import HERE

CONFIG, ROUNDS = "smnist_icl:er", 3
FLAGS = ("--config.figures=False", "--config.curves.every=0")
LAUNCHER, SCRIPT = HERE / "launch/main.py", Path(__file__).with_name("avalanche_run.py")
COLD, WARM, AVALANCHE = "bcl_jax er, cold cache", "bcl_jax er, warm cache", "Avalanche Replay"
HEADER = ("smnist_icl", "Updates", "Training, s", "Process, s", "Accuracy", "Relative training")


class Run(NamedTuple):
    updates: int
    train_seconds: float
    process_seconds: float
    accuracy: float


def _write_inputs(folder: Path) -> None:
    """The config's settings, and its tasks as normalised, flat arrays."""
    config = bcl_jax.load_config(CONFIG)
    data = bcl_jax.load_dataset(config.data.source).padded(config.data.padding)
    stream = bcl_jax.split_stream(data, config.stream.tasks)
    problem = bcl_jax.Recipe(
        scenario=config.scenario, normalize_by=config.data.normalize_by
    ).problem(stream)
    arrays: dict[str, np.ndarray] = {}
    for part, tasks in ("train", stream.train_tasks()), ("test", stream.test_tasks()):
        for t, task in enumerate(tasks):
            batch = task.take(jnp.arange(int(task.size)))
            arrays[f"{part}_x{t}"] = np.asarray(problem.inputs(batch.x)).reshape(len(batch.y), -1)
            arrays[f"{part}_y{t}"] = np.asarray(problem.scenario.units(batch))
    np.savez(folder / "tasks.npz", allow_pickle=False, **arrays)
    hidden = [config.model.width] * config.model.depth
    settings = {
        "device": "cuda" if jax.default_backend() == "gpu" else "cpu",
        "tasks": len(stream),
        "sizes": [arrays["train_x0"].shape[1], *hidden, problem.scenario.outputs],
        "learning_rate": config.optimizer.learning_rate,
        "memory_size": config.method.memory_size,
        "batch_size": config.train.batch_size,
        "epochs": config.train.epochs,
    }
    (folder / "settings.json").write_text(json.dumps(settings))


def _seconds(command: Sequence[str | Path], **variables: str) -> float:
    start = time.perf_counter()
    if subprocess.run(command, env=os.environ | variables, stdout=sys.stderr).returncode:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    return time.perf_counter() - start


def _ours(workdir: Path, cache: Path) -> Run:
    command = [sys.executable, str(LAUNCHER), f"--config={CONFIG}", f"--workdir={workdir}", *FLAGS]
    seconds = _seconds(command, XDG_CACHE_HOME=str(cache))
    results = bcl_jax.read_results(workdir)
    (run,) = results["runs"]
    if run["final"] is None:
        sys.exit(f"The run of {CONFIG} diverged.")
    return Run(run["updates"], results["timing"]["train_seconds"], seconds, run["final"])


def _avalanche(python: str, folder: Path) -> tuple[Run, dict[str, str]]:
    seconds = _seconds([python, SCRIPT, folder])
    run = json.loads((folder / "avalanche.json").read_bytes())
    return Run(run["updates"], run["train_seconds"], seconds, run["final"]), run["versions"]


def _row(name: str, runs: Sequence[Run], reference: Sequence[Run]) -> tuple[str, ...]:
    updates, train, process, accuracy = map(statistics.median, zip(*runs, strict=True))
    ratio = statistics.median(
        run.train_seconds / other.train_seconds for run, other in zip(runs, reference, strict=True)
    )
    seconds = f"{train:.1f}", f"{process:.1f}"
    return name, f"{updates:.0f}", *seconds, f"{accuracy:.2%}", f"{ratio:.2f}"


def avalanche_table(python: str) -> str:
    """`python` is the interpreter of an environment with avalanche-lib."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share one GPU.
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)  # Or no run would be cold.
    # This fails early, and keeps a slow first import out of Avalanche's first round.
    _seconds([python, "-c", "import avalanche.training"])
    runs: dict[str, list[Run]] = {COLD: [], WARM: [], AVALANCHE: []}
    with tempfile.TemporaryDirectory() as name:
        _write_inputs(folder := Path(name))
        for index in range(ROUNDS):
            for row in COLD, WARM:
                runs[row].append(_ours(folder / f"{row} {index}", folder / f"cache {index}"))
            run, versions = _avalanche(python, folder)
            runs[AVALANCHE].append(run)
            if run.updates != (ours := runs[WARM][-1].updates):
                sys.exit(f"Avalanche took {run.updates} updates, but bcl_jax took {ours}.")
    table = markdown_grid([HEADER, *(_row(row, own, runs[WARM]) for row, own in runs.items())])
    packages = ", ".join(map(" ".join, ({"jax": jax.__version__} | versions).items()))
    return (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {packages}\n\n{table}\n\n"
        f"Medians of {ROUNDS} rounds. Ratios are to the warm run of the same round.\n"
        "Avalanche replays nothing in the first task, so its batches are half as large there."
    )
