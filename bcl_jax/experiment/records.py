"""From what training gives to what results.json holds."""

import importlib.metadata
import os
import platform
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.results import Results, RunRecord
from bcl_jax.training import metrics
from bcl_jax.training.loop import Outcome


def _plain(values: ArrayLike) -> Any:
    """Python floats, with None for NaN."""
    array = np.asarray(values)
    return np.where(np.isnan(array), None, array.astype(object)).tolist()  # type: ignore[call-overload]


def _environment() -> dict[str, Any]:
    packages = ("bcl-jax", "jax", "jaxlib", "flax", "optax", "numpy")
    return {
        "versions": {name: importlib.metadata.version(name) for name in packages}
        | {"python": platform.python_version()},
        "devices": [device.device_kind for device in jax.devices()],
        "cpu_count": os.cpu_count(),
        "matmul_precision": jax.config.values["jax_default_matmul_precision"] or "default",
    }


def with_outcome(results: Results, outcome: Outcome) -> Results:
    """`results` with the outcome's runs and times added."""
    environment, environments = _environment(), list(results["environments"])
    if environment not in environments:
        environments.append(environment)
    runs = [
        RunRecord(
            seed=seed,
            overrides={},
            status="ok" if np.isfinite(scores).all() else "diverged",
            updates=outcome.updates,
            scores=_plain(scores),
            initial_scores=_plain(initial),
            final=_plain(metrics.average_accuracy(scores)),
            forgetting=_plain(metrics.forgetting(scores)),
            backward_transfer=_plain(metrics.backward_transfer(scores)),
            forward_transfer=_plain(metrics.forward_transfer(scores, initial)),
            environment=environments.index(environment),
        )
        for seed, scores, initial in zip(
            outcome.seeds, outcome.scores, outcome.initial_scores, strict=True
        )
    ]
    return {
        **results,
        "runs": sorted(results["runs"] + runs, key=lambda run: run["seed"]),
        "timing": {k: results["timing"].get(k, 0.0) + v for k, v in outcome.timing.items()},
        "environments": environments,
    }
