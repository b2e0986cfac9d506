"""`load_dataset`, which finds the reader for a data set's name or path."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bcl_jax.common.errors import UserError, unknown
from bcl_jax.data.dataset import TEST_FRACTION, Split
from bcl_jax.sources import array_files, cifar, folders, tfds
from bcl_jax.sources.array_files import IDX_FILES, find_idx_files, read_idx_files
from bcl_jax.sources.dataset import Dataset, as_dataset
from bcl_jax.sources.encoders import Encoder
from bcl_jax.sources.tables import LABEL, TABLE_SUFFIXES

SAMPLE = "mnist_sample"
SAMPLE_FOLDER = Path(__file__).parents[1] / "data" / SAMPLE
# Each TFDS name, with the folder that torchvision gives the same files.
IDX_FOLDERS = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST", "kmnist": "KMNIST"}
PUBLISHED = (*IDX_FOLDERS, *cifar.VERSIONS)
# Other spellings would send TFDS to cloud storage.
_TFDS_NAME = r"\w+(/[\w.-]+)?(:\d[\d.*]*)?"

_Path = str | os.PathLike[str]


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
    source, regression = os.fspath(source), False
    path, is_name = Path(source).expanduser(), re.fullmatch(_TFDS_NAME, source)
    # A folder hides a TFDS name, unless `directory` says that TFDS is meant.
    is_folder = source and not (directory and is_name) and os.path.isdir(path)  # noqa: PTH112
    splits: Sequence[Any]
    if source in PUBLISHED:
        splits = _read_published(source, directory)
    elif source == SAMPLE:
        refuse_directory(f"the bundled {SAMPLE}", directory)
        splits = read_idx_files(find_idx_files(SAMPLE_FOLDER, SAMPLE))
    elif is_folder or path.suffix.lower() in (*TABLE_SUFFIXES, ".npz"):
        refuse_directory(source, directory)
        splits, label = _read_path(path, label)
    elif is_name and (splits := tfds.read_prepared(source, directory)):
        regression = splits[0].y.dtype.kind == "f"
    else:
        raise UserError(
            f"{unknown('data source', source, [*PUBLISHED, SAMPLE])} "
            "Any other supervised TFDS name serves too, and so does the path of a folder, or of a "
            ".csv, .tsv, .parquet or .npz file."
        )
    _refuse_test_fraction(source, splits[1] is not None, test_fraction)
    try:
        return Dataset(
            *splits,
            regression=regression,
            label=label,
            inputs=inputs,
            encoder=encoder,
            image_size=image_size,
            test_fraction=test_fraction,
        )
    except UserError as error:
        raise UserError(f"{source}{f' in {directory}' if directory else ''}: {error}") from None


def _read_published(source: str, directory: _Path | None) -> list[Split]:
    """The splits of one of the five named data sets, from its original files."""
    root = os.environ.get("BCL_JAX_DATA_DIR")
    if not directory and root and Path(root, source).expanduser().exists():
        directory = Path(root, source)
    folder = Path(directory).expanduser() if directory else None
    if version := cifar.VERSIONS.get(source):
        if folder:
            return cifar.read_folder(folder, version)
        return cifar.read_files(tfds.cached_files(source, [version.archive])[0], version)
    if folder:
        return read_idx_files(find_idx_files(folder, IDX_FOLDERS[source]))
    return read_idx_files(tfds.cached_files(source, [f"{name}.gz" for name in IDX_FILES]))


def _read_path(path: Path, label: str | None) -> tuple[Sequence[Any], str | None]:
    """The splits in a file or folder, and `label`, unless subfolders give the labels."""
    if not path.is_dir() and path.suffix.lower() == ".npz":
        return array_files.read_npz(path), label
    if not path.is_dir():
        return folders.read_tables(path, label or LABEL), label
    versions = [version for version in cifar.VERSIONS.values() if cifar.find_files(path, version)]
    if len(versions) > 1:
        raise UserError(f"{path} holds CIFAR-10 and CIFAR-100. Name one, with this as data.dir.")
    if versions:
        return cifar.read_folder(path, versions[0]), label
    if arrays := array_files.map_npy_files(path):
        return arrays, label
    if folders.holds_tables(path, label is not None):
        return folders.read_tables(path, label or LABEL), label
    return folders.list_images(path), None


def refuse_directory(source: str, directory: _Path | None) -> None:
    if directory:
        raise UserError(
            f"data.dir is set, but the source is {source}, which would ignore it. "
            "Leave data.dir out, or name its data set, as with --config.data.source=mnist."
        )


def _refuse_test_fraction(source: str, has_test: bool, fraction: float | None) -> None:
    if has_test and fraction not in (None, TEST_FRACTION):
        raise UserError(f"data.test_fraction is set, but {source} has a test split.")


def with_options(dataset: Dataset, source: str, options: dict[str, Any]) -> Dataset:
    """`as_dataset(dataset, **options)`, but options that would have no effect are refused."""
    _refuse_test_fraction(source, "test" in dataset.splits, options["test_fraction"])
    uses = {"label": "a table", "inputs": "a table"}
    if options["encoder"] is None or dataset.columns.encoder:
        uses |= {"image_size": "a folder of images", "encoder": "data that is not encoded yet"}
    for key, use in uses.items():
        if options[key] is not None:
            raise UserError(f"data.{key} is for {use}, but the source is {source}.")
    return as_dataset(dataset, **options)
