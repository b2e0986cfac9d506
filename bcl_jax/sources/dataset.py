"""`Dataset` and `load_dataset`, which turn examples in any accepted form into checked arrays."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError
from bcl_jax.data.columns import Columns, ReadSettings
from bcl_jax.data.dataset import SPLIT_NAMES, ArrayDataset
from bcl_jax.data.hold_out import TEST_FRACTION, check_fraction
from bcl_jax.data.labels import Label, name_of
from bcl_jax.sources.encoders import Encoder, as_encoder
from bcl_jax.sources.images import are_pictures
from bcl_jax.sources.loading import (
    Splits,
    is_path,
    one_split,
    read_source,
    refuse_directory,
    splits_of,
)
from bcl_jax.sources.pairs import ALL, Reading, is_tabular
from bcl_jax.sources.reading import read_splits

Pair = tuple[ArrayLike, ArrayLike]


class Dataset(ArrayDataset):
    """Training, test and perhaps validation examples. docs/data.md lists the forms they may take.

    Args:
        train: the training inputs and their labels: a pair `(x, y)`, a table, a file or a
            folder. If it is given alone, it may hold the other splits too.
        test: the test examples, if there are any.
        validation: the validation examples, if there are any.
        labels: the classes in order. By default those of `train`, sorted. The classes of one-hot
            labels are a frame's column names, or an array's column numbers.
        regression: whether the labels are real values to predict. By default they are if they
            have fractions and more than ten values.
        label: a table's column of labels, by default "label".
        inputs: its columns of inputs. By default its one column of texts or images, or else all
            but row numbers.
        encoder: an `Encoder`, or its source, that turns texts or images into features.
        image_size: the side that images are scaled and cropped to, if they are given as files.
        tokens: whether the inputs are token ids, which reach the model as they are. Those that an
            attention mask hides, and the padding of shorter rows, are −1.
        test_fraction: the share of each class to hold out if there is no `test`, as in
            `with_test`. By default all of `train` is learned.

    Attributes:
        train (Split): the training examples, in their stored dtype.
        validation (Split | None): the validation examples.
        head (Head): the classes, or the number of values to predict.
        columns (Columns): the column names of data frames: `.inputs`, and `.labels` for several
            regression targets. Later frames are aligned to them.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.Dataset(([0.5, 1.5], ["dog", "cat"]), ([1.0], ["cat"])).head
        Head(size=2, regression=False, labels=('cat', 'dog'))
    """

    def __init__(
        self,
        train: Any,
        test: Any = None,
        validation: Any = None,
        *,
        labels: Sequence[Label] | None = None,
        regression: bool | None = None,
        label: str | None = None,
        inputs: str | Sequence[str] | None = None,
        encoder: Encoder | str | None = None,
        image_size: int | None = None,
        tokens: bool = False,
        test_fraction: float | None = None,
    ) -> None:
        if tokens and encoder is not None:
            raise UserError("An encoder takes texts, and tokens=True takes ids. Give only one.")
        if test_fraction is not None:
            check_fraction("test", test_fraction)
        if test is None and validation is None:
            splits = splits_of(train, label is not None)
        else:
            given = zip(SPLIT_NAMES, (train, test, validation), strict=True)
            splits = {n: one_split(s, label is not None) for n, s in given if s is not None}
        listed = [inputs] if isinstance(inputs, str) else inputs
        names = () if listed is None else tuple(map(name_of, listed))
        if (label is not None or names not in ((), ALL)) and not _takes_columns(splits, label):
            raise UserError("data.label and data.inputs name a table's columns, but this is none.")
        label = None if label is None else name_of(label)
        source = ReadSettings(label, names, None if encoder else image_size)
        columns = Columns(encoder=as_encoder(encoder, image_size), source=source)
        data = read_splits(splits, Reading(columns, tokens, regression), labels)
        vars(self).update(vars(data if test_fraction is None else data.with_test(test_fraction)))


def _takes_columns(splits: Splits, label: str | None) -> bool:
    """Whether there is a table. A config's `data.label` may also stay beside a folder of images."""
    pairs = [split for split in splits.values() if isinstance(split, Sequence) and len(split) == 2]
    return any(map(is_tabular, splits.values())) or any(
        is_tabular(x) if label is None else are_pictures(x) for x, _ in pairs
    )


def load_dataset(
    source: Any,
    directory: str | os.PathLike[str] | None = None,
    *,
    image_size: int | None = None,
    test_fraction: float | None = None,
    label: str | None = None,
    inputs: str | Sequence[str] | None = None,
    encoder: Encoder | str | None = None,
    regression: bool | None = None,
) -> Dataset:
    """Loads a table, a folder, an .npz file, the bundled "mnist_sample", or a TFDS data set.

    "mnist", "fashion_mnist", "kmnist", "cifar10" and "cifar100" need no TensorFlow. Their original
    files are read from `directory` if it is given, else from `$BCL_JAX_DATA_DIR/<source>` if that
    exists, else from the cache of tensorflow-datasets, into which they are downloaded on first use.

    Args:
        source: the data set's name, the path of a file or a folder, or whatever `Dataset` takes.
        directory: the folder with the original files of those five. For any other TFDS name, TFDS's
            folder of prepared data sets.
        image_size: scales each image file to this many pixels on its shorter side, and keeps the
            central square. Images of mixed sizes need it, or an encoder, whose size it then sets.
        test_fraction: as in `Dataset`.
        label: as in `Dataset`.
        inputs: as in `Dataset`.
        encoder: as in `Dataset`.
        regression: as in `Dataset`.

    Returns:
        The data set, on the host.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.load_dataset("mnist_sample").train.x.shape
        (6000, 28, 28)
    """
    options: dict[str, Any] = {"label": label, "inputs": inputs, "encoder": encoder}
    options |= {"image_size": image_size, "regression": regression, "test_fraction": test_fraction}
    if not is_path(source):
        refuse_directory("in memory", directory)
        return Dataset(source, **options)
    splits = read_source(source := os.fspath(source), directory, label is not None)
    refuse_test_fraction(source, "test" in splits, test_fraction)
    try:
        dataset = Dataset(*map(splits.get, SPLIT_NAMES), **options)
    except UserError as error:
        where = f"{source} in {directory}" if directory else source
        raise UserError(str(error) if where in str(error) else f"{where}: {error}") from None
    if dataset.head.size == 1 and are_pictures(splits["training"][0]) and Path(source).is_dir():
        raise UserError(
            f"{source} has only the class {dataset.head.labels[0]!r}. Name the folder that holds "
            "train, or else one folder per class."
        )
    return dataset


def refuse_test_fraction(source: str, has_test: bool, fraction: float | None) -> None:
    if has_test and fraction not in (None, TEST_FRACTION):
        raise UserError(f"data.test_fraction is set, but {source} has a test split.")


def as_dataset(data: Any, **options: Any) -> Any:
    """`Dataset(data, **options)`. One that is read already takes only an encoder."""
    if not isinstance(data, ArrayDataset):
        return Dataset(data, **options)
    if options.get("encoder") is not None and not data.columns.encoder:
        options |= {"labels": data.head.labels, "regression": data.head.regression}
        return Dataset(*map(data.splits.get, SPLIT_NAMES), **options)
    return data
