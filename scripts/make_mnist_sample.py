"""Writes the MNIST sample that ships in the package: the first examples of each digit.

python scripts/make_mnist_sample.py [FOLDER_OF_THE_ORIGINAL_FILES]
"""

import gzip
import struct
import sys

import numpy as np

from bcl_jax.sources.array_files import IDX_FILES
from bcl_jax.sources.dataset import load_dataset
from bcl_jax.sources.loading import SAMPLE_FOLDER

PER_DIGIT = (600, 200)


def main(directory: str | None = None) -> None:
    mnist = load_dataset("mnist", directory)
    arrays = []
    for (x, y), count in zip((mnist.train, mnist.test), PER_DIGIT, strict=True):
        rows = np.sort(np.concatenate([np.flatnonzero(y == d)[:count] for d in range(10)]))
        arrays += [x[rows], y[rows]]
    for name, array in zip(IDX_FILES, arrays, strict=True):
        header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        path = SAMPLE_FOLDER / f"{name}.gz"
        path.write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
