"""Tables and other libraries' data sets as pairs `(x, y)`. docs/data.md gives the rules.

A table's rows go by their index in messages. That of a file is a spreadsheet's row number.
"""

import importlib.util
import logging
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError, unknown
from bcl_jax.data.cells import as_labels, as_numbers, filled, is_text, plain, share_of_numbers
from bcl_jax.data.columns import Source, column_names, listing, name_of
from bcl_jax.data.image_files import is_picture

LABEL = "label"
"""The column of labels, unless another is named."""
SEMICOLONS = "semicolons"
"""Marks a frame whose file had them, as it does where a dot may stand for thousands."""

_log = logging.getLogger(__name__)


def import_pandas() -> Any:
    if not importlib.util.find_spec("pandas"):
        raise UserError('Tables need pandas. In the clone of bcl_jax, run pip install ".[tables]"')
    return importlib.import_module("pandas")


def _is_instance(value: object, module: str, name: str) -> bool:
    """Whoever holds such a value has imported its module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_table(data: object) -> bool:
    """A pandas or Polars frame, an Arrow table, or a data set of Hugging Face or PyTorch."""
    return (
        (hasattr(type(data), "to_pandas") and bool(column_names(data)))
        or _is_instance(data, "pandas", "DataFrame")
        or _is_instance(data, "torch.utils.data", "Dataset")
    )


def _from_torch(value: Any) -> Any:
    """PyTorch has an image's channels first."""
    if not _is_instance(value, "torch", "Tensor"):
        return value
    array = value.detach().cpu().numpy()
    image = array.ndim == 3 and len(array) in (1, 3, 4) and array.shape[2] > 4
    return np.moveaxis(array, 0, -1) if image else array[()]


def _torch_examples(dataset: Any, what: str) -> Any:
    """A pair, or a frame if the examples are dicts."""
    streamed = _is_instance(dataset, "torch.utils.data", "IterableDataset")
    items = list(dataset) if streamed else [dataset[row] for row in range(len(dataset))]
    if items and all(isinstance(item, Mapping) for item in items):
        rows = [{name: _from_torch(value) for name, value in item.items()} for item in items]
        return import_pandas().DataFrame(rows)
    if not items or any(not isinstance(item, tuple | list) or len(item) != 2 for item in items):
        raise UserError(f"Each example of the {what} must be a pair (x, y), or a dict.")
    return tuple([_from_torch(value) for value in column] for column in zip(*items, strict=True))


def _as_frame(table: Any, what: str) -> Any:
    if _is_instance(table, "torch.utils.data", "Dataset"):
        return _torch_examples(table, what)
    frame = table.to_pandas() if hasattr(type(table), "to_pandas") else table
    if _is_instance(table, "datasets", "Dataset"):
        for name, feature in table.features.items():
            if hasattr(feature, "names"):  # −1 stands for a withheld label, and so goes missing.
                frame[name] = frame[name].map(dict(enumerate(feature.names)))
    return frame


def _find(frame: Any, name: str, what: str) -> Any:
    """The column of that name, or else the one that differs in spaces and letter case alone."""
    columns = list(frame.columns)
    found = [own for own in columns if name_of(own) == name]
    found = found or [own for own in columns if plain(own).casefold() == plain(name).casefold()]
    if len(found) > 1:
        raise UserError(f"The {what} has {len(found)} columns {name!r}. Keep one.")
    if not found:
        raise UserError(f"The {what}: {unknown('column', name, map(name_of, columns))}")
    return frame[found[0]]


def _kind(column: Any) -> str:
    cells = column.dropna()
    if len(cells) and all(map(is_picture, cells)):
        return "images"
    return "texts" if is_text(cells) and share_of_numbers(cells) <= 0.5 else "numbers"


def _input_names(frame: Any, label: Any, encoded: bool, tokens: bool) -> list[str]:
    """The columns of inputs, where none are named."""
    if tokens:
        return ["input_ids", *(["attention_mask"] if "attention_mask" in frame else [])]
    others = [(name_of(name), column) for name, column in frame.items() if name != label]
    kinds = {name: _kind(column) for name, column in others}
    images, texts = ([name for name in kinds if kinds[name] == k] for k in ("images", "texts"))
    if not (images or encoded):
        chosen = [name for name, _ in others]
    elif len(chosen := images + texts if encoded else images) != 1:
        raise UserError(
            f"One column must hold the texts or images, but of {listing(list(kinds))} "
            f"{len(chosen)} could. Name it in data.inputs."
        )
    if not chosen:
        raise UserError(f"The table has no column of inputs beside {label!r}.")
    if len(others) > 1:
        _log.info("The inputs are the columns %s. data.inputs can list others.", listing(chosen))
    return chosen


def _trimmed(text: str) -> str:
    """A path keeps its letters as its file system has them."""
    return text.strip() if is_picture(text) else unicodedata.normalize("NFC", text.strip())


def _inputs(frame: Any, names: Sequence[str], what: str, encoded: bool, tokens: bool) -> Any:
    columns = [_find(frame, name, what) for name in names]
    if tokens:
        keys = "input_ids", "attention_mask"
        return {key: column.tolist() for key, column in zip(keys, columns, strict=False)}
    if encoded and len(columns) > 1:  # Such as a subject and a body, of which one may be empty.
        joined = zip(*(column.fillna("").map(name_of) for column in columns), strict=True)
        texts = ["\n".join(filter(None, map(str.strip, parts))) for parts in joined]
        columns = [import_pandas().Series(texts, frame.index, name=" or ".join(names))]
    first, *_ = columns = [filled(column, what) for column in columns]
    single = len(columns) == 1 and (is_picture(first.iloc[0]) or np.ndim(first.iloc[0]))
    if encoded or single:
        return [_trimmed(cell) if isinstance(cell, str) else cell for cell in first]
    numbers = [as_numbers(column, what, SEMICOLONS in frame.attrs).to_numpy() for column in columns]
    return import_pandas().DataFrame(dict(zip(names, numbers, strict=True)))


def as_pairs(
    splits: Mapping[str, Any],
    label: str | None,
    inputs: str | Sequence[str] | None,
    *,
    encoded: bool,
    tokens: bool,
    regression: bool,
) -> tuple[dict[str, Any], Source]:
    """Each split that is a table as `(x, y)`, and the columns, which the first table decides."""
    pairs = {n: _as_frame(s, f"{n} data") if is_table(s) else s for n, s in splits.items()}
    if not (frames := {name: frame for name, frame in pairs.items() if is_table(frame)}):
        if label is not None or inputs is not None:
            raise UserError("data.label and data.inputs name a table's columns, but this is none.")
        return pairs, Source()
    label = LABEL if label is None else name_of(label)
    whats = [f"{name} table" for name in frames]
    if empty := [what for what, frame in zip(whats, frames.values(), strict=True) if frame.empty]:
        raise UserError(f"The {empty[0]} has no rows.")
    try:
        found = list(map(_find, frames.values(), [label] * len(whats), whats))
    except UserError as error:
        raise UserError(f"{error}\ndata.label names the column of labels.") from None
    names = [inputs] if isinstance(inputs, str) else list(map(name_of, inputs or ()))
    first = next(iter(frames.values()))
    if any(_find(first, name, whats[0]).name == found[0].name for name in names):
        raise UserError(f"The column {found[0].name!r} cannot be both an input and the label.")
    names = names or _input_names(first, found[0].name, encoded, tokens)
    labels = list(map(filled, found, whats))
    if regression:
        marks = (SEMICOLONS in frame.attrs for frame in frames.values())
        labels = [column.to_numpy() for column in map(as_numbers, labels, whats, marks)]
    for (name, frame), what, y in zip(
        frames.items(), whats, labels if regression else as_labels(labels), strict=True
    ):
        pairs[name] = _inputs(frame, names, what, encoded, tokens), y
    return pairs, Source(label, tuple(names))


def table_inputs(table: Any, source: Source, encoded: bool, tokens: bool) -> Any:
    """The texts, images or ids in a table, which needs no labels."""
    frame = _as_frame(table, "inputs")
    names = source.inputs or _input_names(frame, None, encoded, tokens)
    return _inputs(frame, names, "table", encoded, tokens)
