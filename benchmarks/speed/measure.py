"""The whole benchmark, from the first check to the tables."""

import importlib.metadata
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import torch

from bcl_jax.report.markup import markdown_grid
from benchmarks.speed import agreement
from benchmarks.speed.cases import BASELINE, BATCH, Case, gflop
from benchmarks.speed.jax_run import job_of, shortened
from benchmarks.speed.timing import Result, time_cases
from benchmarks.speed.waiting import full_run_table, small_job_table

MATMUL_SIZE = 2048
HEADER = (
    *("Network", "Method", "Framework", "Seeds", "ms per update", "Matmul efficiency"),
    *("Relative time", "Short run, s", "Compiling, s", "Peak GB"),
)


def _matmul_timer() -> Callable[[], float]:
    """Times the machine's float32 matmul, in GFLOP/s."""
    matrix = jax.random.normal(jax.random.key(0), (MATMUL_SIZE, MATMUL_SIZE))
    matmul = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    matmul(matrix).block_until_ready()
    count = 4 if jax.default_backend() == "cpu" else 200

    def throughput() -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = matmul(matrix)
        result.block_until_ready()
        return count * 2 * MATMUL_SIZE**3 / 1e9 / (time.perf_counter() - start)

    return throughput


def _variants(first: Case) -> Iterator[Case]:
    yield from (first, first._replace(framework=BASELINE))
    if first.method != "bcl":
        return
    yield first._replace(ellipsoid=True)
    if jax.default_backend() == "cpu":
        yield from (first._replace(seeds=seeds) for seeds in (4, 16))
        yield first._replace(seeds=16, runs_at_once=16)
    else:
        yield from (first._replace(seeds=n, precision="tf32") for n in (1, 16, 64, 256))
        yield from (first._replace(seeds=n, precision="bfloat16") for n in (1, 64))


def _row(result: Result, work: float) -> tuple[str, ...]:
    case, short_run = result.case, result.short_run
    return (
        case.network,
        case.method + ", ellipsoid" * case.ellipsoid,
        case.framework + f", {case.precision}" * (case.precision != "float32"),
        str(case.seeds) + f", {short_run.at_once} at once" * (case.seeds > 1),
        f"{1000 * result.seconds:#.3g}".rstrip("."),
        f"{work / result.matmul_gflop:.0%}",
        f"{result.relative_time:.2f}",
        f"{short_run.seconds:.1f}",
        f"{short_run.compile_seconds:.1f}",
        f"{short_run.peak_bytes / 1e9:.2f}",
    )


def _check(networks: Sequence[str], methods: Sequence[str]) -> None:
    with jax.default_matmul_precision("highest"):
        distances = {(n, m): agreement.disagreement(Case(n, m)) for n in networks for m in methods}
    if not all(distance < agreement.TOLERANCE for distance in distances.values()):
        sys.exit(f"The PyTorch baseline takes other steps than bcl_jax: {distances}")
    print(f"The PyTorch baseline's steps match ours to {max(distances.values()):.0e}, relative.")


def measure(networks: Sequence[str], methods: Sequence[str], *, full_run: bool) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share one GPU.
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch"))
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {versions}")
    if jax.default_backend() != ("gpu" if torch.cuda.is_available() else "cpu"):
        sys.exit('JAX and PyTorch see different devices. Install ".[bench,cuda]" for a GPU.')
    start = time.perf_counter()
    # First, since a missing data set should not end the benchmark after minutes.
    if full_run:
        print(f"\n{full_run_table()}\n\n{small_job_table()}\n")
    _check(networks, methods)
    time_matmul, rows, throughputs = _matmul_timer(), [], []
    with tempfile.TemporaryDirectory() as name:
        for network in networks:
            agreement.write_tasks(network, Path(name))
            for method in methods:
                config = shortened(first := Case(network, method))
                agreement.write_settings(config, Path(name))
                outputs = job_of(config).learner.problem.scenario.outputs
                work = gflop(method, config.model.width, outputs, config.method.get("memory_size"))
                for result in time_cases(list(_variants(first)), Path(name), time_matmul):
                    rows.append(_row(result, work))
                    print(*rows[-1], sep=" | ", file=sys.stderr)
                    throughputs.append(result.throughput)
    print(f"\n{markdown_grid([HEADER, *rows])}\n")
    low, high = min(throughputs), max(throughputs)
    print(f"Batches of {BATCH}. Matmul throughput ranged from {low:.0f} to {high:.0f} GFLOP/s.")
    print(f"All this took {time.perf_counter() - start:.0f} s.")
