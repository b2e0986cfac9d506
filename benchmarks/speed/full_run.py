"""Where the time of one full Split-MNIST run goes, with a cold and a warm compilation cache."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import bcl_jax
from bcl_jax.report.markup import markdown_grid

LAUNCHER = Path(__file__).parents[2] / "launch/main.py"
PHASES = ("train", "compile", "evaluate", "curves", "save")
RUNS = {"cold cache": (), "warm cache": (), "warm, figures=False": ("--config.figures=False",)}
HEADER = (
    *("smnist_icl, seconds", "Total", "Training", "Compiling", "Evaluating", "Curves", "Saving"),
    *("Other", "All but training"),
)


def full_run_table() -> str:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"XDG_CACHE_HOME": folder}
        for name, flags in RUNS.items():
            workdir, start = Path(folder, name), time.perf_counter()
            command = [sys.executable, str(LAUNCHER), "--config=smnist_icl", f"--workdir={workdir}"]
            if subprocess.run([*command, *flags], env=environment, stdout=sys.stderr).returncode:
                sys.exit("The full run failed. --no-full-run leaves it out.")
            total, timing = time.perf_counter() - start, bcl_jax.read_results(workdir)["timing"]
            parts = [timing[f"{phase}_seconds"] for phase in PHASES]
            figures = total, *parts, total - sum(parts), total - parts[0]
            rows.append((name, *(f"{seconds:.1f}" for seconds in figures)))
    return markdown_grid([HEADER, *rows])
