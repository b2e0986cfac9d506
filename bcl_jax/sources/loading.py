"""The splits of a data set in any form: a name, a file, a folder, or a container in memory."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError, unknown
from bcl_jax.data.columns import is_numbered, listing
from bcl_jax.data.dataset import SPLIT_NAMES, ArrayDataset, Split
from bcl_jax.sources import array_files, cifar, folders, tfds
from bcl_jax.sources.array_files import IDX_FILES, KERAS_NAMES, find_idx_files, read_idx_files
from bcl_jax.sources.arrays import column_names
from bcl_jax.sources.pairs import TableFiles, is_tabular
from bcl_jax.sources.tables import is_table

SAMPLE = "mnist_sample"
SAMPLE_FOLDER = Path(__file__).parents[1] / "data" / SAMPLE
TABLE_SAMPLE, TABLE_SAMPLE_LABEL = "weather_sample", "rain"
TABLE_SAMPLE_FILE = SAMPLE_FOLDER.with_name(TABLE_SAMPLE) / "weather.csv.gz"
# Each TFDS name, with the folder that torchvision gives the same files.
IDX_FOLDERS = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST", "kmnist": "KMNIST"}
PUBLISHED = (*IDX_FOLDERS, *cifar.VERSIONS)
# Other spellings would send TFDS to cloud storage.
_TFDS_NAME = r"\w+(/[\w.-]+)?(:\d[\d.*]*)?"

Splits = dict[str, Any]
"""By `SPLIT_NAMES`: pairs `(x, y)`, tables, or `TableFiles`."""


class Measured(Split):
    """A split whose source says that its labels are values to predict."""


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike)


def is_pair(data: Any) -> bool:
    """Whether `data` is `(x, y)`, and not two splits."""
    if not isinstance(data, Sequence) or isinstance(data, str) or len(data) != 2:
        return False
    x, y = data
    if is_table(x) and is_table(y) and set(names := column_names(x)) == set(column_names(y)):
        return bool(names) and is_numbered(names)
    nested = isinstance(y, tuple) and len(y) in (2, 4) and not np.isscalar(y[0])
    return not (nested or is_path(y) or isinstance(y, ArrayDataset | Mapping))


def standard_name(source: object) -> str | None:
    """The bundled or published data set that `source` names, also as MNIST or CIFAR-10."""
    names = {name.replace("_", ""): name for name in (*PUBLISHED, SAMPLE)}
    return names.get(re.sub("[-_ ]", "", str(source).lower()))


def _named(splits: Sequence[Any]) -> Splits:
    return {name: s for name, s in zip(SPLIT_NAMES, splits, strict=False) if s is not None}


def _read_published(name: str, directory: Any) -> list[Split]:
    """The splits of one of the five named data sets, from its original files."""
    root = os.environ.get("BCL_JAX_DATA_DIR")
    if not directory and root and Path(root, name).expanduser().exists():
        directory = Path(root, name)
    folder = Path(directory).expanduser() if directory else None
    if version := cifar.VERSIONS.get(name):
        if folder:
            return cifar.read_folder(folder, version)
        return cifar.read_files(tfds.cached_files(name, [version.archive])[0], version)
    if folder:
        return read_idx_files(find_idx_files(folder, IDX_FOLDERS[name]))
    return read_idx_files(tfds.cached_files(name, [f"{file}.gz" for file in IDX_FILES]))


def _read_folder(path: Path, labelled: bool) -> Splits:
    versions = [version for version in cifar.VERSIONS.values() if cifar.find_files(path, version)]
    if len(versions) > 1:
        raise UserError(f"{path} holds CIFAR-10 and CIFAR-100. Name one, with this as data.dir.")
    if versions:
        return _named(cifar.read_folder(path, versions[0]))
    if any(any(place.glob("t10k-images*")) for place in (path, path / "raw")):
        return _named(read_idx_files(find_idx_files(path, path.name)))
    if arrays := array_files.map_npy_files(path):
        return _named(arrays)
    tables = {name: TableFiles(own) for name, own in folders.list_tables(path, labelled).items()}
    return tables or folders.list_images(path)


def refuse_directory(source: object, directory: Any) -> None:
    if directory:
        raise UserError(
            f"data.dir is set, but the source is {source}, which would ignore it. "
            "Leave data.dir out, or name its data set, as with --config.data.source=mnist."
        )


def read_source(source: str, directory: Any, labelled: bool) -> Splits:
    """The splits of a name or path. `labelled` says that a table's column of labels is named."""
    path = TABLE_SAMPLE_FILE if source == TABLE_SAMPLE else Path(source).expanduser()
    is_name = re.fullmatch(_TFDS_NAME, source)
    # A folder hides a name but for the standard ones, unless `directory` says that TFDS is meant.
    is_folder = source and not (directory and is_name) and os.path.isdir(path)  # noqa: PTH112
    name = standard_name(source)
    if name in PUBLISHED and (name == source or not is_folder):
        return _named(_read_published(str(name), directory))
    if name == SAMPLE:
        refuse_directory(f"the bundled {SAMPLE}", directory)
        return _named(read_idx_files(find_idx_files(SAMPLE_FOLDER, SAMPLE)))
    if is_folder or folders.is_table_file(path) or path.suffix.lower() in (".npz", ".txt"):
        refuse_directory(source, directory)
        if is_folder:
            return _read_folder(path, labelled)
        npz = path.suffix.lower() == ".npz"
        return _named(array_files.read_npz(path) if npz else [TableFiles([path])])
    if is_name and (splits := tfds.read_prepared(source, directory)):
        return _named([Measured(*s) if s.y.dtype.kind == "f" else s for s in splits])
    raise UserError(
        f"{unknown('data source', source, [*PUBLISHED, SAMPLE, TABLE_SAMPLE])} Any other "
        "supervised TFDS name serves too, and so does the path of a folder, or of a .csv, .tsv, "
        ".xlsx, .parquet or .npz file."
    )


def one_split(data: Any, labelled: bool) -> Any:
    """A pair or table as it is, or the only split that a file, a folder or some shards hold."""
    if isinstance(data, list) and data and all(map(is_path, data)):
        paths = [Path(path).expanduser() for path in data]
        if not all(map(folders.is_table_file, paths)):
            raise UserError(f"Only tables can be joined into one split, but not {listing(data)}.")
        if len({folders.named_split(path.stem) for path in paths} - {None}) > 1:
            raise UserError(
                "A list of files is one split. Give two splits as Dataset(train, test)."
            )
        return TableFiles(paths)
    if not is_path(data):
        return data
    if len(splits := read_source(os.fspath(data), None, labelled)) > 1:
        raise UserError(f"{data} has a training and a test split, so give it alone.")
    return splits["training"]


def splits_of(data: Any, labelled: bool = False) -> Splits:
    """The splits of a whole data set, as far as it has them."""
    if is_path(data):
        return read_source(os.fspath(data), None, labelled)
    if isinstance(data, ArrayDataset):
        return data.splits
    if isinstance(data, Mapping) and all(name in data for name in KERAS_NAMES):
        data = [data[name] for name in KERAS_NAMES]
    if isinstance(data, Mapping) and "train" in data:  # Such as Hugging Face's DatasetDict.
        keys = [key for key in data if key not in ("unsupervised", "unlabeled")]
        named = {folders.named_split(str(key)): data[key] for key in keys}
        if None in named or len(named) < len(keys):
            raise UserError(f"Give one each of train, test and validation, not {listing(keys)}.")
        parts = [named[name] for name in SPLIT_NAMES if name in named]
    elif is_tabular(data) or is_pair(data) or (isinstance(data, list) and all(map(is_path, data))):
        parts = [data]
    elif isinstance(data, Sequence) and len(data) == 4:
        parts = [tuple(data[:2]), tuple(data[2:])]
    elif isinstance(data, Sequence) and len(data) == 2 and not isinstance(data[1], ArrayDataset):
        parts = list(data)
    else:
        raise UserError(
            f"Give training and test examples: a Dataset, ({', '.join(KERAS_NAMES)}), a dict with "
            "those keys, or (train, test). (x, y), a table or a path is learned whole."
        )
    return _named([one_split(part, labelled) for part in parts])
