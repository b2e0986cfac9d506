"""The time of successive calls of `Trained.learn`, each with a few hundred examples."""

import functools
import time

import jax
import numpy as np

import bcl_jax
from bcl_jax.report.markup import markdown_grid

# Each call's digits, which are new, known or both, and its number of examples.
CALLS = (((2, 3), 400), ((4,), 300), ((0, 5, 6), 500), ((1, 3), 200), ((7, 8, 9), 400))
METHODS = bcl_jax.er, bcl_jax.bcl, bcl_jax.bcl_plus


def later_tasks_table() -> str:
    data = bcl_jax.load_dataset("mnist_sample")

    def examples(digits: tuple[int, ...], count: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero(np.isin(data.train.y, digits))[:count]
        return data.train.x[rows], data.train.y[rows]

    rows = [["Seconds", *(f"Call {number + 1}" for number in range(len(CALLS)))]]
    for method in METHODS:
        recipe = bcl_jax.Recipe(
            method=functools.partial(method, memory_size=1000), epochs=2, batch_size=128
        )
        trained, row = recipe.fit([examples((0, 1), 400) * 2]), [method.__name__]
        for call in CALLS:
            start, trained = time.perf_counter(), trained.learn([examples(*call)])
            jax.block_until_ready(trained.state)
            row.append(f"{time.perf_counter() - start:.2f}")
        rows.append(row)
    return markdown_grid(rows)
