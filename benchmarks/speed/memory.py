"""The peak memory of a run on memory-mapped data, as the tasks grow in number and in size."""

import concurrent.futures
import functools
import multiprocessing
import tempfile
import threading
from pathlib import Path

import jax
import numpy as np
import psutil

import bcl_jax
from bcl_jax.report.markup import markdown_grid

CASES = (5, 4000), (50, 4000), (5, 40_000)
"""The number of tasks, and each one's training examples. It has a tenth as many for testing."""
FEATURES = 1024


def _write(folder: Path, tasks: int, examples: int) -> None:
    rng = np.random.default_rng(0)
    for split, count in ("train", tasks * examples), ("test", tasks * examples // 10):
        np.save(folder / f"y_{split}", np.arange(count) % (2 * tasks))
        x = np.lib.format.open_memmap(
            folder / f"x_{split}.npy", "w+", np.float32, (count, FEATURES)
        )
        for start in range(0, count, 10_000):
            rng.random(out=x[start : start + 10_000], dtype=np.float32)


def _peaks(folder: str, tasks: int) -> tuple[int, int]:
    """The bytes of JAX's arrays, and of the process without the pages of mapped files."""
    device, host, done = [0], [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            memory = psutil.Process().memory_info()
            host.append(memory.rss - memory.shared)
            device.append(sum(array.nbytes for array in jax.live_arrays()))

    recipe = bcl_jax.Recipe(
        functools.partial(bcl_jax.MLP, width=32),
        method=bcl_jax.finetune,
        epochs=1,
        batch_size=128,
        robust=False,
        normalize_by="all_tasks",
    )
    jax.devices()
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    recipe.fit(bcl_jax.split_stream(bcl_jax.load_dataset(folder), tasks))
    done.set()
    watcher.join()
    return max(device), max(host)


def memory_table() -> str:
    rows = [["Tasks", "Largest task, MB", "On disk, MB", "Device's peak, MB", "Process's peak, MB"]]
    for tasks, examples in CASES:
        fresh = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            _write(Path(folder), tasks, examples)
            disk = sum(path.stat().st_size for path in Path(folder).iterdir())
            sizes = 4 * FEATURES * examples, disk, *fresh.submit(_peaks, folder, tasks).result()
        rows.append([str(tasks), *(f"{size / 1e6:.0f}" for size in sizes)])
    return markdown_grid(rows)
