"""CSV, TSV and Parquet files, alone or as a folder of splits. docs/data.md gives the rules."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from bcl_jax.common.errors import UserError, unknown
from bcl_jax.data.cells import plain
from bcl_jax.data.dataset import SPLIT_NAMES
from bcl_jax.data.image_files import is_picture
from bcl_jax.data.inputs import MAX_BYTES
from bcl_jax.data.readers import is_stray, named_split
from bcl_jax.data.tables import SEMICOLONS, import_pandas

SUFFIXES = ".csv", ".tsv", ".parquet"
_DELIMITERS = ",;\t|"
_TITLE_LINES = 50


def _header(path: Path, text: str, label: str) -> tuple[int, str]:
    """The number of lines above the first that names the labels' column, and its delimiter."""
    widest: list[str] = []
    for number, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            row = csv.reader(
                [line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
            )
            cells = list(filter(None, map(plain, next(row, []))))
            if len(cells) > 1 and plain(label).casefold() in map(str.casefold, cells):
                return number, delimiter
            widest = cells if len(widest) < 2 else widest
    if len(widest) < 2:
        raise UserError(f"{path} needs a header that names a column of labels and one of inputs.")
    raise UserError(
        f"{path}: {unknown('column', label, [cell[:40] for cell in widest[:40]])}\n"
        "The file needs a header, and data.label names the column of labels in it."
    )


def _check_quotes(path: Path, body: str, delimiter: str, title: int) -> None:
    """A quote that is left open would make one cell of all rows up to the next quote."""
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


def _read_text(path: Path, label: str) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f'Line {line} of {path} is not UTF-8. Save it as "CSV UTF-8".') from None
    title, delimiter = _header(path, text, label)
    body = text.split("\n", title)[-1]
    _check_quotes(path, body, delimiter, title)
    # As text and with the header as a row, so that pandas guesses no type, index or name.
    cells = import_pandas().read_csv(
        io.StringIO("\n" * title + body),
        sep=delimiter,
        skiprows=title,
        header=None,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    cells.index += title + 1
    names, rows = cells.iloc[0].map(plain), cells.iloc[1:]
    # A row that repeats the header is where two files were joined.
    kept = (rows.map(str.strip) != "").any(axis=1) & (rows != cells.iloc[0]).any(axis=1)
    # A column without a name is empty, or the row numbers that pandas and R write.
    frame = rows.loc[kept, names != ""].set_axis(list(names[names != ""]), axis=1)
    frame.attrs = {SEMICOLONS: True} if delimiter == ";" else {}
    return frame


def read_table(path: Path, label: str) -> Any:
    """A data frame. Images' paths are taken from the file's folder."""
    pandas = import_pandas()
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UserError(f"{path} has {size:,} bytes; the limit is {MAX_BYTES:,}.")
        parquet = path.suffix.lower() == ".parquet"
        frame = pandas.read_parquet(path) if parquet else _read_text(path, label)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
        remedy = " Put cells that hold the delimiter in quotes." * ("fields in line" in cause)
        raise UserError(f"Cannot read {path}: {cause}.{remedy}") from None

    def located(cell: Any) -> Any:
        written = isinstance(cell, str) and is_picture(cell)
        return str(path.parent / cell.strip().replace("\\", "/")) if written else cell

    for place, (_, column) in enumerate(frame.items()):
        if len(column) and all(
            is_picture(cell) or cell == "" for cell in column.head(100).map(str)
        ):
            frame.isetitem(place, column.map(located))
    return frame


def _find_tables(folder: Path) -> dict[str, list[Path]]:
    """The files of each split. A folder's only table is for training, whatever its name."""
    files = [p for p in sorted(folder.iterdir()) if p.suffix.lower() in SUFFIXES]
    files = [path for path in files if not is_stray(path.name)]
    if len(files) == 1 and not named_split(files[0].stem):
        return {"training": files}
    found = {name: [p for p in files if named_split(p.stem) == name] for name in SPLIT_NAMES}
    return {name: paths for name, paths in found.items() if paths}


def holds_tables(folder: Path, labelled: bool) -> bool:
    """Beside folders, which may be classes of images, tables count only if a label is named."""
    beside = any(path.is_dir() and not is_stray(path.name) for path in folder.iterdir())
    return bool(_find_tables(folder)) and (labelled or not beside)


def read_tables(source: Path, label: str) -> list[Any]:
    """The training, test and validation frames of a file or a folder, or None for each it lacks."""
    found = _find_tables(source) if source.is_dir() else {"training": [source]}
    if "training" not in found:
        raise UserError(f"{source} has no table for training, such as train.csv.")
    if "test" not in found and "validation" in found:
        found["test"] = found.pop("validation")
    frames = {}
    for name, paths in found.items():
        if len(paths) > 1 and not all(re.search(r"\d-of-\d", path.name) for path in paths):
            raise UserError(f"{paths[0]} and {paths[1]} both hold {name} data. Keep one.")
        own = [read_table(path, label) for path in paths]
        frames[name] = own[0] if len(own) == 1 else import_pandas().concat(own, ignore_index=True)
    return list(map(frames.get, SPLIT_NAMES))
