import csv

import pytest

import bcl_jax as bj
from bcl_jax.experiment.config import update
from bcl_jax.report import writing
from bcl_jax.report.names import MNIST_SHA256
from bcl_jax.store.results import FORMAT, REVISION, write_results


@pytest.fixture
def folder(tmp_path):
    """Writes a workdir of two tasks, with each seed's final accuracy. None has diverged.

    Further keywords are fields of every run.
    """

    def folder(variant, finals, settings=(), data=MNIST_SHA256, **fields):
        config = bj.load_config(variant)
        update(config, {"stream.tasks": 2, **dict(settings)})
        runs = [
            {
                "seed": seed,
                "overrides": {},
                "revision": REVISION,
                "scoring": "all",
                "status": "ok" if final else "diverged",
                "updates": 1200,
                "scores": [[0.99, 0.0], [final, final]],
                "initial_scores": [0.1, 0.1],
                "final": final,
                "forgetting": final and 0.99 - final,
                **dict.fromkeys(["backward_transfer", "forward_transfer", "validation"]),
                "environment": 0,
                **fields,
            }
            for seed, final in finals.items()
        ]
        results = {
            "format": FORMAT,
            "config": config.to_dict(),
            "metrics": ["accuracy"] * 2,
            "runs": runs,
            "groups": [{"overrides": {}, "runs": len(runs), "train_seconds": 30.0 * len(runs)}],
            "data_sha256": data,
            **{key: [] for key in ("trials", "selection", "environments")},
            **{key: {} for key in ("method_configs", "timing", "code_sha256")},
        }
        write_results(path := tmp_path / f"runs/{len(list(tmp_path.glob('runs/*')))}", results)
        return path

    return folder


@pytest.fixture
def cells(tmp_path, monkeypatch):
    """The rows of tables.csv, from a report without figures."""
    monkeypatch.setattr(writing, "column_figures", lambda *args, **kwargs: ())
    monkeypatch.setattr(writing, "sweep_figures", lambda *args: ())

    def cells(**options):
        bj.write_report(tmp_path / "runs", tmp_path / "out", **options)
        with (tmp_path / "out/tables.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return cells
