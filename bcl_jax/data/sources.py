"""Data sets by name or path, and the synthetic sine tasks."""

import os
import re
from pathlib import Path

import numpy as np

from bcl_jax.common.errors import UserError, check_count, unknown
from bcl_jax.data.dataset import Dataset
from bcl_jax.data.readers import cifar, idx, images, tfds
from bcl_jax.data.readers.npz import read_npz
from bcl_jax.data.streams import MAX_TASKS

SAMPLE = "mnist_sample"
# Each TFDS name, with the folder that torchvision gives the same files.
IDX_FOLDERS = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST", "kmnist": "KMNIST"}
PUBLISHED = (*IDX_FOLDERS, *cifar.LAYOUTS)
# Other spellings would send TFDS to cloud storage.
_TFDS_NAME = r"\w+(/[\w.-]+)?(:\d[\d.*]*)?"

_Path = str | os.PathLike[str]


def _read_published(source: str, directory: _Path | None) -> Dataset:
    root = os.environ.get("BCL_JAX_DATA_DIR")
    if not directory and root and Path(root, source).expanduser().exists():
        directory = Path(root, source)
    folder = Path(directory).expanduser() if directory else None
    if layout := cifar.LAYOUTS.get(source):
        if folder:
            return cifar.read_folder(folder, layout)
        return cifar.read_files(tfds.cached_files(source, [layout.archive])[0], layout)
    if folder:
        return idx.read_files(idx.find_files(folder, IDX_FOLDERS[source]))
    return idx.read_files(tfds.cached_files(source, [f"{name}.gz" for name in idx.FILES]))


def refuse_directory(source: str, directory: _Path | None) -> None:
    if directory:
        raise UserError(
            f"data.dir is set, but the source is {source}, which would ignore it. "
            "Leave data.dir out, or name its data set, as with --config.data.source=mnist."
        )


def _read_folder(folder: Path, image_size: int | None, test_fraction: float) -> Dataset:
    found = {layout: cifar.find_files(folder, layout) for layout in cifar.LAYOUTS.values()}
    held = [layout for layout, path in found.items() if path]
    if len(held) > 1:
        raise UserError(f"{folder} holds CIFAR-10 and CIFAR-100. Name one, with this as data.dir.")
    if held:
        refuse_image_settings(str(folder), image_size, test_fraction)
        return cifar.read_folder(folder, held[0])
    return images.read_folder(folder, image_size, test_fraction)


def refuse_image_settings(source: str, image_size: int | None, test_fraction: float) -> None:
    if image_size is not None or test_fraction != images.TEST_FRACTION:
        key = "test_fraction" if image_size is None else "image_size"
        raise UserError(f"data.{key} is for a folder of images, but the source is {source}.")


def load_dataset(
    source: _Path,
    directory: _Path | None = None,
    *,
    image_size: int | None = None,
    test_fraction: float = images.TEST_FRACTION,
) -> Dataset:
    """Loads a folder of images, an .npz file, the bundled "mnist_sample", or a TFDS data set.

    A folder has one subfolder per class, either directly or inside `train` and `test`. Its images
    are decoded once, into the user's cache. docs/data.md gives the rules.

    "mnist", "fashion_mnist", "kmnist", "cifar10" and "cifar100" need no TensorFlow. Their original
    files are read from `directory` if it is given, else from `$BCL_JAX_DATA_DIR/<source>` if that
    exists, else from the cache of tensorflow-datasets, into which they are downloaded on first use.

    Args:
        source: the data set's name, or the path of a folder or an .npz file.
        directory: the folder with the original files of those five. For any other TFDS name, TFDS's
            folder of prepared data sets.
        image_size: scales each image of a folder to this many pixels on its shorter side, and keeps
            the central square. Images of mixed sizes need it.
        test_fraction: the share of each class that is held out if a folder has no test images.

    Returns:
        The data set, in host memory.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.load_dataset("mnist_sample").train.x.shape
        (6000, 28, 28)
    """
    source = os.fspath(source)
    path, named = Path(source).expanduser(), directory and re.fullmatch(_TFDS_NAME, source)
    if source not in ("", SAMPLE, *PUBLISHED) and not named and os.path.isdir(path):  # noqa: PTH112
        refuse_directory(source, directory)
        return _read_folder(path, image_size, test_fraction)
    dataset = _read_named(source, directory)
    refuse_image_settings(source, image_size, test_fraction)
    return dataset


def _read_named(source: str, directory: _Path | None) -> Dataset:
    if source in PUBLISHED:
        return _read_published(source, directory)
    if source == SAMPLE:
        refuse_directory(f"the bundled {SAMPLE}", directory)
        return idx.read_files(idx.find_files(Path(__file__).with_name(SAMPLE), SAMPLE))
    if source.lower().endswith(".npz"):
        refuse_directory(source, directory)
        return read_npz(Path(source).expanduser())
    if re.fullmatch(_TFDS_NAME, source) and (dataset := tfds.read_prepared(source, directory)):
        return dataset
    raise UserError(
        f"{unknown('data source', source, [*PUBLISHED, SAMPLE])} "
        "Any other supervised TFDS name serves too, and so does the path of a folder of images or "
        "an .npz file."
    )


def sine_tasks(tasks: int = 5, *, examples: int = 1000, seed: int = 0) -> list[Dataset]:
    """Regression tasks, each a sine wave with its own amplitude a and phase φ.

        y = a·sin(x + φ),  −5 ≤ x ≤ 5,  0.1 ≤ a ≤ 5,  0 ≤ φ ≤ π

    The ranges are those of Finn et al. 2017 (arXiv:1703.03400).

    Args:
        tasks: the number of tasks.
        examples: each task's training examples. It has as many for testing.
        seed: draws the waves and the inputs.

    Returns:
        One data set per task, for `task_stream` or `Recipe.fit`.

    Examples:
        >>> import bcl_jax
        >>> tasks = bcl_jax.sine_tasks(3, examples=64)
        >>> len(tasks), tasks[0].train.y.shape, tasks[0].head.metric
        (3, (64, 1), 'mse')
    """
    check_count("The number of tasks", tasks, 1, MAX_TASKS)
    check_count("examples", examples)
    random, datasets = np.random.RandomState(seed), []
    for _ in range(tasks):
        amplitude, phase = random.uniform(0.1, 5), random.uniform(0, np.pi)
        train, test = (
            (x, amplitude * np.sin(x + phase)) for x in random.uniform(-5, 5, (2, examples))
        )
        datasets.append(Dataset(train, test, regression=True))
    return datasets
