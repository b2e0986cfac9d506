"""The test accuracy of the shipped configs, beside published figures."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from bcl_jax.report.markup import markdown_grid
from benchmarks.plus import cells

# No search and no other study uses the seeds from here on.
FIRST_SEED = 300


class Target(NamedTuple):
    config: str
    buffer_size: int
    seeds: int
    published: str


TARGETS = (
    Target("pmnist_icl:bcl_plus", 16_000, 3, "97.40, BCL's log"),
    Target("pmnist_icl:bcl_plus", 4000, 1, ""),
    Target("pmnist_idl:bcl_plus", 16_000, 3, "97.52, BCL's log"),
    Target("pmnist_icl:bcl", 16_000, 1, "97.40, BCL's log"),
    Target("smnist_icl:bcl_plus", 16_000, 5, "97.33, BCL's log"),
    Target("smnist_icl:bcl_plus,memory_4400", 4400, 5, "97.8, GDumb"),
    Target("smnist_icl:bcl_plus,memory_500", 500, 5, "92.05, CLS-ER"),
    Target("smnist_idl:bcl_plus", 16_000, 5, "98.71, BCL's paper"),
    Target("smnist_itl:bcl_plus", 16_000, 5, "99.66, RtF"),
)


def _cells(workdir: Path, target: Target) -> Iterator[tuple[Path, ConfigDict]]:
    """The config as shipped and, for bcl_plus on Permuted-MNIST, the same without player 1."""
    size = target.buffer_size
    settings = {"first_seed": FIRST_SEED, "seeds": target.seeds, "method.memory_size": size}
    config = cells.configured(target.config, settings)
    name = f"target-{config.name}-{config.method.name}-{size}"
    yield workdir / name, config
    if config.method.name == "bcl_plus" and config.stream.kind == "permuted":
        without = cells.configured(target.config, settings | {"method.ascent_steps": 0})
        yield workdir / f"{name}-no_player_1", without


def plan(workdir: Path) -> Iterator[tuple[Path, ConfigDict]]:
    for target in TARGETS:
        yield from _cells(workdir, target)


def tables(workdir: Path) -> dict[str, str]:
    header = ["Config", "M", "Seeds", "Accuracy", "Without player 1", "Player 1 adds"]
    rows = [[*header, "Published", "Updates", "Seconds"]]
    for target in TARGETS:
        found = [cells.finished(*cell) for cell in _cells(workdir, target)]
        scores = [cells.format_accuracy(results) for results in found]
        scores += [cells.format_difference(*found)] if len(found) == 2 else ["", ""]
        updates = f"{found[0]['runs'][0]['updates']:,}" if found[0] else ""
        seconds = " / ".join(f"{cells.seconds(results):.0f}" for results in found if results)
        cell = [target.config, f"{target.buffer_size:,}", str(target.seeds)]
        rows.append([*cell, *scores, target.published, updates, seconds])
    return {"targets": markdown_grid(rows)}
