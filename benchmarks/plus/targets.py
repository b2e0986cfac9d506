"""The test accuracy of bcl_plus, as the shipped configs set it, beside published figures."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from bcl_jax.report.markup import markdown_grid
from benchmarks.plus import cells


class Target(NamedTuple):
    config: str
    buffer_size: int
    published: float
    source: str
    aim: float
    """This project's own goal, which is independent of the results."""


TARGETS = (
    Target("smnist_icl", 16_000, 97.33, "BCL's log", 98.3),
    Target("smnist_icl", 4400, 97.8, "GDumb", 97.9),
    Target("smnist_icl", 500, 92.05, "CLS-ER", 93.0),
    Target("smnist_idl", 16_000, 98.71, "BCL's paper", 99.0),
    Target("smnist_itl", 16_000, 99.66, "RtF", 99.7),
    Target("pmnist_icl", 16_000, 97.40, "BCL's log", 97.7),
    Target("pmnist_idl", 16_000, 97.52, "BCL's log", 97.7),
)


def plan(workdir: Path) -> Iterator[tuple[Path, ConfigDict]]:
    for name, size, *_ in TARGETS:
        settings = cells.TEST | {"method.memory_size": size}
        settings |= {"seeds": 1} if name.startswith("pmnist") else {}
        yield workdir / f"target-{name}-{size}", cells.configured(f"{name}:bcl_plus", settings)


def tables(workdir: Path) -> dict[str, str]:
    rows = [["Config", "M", "Seeds", "bcl_plus", "Published", "Aim", "Reached", "Updates"]]
    for target, (folder, config) in zip(TARGETS, plan(workdir), strict=True):
        ours, reached, updates = cells.NOT_RUN, "", ""
        if results := cells.finished(folder, config):
            ours, updates = cells.format_accuracy(results), f"{results['runs'][0]['updates']:,}"
            reached = "yes" if cells.accuracies(results).mean() >= target.aim else "no"
        cell = [target.config, f"{target.buffer_size:,}", str(config.seeds)]
        published = f"{target.published:.2f}, {target.source}"
        rows.append([*cell, ours, published, str(target.aim), reached, updates])
    return {"targets": markdown_grid(rows)}
