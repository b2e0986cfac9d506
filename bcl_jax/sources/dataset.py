"""`Dataset`, which turns examples in any accepted form into checked arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError
from bcl_jax.data.arrays import conform_all
from bcl_jax.data.dataset import (
    SPLIT_NAMES,
    ArrayDataset,
    Columns,
    Names,
    Split,
    check_fraction,
    first_names,
    is_numbered,
    source_of,
)
from bcl_jax.data.labels import Head, Label, sorted_labels
from bcl_jax.sources.array_files import KERAS_NAMES
from bcl_jax.sources.arrays import (
    clean_inputs,
    clean_targets,
    clean_tokens,
    column_names,
    target_names,
)
from bcl_jax.sources.encoders import (
    Encoder,
    as_encoder,
    encode_cached,
    encoder_of,
    gives_tokens,
    is_encoded,
    mark_encoded,
)
from bcl_jax.sources.folders import named_split
from bcl_jax.sources.images import are_pictures, decode_all, decode_like
from bcl_jax.sources.labels import align_labels, clean_labels, one_hot_columns
from bcl_jax.sources.tables import as_pairs, is_table, table_inputs

Pair = tuple[ArrayLike, ArrayLike]


class Dataset(ArrayDataset):
    """Training, test and perhaps validation examples. docs/data.md lists the forms they may take.

    Args:
        train: the training inputs and their labels: a pair `(x, y)`, a data frame, or a data set of
            Hugging Face or PyTorch.
        test: the test examples, if there are any.
        validation: the validation examples, if there are any.
        labels: the classes in order. By default those of `train`, sorted. The classes of one-hot
            labels are a frame's column names, or an array's column numbers.
        regression: whether the labels are real values to predict.
        label: a table's column of labels, by default "label".
        inputs: its columns of inputs. By default its one column of texts or images, or else all.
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
        regression: bool = False,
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
        named = zip(SPLIT_NAMES, (train, test, validation), strict=True)
        given = {name: split for name, split in named if split is not None or name == "training"}
        kinds = {"encoded": encoder is not None, "tokens": tokens, "regression": regression}
        pairs, source = as_pairs(given, label, inputs, **kinds)
        if any(not isinstance(pair, Sequence) or len(pair) != 2 for pair in pairs.values()):
            raise UserError("Give pairs, as in Dataset((x_train, y_train), (x_test, y_test)).")
        # The labels come first, since encoding may take an hour.
        ys = {name: y for name, (_, y) in pairs.items()}
        head, names, targets = _read_targets(ys) if regression else _read_classes(ys, labels)
        xs = {f"{name} inputs": x for name, (x, _) in pairs.items()}
        columns = Columns((), names, as_encoder(encoder, image_size), source)
        stored, columns, raw_digest = _read_inputs(xs, columns, tokens, image_size)
        splits = dict(zip(pairs, map(Split, stored, targets), strict=True))
        for name, (x, y) in splits.items():
            if len(x) != len(y) or y.shape[1:] != targets[0].shape[1:]:
                raise UserError(
                    f"The {name} data needs one label for each example, shaped like the training "
                    f"labels, but its inputs have shape {x.shape} and its labels {y.shape}."
                )
        super().__init__(splits, head, columns, raw_digest)
        if test_fraction is not None:
            self.splits = self.with_test(test_fraction).splits


def _read_targets(ys: Mapping[str, ArrayLike]) -> tuple[Head, Names, list[np.ndarray]]:
    """A regression's head, the names of its targets, and each split's targets in that order."""
    names = first_names(map(target_names, ys.values()))
    targets = [clean_targets(y, f"{split} labels", names) for split, y in ys.items()]
    return Head(targets[0].shape[1], regression=True), names, targets


def _read_classes(
    ys: Mapping[str, ArrayLike], listed: Sequence[Label] | None
) -> tuple[Head, Names, list[np.ndarray]]:
    """A classification's head, its one-hot columns if it has any, and each split's labels."""
    train = ys["training"]
    found = clean_labels(train, "training labels")
    if listed is None:
        classes = sorted_labels(found)
        many = len(classes) > max(len(found) / 3, 50)
        if many and np.asarray(train).dtype.kind == "f" and np.size(train) == len(found):
            raise UserError(
                f"The {len(found):,} training labels are floats with {len(classes):,} values. To "
                "predict a number, give Dataset(..., regression=True). If they are classes, give "
                "integers."
            )
    else:
        classes = tuple(clean_labels(list(listed), "list of labels").tolist())
        if len(set(classes)) < len(classes):
            raise UserError("`labels` must name each class once.")
    head, columns = Head(len(classes), labels=classes), Columns(labels=one_hot_columns(train))
    labels = [align_labels(y, f"{split} labels", [head], [columns]) for split, y in ys.items()]
    for split, y in zip(ys, labels, strict=True):
        if strangers := set(y.tolist()) - set(classes):
            where = "the training data" if listed is None else "`labels`"
            raise UserError(f"Label {min(strangers)!r} is in the {split} data but not in {where}.")
    return head, columns.labels, labels


def _read_inputs(
    xs: Mapping[str, Any], columns: Columns, tokens: bool, image_size: int | None
) -> tuple[list[np.ndarray], Columns, str]:
    """The splits' stored inputs, `columns` with how they were read, and the `raw_digest`."""
    encoder = columns.encoder
    if not encoder and all(map(are_pictures, xs.values())):
        images = decode_all([picture for x in xs.values() for picture in x], image_size)
        source = columns.source._replace(image_size=image_size, grey=images.ndim == 3)
        ends = np.cumsum(list(map(len, xs.values())))
        return np.split(images, ends[:-1]), columns._replace(source=source), ""
    if not encoder and image_size is not None:
        raise UserError("data.image_size is for the files of images, but the inputs are none.")
    if not encoder and not tokens:
        columns = columns._replace(inputs=first_names(map(column_names, xs.values())))
    inputs, raw_digest = {}, ""
    for what, x in xs.items():
        if encoder and not is_encoded(encoder, x):
            x, key = encode_cached(encoder, x, what)
            raw_digest += key
        inputs[what] = stored_inputs(x, what, [columns], tokens)
    return [mark_encoded(x) if encoder else x for x in conform_all(inputs)], columns, raw_digest


def stored_inputs(x: Any, what: str, columns: Sequence[Columns], tokens: bool) -> np.ndarray:
    """Inputs in the form in which the tasks with these `columns` store theirs."""
    encoder, source = encoder_of(columns), source_of(columns)
    if is_table(x) and (encoder or (source.inputs and not any(own.inputs for own in columns))):
        x = table_inputs(x, source, encoder is not None, tokens and not encoder)
    if encoder and not is_encoded(encoder, x):
        return encoder(x)
    if are_pictures(x):
        return decode_like(x, source.image_size, source.grey)
    if tokens or gives_tokens(encoder):
        return clean_tokens(x, what)
    return clean_inputs(x, what, columns)


def splits_of(data: Any) -> Sequence[Any]:
    """The training, test and validation splits in any usual container, as far as it has them."""
    if isinstance(data, Mapping) and all(name in data for name in KERAS_NAMES):
        data = [data[name] for name in KERAS_NAMES]
    if isinstance(data, Mapping) and "train" in data:  # Such as Hugging Face's DatasetDict.
        named = {named_split(str(name)): split for name, split in data.items()}
        return data["train"], *(named[name] for name in SPLIT_NAMES[1:] if name in named)
    if is_untested(data):
        return (data,)
    if isinstance(data, Sequence) and len(data) == 4:
        return tuple(data[:2]), tuple(data[2:])
    if isinstance(data, Sequence) and len(data) == 2 and not isinstance(data[1], Dataset):
        return data
    raise UserError(
        f"Give training and test examples: a Dataset, ({', '.join(KERAS_NAMES)}), a dict with "
        "those keys, or ((x_train, y_train), (x_test, y_test)). (x, y) or a table is learned whole."
    )


def as_dataset(data: Any, **options: Any) -> Dataset:
    """A `Dataset` with these arguments, from its splits in any usual container.

    One that is a `Dataset` already takes only `test_fraction` and, unless it has one, an encoder.
    """
    if not isinstance(data, Dataset):
        return Dataset(*splits_of(data), **options)
    if (fraction := options.get("test_fraction")) is not None:
        data = data.with_test(fraction)
    if options.get("encoder") is None or data.columns.encoder:
        return data
    _, regression, labels = data.head
    splits = map(data.splits.get, SPLIT_NAMES)
    return Dataset(*splits, labels=labels, regression=regression, **options)


def is_pair(data: Any) -> bool:
    """Whether `data` is `(x, y)`, and not two such pairs."""
    if not isinstance(data, Sequence) or len(data) != 2:
        return False
    x, y = data
    if is_table(x) and is_table(y) and set(names := column_names(x)) == set(column_names(y)):
        return bool(names) and is_numbered(names)
    nested = isinstance(y, tuple) and len(y) in (2, 4) and not np.isscalar(y[0])
    return not (nested or isinstance(y, Dataset | Mapping))


def is_untested(data: Any) -> bool:
    """Whether `data` is a training split alone."""
    return is_table(data) or is_pair(data)
