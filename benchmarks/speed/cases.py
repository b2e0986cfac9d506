"""What is timed, and how many operations it needs."""

from typing import NamedTuple

OURS, BASELINE = "bcl_jax", "PyTorch"
METHODS = ("adam", "naive_rehearsal", "ewc", "gem", "bcl", "bcl_released")
CONFIGS = {"MLP400": "smnist_icl", "MLP1000": "pmnist_icl"}
TASKS, STEPS, BATCH, INPUTS = 5, 4, 128, 1024
"""A shortened run has this many tasks of the bundled sample, with this many batches each."""
EPOCHS = 2
"""A full run's, over whose updates EWC's Fisher pass is spread."""


class Case(NamedTuple):
    network: str
    method: str
    framework: str = OURS
    seeds: int = 1
    precision: str = "float32"
    runs_at_once: int | None = None
    ellipsoid: bool = False
    """Whether the default player 1 takes the place of the config's Euclidean one."""


class ShortRun(NamedTuple):
    """A shortened run, from the start of its process."""

    seconds: float
    compile_seconds: float
    at_once: int
    """How many of its seeds trained side by side."""
    peak_bytes: float


def gflop(method: str, width: int, outputs: int, memory_size: int | None) -> float:
    """The matmul GFLOPs of one update after the first task.

    >>> [round(gflop(m, 400, 10, None), 1) for m in ("bcl", "bcl_released")]
    [2.2, 1.1]
    """
    first = 2 * INPUTS * width
    forward = first + 2 * width * (width + outputs)
    gradient = 3 * forward - first  # Only player 1 needs the gradient in the inputs.
    per_example = {
        "adam": gradient,
        "naive_rehearsal": gradient,
        "ewc": gradient * (1 + 1 / EPOCHS),
        "gem": gradient * (1 + (memory_size or 0) / BATCH),
        "bcl": 2 * (3 * gradient + first),
        "bcl_released": 3 * gradient + first,
    }
    return per_example[method] * BATCH / 1e9
