"""Tables as pairs `(x, y)`: CSV, TSV and Parquet files, frames, and other libraries' data sets.

docs/data.md gives the rules. Messages name a row by its index: for a file, a spreadsheet's number.
"""

import contextlib
import csv
import importlib.util
import io
import logging
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError, unknown
from bcl_jax.data.dataset import ReadSettings, listing
from bcl_jax.sources.arrays import MAX_BYTES, column_names, name_of
from bcl_jax.sources.images import is_picture
from bcl_jax.sources.labels import normalize_text, usual_spellings

TABLE_SUFFIXES = ".csv", ".tsv", ".parquet"
LABEL = "label"
"""The column of labels, unless another is named."""
_SEMICOLONS = "semicolons"
"""The key in `attrs` of a frame from a file with semicolons, where a dot may mark thousands."""
_DELIMITERS = ",;\t|"
_TITLE_LINES = 50
_BOOLEANS = {"true": "1", "false": "0"}

_log = logging.getLogger(__name__)


def import_pandas() -> Any:
    if not importlib.util.find_spec("pandas"):
        raise UserError('Tables need pandas. In the clone of bcl_jax, run pip install ".[tables]"')
    return importlib.import_module("pandas")


def _find_header(path: Path, text: str, label: str) -> tuple[int, str]:
    """The number of lines above the first that names the labels' column, and its delimiter."""
    widest: list[str] = []
    for number, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            row = csv.reader(
                [line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
            )
            cells = list(filter(None, map(normalize_text, next(row, []))))
            if len(cells) > 1 and normalize_text(label).casefold() in map(str.casefold, cells):
                return number, delimiter
            widest = cells if len(widest) < 2 else widest
    if len(widest) < 2:
        raise UserError(f"{path} needs a header that names a column of labels and one of inputs.")
    raise UserError(
        f"{path}: {unknown('column', label, [cell[:40] for cell in widest[:40]])}\n"
        "The file needs a header, and data.label names the column of labels in it."
    )


def _check_quotes(path: Path, body: str, delimiter: str, title: int) -> None:
    """Refuses an open quote, from which pandas would silently make one cell up to the next."""
    rows = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        start = rows.line_num + 1
        try:
            # A TSV file seldom quotes, so there a cell with tabs and lines is such a fault too.
            faulty = any("\t" in cell and "\n" in cell for cell in next(rows)) and delimiter == "\t"
        except StopIteration:
            return
        except csv.Error as error:
            faulty = rows.line_num > start and "field limit" not in str(error)
        if faulty:
            raise UserError(f"Line {title + start} of {path} opens a quote that it does not close.")


def _read_csv(path: Path, label: str) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f'Line {line} of {path} is not UTF-8. Save it as "CSV UTF-8".') from None
    title, delimiter = _find_header(path, text, label)
    body = text.split("\n", title)[-1]
    _check_quotes(path, body, delimiter, title)
    # As text and with the header as a row, so that pandas guesses no type, index or name.
    cells = import_pandas().read_csv(
        io.StringIO("\n" * title + body),
        sep=delimiter,
        skiprows=title,
        header=None,
        dtype=str,
        keep_default_na=False,
        na_values=[""],
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    cells.index += title + 1
    names = cells.iloc[0].fillna("").map(normalize_text)
    filled = cells.apply(lambda column: column.str.strip().str.len() > 0)
    # Neither empty rows nor the header, which recurs where two files were joined.
    kept = (filled & (cells != cells.iloc[0])).any(axis=1)
    # A column without a name is empty, or the row numbers that pandas and R write.
    frame = cells.loc[kept, names != ""].set_axis(list(names[names != ""]), axis=1)
    frame.attrs = {_SEMICOLONS: True} if delimiter == ";" else {}
    return frame


def read_table(path: Path, label: str) -> Any:
    """A file as a data frame. Images' paths are taken from the file's folder."""
    pandas = import_pandas()
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UserError(f"{path} has {size:,} bytes; the limit is {MAX_BYTES:,}.")
        parquet = path.suffix.lower() == ".parquet"
        frame = pandas.read_parquet(path) if parquet else _read_csv(path, label)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
        remedy = " Put cells that hold the delimiter in quotes." * ("fields in line" in cause)
        raise UserError(f"Cannot read {path}: {cause}.{remedy}") from None

    def located(cell: Any) -> Any:
        is_path = isinstance(cell, str) and is_picture(cell)
        return str(path.parent / cell.strip().replace("\\", "/")) if is_path else cell

    for place, (_, column) in enumerate(frame.items()):
        if all(map(is_picture, column.dropna().head(100))):
            frame.isetitem(place, column.map(located))
    return frame


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without importing the module, which whoever holds such a value has done."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_table(data: object) -> bool:
    """Whether `data` is a data frame, an Arrow table, or a data set of Hugging Face or PyTorch."""
    return (
        (hasattr(type(data), "to_pandas") and bool(column_names(data)))
        or _is_instance(data, "pandas", "DataFrame")
        or _is_instance(data, "torch.utils.data", "Dataset")
    )


def _from_torch(value: Any) -> Any:
    """A tensor as an array, with an image's channels moved last. Other values stay."""
    if not _is_instance(value, "torch", "Tensor"):
        return value
    array = value.detach().cpu().numpy()
    image = array.ndim == 3 and len(array) in (1, 3, 4) and array.shape[2] > 4
    return np.moveaxis(array, 0, -1) if image else array[()]


def _torch_examples(dataset: Any, what: str) -> Any:
    """A PyTorch data set as `(x, y)`, or as a frame if its examples are dicts."""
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


def _find_column(frame: Any, name: str, what: str) -> Any:
    """The column of that name, or else the one that differs in spaces and letter case alone."""
    columns = list(frame.columns)
    found = [own for own in columns if name_of(own) == name]
    folded = normalize_text(name).casefold()
    found = found or [own for own in columns if normalize_text(own).casefold() == folded]
    if len(found) > 1:
        raise UserError(f"The {what} has {len(found)} columns {name!r}. Keep one.")
    if not found:
        raise UserError(f"The {what}: {unknown('column', name, map(name_of, columns))}")
    return frame[found[0]]


def _is_text(column: Any) -> bool:
    return import_pandas().api.types.is_string_dtype(column.dropna())


def _check_filled(column: Any, what: str) -> Any:
    """`column`, unless a cell is empty."""
    blank = column.isna() | (column.str.strip().eq("") if _is_text(column) else False)
    if (blank := blank.to_numpy(bool)).any():
        raise UserError(
            f"Row {column.index[blank.argmax()]} of the {what} has nothing in the column "
            f"{column.name!r}. Fill in or drop such rows: {blank.sum():,} in all."
        )
    return column


def _parse_in_locale(column: Any, point: str) -> Any:
    """A text column as numbers with `point` before the decimals, and NaN where that fails."""
    # pandas' `thousands` drops that mark wherever it stands, and so reads 0,25 as 25.
    cells = column.astype(str).str.normalize("NFKC").str.strip().str.lower().replace(_BOOLEANS)
    cells, group = cells.str.replace("−", "-"), "[, ]" if point == "." else "[. ]"
    whole, decimals = rf"(\d+|[1-9]\d?\d?({group}\d{{3}})+)", rf"[{point}]\d*"
    valid = cells.str.fullmatch(rf"[-+]?({whole}({decimals})?|{decimals}\d)(e[-+]?\d+)?", na=False)
    digits = cells.where(valid).str.replace(group, "", regex=True)
    return digits.str.replace(point, ".").astype(float)


def _parse_numbers(column: Any, what: str, semicolons: bool) -> np.ndarray:
    """A column of numbers, with a dot or a comma before the decimals."""
    if not _is_text(column):
        return column.to_numpy()
    with contextlib.suppress(ValueError):
        if not semicolons and np.isfinite(import_pandas().to_numeric(column).astype(float)).all():
            return column.to_numpy(float)  # Rounds correctly, which `to_numeric` does not.

    def refusal(rows: Any, fault: str) -> UserError:
        row, cell = column.index[rows.argmax()], column.iloc[rows.argmax()]
        return UserError(f"Row {row} of the {what} holds {cell[:60]!r} in {column.name!r}, {fault}")

    readings = (_parse_in_locale(column, point) for point in ",.")
    other, best = sorted(readings, key=lambda numbers: numbers.count())
    if best.isna().any():
        remedy = "Fix it" if best.count() > len(best) / 2 else "For texts, name a data.encoder"
        raise refusal(best.isna(), f"which is no number. {remedy}, or list other data.inputs.")
    marks_in_doubt = semicolons or column.str.contains(",").any()
    if marks_in_doubt and other.notna().all() and (other != best).any():
        raise refusal(
            other != best,
            "whose mark could stand for thousands or for decimals. Save the numbers without "
            "separators of thousands, or with four decimals.",
        )
    return best.to_numpy()


def _parse_labels(columns: Sequence[Any]) -> list[Any]:
    """The splits' labels, as whole numbers if all are written so, and each in one spelling."""
    if not all(map(_is_text, columns)):
        return [column.tolist() for column in columns]
    columns = [column.astype(str).map(normalize_text) for column in columns]
    whole = r"(0|-?[1-9]\d{0,17})([.,]0{1,2})?"
    if all(column.str.fullmatch(whole).all() for column in columns):
        return [column.str.extract(whole)[0].astype(int).to_numpy() for column in columns]
    spelling = usual_spellings(label for column in columns for label in column)
    return [column.map(spelling).tolist() for column in columns]


def _holds_images(cells: Any) -> bool:
    return not cells.empty and all(map(is_picture, cells))


def _holds_texts(cells: Any) -> bool:
    """Whether a column is text of which at most half is numbers."""
    if cells.empty or not _is_text(cells):
        return False
    return all(_parse_in_locale(cells, point).notna().mean() <= 0.5 for point in ".,")


def _input_names(frame: Any, label: Any, encoded: bool, tokens: bool) -> list[str]:
    """The columns of inputs, where none are named."""
    if tokens:
        return ["input_ids", *(["attention_mask"] if "attention_mask" in frame else [])]
    others = {name_of(name): column.dropna() for name, column in frame.items() if name != label}
    raw = [name for name, cells in others.items() if _holds_images(cells)]
    if encoded:
        raw += [name for name, cells in others.items() if name not in raw and _holds_texts(cells)]
    if (raw or encoded) and len(raw) != 1:
        raise UserError(
            f"One column must hold the texts or images, but of {listing(list(others))} "
            f"{len(raw)} could. Name it in data.inputs."
        )
    if not (chosen := raw or list(others)):
        raise UserError(f"The table has no column of inputs beside {label!r}.")
    if len(others) > 1:
        _log.info("The inputs are the columns %s. data.inputs can list others.", listing(chosen))
    return chosen


def _trimmed(text: str) -> str:
    """A text without outer spaces, and normalised unless it is a path."""
    return text.strip() if is_picture(text) else unicodedata.normalize("NFC", text.strip())


def _read_inputs(frame: Any, names: Sequence[str], what: str, encoded: bool, tokens: bool) -> Any:
    """The columns `names` as token ids, a list of texts or images, or a frame of numbers."""
    columns = [_find_column(frame, name, what) for name in names]
    if tokens:
        keys = "input_ids", "attention_mask"
        return {key: column.tolist() for key, column in zip(keys, columns, strict=False)}
    if encoded and len(columns) > 1:  # Such as a subject and a body, of which one may be empty.
        joined = zip(*(column.fillna("").map(name_of) for column in columns), strict=True)
        texts = ["\n".join(filter(None, map(str.strip, parts))) for parts in joined]
        columns = [import_pandas().Series(texts, frame.index, name=" or ".join(names))]
    first, *_ = columns = [_check_filled(column, what) for column in columns]
    single = len(columns) == 1 and (is_picture(first.iloc[0]) or np.ndim(first.iloc[0]))
    if encoded or single:
        return [_trimmed(cell) if isinstance(cell, str) else cell for cell in first]
    numbers = [_parse_numbers(column, what, _SEMICOLONS in frame.attrs) for column in columns]
    return import_pandas().DataFrame(dict(zip(names, numbers, strict=True)))


def as_pairs(
    splits: Mapping[str, Any],
    label: str | None,
    inputs: str | Sequence[str] | None,
    *,
    encoded: bool,
    tokens: bool,
    regression: bool,
) -> tuple[dict[str, Any], ReadSettings]:
    """Each split that is a table as `(x, y)`, and the columns, which the first table decides."""
    pairs = {n: _as_frame(s, f"{n} data") if is_table(s) else s for n, s in splits.items()}
    if not (frames := {name: frame for name, frame in pairs.items() if is_table(frame)}):
        if label is not None or inputs is not None:
            raise UserError("data.label and data.inputs name a table's columns, but this is none.")
        return pairs, ReadSettings()
    label = LABEL if label is None else name_of(label)
    whats = [f"{name} table" for name in frames]
    if empty := [what for what, frame in zip(whats, frames.values(), strict=True) if frame.empty]:
        raise UserError(f"The {empty[0]} has no rows.")
    try:
        found = list(map(_find_column, frames.values(), [label] * len(whats), whats))
    except UserError as error:
        raise UserError(f"{error}\ndata.label names the column of labels.") from None
    names = [inputs] if isinstance(inputs, str) else list(map(name_of, inputs or ()))
    first = next(iter(frames.values()))
    if any(_find_column(first, name, whats[0]).name == found[0].name for name in names):
        raise UserError(f"The column {found[0].name!r} cannot be both an input and the label.")
    names = names or _input_names(first, found[0].name, encoded, tokens)
    found = list(map(_check_filled, found, whats))
    marks = [_SEMICOLONS in frame.attrs for frame in frames.values()]
    labels = map(_parse_numbers, found, whats, marks) if regression else _parse_labels(found)
    for (name, frame), what, y in zip(frames.items(), whats, labels, strict=True):
        pairs[name] = _read_inputs(frame, names, what, encoded, tokens), y
    return pairs, ReadSettings(label, tuple(names))


def table_inputs(table: Any, source: ReadSettings, encoded: bool, tokens: bool) -> Any:
    """The texts, images or ids in a table, which needs no labels."""
    frame = _as_frame(table, "inputs")
    names = source.inputs or _input_names(frame, None, encoded, tokens)
    return _read_inputs(frame, names, "table", encoded, tokens)
