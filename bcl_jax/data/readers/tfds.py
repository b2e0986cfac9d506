"""tensorflow-datasets (TFDS): original files through its cache, and any prepared data set.

TFDS cannot prepare MNIST or CIFAR without TensorFlow, and its downloader has no time-out and
retries for minutes. So for those only its addresses, checksums and cache layout are used.
"""

import concurrent.futures
import hashlib
import http.client
import logging
import math
import os
import threading
import urllib.request
import uuid
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.dataset import Dataset
from bcl_jax.data.readers import check_claim

TIMEOUT_SECONDS = 6.0

_log = logging.getLogger(__name__)


def cached_files(name: str, filenames: Sequence[str]) -> list[Path]:
    """The checked paths of a data set's files in TFDS's cache. Missing ones are downloaded."""
    import tensorflow_datasets as tfds  # Takes a second, which local files need not wait for.
    from tensorflow_datasets.core.download import resource

    # TFDS reads the variable only once, as it is imported.
    builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR") or None)
    downloads = Path(builder.data_dir_root).expanduser() / "downloads"
    urls = {info.filename: url for url, info in builder.url_infos.items()}

    def cached(filename: str) -> Path:
        url = urls[filename]
        info = builder.url_infos[url]
        entry = resource.get_dl_fname(url, info.checksum)
        path = downloads / name / entry
        # Older versions of TFDS kept all data sets' files in one folder.
        for known in filter(Path.is_file, (path, downloads / entry)):
            if hashlib.sha256(known.read_bytes()).hexdigest() != info.checksum:
                raise UserError(
                    f"{known} is damaged: its checksum is not that of {filename}. "
                    f"Delete it, then run `bcl-jax prepare {name}`."
                )
            return known
        content = _download(name, url, info)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{uuid.uuid4().hex}.tmp")
        partial.write_bytes(content)
        partial.replace(path)
        resource.write_info_file(url, tfds.core.Path(path), name, filename, info)
        return path

    try:
        return [cached(filename) for filename in filenames]
    except OSError as error:
        raise UserError(
            f"Cannot use the cache in {downloads}: {error}. Set TFDS_DATA_DIR to another folder."
        ) from None


def _download(name: str, url: str, info: Any) -> bytes:
    _log.info("Downloading %s", url)
    try:
        with _open(url) as response:
            content = response.read(info.size + 1)
    except (OSError, http.client.HTTPException) as error:
        cause = str(error) or "no answer"
    else:
        if hashlib.sha256(content).hexdigest() == info.checksum:
            return content
        cause = "what arrived has the wrong checksum"
    raise UserError(
        f"There is no local copy of {name}, and {url} could not be downloaded ({cause}). Either\n"
        f"  run `bcl-jax prepare {name}` where there is a network,\n"
        "  give a folder of the original files with --config.data.dir=FOLDER, or\n"
        "  add :quick to the config, to run on the bundled MNIST sample."
    )


def _open(url: str) -> http.client.HTTPResponse:
    """`urlopen` with a deadline. Its time-out skips the name look-up and restarts per address."""
    opened: concurrent.futures.Future[http.client.HTTPResponse] = concurrent.futures.Future()

    def connect() -> None:
        try:
            opened.set_result(urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS))
        except Exception as error:
            opened.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    return opened.result(TIMEOUT_SECONDS)


_EXTRA = "which `pip install 'bcl-jax[tensorflow]'` adds"


def _need_tensorflow(reason: str) -> None:
    if find_spec("tensorflow") is None:
        raise UserError(f"{reason} needs TensorFlow, {_EXTRA}.")


def _check(name: str, info: Any) -> None:
    keys = info.supervised_keys
    if not keys or not all(isinstance(key, str) for key in keys[:2]):
        raise UserError(f"{name} has no one input and label. Load its arrays yourself.")
    shape, dtype = info.features[keys[0]].shape, info.features[keys[0]].np_dtype
    if not isinstance(shape, tuple) or None in shape or np.dtype(dtype).kind not in "biuf":
        raise UserError(
            f"The {keys[0]} of {name} is not numbers of one shape. Make arrays of it yourself."
        )
    examples = info.splits.total_num_examples
    check_claim(name, examples * math.prod(shape) * np.dtype(dtype).itemsize)


def read_prepared(name: str, directory: str | os.PathLike[str] | None) -> Dataset | None:
    """The data set from the TFDS folder `directory`, prepared if need be. None if TFDS has none."""
    import tensorflow_datasets as tfds  # Takes a second, which local files need not wait for.

    root = directory or os.environ.get("TFDS_DATA_DIR")
    try:
        builder = tfds.builder(name, data_dir=Path(root).expanduser() if root else None)
    except tfds.core.registered.DatasetNotFoundError:
        return None
    except (ValueError, ImportError) as error:
        raise UserError(f"TFDS cannot open {name}: {error}") from None
    if not builder.is_prepared():
        _need_tensorflow(f"{name} is not prepared in {builder.data_dir_root}, and preparing it")
        _check(name, builder.info)
        builder.download_and_prepare(file_format="array_record")
    info = builder.info
    _check(name, info)
    held_out = next((split for split in ("test", "validation") if split in info.splits), None)
    if held_out is None or "train" not in info.splits:
        raise UserError(f"{name} needs a train and a test split, but has {list(info.splits)}.")
    x, y = info.supervised_keys[:2]

    def read(split: str) -> tuple[np.ndarray, np.ndarray]:
        if info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            examples = builder.as_data_source(split)
        else:
            _need_tensorflow(f"{name} was prepared as TFRecord files, and reading those")
            examples = tfds.as_numpy(builder.as_dataset(split))
        inputs, labels = zip(*((example[x], example[y]) for example in examples), strict=True)
        return np.stack(inputs), np.stack(labels)

    regression = np.dtype(info.features[y].np_dtype).kind == "f"
    return Dataset(read("train"), read(held_out), regression=regression)
