"""`ranpac` against its sums and solves in NumPy, on seven tasks of Banking77's size."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
import scipy.linalg

import bcl_jax
from bcl_jax.report.markup import markdown_grid

WIDTH, FEATURES, CLASSES, TASKS, ROUNDS = 5000, 384, 77, 7, 3
Pair = tuple[np.ndarray, np.ndarray]


def _normal_tasks() -> list[tuple[Pair, Pair]]:
    """Overlapping normal classes, with 130 training and 40 test examples each."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 0.22, (CLASSES, FEATURES))

    def examples(y: np.ndarray) -> Pair:
        return (centres[y] + rng.normal(size=(len(y), FEATURES))).astype(np.float32), y

    classes = np.split(np.arange(CLASSES), TASKS)
    return [(examples(np.tile(own, 130)), examples(np.tile(own, 40))) for own in classes]


def _banking77(folder: str) -> list[tuple[Pair, Pair]]:
    encoder = "sentence-transformers/all-MiniLM-L6-v2"
    data = bcl_jax.load_dataset(folder, label="category", encoder=encoder)

    def examples(split: bcl_jax.Split, task: int) -> Pair:
        y = np.unique(split.y, return_inverse=True)[1]
        own = y * TASKS // CLASSES == task
        return split.x[own], y[own]

    return [(examples(data.train, task), examples(data.test, task)) for task in range(TASKS)]


def _numpy(tasks: Sequence[tuple[Pair, Pair]], dtype: np.dtype, multiple: float) -> float:
    """The final accuracy. λ is given, as a multiple of the mean of G's diagonal."""
    matrix = np.random.default_rng(0).normal(size=(FEATURES, WIDTH)).astype(dtype)
    gram, sums = np.zeros((WIDTH, WIDTH), dtype), np.zeros((WIDTH, CLASSES), dtype)
    x_test, y_test = map(np.concatenate, zip(*(test for _, test in tasks), strict=True))
    tested = np.maximum(x_test @ matrix, 0)
    for (x, y), _ in tasks:
        h = np.maximum(x @ matrix, 0)
        gram += h.T @ h  # NumPy sees the symmetry, and does half of the work.
        sums += h.T @ np.eye(CLASSES, dtype=dtype)[y]
        ridged = gram.copy().T
        np.fill_diagonal(ridged, gram.diagonal() + multiple * gram.diagonal().mean())
        factor = scipy.linalg.cho_factor(ridged, lower=True, overwrite_a=True, check_finite=False)
        logits = tested @ scipy.linalg.cho_solve(factor, sums, check_finite=False)
    return float(np.mean(logits.argmax(axis=1) == y_test))


def ridge_table(banking77: str) -> str:
    """On Banking77 if its folder is given. Each of ranpac's rounds compiles anew."""
    jax.config.update("jax_enable_compilation_cache", False)
    tasks = _banking77(banking77) if banking77 else _normal_tasks()
    seconds, accuracies = np.zeros((ROUNDS, 3)), np.zeros(3)
    recipe = bcl_jax.Recipe(method=bcl_jax.ranpac, normalize=False)
    for row in seconds:
        jax.clear_caches()
        start, trained = time.perf_counter(), recipe.fit(tasks)
        row[0], accuracies[0] = time.perf_counter() - start, trained.scores[-1].mean()
        counts, means, scatter = map(np.asarray, trained.state.moments)
        multiple = float(
            trained.state.projection.ridge / (scatter.diagonal() + counts @ means**2).mean()
        )
        for column, dtype in enumerate(map(np.dtype, ("float64", "float32")), 1):
            start, accuracies[column] = time.perf_counter(), _numpy(tasks, dtype, multiple)
            row[column] = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        trained.save(path := Path(folder, "ranpac"))
        size, whole = path.stat().st_size, sum(x.nbytes for x in jax.tree.leaves(trained.state))
    names = "ranpac", "NumPy, float64", "NumPy, float32"
    columns = np.median(seconds, 0), np.median(seconds[:, :1] / seconds, 0), 100 * accuracies
    rows = [
        (n, f"{s:.1f}", f"{r:.2f}", f"{a:.1f}") for n, s, r, a in zip(names, *columns, strict=True)
    ]
    table = markdown_grid([("", "Seconds", "ranpac's time over this", "Accuracy"), *rows])
    return f"{table}\n\nThe file has {size / 1e6:.0f} MB, and the state {whole / 1e6:.0f} MB."
