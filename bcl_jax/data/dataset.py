"""A labelled data set on the host, in its stored type."""

import copy
import hashlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError
from bcl_jax.data.columns import (
    Columns,
    Names,
    column_names,
    first_names,
    in_order,
    is_numbered,
    listing,
    source_of,
)
from bcl_jax.data.encoders import (
    Encoder,
    as_encoder,
    encode_cached,
    encoder_of,
    gives_tokens,
    is_encoded,
    marked,
)
from bcl_jax.data.image_files import are_pictures, decode_all, decode_like
from bcl_jax.data.inputs import align_inputs, alike, pad_images
from bcl_jax.data.labels import Head, Label, clean_labels, clean_targets, places, sorted_labels
from bcl_jax.data.mapped import pieces, take_rows
from bcl_jax.data.one_hot import align_labels, one_hot_columns
from bcl_jax.data.readers import named_split
from bcl_jax.data.tables import as_pairs, is_table, table_inputs
from bcl_jax.data.tokens import clean_tokens

KERAS_NAMES = ("x_train", "y_train", "x_test", "y_test")
SPLIT_NAMES = "training", "test", "validation"
TEST_FRACTION = 0.2
Pair = tuple[ArrayLike, ArrayLike]

_log = logging.getLogger(__name__)


class Split(NamedTuple):
    """The examples of one split of a `Dataset`, such as its training set.

    Attributes:
        x: the inputs, `[N, ...]`.
        y: their labels `[N]`, or their regression targets `[N, values]`.
    """

    x: np.ndarray
    y: np.ndarray


class Dataset:
    """Training, test and perhaps validation examples. docs/data.md lists the forms they may take.

    Args:
        train: the training inputs and their labels: a pair `(x, y)`, a data frame, or a data set of
            Hugging Face or PyTorch.
        test: the test examples, if there are any.
        validation: the validation examples, if there are any.
        labels: the classes in order. By default those of `train`, sorted. The classes of one-hot
            labels are their columns' numbers, unless this lists a frame's column names.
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
        columns (Columns): the column names of data frames: `.inputs`, and `.labels` for one-hot
            labels or several regression targets. Later frames are aligned to them.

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
        splits = zip(SPLIT_NAMES, (train, test, validation), strict=True)
        given = {name: split for name, split in splits if split is not None or name == "training"}
        kinds = {"encoded": encoder is not None, "tokens": tokens, "regression": regression}
        pairs, source = as_pairs(given, label, inputs, **kinds)
        if any(not isinstance(pair, Sequence) or len(pair) != 2 for pair in pairs.values()):
            raise UserError("Give pairs, as in Dataset((x_train, y_train), (x_test, y_test)).")
        # The labels come first, since encoding may take an hour.
        ys = {f"{name} labels": y for name, (_, y) in pairs.items()}
        self.head, names, targets = _targets(ys) if regression else _classes(ys, labels)
        for name, y in zip(pairs, targets, strict=True):
            self._check_known(name, y, "the training data" if labels is None else "`labels`")
        held = (
            self._held_out(targets[0], test_fraction, "test")
            if test is None and test_fraction
            else None
        )
        xs = {f"{name} inputs": x for name, (x, _) in pairs.items()}
        encoder = as_encoder(encoder, image_size)
        features = () if encoder or tokens else first_names(map(column_names, xs.values()))
        if not encoder and all(map(are_pictures, xs.values())):
            stored, self._origin = _decoded(list(xs.values()), image_size), ""
            source = source._replace(image_size=image_size, grey=stored[0].ndim == 3)
        elif not encoder and image_size is not None:
            raise UserError("data.image_size is for the files of images, but the inputs are none.")
        else:
            stored, self._origin = _stored(xs, Columns(features, names, encoder), tokens)
        self.columns = Columns(features, names, encoder, source)
        self.splits = dict(zip(pairs, map(Split, stored, targets), strict=True))
        for name, (x, y) in self.splits.items():
            if len(x) != len(y) or y.shape[1:] != targets[0].shape[1:]:
                raise UserError(
                    f"The {name} data needs one label for each example, shaped like the training "
                    f"labels, but its inputs have shape {x.shape} and its labels {y.shape}."
                )
        self._set(self.splits if held is None else self._moving(held, "test"))

    def _check_known(self, name: str, y: np.ndarray, source: str) -> None:
        known = set(self.head.labels)
        for label in () if self.head.regression else sorted_labels(y):
            if label not in known:
                raise UserError(f"Label {label!r} is in the {name} data but not in {source}.")

    def _set(self, splits: Mapping[str, Split]) -> "Dataset":
        self.splits = {name: splits[name] for name in SPLIT_NAMES if name in splits}
        self.train, self.validation = self.splits["training"], self.splits.get("validation")
        return self

    @property
    def test(self) -> Split:
        """The test examples. It raises a `UserError` if there are none."""
        if "test" not in self.splits:
            raise UserError(
                "This data set has no test examples. To hold some out, give test_fraction=0.2."
            )
        return self.splits["test"]

    def _held_out(self, y: np.ndarray, fraction: float, name: str) -> np.ndarray:
        strata = np.zeros(len(y), int) if self.head.regression else places(y, self.head.labels)
        return held_out(strata, self.head.labels, fraction, name)

    def _moving(self, held: np.ndarray, name: str) -> dict[str, Split]:
        """The splits, once the `held` training examples are one of that name."""
        x, y = self.splits["training"]
        parts = {"training": ~held, name: held}
        return self.splits | {n: Split(take_rows(x, own), y[own]) for n, own in parts.items()}

    def padded(self, border: int) -> "Dataset":
        """A copy with `border` black pixels on each side of images `[N, height, width, ...]`."""
        padded = {name: Split(pad_images(x, border), y) for name, (x, y) in self.splits.items()}
        return copy.copy(self)._set(padded)

    def with_test(self, fraction: float) -> "Dataset":
        """Holds out a stratified test set, unless there is one. The choice is always the same.

        Args:
            fraction: the share of each class's training examples to hold out.

        Returns:
            A data set with test examples.
        """
        if "test" in self.splits:
            return self
        held = self._held_out(self.train.y, fraction, "test")
        _log.info("There is no test split: %g%% of the examples are held out.", 100 * fraction)
        return copy.copy(self)._set(self._moving(held, "test"))

    def with_validation(self, fraction: float) -> "Dataset":
        """Holds out a stratified validation set.

        The choice is random but always the same, so all seeds and settings are scored alike.

        Args:
            fraction: the share of each class's training examples to hold out, at least one.

        Returns:
            A data set with those examples moved from `train` to `validation`.
        """
        if self.validation is not None:
            raise UserError("This data set has validation examples already. Hold out no more.")
        held = self._held_out(self.train.y, fraction, "validation")
        return copy.copy(self)._set(self._moving(held, "validation"))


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
    return align_inputs(x, what, columns)


def _decoded(splits: Sequence[Sequence[Any]], size: int | None) -> list[np.ndarray]:
    """Together, so that all have one shape."""
    images = decode_all([picture for split in splits for picture in split], size)
    return np.split(images, np.cumsum(list(map(len, splits)))[:-1])


def _stored(
    given: Mapping[str, Any], columns: Columns, tokens: bool
) -> tuple[list[np.ndarray], str]:
    """The splits' inputs in one shape and type, and a hash of all that an encoder was given."""
    inputs, origin = {}, ""
    for what, x in given.items():
        if columns.encoder and not is_encoded(columns.encoder, x):
            x, key = encode_cached(columns.encoder, x, what)
            origin += key
        inputs[what] = stored_inputs(x, what, [columns], tokens)
    return [marked(x) if columns.encoder else x for x in alike(inputs)], origin


def held_out(
    classes: np.ndarray, labels: Sequence[Label], fraction: float, what: str
) -> np.ndarray:
    """Marks that share of each class's examples, and at least one."""
    if not 0 < fraction < 1:
        raise UserError(f"The {what} fraction must lie between 0 and 1, not be {fraction}.")
    present, counts = np.unique(classes, return_counts=True)
    quotas = np.maximum(np.round(fraction * counts), 1)
    if what == "test" and (single := counts == 1).any() and not single.all():
        rare = listing([labels[place] for place in present[single]])
        _log.warning("Warning: classes with one example are trained on, and not tested: %s.", rare)
        quotas[single] = 0
    if (emptied := quotas >= counts).any():
        whom = f"class {labels[present[emptied.argmax()]]!r}" if labels else "a task"
        raise UserError(f"A {what} fraction of {fraction} leaves {whom} no training example.")
    return drawn_from_each(classes, quotas)


def drawn_from_each(classes: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Marks a quota of the examples of each class that is present. The draw is always the same."""
    counts = np.unique(classes, return_counts=True)[1]
    # NumPy promises that RandomState, unlike Generator, keeps its numbers across versions.
    by_class = np.lexsort((np.random.RandomState(0).permutation(len(classes)), classes))
    held = np.empty(len(classes), bool)
    held[by_class] = np.arange(len(held)) < np.repeat(counts.cumsum() - counts + quotas, counts)
    return held


def _targets(given: Mapping[str, ArrayLike]) -> tuple[Head, Names, list[np.ndarray]]:
    """A regression's head, the names of its targets, and each split's targets in that order."""
    # The name of a single column orders nothing, so it may differ.
    names = {what: own if len(own := column_names(y)) > 1 else () for what, y in given.items()}
    wanted = first_names(names.values())
    targets = [in_order(clean_targets(y, w), w, names[w], wanted) for w, y in given.items()]
    return Head(targets[0].shape[1], regression=True), wanted, targets


def _classes(
    given: Mapping[str, ArrayLike], labels: Sequence[Label] | None
) -> tuple[Head, Names, list[np.ndarray]]:
    """The head, the one-hot columns if there are any, and each split's labels in those terms."""
    what, train = next(iter(given.items()))
    found, names = clean_labels(train, what), one_hot_columns(train)
    classes = sorted_labels(found) if labels is None else _listed(labels)
    many = labels is None and not names and len(classes) > max(len(found) / 3, 50)
    if many and np.asarray(train).dtype.kind == "f":
        raise UserError(
            f"The {len(found):,} {what} are floats with {len(classes):,} values. To predict a "
            "number, give Dataset(..., regression=True). If they are classes, give integers."
        )
    if names and not set(found.tolist()) <= set(classes):  # `labels` lists the columns' names.
        names = ()
    head, columns = Head(len(classes), labels=classes), Columns(labels=names)
    return head, names, [align_labels(y, what, [head], [columns]) for what, y in given.items()]


def _listed(labels: Sequence[Label]) -> tuple[Label, ...]:
    names = tuple(clean_labels(list(labels), "list of labels").tolist())
    if len(set(names)) < len(names):
        raise UserError("`labels` must name each class once.")
    return names


def fingerprint(*datasets: Dataset) -> str:
    """A SHA-256 sum of the contents, which does not depend on the files they came from."""
    digest = hashlib.sha256()
    for dataset in datasets:
        size, regression, labels = dataset.head
        if labels != tuple(range(size)):
            digest.update(ascii(labels).encode())
        for x, y in dataset.splits.values():
            digest.update(f"{x.shape}{x.dtype}".encode())
            # Other hardware rounds features otherwise, so those go by what was encoded.
            digest.update(dataset._origin.encode())
            for piece in () if dataset._origin else pieces(x):
                digest.update(piece.data)
            digest.update(y.tobytes() if regression else places(y, labels).astype("<i4").data)
    return digest.hexdigest()


def splits_of(data: Any) -> Sequence[Any]:
    """The first arguments of `Dataset`."""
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
    """A `Dataset` from one, or from its splits in any usual container, with these arguments."""
    if not isinstance(data, Dataset):
        return Dataset(*splits_of(data), **options)
    if options.get("encoder") is None or data.columns.encoder:
        return data
    _, regression, labels = data.head
    return Dataset(
        *map(data.splits.get, SPLIT_NAMES), labels=labels, regression=regression, **options
    )


def is_pair(data: Any) -> bool:
    """Whether it is `(x, y)`, and not two such pairs."""
    if not isinstance(data, Sequence) or len(data) != 2:
        return False
    x, y = data
    if is_table(x) and is_table(y) and set(names := column_names(x)) == set(column_names(y)):
        return bool(names) and is_numbered(names)
    nested = isinstance(y, tuple) and len(y) in (2, 4) and not np.isscalar(y[0])
    return not (nested or isinstance(y, Dataset | Mapping))


def is_untested(data: Any) -> bool:
    """Whether it is one split alone."""
    return is_table(data) or is_pair(data)


def with_stand_in_test(dataset: Dataset) -> Dataset:
    """`dataset` with a test split: if it has none, the first training example of each class.

    Those show whether the outputs are finite. Their scores are never reported.
    """
    if "test" in dataset.splits:
        return dataset
    x, y = dataset.train
    firsts = [0] if dataset.head.regression else np.unique(y, return_index=True)[1]
    return copy.copy(dataset)._set(dataset.splits | {"test": Split(x[firsts], y[firsts])})
