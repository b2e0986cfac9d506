"""tensorflow-datasets (TFDS): original files through its cache, and any prepared data set.

TFDS cannot prepare MNIST or CIFAR without TensorFlow, and its downloader has no time-out and
retries for minutes. So for those only its addresses, checksums and cache layout are used.
"""

import contextlib
import inspect
import math
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError, missing_extra
from bcl_jax.common.files import lock_if_possible
from bcl_jax.data.dataset import Split
from bcl_jax.sources.array_files import check_header_size

TIMEOUT = 8.0, 30.0
"""The seconds that a server may take to accept a connection, and then between bytes."""
_HEADERS = {"User-Agent": "bcl-jax"}


def cached_files(name: str, filenames: Sequence[str]) -> list[Path]:
    """The checked paths of a data set's files in TFDS's cache. Missing ones are downloaded."""
    import pooch  # These take a second, which local files need not wait for.
    import requests
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import resource

    # TFDS reads the variable only once, as it is imported.
    builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR") or None)
    cache = Path(builder.data_dir_root).expanduser() / "downloads"
    urls = {info.filename: url for url, info in builder.url_infos.items()}
    download = pooch.HTTPDownloader(
        progressbar=True, chunk_size=2**16, timeout=TIMEOUT, headers=_HEADERS
    )

    def fetch(url: str) -> Path:
        info = builder.url_infos[url]
        found = _find_cached(cache, name, url, info)
        path = found or cache / name / resource.get_dl_fname(url, info.checksum)
        pooch.retrieve(url, info.checksum, path.name, path.parent, downloader=download)
        if not found:
            path.chmod(path.parent.stat().st_mode & 0o666)  # pooch lets only the owner read it.
            resource.write_info_file(url, tfds.core.Path(path), name, info.filename, info)
        return path

    try:
        return [fetch(urls[filename]) for filename in filenames]
    except (requests.RequestException, ValueError) as error:
        raise UserError(
            f"There is no intact copy of {name}, and it could not be downloaded: {error}\nEither\n"
            f"  run `bcl-jax prepare {name}` where there is a network,\n"
            "  give a folder of the original files with --config.data.dir=FOLDER, or\n"
            "  add :quick to the config, to run on the bundled MNIST sample."
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot use the cache in {cache}: {error}. Set TFDS_DATA_DIR to another folder."
        ) from None


def _find_cached(cache: Path, name: str, url: str, info: Any) -> Path | None:
    from tensorflow_datasets.core.download import resource

    entry = resource.get_dl_fname(url, info.checksum)
    # Older versions of TFDS kept all data sets' files in one folder.
    return next(filter(Path.is_file, (cache / name / entry, cache / entry)), None)


def _start_tensorflow(reason: str) -> None:
    """Imports TensorFlow with no GPU in sight, since it would take the memory that JAX needs."""
    if find_spec("tensorflow") is None:
        raise missing_extra("tensorflow", reason)
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # The user's program has started it already.
        tf.config.set_visible_devices([], "GPU")


def _check_supervised(name: str, info: Any) -> None:
    """Refuses what cannot become two arrays. The catalogue says so before any download."""
    keys = info.supervised_keys
    if not keys or not all(isinstance(key, str) and key in info.features for key in keys[:2]):
        raise UserError(f"{name} has no one input and label. Load its arrays yourself.")
    for key, kinds in zip(keys[:2], ("biuf", "biufOSU"), strict=True):
        shape, dtype = info.features[key].shape, info.features[key].np_dtype
        if not isinstance(shape, tuple) or None in shape or np.dtype(dtype).kind not in kinds:
            raise UserError(
                f"The {key} of {name} is not numbers of one shape. Make arrays of it yourself."
            )
    inputs = info.features[keys[0]]
    entries = info.splits.total_num_examples * math.prod(inputs.shape)
    check_header_size(name, entries * np.dtype(inputs.np_dtype).itemsize)


def _prepare(name: str, builder: Any) -> Any:
    import requests
    import tensorflow_datasets as tfds

    root = Path(builder.data_dir_root).expanduser()
    cache, start = root / "downloads", f"{name} is not prepared in {root}"
    by_hand = any((cache / "manual").glob("*"))
    if builder.MANUAL_DOWNLOAD_INSTRUCTIONS and not by_hand:
        raise UserError(
            f"{start}, and its files must be put in {cache / 'manual'} by hand. TFDS says:\n"
            f"{inspect.cleandoc(builder.MANUAL_DOWNLOAD_INSTRUCTIONS)}"
        )
    _start_tensorflow(f"{start}, and preparing it")
    urls = builder.url_infos or {}
    at_hand = by_hand or any(_find_cached(cache, builder.name, *entry) for entry in urls.items())
    wrong_checksum = tfds.core.download.download_manager.NonMatchingChecksumError
    try:
        if urls and not at_hand:  # Without a network, TFDS would retry for minutes.
            requests.head(next(iter(urls)), headers=_HEADERS, timeout=TIMEOUT)
        (cache / builder.name).mkdir(parents=True, exist_ok=True)
        with lock_if_possible(cache / builder.name / ".lock", blocking=True):
            # Parquet is read on every platform, and ArrayRecord only on Linux.
            tfds.builder(name, data_dir=root).download_and_prepare(file_format="parquet")
        return tfds.builder(name, data_dir=root)  # Another process may have done the work.
    except (OSError, ImportError, tfds.download.DownloadError, wrong_checksum) as error:
        raise UserError(
            f"{start}, and preparing it failed: {error}\nRun `bcl-jax prepare {name}` where there "
            "is a network, or give a TFDS folder that has it with --config.data.dir=FOLDER."
        ) from None


def read_prepared(name: str, directory: str | os.PathLike[str] | None) -> list[Split]:
    """The training, test and validation splits, prepared if need be. [] for an unknown name."""
    import tensorflow_datasets as tfds  # Takes a second, which local files need not wait for.

    root = directory or os.environ.get("TFDS_DATA_DIR")
    try:
        builder = tfds.builder(name, data_dir=Path(root).expanduser() if root else None)
    except tfds.core.registered.DatasetNotFoundError:
        return []
    except (ValueError, ImportError) as error:
        if "'tensorflow'" in str(error):
            raise missing_extra("tensorflow", f"Opening {name}") from None
        raise UserError(f"TFDS cannot open {name}: {error}") from None
    if not builder.is_prepared():
        _check_supervised(name, builder.info)
        builder = _prepare(name, builder)
    info, formats = builder.info, tfds.core.FileFormat
    _check_supervised(name, info)
    splits = [split for split in ("train", "test", "validation") if split in info.splits]
    if len(splits) < 2 or "train" not in splits:
        raise UserError(f"{name} needs a train and a test split, but has {list(info.splits)}.")
    if info.file_format == formats.ARRAY_RECORD and find_spec("array_record") is None:
        raise UserError(
            f"{name} was prepared as ArrayRecord files, and TFDS installs their reader, "
            f"array_record, only on Linux. Delete {builder.data_dir} to prepare it as Parquet."
        )
    x, y = info.supervised_keys[:2]

    def read(split: str) -> Split:
        if info.file_format in (formats.ARRAY_RECORD, formats.PARQUET):
            examples = builder.as_data_source(split)
        else:
            _start_tensorflow(f"{name} was prepared as TFRecord files, and reading those")
            examples = tfds.as_numpy(builder.as_dataset(split))
        inputs, labels = zip(*((example[x], example[y]) for example in examples), strict=True)
        return Split(np.stack(inputs), np.stack(labels))

    return list(map(read, splits))
