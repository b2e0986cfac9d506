"""python -m benchmarks.tables: the seconds of `load_dataset` and of pandas on random CSV files."""

import functools
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd

import bcl_jax

SHAPES = (6000, 784), (20, 3000), (500_000, 8)


def main() -> None:
    random = np.random.default_rng(0)
    print("| Rows × columns | pandas | `load_dataset` | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for rows, columns in SHAPES:
            frame = pd.DataFrame(random.normal(size=(rows, columns))).add_prefix("x")
            path = Path(folder, "table.csv")
            frame.assign(label=random.integers(0, 10, rows)).to_csv(path, index=False)
            theirs, ours = (
                min(timeit.repeat(functools.partial(read, path), number=1, repeat=5))
                for read in (pd.read_csv, bcl_jax.load_dataset)
            )
            print(f"| {rows:,} × {columns:,} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.1f} |")


if __name__ == "__main__":
    main()
