"""The hyper-parameter search for bcl_plus, on validation data alone."""

import os
from collections.abc import Iterator
from pathlib import Path

from ml_collections import ConfigDict

from bcl_jax.common.results import Results
from bcl_jax.report.markup import markdown_grid
from bcl_jax.report.rounding import rounded
from benchmarks.plus import cells, sweeps


def plan(workdir: Path) -> Iterator[tuple[Path, ConfigDict]]:
    for name in sweeps.SWEEPS:
        config = cells.configured(f"{os.path.relpath(sweeps.__file__)}:{name}", {})
        yield workdir / f"search-{name}", config


def _scores(results: Results) -> str:
    return "; ".join(
        f"{', '.join(map(str, run['overrides'].values()))}: "
        + ("diverged" if run["validation"] is None else rounded(100 * run["validation"]))
        for run in results["runs"]
    )


def tables(workdir: Path) -> dict[str, str]:
    rows = [["Sweep", "Hyper-parameter", "Value: validation accuracy"]]
    for name, (folder, config) in zip(sweeps.SWEEPS, plan(workdir), strict=True):
        results = cells.finished(folder, config)
        keys = ", ".join(key.partition(".")[2] for key in sorted(config.sweep))
        rows.append([name, keys, _scores(results) if results else cells.NOT_RUN])
    return {"search": markdown_grid(rows)}
