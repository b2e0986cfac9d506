"""Where the time of one full Split-MNIST run goes, with a cold and a warm compilation cache."""

import collections
import os
import subprocess
import sys
import tempfile
import time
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


def _seconds(checkout: Path, cache: Path, workdir: Path) -> list[float]:
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "PYTHONPATH": str(checkout)}
    flags = f"--config={checkout / 'configs/smnist_icl.py'}", f"--workdir={workdir}"
    command, start = [sys.executable, str(checkout / "launch/main.py"), *flags], time.perf_counter()
    if subprocess.run(command, env=environment, stdout=sys.stderr).returncode:
        sys.exit("The full run failed. --no-full-run leaves it out.")
    total, timing = time.perf_counter() - start, bcl_jax.read_results(workdir)["timing"]
    parts = [timing[f"{phase}_seconds"] for phase in PHASES]
    return [total, *parts, total - sum(parts), total - parts[0]]


def full_run_table(against: Path | None = None) -> str:
    """One round, or the medians of three in which another checkout takes turns with this one."""
    checkouts = {"": HERE} | ({f", {against.name}": against.resolve()} if against else {})
    found = collections.defaultdict(list)
    for _ in range(3 if against else 1):
        for name, checkout in checkouts.items():
            with tempfile.TemporaryDirectory() as folder:
                for cache in ("cold", "warm"):
                    seconds = _seconds(checkout, Path(folder), Path(folder, cache))
                    found[f"{cache} cache{name}"].append(seconds)
    rows = [(name, *(f"{s:.1f}" for s in np.median(own, axis=0))) for name, own in found.items()]
    return markdown_grid([HEADER, *rows])
