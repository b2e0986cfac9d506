"""The hyper-parameter search for bcl_plus and bcl, on validation data alone."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from bcl_jax.report.markup import markdown_grid
from bcl_jax.report.measures import rounded
from bcl_jax.store.keys import METHOD
from bcl_jax.store.results import Results
from benchmarks.plus import cells, sweeps


def plan(workdir: Path) -> Iterator[tuple[Path, ConfigDict]]:
    for name in sweeps.SWEEPS:
        config = cells.configured(f"{os.path.relpath(sweeps.__file__)}:{name}", {})
        yield workdir / f"search-{name}", config


def _scores(results: Results) -> str:
    """Each trial's validation accuracy, as the mean over its seeds."""
    trials = defaultdict(list)
    for run in results["runs"]:
        trials[", ".join(map(str, run["overrides"].values()))].append(run["validation"])
    means = {value: 100 * np.array(scores, float).mean() for value, scores in trials.items()}
    return "; ".join(
        f"{value}: {'diverged' if np.isnan(mean) else rounded(mean)}"
        for value, mean in means.items()
    )


def tables(workdir: Path) -> dict[str, str]:
    rows = [["Sweep", "Set", "Swept", "Value: validation accuracy"]]
    for (name, sweep), cell in zip(sweeps.SWEEPS.items(), plan(workdir), strict=True):
        results = cells.finished(*cell)
        changes = [
            f"{cells.format_key(key)} {value}"
            for key, value in sweep.changes.items()
            if key not in (METHOD, sweep.key)
        ]
        scores = _scores(results) if results else cells.NOT_RUN
        rows.append([name, ", ".join(changes), cells.format_key(sweep.key), scores])
    return {"search": markdown_grid(rows)}
