"""Any supervised data set of tensorflow-datasets (TFDS), read whole into memory."""

import math
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.data.claims import check_claim
from bcl_jax.data.dataset import Dataset
from bcl_jax.errors import UserError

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
