"""What a fresh process waits for, with a cold and a warm compilation cache."""

import collections
import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import bcl_jax
from bcl_jax.report.markup import markdown_grid

HERE = Path(__file__).parents[2]
PHASES = ("train", "compile", "evaluate", "curves", "save")
HEADER = (
    *("smnist_icl, seconds", "Total", "Training", "Compiling", "Evaluating", "Curves", "Saving"),
    *("Other", "All but training"),
)


def _seconds(checkout: Path, cache: Path, *arguments: object) -> float:
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "PYTHONPATH": str(checkout)}
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    if subprocess.run(command, env=environment, stdout=sys.stderr).returncode:
        sys.exit(f"{' '.join(command)} failed. --no-full-run leaves the full run out.")
    return time.perf_counter() - start


def _small_job(checkout: Path, cache: Path) -> list[float]:
    return [_seconds(checkout, cache, Path(__file__).with_name("small_job.py"))]


def _full_run(checkout: Path, cache: Path, *flags: str) -> list[float]:
    with tempfile.TemporaryDirectory() as workdir:
        flags += f"--config={checkout / 'configs/smnist_icl.py'}", f"--workdir={workdir}"
        total = _seconds(checkout, cache, checkout / "launch/main.py", *flags)
        timing = bcl_jax.read_results(workdir)["timing"]
    parts = [timing.get(f"{phase}_seconds", 0) for phase in PHASES]
    return [total, *parts, total - sum(parts), total - parts[0]]


def _table(
    header: tuple[str, ...], job: Callable[..., list[float]], against: Path | None, **flags: str
) -> str:
    """One round, or the medians of three in which another checkout takes turns with this one."""
    cases: dict[str, tuple] = {"": (HERE,)} | {f", {k}": (HERE, v) for k, v in flags.items()}
    cases |= {f", {against.name}": (against.resolve(),)} if against else {}
    found = collections.defaultdict(list)
    for checkout, *_ in cases.values():
        compileall.compile_dir(checkout / "bcl_jax", quiet=1)  # As pip does.
    for _ in range(3 if against else 1):
        for name, (checkout, *own) in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                for cache in ("cold", "warm"):
                    found[cache, name].append(job(checkout, Path(folder), *own))
    rows = [[*header, *(["Relative"] if against else [])]]
    for (cache, name), rounds in found.items():
        rows.append([f"{cache} cache{name}", *(f"{s:.1f}" for s in np.median(rounds, axis=0))])
        if against:
            theirs = np.array(found[cache, f", {against.name}"])
            rows[-1].append(f"{np.median(np.array(rounds)[:, -1] / theirs[:, -1]):.2f}")
    return markdown_grid(rows)


def small_job_table(against: Path | None = None) -> str:
    return _table(("A small job", "Seconds"), _small_job, against)


def full_run_table(against: Path | None = None) -> str:
    return _table(HEADER, _full_run, against, **{"no curves": "--config.curves.every=0"})
