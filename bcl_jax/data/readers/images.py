"""A folder of image files with one subfolder per class. docs/data.md gives the rules."""

import logging
import os
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from bcl_jax.common.errors import UserError
from bcl_jax.data.dataset import SPLIT_NAMES
from bcl_jax.data.image_files import SUFFIXES
from bcl_jax.data.readers import is_stray, named_split

_log = logging.getLogger(__name__)


class _File(NamedTuple):
    path: str
    split: str
    label: str


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_stray(path.name))


def _raise(error: OSError) -> None:
    raise error


def _images_below(folder: Path) -> list[str]:
    paths, visited = [], set()
    for place, subfolders, names in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(place)) in visited:  # Links may form a circle.
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not is_stray(name))
        images = (n for n in names if n.lower().endswith(SUFFIXES) and not is_stray(n))
        paths += [f"{place}{os.sep}{name}" for name in images]
    return sorted(paths)


def _split_folders(folder: Path) -> dict[str, Path]:
    """The folder of each split. Without one for training, the whole folder is that."""
    found: dict[str, Path] = {}
    subfolders = _subfolders(folder)
    for path in subfolders:
        # Without folders inside it is a class, such as train or test_tube, or has no labels.
        split = named_split(path.name)
        if split and _subfolders(path) and found.setdefault(split, path) != path:
            raise UserError(f"{found[split]} and {path} both hold {split} images. Keep one.")
    if "training" not in found:
        if found:
            raise UserError(f"There is {min(found.values())}, but no folder train beside it.")
        if subfolders and all(named_split(path.name) for path in subfolders):
            raise _without_classes(subfolders[-1])
        return {"training": folder}
    if unused := [p.name for p in subfolders if p not in found.values() and _images_below(p)]:
        _log.warning(
            "Warning: %s: the images in %s are passed over. A split is named train, test or val, "
            "and has a folder per class.",
            *(folder, ", ".join(unused)),
        )
    if "test" not in found and "validation" in found:
        found["test"] = found.pop("validation")
    return {split: found[split] for split in SPLIT_NAMES if split in found}


def _without_classes(folder: Path) -> UserError:
    example = folder / "cat" / "1.jpg"
    return UserError(f"{folder} has no images in a folder per class, as in {example}.")


def _list_files(folder: Path) -> list[_File]:
    files = []
    for split, place in _split_folders(folder).items():
        classes = {subfolder.name: _images_below(subfolder) for subfolder in _subfolders(place)}
        # macOS stores "é" as two characters, and other systems as one.
        own = [
            _File(path, split, unicodedata.normalize("NFC", name))
            for name, paths in classes.items()
            for path in paths
        ]
        if not own:
            raise _without_classes(place)
        if empty := [name for name, paths in classes.items() if not paths]:
            _log.warning("Warning: %s has no images in %s.", place, ", ".join(empty))
        files += own
    if len({file.label for file in files}) == 1:
        raise UserError(
            f"{folder} has only the class {files[0].label!r}. Name the folder that holds train, "
            "or else one folder per class."
        )
    return files


def list_splits(folder: Path) -> list[Any]:
    """The training, test and validation images' paths and labels, or None for each it lacks."""
    try:
        files = _list_files(folder)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    splits = ([file for file in files if file.split == name] for name in SPLIT_NAMES)
    return [([f.path for f in own], [f.label for f in own]) if own else None for own in splits]
