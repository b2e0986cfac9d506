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
from benchmarks.speed.cases import BATCH, RIVAL, Case, gflop
from benchmarks.speed.contest import Result, contest
from benchmarks.speed.full_run import full_run_table
from benchmarks.speed.jax_run import plan_of, shortened

SIDE = 2048
HEADER = (
    *("Network", "Method", "Run by", "Seeds", "ms per update", "Share of limit", "Over first"),
    *("Short run, s", "Compiling, s", "Peak GB"),
)


def _product_rate() -> Callable[[], float]:
    """Times the machine's float32 matrix product, in GFLOP/s."""
    matrix = jax.random.normal(jax.random.key(0), (SIDE, SIDE))
    product = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    product(matrix).block_until_ready()
    count = 4 if jax.default_backend() == "cpu" else 200

    def rate() -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = product(matrix)
        result.block_until_ready()
        return count * 2 * SIDE**3 / 1e9 / (time.perf_counter() - start)

    return rate


def _variants(first: Case) -> Iterator[Case]:
    yield from (first, first._replace(side=RIVAL))
    if first.method != "bcl":
        return
    if jax.default_backend() == "cpu":
        yield from (first._replace(seeds=seeds) for seeds in (4, 16))
        yield first._replace(seeds=16, runs_at_once=16)
    else:
        yield from (first._replace(seeds=n, precision="tf32") for n in (1, 16, 64, 256))
        yield from (first._replace(seeds=n, precision="bfloat16") for n in (1, 64))


def _row(result: Result, work: float) -> tuple[str, ...]:
    case, whole = result.case, result.whole
    return (
        case.network,
        case.method,
        case.side + f", {case.precision}" * (case.precision != "float32"),
        str(case.seeds) + f", {whole.at_once} at once" * (case.seeds > 1),
        f"{1000 * result.seconds:#.3g}".rstrip("."),
        f"{work / result.limit_gflop:.0%}",
        f"{result.over_first:.2f}",
        f"{whole.seconds:.1f}",
        f"{whole.compile_seconds:.1f}",
        f"{whole.peak_bytes / 1e9:.2f}",
    )


def _check(networks: Sequence[str], methods: Sequence[str]) -> None:
    with jax.default_matmul_precision("highest"):
        distances = {(n, m): agreement.disagreement(Case(n, m)) for n in networks for m in methods}
    if not all(distance < agreement.TOLERANCE for distance in distances.values()):
        sys.exit(f"The rival takes other steps than bcl_jax: {distances}")
    print(f"The rival's steps differ from ours by at most {max(distances.values()):.0e} of theirs.")


def measure(networks: Sequence[str], methods: Sequence[str], *, full_run: bool) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share one GPU.
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch"))
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {versions}")
    if jax.default_backend() != ("gpu" if torch.cuda.is_available() else "cpu"):
        sys.exit('JAX and PyTorch see different devices. Install ".[bench,cuda]" for a GPU.')
    start = time.perf_counter()
    # First, since a missing data set should not end the benchmark after minutes.
    if full_run:
        print(f"\n{full_run_table()}\n")
    _check(networks, methods)
    rate, rows, limits = _product_rate(), [], []
    with tempfile.TemporaryDirectory() as name:
        for network in networks:
            agreement.write_tasks(network, Path(name))
            for method in methods:
                config = shortened(first := Case(network, method))
                agreement.write_settings(config, Path(name))
                outputs = plan_of(config).make_learner().problem.scenario.outputs
                work = gflop(method, config.model.width, outputs, config.method.get("memory_size"))
                for result in contest(list(_variants(first)), Path(name), rate):
                    rows.append(_row(result, work))
                    print(*rows[-1], sep=" | ", file=sys.stderr)
                    limits.append(result.limit)
    print(f"\n{markdown_grid([HEADER, *rows])}\n")
    print(
        f"Batches of {BATCH}. The limit ranged from {min(limits):.0f} to {max(limits):.0f} GFLOP/s."
    )
    print(f"All this took {time.perf_counter() - start:.0f} s.")
