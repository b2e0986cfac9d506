"""Which files of a folder hold which split: tables, or images in a subfolder per class."""

import logging
import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from bcl_jax.common.errors import UserError
from bcl_jax.data.dataset import SPLIT_NAMES
from bcl_jax.sources.images import IMAGE_SUFFIXES
from bcl_jax.sources.tables import TABLE_SUFFIXES, import_pandas, read_table

_SPLITS = {
    **dict.fromkeys(("train", "training"), "training"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "eval"), "validation"),
}

_log = logging.getLogger(__name__)


def named_split(name: str) -> str | None:
    """The split that a word of the name stands for, as in seg_train or test1."""
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _in_split_order(splits: dict[str, Any]) -> list[Any]:
    """The first arguments of `Dataset`. Validation data is the test data if there is no other."""
    if "test" not in splits:
        return [splits["training"], splits.get("validation")]
    return list(map(splits.get, SPLIT_NAMES))


def _is_stray(name: str) -> bool:
    """Whether a file is hidden, or was left by an operating system or a spreadsheet."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_stray(path.name))


def _raise(error: OSError) -> None:
    raise error


def _images_below(folder: Path) -> list[str]:
    paths, visited = [], set()
    for place, children, names in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(place)) in visited:  # Links may form a circle.
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(name for name in children if not _is_stray(name))
        images = (n for n in names if n.lower().endswith(IMAGE_SUFFIXES) and not _is_stray(n))
        paths += [f"{place}{os.sep}{name}" for name in images]
    return sorted(paths)


def _split_folders(folder: Path) -> dict[str, Path]:
    """The folder of each split. Without one for training, the whole folder is that."""
    found: dict[str, Path] = {}
    children = _subfolders(folder)
    for path in children:
        # Without folders inside it is a class, such as train or test_tube, or has no labels.
        split = named_split(path.name)
        if split and _subfolders(path) and found.setdefault(split, path) != path:
            raise UserError(f"{found[split]} and {path} both hold {split} images. Keep one.")
    if "training" not in found:
        if found:
            raise UserError(f"There is {min(found.values())}, but no folder train beside it.")
        if children and all(named_split(path.name) for path in children):
            raise _no_classes_error(children[-1])
        return {"training": folder}
    if unused := [p.name for p in children if p not in found.values() and _images_below(p)]:
        _log.warning(
            "Warning: %s: the images in %s are passed over. A split is named train, test or val, "
            "and has a folder per class.",
            *(folder, ", ".join(unused)),
        )
    return found


def _no_classes_error(folder: Path) -> UserError:
    example = folder / "cat" / "1.jpg"
    return UserError(f"{folder} has no images in a folder per class, as in {example}.")


def _list_classes(folder: Path) -> tuple[list[str], list[str]]:
    """The paths and labels of the images in a split's folder."""
    classes = {child.name: _images_below(child) for child in _subfolders(folder)}
    if not any(classes.values()):
        raise _no_classes_error(folder)
    if empty := [name for name, paths in classes.items() if not paths]:
        _log.warning("Warning: %s has no images in %s.", folder, ", ".join(empty))
    # macOS stores "é" as two characters, and other systems as one.
    labels = [unicodedata.normalize("NFC", name) for name, paths in classes.items() for _ in paths]
    return [path for paths in classes.values() for path in paths], labels


def list_images(folder: Path) -> list[Any]:
    """The splits of a folder of images, as their paths and labels."""
    try:
        splits = {name: _list_classes(path) for name, path in _split_folders(folder).items()}
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if len(classes := {label for _, labels in splits.values() for label in labels}) == 1:
        raise UserError(
            f"{folder} has only the class {classes.pop()!r}. Name the folder that holds train, "
            "or else one folder per class."
        )
    return _in_split_order(splits)


def _find_tables(folder: Path) -> dict[str, list[Path]]:
    """The files of each split. A folder's only table is for training, whatever its name."""
    files = [p for p in sorted(folder.iterdir()) if p.suffix.lower() in TABLE_SUFFIXES]
    files = [path for path in files if not _is_stray(path.name)]
    if len(files) == 1 and not named_split(files[0].stem):
        return {"training": files}
    found = {name: [p for p in files if named_split(p.stem) == name] for name in SPLIT_NAMES}
    return {name: paths for name, paths in found.items() if paths}


def holds_tables(folder: Path, labelled: bool) -> bool:
    """Whether a folder's data is tables. Beside subfolders, they need a named label column."""
    return bool(_find_tables(folder)) and (labelled or not _subfolders(folder))


def read_tables(source: Path, label: str) -> list[Any]:
    """The splits of a table's file or of a folder of tables, as data frames."""
    found = _find_tables(source) if source.is_dir() else {"training": [source]}
    if "training" not in found:
        raise UserError(f"{source} has no table for training, such as train.csv.")
    frames = {}
    for name, paths in found.items():
        if len(paths) > 1 and not all(re.search(r"\d-of-\d", path.name) for path in paths):
            raise UserError(f"{paths[0]} and {paths[1]} both hold {name} data. Keep one.")
        own = [read_table(path, label) for path in paths]
        frames[name] = own[0] if len(own) == 1 else import_pandas().concat(own, ignore_index=True)
    return _in_split_order(frames)
