"""Writes saved learners, workdirs and their predictions, for later releases to open.

python scripts/make_format_samples.py tests/RELEASE

Run it with that release installed. The recipes set little, so they store that release's defaults.
"""

import contextlib
import functools
import json
import signal
import sys
from pathlib import Path
from typing import Any

import numpy as np

import bcl_jax
from bcl_jax.experiment.config import update

SMALL = functools.partial(bcl_jax.MLP, width=8, depth=1)
RECIPES = {
    "default": bcl_jax.Recipe(),
    "bcl_plus": bcl_jax.Recipe(method=bcl_jax.bcl_plus),
    "er": bcl_jax.Recipe(SMALL, method=bcl_jax.er, per_channel=True, epochs=100),
    "slda": bcl_jax.Recipe(SMALL, method=bcl_jax.slda),
    "regression": bcl_jax.Recipe(SMALL, scenario="task", method=bcl_jax.gem, epochs=100),
}
PROBES = np.array([[10.0, 0.0], [14.0, 1.0], [11.0, 4.0], [30.0, -9.0]])


def task(classes: list[int], regression: bool = False) -> bcl_jax.Dataset:
    """Two columns, around a corner of a square for each class."""
    y = np.tile(classes, 200)
    noise = np.random.RandomState(classes[0]).normal(0, 0.3, (len(y), 2))
    x = np.column_stack([10 + 4 * (y % 2), 4 * (y // 2)]) + noise
    y = 5 + x[:, 0] / 4 if regression else y
    return bcl_jax.Dataset((x[40:], y[40:]), (x[:40], y[:40]), regression=regression)


def regressions() -> list[bcl_jax.Dataset]:
    return [task(classes, regression=True) for classes in ([0, 1], [2, 3])]


def replay(problem: bcl_jax.Problem, optimizer: Any, alpha: float = 1) -> bcl_jax.Learner:
    """A method of one's own, with a whole number as the default of a float."""
    return bcl_jax.derpp(problem, optimizer, memory_size=8, alpha=alpha)


class Stop(bcl_jax.Callback):
    """Sends the signal of a pre-emption once some runs have ended, in the second task."""

    def __init__(self, after: int) -> None:
        self.after = after

    def on_epoch_end(self, event: bcl_jax.Event) -> None:
        if event.task == 1 and event.progress.runs_done >= self.after:
            signal.raise_signal(signal.SIGTERM)


def write_workdir(workdir: Path, method: str, settings: dict[str, Any]) -> list[float]:
    """One run finishes and one is stopped. Gives the former's predictions."""
    config = bcl_jax.make_config(method, {"name": "sample", "figures": False})
    data = {"data.source": "scripts.make_format_samples:regressions", "data.per_channel": True}
    stream = {"scenario": "domain", "stream.kind": "given", "stream.tasks": 2}
    small = {"model.width": 4, "model.depth": 1, "train.epochs": 3, "runs_at_once": 1}
    update(config, data | stream | small | settings)
    with contextlib.suppress(bcl_jax.Stopped):
        bcl_jax.run_experiment(config, workdir, callbacks=[Stop(after=1)])
    return bcl_jax.load_run(workdir).predict(PROBES).tolist()


if __name__ == "__main__":
    folder, predictions = Path(sys.argv[1]), {}
    for name, recipe in RECIPES.items():
        trained = recipe.fit(regressions() if name == "regression" else [task([0, 1])])
        trained.save(folder / f"{name}.bcl")
        predictions[name] = trained.outputs(PROBES).tolist()
    game = {"seeds": 2, "method.memory_size": 8, "method.relative_radius": 0.05}
    predictions["seeds"] = write_workdir(folder / "seeds", "bcl_plus", game)
    own, sweep = "scripts.make_format_samples:replay", {"sweep": {"method.alpha": [1.0, 2.0]}}
    predictions["sweep"] = write_workdir(folder / "sweep", own, sweep)
    for marker in folder.rglob("commit_success.txt"):
        marker.write_bytes(b"")  # Orbax notes the absolute path there, and never reads it.
    (folder / "predictions.json").write_text(json.dumps(predictions), "utf-8")
