"""Which files of a folder hold which split: tables, or images in a subfolder per class."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn, TypeVar

from bcl_jax.common.errors import UserError
from bcl_jax.data.dataset import SPLIT_NAMES
from bcl_jax.sources.images import IMAGE_SUFFIXES

SHEET_SUFFIXES = ".xlsx", ".xlsm", ".xls", ".ods"
TABLE_SUFFIXES = (
    *(".csv", ".tsv", ".parquet", *SHEET_SUFFIXES),
    *(text + packed for text in (".csv", ".tsv") for packed in (".gz", ".bz2", ".xz", ".zip")),
)
_DATA_SUFFIXES = (
    *TABLE_SUFFIXES,
    *(".txt", ".dat", ".data", ".json", ".jsonl", ".arrow", ".feather", ".arff", ".xlsb"),
    *(".npy", ".npz", ".mat", ".h5", ".pkl", ".zip", ".gz", ".zst", ".tar"),
)
_SPLITS = {
    **dict.fromkeys(("train", "training", "trn"), "training"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "evaluation", "dev"), "validation"),
}

T = TypeVar("T")
_log = logging.getLogger(__name__)


def _words(name: str) -> list[str]:
    """The words of a name such as segTrain_2, without the "set" of testset and its like."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return list(filter(None, (re.sub("(data|set|images)+$", "", w.lower()) for w in words)))


def named_split(name: str) -> str | None:
    """The one split that a name stands for, as seg_train and test1 do, and train_val does not."""
    splits = {_SPLITS[word] for word in _words(name) if word in _SPLITS}
    return splits.pop() if len(splits) == 1 else None


def in_split_order(source: object, splits: dict[str, T], names: Iterable[str]) -> dict[str, T]:
    """`splits` in order, with validation data as the test data if there is no other.

    The source is refused if one of its `names` stands for a split that was not read.
    """
    if "training" not in splits:
        raise UserError(f"{source} has no data for training. Give that a name with the word train.")
    if unread := [name for name in names if named_split(name) not in (None, *splits)]:
        raise UserError(
            f"{source} holds {unread[0]}, which is named as {named_split(unread[0])} data, but has "
            "another form than the training data. Give both one form, or move it away."
        )
    present = [splits[name] for name in SPLIT_NAMES if name in splits]
    return dict(zip(SPLIT_NAMES, present, strict=False))


def _refuse_unreadable(error: OSError) -> NoReturn:
    raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _walk(folder: Path, suffixes: tuple[str, ...]) -> Iterator[tuple[str, list[str], list[str]]]:
    """`os.walk` over files with these suffixes, without what systems and spreadsheets leave."""
    visited, strays = set(), (".", "~$", "__MACOSX", "@eaDir", "lost+found")
    for place, children, names in os.walk(folder, onerror=_refuse_unreadable, followlinks=True):
        if (real := os.path.realpath(place)) in visited:  # Links may form a circle.
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(name for name in children if not name.startswith(strays))
        own = (n for n in names if n.lower().endswith(suffixes) and not n.startswith(strays))
        yield place, children, sorted(own)


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in next(_walk(folder, ()))[1]]


def images_below(folder: Path) -> Iterator[str]:
    walk = _walk(folder, IMAGE_SUFFIXES)
    return (f"{place}{os.sep}{name}" for place, _, names in walk for name in names)


def data_files(folder: Path) -> list[str]:
    """The files that look like data, by their paths from `folder`.

    In subfolders other than Hugging Face's `data`, which may hold anything, they must name a split.
    """
    found: list[str] = []
    for place, children, names in _walk(folder, _DATA_SUFFIXES):
        inner = Path(place).relative_to(folder)
        if inner.parts[:1] not in ((), ("data",)) and not named_split(inner.parts[0]):
            names = list(filter(named_split, names))
            children.clear()
        found += [str(inner / name) for name in names]
    return found


def is_table_file(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(TABLE_SUFFIXES)


def tables_below(folder: Path) -> list[Path]:
    """The tables in a folder and its subfolders, less archives that lie unpacked beside them."""
    walk = _walk(folder, TABLE_SUFFIXES)
    return [Path(p, n) for p, _, names in walk for n in names if n.rpartition(".")[0] not in names]


def _in_shard_order(paths: list[Path]) -> list[Path]:
    """A split's one table, or all its shards, which may be numbered from 0 or from 1."""
    found = [re.search(r"(\d+)[-_]of[-_](\d+)", path.name) for path in paths]
    shards = [(int(match[1]), int(match[2])) for match in found if match]
    if len(shards) < len(paths):
        if len(paths) > 1:
            raise UserError(f"{paths[0]} and {paths[1]} both hold one split. Keep one.")
        return paths
    first, count = min(min(shards)[0], 1), len(shards)
    if sorted(shards) != [(first + number, count) for number in range(count)]:
        raise UserError(
            f"{paths[0]} is one of {shards[0][1]} shards, but those at hand are numbered "
            f"{sorted(number for number, _ in shards)}. Give each shard once."
        )
    return [path for _, path in sorted(zip(shards, paths, strict=True))]


def list_tables(folder: Path, labelled: bool) -> dict[str, list[Path]]:
    """The tables of each split, or {}. Beside folders of images, they need a named label column."""
    names = data_files(folder)
    # An archive may lie beside the table that was unpacked from it.
    tables = [n for n in names if is_table_file(n) and n.rpartition(".")[0] not in names]
    if not tables or (not labelled and any(any(images_below(p)) for p in subfolders(folder))):
        return {}
    found: dict[str, list[Path]] = {}
    for name in tables:
        if split := named_split(name) or ("training" if len(tables) == 1 else None):
            found.setdefault(split, []).append(folder / name)
        elif "submission" not in _words(name):  # Kaggle's form for answers holds no examples.
            raise UserError(
                f"{folder / name} belongs to no one split. Name it as train, test or val, move it "
                "away, or give one table as the source."
            )
    return in_split_order(folder, {s: _in_shard_order(own) for s, own in found.items()}, names)


def _split_folders(folder: Path) -> dict[str, Path]:
    """The folder of each split. If the subfolders are classes, the whole folder is for training."""
    children = [path for path in subfolders(folder) if any(images_below(path))]
    # What else a split's name says, such as the seg of seg_train.
    named = {p: frozenset(_words(p.name)) - set(_SPLITS) for p in children if named_split(p.name)}
    rests = set(named.values())
    # A class may be called train or test_tube. Splits hold folders, or have matching names.
    if not any(map(subfolders, named)) and len(rests) == len(named):
        return {"training": folder}
    for path in list(children):  # Kaggle's images to predict have no labels, and so no use here.
        if not subfolders(path) and _words(path.name)[-1:] in (["test"], ["pred"], ["unlabeled"]):
            _log.warning("Warning: %s has no folders of classes, so it is passed over.", path)
            children.remove(path)
            named.pop(path, None)
    found = {str(named_split(path.name)): path for path in named}
    if len(found) < len(children) or sum(map(bool, rests)) >= min(len(named), 2):
        raise UserError(
            f"It is unclear whether {', '.join(path.name for path in children[:20])} in {folder} "
            "are splits or classes. For splits, keep one folder each of train, test and val, and "
            f"no other. For classes, rename {min(named).name}."
        )
    return found


def _list_classes(folder: Path) -> tuple[list[str], list[str]]:
    """The paths and labels of the images in a split's folder."""
    classes = {child.name: sorted(images_below(child)) for child in subfolders(folder)}
    if not any(classes.values()):
        raise UserError(
            f"{folder} has no images in a folder per class, as in {folder / 'cat' / '1.jpg'}. "
            "Move images without labels away, or name a table's column of labels as data.label."
        )
    if empty := [name for name, paths in classes.items() if not paths]:
        _log.warning("Warning: %s has no images in %s.", folder, ", ".join(empty))
    for child in map(folder.joinpath, classes):
        if len({named_split(path.name) for path in subfolders(child)} - {None}) > 1:
            raise UserError(f"{child} holds splits, but those must hold the classes' folders.")
    # macOS stores "é" as two characters, and other systems as one.
    labels = [unicodedata.normalize("NFC", name) for name, paths in classes.items() for _ in paths]
    return [path for paths in classes.values() for path in paths], labels


def list_images(folder: Path) -> dict[str, tuple[list[str], list[str]]]:
    """The paths and labels of each split's images."""
    places = in_split_order(folder, _split_folders(folder), next(_walk(folder, _DATA_SUFFIXES))[2])
    splits = {name: _list_classes(place) for name, place in places.items()}
    for place in (folder, *places.values()):
        if loose := next(_walk(place, IMAGE_SUFFIXES))[2]:
            raise UserError(f"{place / loose[0]} is in no class's folder. Move it to one, or away.")
    return splits
