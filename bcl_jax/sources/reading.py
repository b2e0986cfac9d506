"""The one way from a data set's splits to checked arrays, for the first task and later ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError
from bcl_jax.data.arrays import conform_all
from bcl_jax.data.columns import Columns, Names, first_names
from bcl_jax.data.dataset import ArrayDataset, Split
from bcl_jax.data.labels import Head, Label, sorted_labels
from bcl_jax.sources import labels as label_rules
from bcl_jax.sources.arrays import (
    as_dense,
    clean_inputs,
    clean_targets,
    clean_tokens,
    column_names,
    target_names,
)
from bcl_jax.sources.encoders import encode_cached, gives_tokens, is_encoded, mark_encoded
from bcl_jax.sources.images import are_pictures, decode_like, decode_splits
from bcl_jax.sources.loading import Measured, Splits
from bcl_jax.sources.pairs import Reading, is_array_like, is_tabular, table_pair


def as_pair(split: Any, name: str, reading: Reading) -> tuple[Any, Reading]:
    """A split as `(x, y)` with its tables read, and `reading` with the columns that were chosen."""
    if is_tabular(split):
        return table_pair(split, f"{name} table", reading, labelled=True)
    if not isinstance(split, Sequence) or len(split) != 2:
        raise UserError("Give pairs, as in Dataset((x_train, y_train), (x_test, y_test)).")
    x, y = split
    if (
        getattr(x, "ndim", 0) == 1
        and getattr(x.dtype, "kind", "") in ("O", "U")
        and are_pictures(list(x))
    ):
        x = list(x)
    if is_tabular(x) and not is_array_like(x, reading):
        (x, _), reading = table_pair(x, f"{name} inputs", reading, labelled=False, y=y)
    return (x, y), reading


def read_splits(
    splits: Splits, reading: Reading, listed: Sequence[Label] | None = None
) -> ArrayDataset:
    """The data set of these splits. Its training data decides what `reading` leaves open."""
    train, reading = as_pair(splits["training"], "training", reading)
    regression, y = reading.regression, as_dense(train[1], "training labels")
    if regression is None:
        measured = isinstance(splits["training"], Measured)
        regression = measured or (listed is None and label_rules.is_measurement(y, reading.known))
    classes = () if regression else _classes(y, listed, is_tabular(splits["training"]), reading)
    pairs, reading = {"training": train}, reading._replace(regression=regression, known=classes)
    for name, split in splits.items():
        if name != "training":
            pairs[name], reading = as_pair(split, name, reading)
    # The labels come first, since encoding may take an hour.
    head, names, targets = _read_labels({n: y for n, (_, y) in pairs.items()}, classes, regression)
    xs = {f"{name} inputs": x for name, (x, _) in pairs.items()}
    stored, columns, *raw = _read_inputs(xs, reading)
    read = dict(zip(pairs, map(Split, stored, targets), strict=True))
    for name, (x, y) in read.items():
        if len(x) != len(y) or y.shape[1:] != targets[0].shape[1:]:
            raise UserError(
                f"The {name} data needs one label for each example, shaped like the training "
                f"labels, but its inputs have shape {x.shape} and its labels {y.shape}."
            )
    return ArrayDataset(read, head, columns._replace(labels=names), *raw)


def _classes(y: Any, listed: Any, tabular: bool, reading: Reading) -> tuple[Label, ...]:
    """The classes that are listed, or else those of the training labels."""
    if listed is not None:
        classes = tuple(label_rules.clean_labels(list(listed), "list of labels").tolist())
        if len(set(classes)) < len(classes):
            raise UserError("`labels` must name each class once.")
        return classes
    labels = label_rules.clean_labels(y, "training labels")
    # A file has no types to tell by, but integers in an array say that they are classes.
    untyped = tabular or (np.asarray(y).dtype.kind == "f" and np.size(y) == len(labels))
    if untyped and reading.regression is None and not reading.later:
        label_rules.check_whole_classes(labels)
    return sorted_labels(label_rules.usual_spellings(labels))


def _read_labels(
    ys: Mapping[str, Any], classes: tuple[Label, ...], regression: bool
) -> tuple[Head, Names, list[np.ndarray]]:
    """The head, the columns of several targets or of one-hot rows, and each split's labels."""
    if regression:
        names = first_names(map(target_names, ys.values()))
        targets = [clean_targets(y, f"{split} labels", names) for split, y in ys.items()]
        return Head(targets[0].shape[1], regression=True), names, targets
    columns = [Columns(labels=label_rules.one_hot_columns(ys["training"]))]
    places = (label_rules.align_labels(y, f"{s} labels", classes, columns) for s, y in ys.items())
    return (
        Head(len(classes), labels=classes),
        columns[0].labels,
        list(map(np.array(classes).take, places)),
    )


def _read_inputs(xs: Mapping[str, Any], reading: Reading) -> tuple[Any, ...]:
    """The splits' stored inputs, how they were read, and the `raw_digest` and `raw_ranks`."""
    columns, encoder = reading.columns, reading.columns.encoder
    if not (encoder or reading.later) and all(map(are_pictures, xs.values())):
        images, own = decode_splits(list(xs.values()), columns.source.image_size)
        source = columns.source._replace(grey=own.grey, deep=own.deep)
        return images, columns._replace(source=source)
    if not reading.later and columns.source.image_size is not None:
        raise UserError("data.image_size is for the files of images, but the inputs are none.")
    if not encoder and not reading.tokens:
        columns = columns._replace(
            inputs=first_names([columns.inputs, *map(column_names, xs.values())])
        )
    inputs, raw_digest, raw_ranks = {}, "", dict[str, np.ndarray]()
    for what, x in xs.items():
        if encoder and not is_encoded(encoder, x):
            x, key, raw_ranks[what] = encode_cached(encoder, x, what)
            raw_digest += key
        inputs[what] = stored_inputs(x, what, reading._replace(columns=columns))
    stored = [mark_encoded(x) if encoder else x for x in conform_all(inputs)]
    return stored, columns, raw_digest, raw_ranks.get("training inputs")


def stored_inputs(x: Any, what: str, reading: Reading) -> np.ndarray:
    """The inputs of a pair, in the form in which earlier ones are stored."""
    encoder = reading.columns.encoder
    if encoder and not is_encoded(encoder, x):
        return encoder(x)
    if are_pictures(x):
        return decode_like(x, reading.columns.source)
    if reading.tokens or gives_tokens(encoder):
        return clean_tokens(x, what)
    return clean_inputs(x, what, [reading.columns])
