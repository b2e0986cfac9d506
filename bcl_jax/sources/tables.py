"""A `Table` from a file, a data frame, or another library's data set."""

import bz2
import gzip
import importlib
import io
import json
import lzma
import re
import sys
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bcl_jax.common.errors import UserError, check_installed, unknown
from bcl_jax.data.columns import Names, listing
from bcl_jax.data.labels import column_key, normalize_text
from bcl_jax.sources.arrays import MAX_BYTES, column_names
from bcl_jax.sources.cells import holds_raw, proven_point, table_point
from bcl_jax.sources.folders import SHEET_SUFFIXES
from bcl_jax.sources.images import is_picture

MAX_UNPACKED = 2**31
_TITLE_LINES, _SAMPLE = 50, 200
_DELIMITERS = ",;\t|"


class Table(NamedTuple):
    """Named columns, each as `cells` takes it.

    Attributes:
        rows: what messages call each row: a frame's index, or a spreadsheet's number.
        point: the decimal mark that the file has proved, as `table_point` gives it.
        dotted: False for a file whose delimiter leaves room for decimal commas.
        categorical: the columns whose type says that they are categories.
        file: what messages call the table among others.
    """

    names: Names
    columns: list[np.ndarray]
    rows: np.ndarray
    point: str = ""
    dotted: bool = True
    categorical: Names = ()
    file: str = ""


def import_extra(name: str = "pandas") -> Any:
    check_installed("tables", name.partition(".")[0])
    return importlib.import_module(name)


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        if len(names := [n for n in archive.namelist() if not n.startswith("__MACOSX")]) != 1:
            raise UserError(f"{path} must hold one file, but has {listing(names)}.")
        return archive.open(names[0])


_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def _read_text(path: Path) -> str:
    if opener := _OPENERS.get(path.suffix.lower()):
        with opener(path) as file:
            if len(content := file.read(MAX_UNPACKED + 1)) > MAX_UNPACKED:
                raise UserError(f"{path} unpacks to over {MAX_UNPACKED:,} bytes. Unpack it first.")
    else:
        content = path.read_bytes()
    try:
        # Files that were joined have a byte-order mark each.
        return io.TextIOWrapper(io.BytesIO(content), "utf-8").read().replace("\ufeff", "")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f'Line {line} of {path} is not UTF-8. Save it as "CSV UTF-8".') from None


def _find_header(rows: Iterable[Iterable[Any]], keys: Names) -> int | str:
    """The first row that names one of `keys`, at best beside another column, or else why not."""
    wanted, lone, names = set(map(column_key, keys)), [], list[str]()
    for number, row in enumerate(rows):
        cells = list(filter(None, map(normalize_text, row)))
        if not wanted.isdisjoint(map(str.casefold, cells)):
            if len(cells) > 1:
                return number
            lone.append(number)
        names = names if len(names) > 1 else [cell[:40] for cell in cells[:40]]
    advice = "\nThe file needs a header, and data.label names the column of labels in it."
    return (
        lone[0]
        if lone
        else (unknown("column", keys[0], names) if names else "No header was found.") + advice
    )


def _check_quotes(path: Path, body: str, delimiter: str, title: int) -> None:
    """Refuses an open quote, from which pandas would silently make one cell up to the next."""
    simple = rf'(?: *+"[^"\n]*+"[{delimiter}\n])*+'  # Runs of such cells take one match.
    other = rf' *+"((?:[^"]++|"")*+)(" *+(?![^{delimiter}\n]))?'
    quoted = rf'(?<![^{delimiter}\n])(?= *+"){simple}(?:{other})?'
    for cell in re.finditer(quoted, body) if '"' in body else ():
        # A TSV file seldom quotes, so there a cell with tabs and lines is such a fault too.
        if "\n" in (cell[1] or "") and (not cell[2] or (delimiter == "\t" and "\t" in cell[1])):
            line = title + body.count("\n", 0, cell.start(1)) + 1
            raise UserError(f"Line {line} of {path} opens a quote that it does not close.")


def _below_header(header: Sequence[Any], columns: Any, first_row: int) -> Table:
    """The rows under a header, without empty ones, repeats of it, and unnamed columns."""
    kept = np.zeros(len(columns[0]), bool)
    for name, cells in zip(header, columns, strict=True):
        if not kept.all():
            own = cells[~kept]
            plain = own.dtype != object
            kept[~kept] = own == own if plain else [c != name and bool(str(c).strip()) for c in own]
    named = [(normalize_text(n), c[kept]) for n, c in zip(header, columns, strict=True)]
    names, columns = zip(*((name, cells) for name, cells in named if name), strict=True)
    return Table(names, list(columns), first_row + np.flatnonzero(kept))


def _read_csv(path: Path, keys: Names) -> Table:
    *lines, _ = (text := _read_text(path) + "\n").split("\n", _TITLE_LINES)
    # Not by the module csv, which limits a line's length.
    rows = (
        [a or b for a, b in re.findall(rf' *"([^"]*)"|([^{delimiter}]+)', line)]
        for line in lines
        for delimiter in _DELIMITERS
    )
    if isinstance(found := _find_header(rows, keys), str):
        raise UserError(f"{path}: {found}")
    title, delimiter = found // len(_DELIMITERS), _DELIMITERS[found % len(_DELIMITERS)]
    body = text.split("\n", title)[-1]
    _check_quotes(path, body, delimiter, title)
    content, pandas = ("\n" * title + body).encode(), import_extra()
    options = {"sep": delimiter, "skiprows": title, "skip_blank_lines": False, "low_memory": False}
    options |= {"skipinitialspace": True, "keep_default_na": False, "na_values": [""]}
    # As text and with the header as a row, so that pandas guesses no type, index or name.
    top = pandas.read_csv(io.BytesIO(content), header=None, dtype=object, nrows=_SAMPLE, **options)
    grid = np.where(pandas.isna(grid := top.to_numpy()), "", grid)
    header, columns, point = grid[0], list(grid[1:].T), ""
    if len(top) == _SAMPLE:  # pandas is faster, once the first rows have shown it the decimal mark.
        points = list(map(proven_point, columns))
        point, label, names = table_point(points), column_key(keys[0]), map(column_key, header)
        texts = {n: object for n, name in enumerate(names) if name == label or points[n] == "?"}
        options |= {"names": top.columns, "dtype": texts}
        # Without a proven mark, a character that no number has leaves any with a mark as text.
        frame = pandas.read_csv(
            io.BytesIO(content), header=0, decimal=point.strip("?") or "\a", **options
        )
        columns = _from_frame(frame, {}).columns
    return _below_header(header, columns, title + 2)._replace(point=point, dotted=delimiter == ",")


def _read_sheet(path: Path, keys: Names) -> Table:
    import_extra("python_calamine")
    options = {"header": None, "dtype": object, "na_filter": False, "engine": "calamine"}
    sheets = import_extra().read_excel(path, sheet_name=None, **options)
    grids = {name: sheet.fillna("").to_numpy(object) for name, sheet in sheets.items()}
    titles = {name: _find_header(grid[:_TITLE_LINES], keys) for name, grid in grids.items()}
    if not (found := {name: title for name, title in titles.items() if isinstance(title, int)}):
        raise UserError(f"{path}: {titles[max(grids, key=lambda name: grids[name].size)]}")
    if len(found) > 1:
        raise UserError(f"{path} has tables on the sheets {listing(list(found))}. Save each alone.")
    ((name, title),) = found.items()
    return _below_header(grids[name][title], grids[name][title + 1 :].T, title + 2)


def read_table(path: Path, keys: Names) -> Table:
    """A file whose header names one of `keys`. Images' paths are taken from the file's folder."""
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UserError(f"{path} has {size:,} bytes; the limit is {MAX_BYTES:,}.")
        if path.suffix.lower() == ".parquet":
            schema = import_extra("pyarrow.parquet").read_schema(path)
            table = _from_frame(import_extra().read_parquet(path), _class_names(schema))
        else:
            read = _read_sheet if path.suffix.lower() in SHEET_SUFFIXES else _read_csv
            table = read(path, keys)
    except UserError:
        raise
    except Exception as error:  # Each format's library has errors of its own for damaged bytes.
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        remedy = " Put cells that hold the delimiter in quotes." * ("fields in line" in cause)
        raise UserError(f"Cannot read {path}: {cause}.{remedy}") from None

    def located(cell: Any) -> Any:
        is_path = isinstance(cell, str) and is_picture(cell)
        return str(path.parent / cell.strip().replace("\\", "/")) if is_path else cell

    def with_paths(cells: np.ndarray) -> np.ndarray:
        return np.fromiter(map(located, cells), object) if holds_images(cells) else cells

    return table._replace(columns=list(map(with_paths, table.columns)), file=str(path))


def holds_images(cells: np.ndarray) -> bool:
    filled = (cell for cell in cells if not isinstance(cell, str) or cell.strip())
    return holds_raw(cells) and all(map(is_picture, filled))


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


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The names of each `ClassLabel` that Hugging Face's `datasets` noted in an Arrow schema."""
    notes = json.loads((getattr(schema, "metadata", None) or {}).get(b"huggingface", "{}"))
    features = notes.get("info", {}).get("features", {})
    return {name: feature["names"] for name, feature in features.items() if "names" in feature}


def _from_frame(frame: Any, class_names: Mapping[str, Sequence[str]]) -> Table:
    columns, categorical, isna = [], [], import_extra().isna
    for name, column in frame.items():
        if name in class_names and column.dtype.kind in "iuf":  # −1 is a withheld label: a gap.
            column = column.map(dict(enumerate(class_names[name]))).astype("category")
        categorical += [str(name)] * (column.dtype.name == "category")
        cells = column.to_numpy(object if column.dtype.kind in "mM" else None)
        if cells.dtype.kind not in "biuf":
            cells = np.where(isna(cells), "", cells.astype(object))
        columns.append(cells)
    return Table(
        column_names(frame), columns, frame.index.to_numpy(), categorical=tuple(categorical)
    )


def _from_torch(value: Any) -> Any:
    """A tensor as an array, with an image's channels moved last. Other values stay."""
    if not _is_instance(value, "torch", "Tensor"):
        return value
    array = value.detach().cpu().numpy()
    image = array.ndim == 3 and len(array) in (1, 3, 4) and array.shape[2] > 4
    return np.moveaxis(array, 0, -1) if image else array[()]


def _torch_examples(dataset: Any, what: str) -> Any:
    """A PyTorch data set as `(x, y)`, or as a table if its examples are dicts."""
    streamed = _is_instance(dataset, "torch.utils.data", "IterableDataset")
    items = list(dataset) if streamed else [dataset[row] for row in range(len(dataset))]
    if items and all(isinstance(item, Mapping) for item in items):
        rows = [{name: _from_torch(value) for name, value in item.items()} for item in items]
        return _from_frame(import_extra().DataFrame(rows), {})
    if not items or any(not isinstance(item, tuple | list) or len(item) != 2 for item in items):
        raise UserError(f"Each example of the {what} must be a pair (x, y), or a dict.")
    return tuple([_from_torch(value) for value in column] for column in zip(*items, strict=True))


def as_table(data: Any, what: str) -> Any:
    """Whatever `is_table` as a `Table`, or as `(x, y)` if it is a PyTorch data set of pairs."""
    if _is_instance(data, "datasets", "Dataset") or _is_instance(
        data, "datasets", "IterableDataset"
    ):
        shown = getattr(data, "format", {"type": None, "output_all_columns": True})
        if shown["type"] == "custom":
            raise UserError(f"The {what} has a with_transform. Apply that function with .map.")
        data = data if shown["output_all_columns"] else data.select_columns(shown["columns"])
        names = {n: f.names for n, f in (data.features or {}).items() if hasattr(f, "names")}
        return _from_frame(data.to_pandas(), names)
    if _is_instance(data, "torch.utils.data", "Dataset"):
        return _torch_examples(data, what)
    if hasattr(type(data), "to_pandas"):
        return _from_frame(data.to_pandas(), _class_names(getattr(data, "schema", None)))
    return _from_frame(data, {})
