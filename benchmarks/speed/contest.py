"""Contestants in processes of their own, timed in turns so that all see the same machine."""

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

from benchmarks.speed.cases import OURS, Case, Whole

TURNS, TURN_SECONDS = 9, 0.2


class Result(NamedTuple):
    """Medians over the turns. A ratio is taken within each turn."""

    case: Case
    whole: Whole
    seconds: float
    """Per update and seed."""
    limit_gflop: float
    """What the machine's product does in that time."""
    limit: float
    """In GFLOP/s."""
    over_first: float
    """`seconds` over that of the contest's first case."""


def _peak_bytes() -> float:
    """Linux's high-water mark, which unlike `ru_maxrss` is not inherited from the parent."""
    return 1024 * float(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def _serve(case: Case, folder: Path, pipe: Connection) -> None:
    module = "jax_run" if case.side == OURS else "torch_run"
    contestant = importlib.import_module(f"benchmarks.speed.{module}").Contestant(case, folder)
    pipe.send((contestant.compile_seconds, contestant.at_once, _peak_bytes()))
    while True:
        pipe.send(contestant.seconds_per_update(pipe.recv()))


@contextlib.contextmanager
def _enter(case: Case, folder: Path) -> Iterator[tuple[Whole, Callable[[], float]]]:
    """Makes the case's shortened run, and gives a function that times one turn of it."""
    context, start = multiprocessing.get_context("spawn"), time.perf_counter()
    pipe, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(case, folder, theirs))
    process.start()
    theirs.close()

    def turn(batches: int) -> float:
        pipe.send(batches)
        return pipe.recv()

    try:
        try:
            compile_seconds, at_once, peak = pipe.recv()
        except EOFError:
            sys.exit(f"The process of {case} died, perhaps for lack of memory.")
        whole = Whole(time.perf_counter() - start, compile_seconds, at_once, peak)
        turn(1)  # The first also sets the last task up.
        start = time.perf_counter()
        turn(2)
        batches = max(round(2 * TURN_SECONDS / (time.perf_counter() - start)), 2)
        yield whole, lambda: turn(batches)
    finally:
        process.kill()
        process.join()


def contest(cases: Sequence[Case], folder: Path, rate: Callable[[], float]) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        entered = [stack.enter_context(_enter(case, folder)) for case in cases]
        rounds = [(rate(), [turn() for _, turn in entered]) for _ in range(TURNS)]
    for i, (case, (whole, _)) in enumerate(zip(cases, entered, strict=True)):
        figures = [(s[i], s[i] * limit, limit, s[i] / s[0]) for limit, s in rounds]
        yield Result(case, whole, *map(statistics.median, zip(*figures, strict=True)))
