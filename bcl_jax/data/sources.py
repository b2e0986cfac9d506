"""Data sets by name or path, and the synthetic sine tasks."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError, check_count, unknown
from bcl_jax.data.dataset import TEST_FRACTION, Dataset, as_dataset
from bcl_jax.data.encoders import Encoder
from bcl_jax.data.readers import cifar, idx, images, npz, tables, tfds
from bcl_jax.data.streams import MAX_TASKS
from bcl_jax.data.tables import LABEL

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


def completed(dataset: Dataset, source: str, options: dict[str, Any]) -> Dataset:
    """Encodes a data set that comes whole, and refuses the `options` that it has no use for."""
    if "test" not in dataset.splits and options["test_fraction"]:
        dataset = dataset.with_test(options["test_fraction"])
        options = options | {"test_fraction": None}
    encoded = options["encoder"] is not None and not dataset.columns.encoder
    uses = {
        "image_size": "a folder of images",
        "test_fraction": "a folder of images or a table",
        **dict.fromkeys(("label", "inputs"), "a table"),
        "encoder": "data that is not encoded yet",
    }
    for key, use in uses.items():
        unset = options[key] in (None, TEST_FRACTION if key == "test_fraction" else None)
        if not unset and not (encoded and key in ("encoder", "image_size")):
            raise UserError(f"data.{key} is for {use}, but the source is {source}.")
    return as_dataset(dataset, **options)


def _read_files(path: Path, options: dict[str, Any]) -> Dataset:
    """A table, or whatever a folder holds."""
    if path.is_dir():
        found = {layout: cifar.find_files(path, layout) for layout in cifar.LAYOUTS.values()}
        if len(held := [layout for layout, file in found.items() if file]) > 1:
            raise UserError(
                f"{path} holds CIFAR-10 and CIFAR-100. Name one, with this as data.dir."
            )
        if held:
            return completed(cifar.read_folder(path, held[0]), str(path), options)
    if path.is_dir() and (arrays := npz.map_folder(path)):
        splits = arrays
    elif not path.is_dir() or tables.holds_tables(path, options["label"] is not None):
        splits = tables.read_tables(path, options["label"] or LABEL)
    else:
        splits, options = images.list_splits(path), options | {"label": None}
    if splits[1] is not None and options["test_fraction"] not in (None, TEST_FRACTION):
        raise UserError(f"data.test_fraction is set, but {path} has a test split.")
    try:
        return Dataset(*splits, **options)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def load_dataset(
    source: _Path,
    directory: _Path | None = None,
    *,
    image_size: int | None = None,
    test_fraction: float | None = None,
    label: str | None = None,
    inputs: str | Sequence[str] | None = None,
    encoder: Encoder | str | None = None,
) -> Dataset:
    """Loads a table, a folder, an .npz file, the bundled "mnist_sample", or a TFDS data set.

    A table is a CSV, TSV or Parquet file. A folder has such tables named `train` and `test`, or one
    subfolder of images per class, either directly or inside `train` and `test`, or .npy files,
    which are memory-mapped. docs/data.md gives the rules.

    "mnist", "fashion_mnist", "kmnist", "cifar10" and "cifar100" need no TensorFlow. Their original
    files are read from `directory` if it is given, else from `$BCL_JAX_DATA_DIR/<source>` if that
    exists, else from the cache of tensorflow-datasets, into which they are downloaded on first use.

    Args:
        source: the data set's name, or the path of a file or a folder.
        directory: the folder with the original files of those five. For any other TFDS name, TFDS's
            folder of prepared data sets.
        image_size: scales each image file to this many pixels on its shorter side, and keeps the
            central square. Images of mixed sizes need it, or an encoder, whose size it then sets.
        test_fraction: the share of each class to hold out if there is no test split. By default
            all examples are learned.
        label: a table's column of labels, by default "label".
        inputs: its columns of inputs, as in `Dataset`.
        encoder: an `Encoder`, or its source, that turns texts or images into features.

    Returns:
        The data set, on the host.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.load_dataset("mnist_sample").train.x.shape
        (6000, 28, 28)
    """
    source = os.fspath(source)
    options: dict[str, Any] = {"image_size": image_size, "test_fraction": test_fraction}
    options |= {"label": label, "inputs": inputs, "encoder": encoder}
    path, named = Path(source).expanduser(), directory and re.fullmatch(_TFDS_NAME, source)
    folder = source not in ("", SAMPLE, *PUBLISHED) and not named and os.path.isdir(path)  # noqa: PTH112
    if folder or path.suffix.lower() in tables.SUFFIXES:
        refuse_directory(source, directory)
        return _read_files(path, options)
    return completed(_read_named(source, directory), source, options)


def _read_named(source: str, directory: _Path | None) -> Dataset:
    if source in PUBLISHED:
        return _read_published(source, directory)
    if source == SAMPLE:
        refuse_directory(f"the bundled {SAMPLE}", directory)
        return idx.read_files(idx.find_files(Path(__file__).with_name(SAMPLE), SAMPLE))
    if source.lower().endswith(".npz"):
        refuse_directory(source, directory)
        return npz.read_npz(Path(source).expanduser())
    if re.fullmatch(_TFDS_NAME, source) and (dataset := tfds.read_prepared(source, directory)):
        return dataset
    raise UserError(
        f"{unknown('data source', source, [*PUBLISHED, SAMPLE])} "
        "Any other supervised TFDS name serves too, and so does the path of a folder, or of a "
        ".csv, .tsv, .parquet or .npz file."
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
