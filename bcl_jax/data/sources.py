"""Data sets by name."""

import os
from pathlib import Path

from bcl_jax.data import catalogue, idx
from bcl_jax.data.dataset import Dataset
from bcl_jax.errors import UserError, check_choice

SAMPLE = "mnist_sample"
# Each TFDS name, with the folder that torchvision gives the same files.
PUBLISHED = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST", "kmnist": "KMNIST"}


def locate(source: str, directory: str | os.PathLike[str] | None = None) -> list[Path]:
    """The files that `load_dataset` reads."""
    check_choice("data source", source, [*PUBLISHED, SAMPLE])
    if source == SAMPLE:
        if directory:
            raise UserError(
                f"data.dir is set, but the source is the bundled {SAMPLE}, which would ignore it. "
                "Leave data.dir out, or name its data set with --config.data.source=mnist."
            )
        return idx.find_files(Path(__file__).with_name(SAMPLE), SAMPLE)
    root = os.environ.get("BCL_JAX_DATA_DIR")
    if not directory and root and Path(root, source).expanduser().exists():
        directory = Path(root, source)
    if directory:
        return idx.find_files(Path(directory).expanduser(), PUBLISHED[source])
    return catalogue.cached_files(source, [f"{name}.gz" for name in idx.FILES])


def load_dataset(source: str, directory: str | os.PathLike[str] | None = None) -> Dataset:
    """Loads "mnist", "fashion_mnist", "kmnist" or the bundled "mnist_sample".

    The original files are read from `directory` if it is given, else from
    `$BCL_JAX_DATA_DIR/<source>` if that exists, else from the cache of tensorflow-datasets, into
    which they are downloaded on first use.

    >>> load_dataset("mnist_sample").train.x.shape
    (6000, 28, 28)
    """
    return idx.read_files(locate(source, directory))
