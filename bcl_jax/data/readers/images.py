"""A folder of image files with one subfolder per class. docs/data.md gives the rules."""

import concurrent.futures
import contextlib
import functools
import hashlib
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
import rich.progress
from PIL import Image, ImageOps
from rich.console import Console

from bcl_jax.common.errors import StorageError, UserError, check_count
from bcl_jax.common.files import digest, pack, slug, unpack, write_bytes
from bcl_jax.data.dataset import Dataset, Split, held_out
from bcl_jax.data.inputs import MAX_BYTES
from bcl_jax.data.labels import places, sorted_labels

TEST_FRACTION = 0.2
MAX_SIZE = 4096

# Pillow hands some other formats, such as EPS, to programs that run the file as code.
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"
# HEIC is listed so that such a photo is named as unreadable, and not passed over.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif"),
)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "training"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "eval"), "validation"),
}
_CACHE_FORMAT = 1
_FILES_PER_CHUNK = 32
_MOST_NAMED = 20

_log = logging.getLogger(__name__)


class _File(NamedTuple):
    path: str
    split: str
    label: str


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_stray(path.name))


def _raise(error: OSError) -> None:
    raise error


def _images_below(folder: Path) -> list[str]:
    paths, visited = [], set()
    for place, subfolders, names in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(place)) in visited:  # Links may form a circle.
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not _is_stray(name))
        images = (n for n in names if n.lower().endswith(_SUFFIXES) and not _is_stray(n))
        paths += [f"{place}{os.sep}{name}" for name in images]
    return sorted(paths)


def _named_split(folder: Path) -> str | None:
    """The split that a word of the folder's name stands for, as in seg_train or test1."""
    words = re.findall("[a-z]+", folder.name.lower())
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _split_folders(folder: Path) -> dict[str, Path]:
    """The folder of each split. Without one for training, the whole folder is that."""
    found: dict[str, Path] = {}
    subfolders = _subfolders(folder)
    for path in subfolders:
        # Without folders inside it is a class, such as train or test_tube, or has no labels.
        split = _named_split(path)
        if split and _subfolders(path) and found.setdefault(split, path) != path:
            raise UserError(f"{found[split]} and {path} both hold {split} images. Keep one.")
    if "training" not in found:
        if found:
            raise UserError(f"There is {min(found.values())}, but no folder train beside it.")
        if subfolders and all(map(_named_split, subfolders)):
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
    return {split: found[split] for split in ("training", "test", "validation") if split in found}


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


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, and no known range")
    if image.mode.startswith("I;16"):  # `convert` would clip them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode(path: str, size: int | None) -> np.ndarray:
    """An upright image, `[height, width, 3]` in uint8. With a size, its central square at that."""
    try:
        with Image.open(path, formats=_FORMATS) as file:
            if size:
                file.draft(None, (4 * size, 4 * size))  # A large JPEG decodes faster at less size.
            image = _as_rgb(ImageOps.exif_transpose(file))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path}: {error}.") from None
    return np.asarray(ImageOps.fit(image, (size, size)) if size else image)


def _decode_all(paths: Sequence[str], size: int | None) -> np.ndarray:
    """`[N, height, width, 3]`, or `[N, height, width]` if all images are grey."""
    height, width, _ = shape = decode(paths[0], size).shape
    if (needed := len(paths) * height * width * 3) > MAX_BYTES:
        raise UserError(
            f"{len(paths):,} images of {width}×{height} pixels take {needed:,} bytes; the limit is "
            f"{MAX_BYTES:,}. Make them smaller with data.image_size."
        )
    x, broken = np.empty((len(paths), *shape), np.uint8), []

    def fill(start: int) -> bool:
        chunk = x[start : start + _FILES_PER_CHUNK]
        for row, path in enumerate(paths[start : start + _FILES_PER_CHUNK]):
            try:
                image = decode(path, size)
            except UserError as error:  # All are named at once, since each try decodes them all.
                broken.append(str(error))
                continue
            if image.shape != shape:
                raise UserError(
                    f"{paths[0]} has {width}×{height} pixels, but {path} has {image.shape[1]}×"
                    f"{image.shape[0]}. Give them one size, as with data.image_size=32."
                )
            chunk[row] = image
        return bool((chunk == chunk[..., :1]).all())

    starts, console = range(0, len(paths), _FILES_PER_CHUNK), Console(stderr=True)
    track = functools.partial(
        rich.progress.track, console=console, transient=True, disable=not console.is_interactive
    )
    _log.info("Decoding %s images. Later runs read them from a cache.", f"{len(paths):,}")
    pool = concurrent.futures.ThreadPoolExecutor(os.cpu_count())
    try:
        grey = list(track(pool.map(fill, starts), "decoding", total=len(starts)))
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C or an error, the rest must not run.
    if broken:
        total = f"Replace or remove the unreadable images: {len(broken):,} in all."
        raise UserError("\n".join([*sorted(broken)[:_MOST_NAMED], total]))
    return x[..., 0].copy() if all(grey) else x


def _stamp(folder: Path, paths: Sequence[str]) -> str:
    """Changes when a file is added, removed, moved or written."""
    stamp = hashlib.sha256()
    for path in paths:
        status, name = os.stat(path), path.removeprefix(str(folder))  # noqa: PTH116
        stamp.update(ascii((name, status.st_size, status.st_mtime_ns, status.st_ino)).encode())
    return stamp.hexdigest()


def _cached_images(folder: Path, paths: Sequence[str], size: int | None) -> np.ndarray:
    """One cache file for each folder and size, which a change to the folder replaces."""
    name = f"{slug(folder.resolve().name)}-{digest([str(folder.resolve()), size, _CACHE_FORMAT])}"
    cache, stamp = platformdirs.user_cache_path("bcl_jax") / "images" / name, _stamp(folder, paths)
    with contextlib.suppress(OSError, ValueError):  # It is missing or damaged.
        if (kept := unpack(cache.read_bytes()))["stamp"] == stamp:
            return kept["x"]
    x = _decode_all(paths, size)
    try:
        write_bytes(cache, pack({"stamp": stamp, "x": x}))
    except StorageError:
        _log.warning("Warning: cannot write %s, so the next run decodes the images again.", cache)
    return x


def read_folder(
    folder: Path, size: int | None = None, test_fraction: float = TEST_FRACTION
) -> Dataset:
    """Images with their folders' names as labels, in the order of their paths."""
    if size is not None:
        check_count("data.image_size", size, 1, MAX_SIZE)
    try:
        files = _list_files(folder)
        x = _cached_images(folder, [file.path for file in files], size and int(size))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    y, split = np.array([f.label for f in files]), np.array([f.split for f in files])
    if "test" not in split:
        labels = sorted_labels(y)
        split[held_out(places(y, labels), labels, test_fraction, "test")] = "test"
        _log.info(
            "%s has no test folder: %g%% of each class is held out.", folder, 100 * test_fraction
        )
    names = [name for name in ("training", "test", "validation") if name in split]
    try:
        return Dataset(*(Split(x[split == name], y[split == name]) for name in names))
    except UserError as error:
        raise UserError(f"{folder}: {error}") from None
