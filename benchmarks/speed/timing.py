"""Times each case in its own process, in interleaved rounds so that all see the same load."""

import contextlib
import importlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.cases import OURS, Case, ShortRun

ROUNDS, ROUND_SECONDS = 9, 0.2


class Result(NamedTuple):
    """Medians over the rounds. A ratio is taken within each round."""

    case: Case
    short_run: ShortRun
    seconds: float
    """Per update and seed."""
    matmul_gflop: float
    """What the reference matmul computes in that time."""
    throughput: float
    """The reference matmul's, in GFLOP/s."""
    relative_time: float
    """`seconds` over that of the first case."""


def _peak_bytes() -> float:
    """Linux's high-water mark, which unlike `ru_maxrss` is not inherited from the parent."""
    return 1024 * float(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def _serve(case: Case, folder: Path, pipe: Connection) -> None:
    module = "jax_run" if case.framework == OURS else "torch_run"
    runner = importlib.import_module(f"benchmarks.speed.{module}").Runner(case, folder)
    pipe.send((runner.compile_seconds, runner.at_once, _peak_bytes()))
    while True:
        pipe.send(runner.seconds_per_update(pipe.recv()))


@contextlib.contextmanager
def _enter(case: Case, folder: Path) -> Iterator[tuple[ShortRun, Callable[[], float]]]:
    """Makes the case's shortened run, and gives a function that times one round of it."""
    context, start = multiprocessing.get_context("spawn"), time.perf_counter()
    pipe, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(case, folder, theirs))
    process.start()
    theirs.close()

    def time_batches(batches: int) -> float:
        pipe.send(batches)
        return pipe.recv()

    try:
        try:
            compile_seconds, at_once, peak = pipe.recv()
        except EOFError:
            sys.exit(f"The process of {case} died, perhaps for lack of memory.")
        short_run = ShortRun(time.perf_counter() - start, compile_seconds, at_once, peak)
        time_batches(1)  # The first also sets the last task up.
        start = time.perf_counter()
        time_batches(2)
        batches = max(round(2 * ROUND_SECONDS / (time.perf_counter() - start)), 2)
        yield short_run, lambda: time_batches(batches)
    finally:
        process.kill()
        process.join()


def time_cases(
    cases: Sequence[Case], folder: Path, time_matmul: Callable[[], float]
) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        entered = [stack.enter_context(_enter(case, folder)) for case in cases]
        rounds = [
            (time_matmul(), [time_round() for _, time_round in entered]) for _ in range(ROUNDS)
        ]
    for i, (case, (short_run, _)) in enumerate(zip(cases, entered, strict=True)):
        figures = [(s[i], s[i] * gflops, gflops, s[i] / s[0]) for gflops, s in rounds]
        yield Result(case, short_run, *map(statistics.median, zip(*figures, strict=True)))
