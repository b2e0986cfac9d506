"""Images as people have them, decoded to uint8. docs/data.md gives the rules."""

import concurrent.futures
import hashlib
import io
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.files import digest, slug
from bcl_jax.sources.arrays import MAX_BYTES
from bcl_jax.sources.cache import cached, track

MAX_SIZE = 4096
# HEIC is listed so that such a photo is named as unreadable, and not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif"),
)
# Pillow hands some other formats, such as EPS, to programs that run the file as code.
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"
_CACHE_FORMAT = 1
_FILES_PER_CHUNK = 32
_MOST_NAMED = 20

Picture = Any
"""A path, a PIL image, a uint8 array, or a dict of "bytes" and "path" as Hugging Face has it."""

_log = logging.getLogger(__name__)


def is_picture(value: object) -> bool:
    """Whether `value` is a `Picture` other than an array."""
    if isinstance(value, str | os.PathLike):
        return str(value).strip().lower().endswith(IMAGE_SUFFIXES)
    return isinstance(value, Image.Image) or (isinstance(value, Mapping) and "bytes" in value)


def are_pictures(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and all(map(is_picture, x))


def _name(picture: Picture) -> str:
    path = picture.get("path") if isinstance(picture, Mapping) else picture
    return str(path) if isinstance(path, str | os.PathLike) else "that is held in memory"


def _picture_file(picture: Picture) -> Any:
    if isinstance(picture, Mapping):
        return io.BytesIO(picture["bytes"]) if picture["bytes"] else picture["path"]
    return picture


def picture_bytes(picture: Picture) -> bytes:
    """Bytes that are equal only for equal images."""
    if isinstance(picture, np.ndarray | Image.Image):
        pixels = decode(picture, None) if isinstance(picture, Image.Image) else picture
        return f"{pixels.shape}".encode() + pixels.tobytes()
    if isinstance(source := _picture_file(picture), io.BytesIO):
        return source.getvalue()
    try:
        return Path(source).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read the image {source}: {error.strerror}.") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, and no known range")
    if image.mode.startswith("I;16"):  # `convert` would clip them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def open_rgb(picture: Picture, size: int | None = None) -> Image.Image:
    """The image, upright and in RGB. A large JPEG decodes faster if its final `size` is given."""
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    try:
        if isinstance(picture, Image.Image):
            return _as_rgb(ImageOps.exif_transpose(picture))
        with Image.open(_picture_file(picture), formats=_FORMATS) as file:
            if size:
                file.draft(None, (4 * size, 4 * size))
            return _as_rgb(ImageOps.exif_transpose(file))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {_name(picture)}: {error}.") from None


def decode(picture: Picture, size: int | None) -> np.ndarray:
    """An upright image, `[height, width, 3]` in uint8. With a size, its central square at that."""
    image = open_rgb(picture, size)
    return np.asarray(ImageOps.fit(image, (size, size)) if size else image)


def check_size(size: int | None) -> None:
    if size is not None:
        check_count("data.image_size", size, 1, MAX_SIZE)


def check_image_bytes(images: int, height: int, width: int) -> None:
    if (needed := images * height * width * 3) > MAX_BYTES:
        raise UserError(
            f"{images:,} images of {width}×{height} pixels take {needed:,} bytes; the limit is "
            f"{MAX_BYTES:,}. Make them smaller with data.image_size."
        )


def _decode_all(pictures: Sequence[Picture], size: int | None) -> np.ndarray:
    height, width, _ = shape = decode(pictures[0], size).shape
    check_image_bytes(len(pictures), height, width)
    x, broken = np.empty((len(pictures), *shape), np.uint8), []

    def fill(start: int) -> bool:
        chunk = x[start : start + _FILES_PER_CHUNK]
        for row, picture in enumerate(pictures[start : start + _FILES_PER_CHUNK]):
            try:
                image = decode(picture, size)
            except UserError as error:  # All are named at once, since each try decodes them all.
                broken.append(str(error))
                continue
            if image.shape != shape:
                raise UserError(
                    f"The image {_name(pictures[0])} has {width}×{height} pixels, but "
                    f"{_name(picture)} has {image.shape[1]}×{image.shape[0]}. Give them one size, "
                    "as with data.image_size=32."
                )
            chunk[row] = image
        return bool((chunk == chunk[..., :1]).all())

    starts = range(0, len(pictures), _FILES_PER_CHUNK)
    pool = concurrent.futures.ThreadPoolExecutor(os.cpu_count())
    try:
        grey = list(track(pool.map(fill, starts), "decoding", len(starts)))
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C or an error, the rest must not run.
    if broken:
        total = f"Replace or remove the unreadable images: {len(broken):,} in all."
        raise UserError("\n".join([*sorted(broken)[:_MOST_NAMED], total]))
    return x[..., 0].copy() if all(grey) else x


def _stamp(folder: Path, paths: Sequence[str]) -> str:
    """A hash that changes when a file is added, removed, moved or written."""
    stamp = hashlib.sha256()
    for path in paths:
        try:
            status, name = os.stat(path), path.removeprefix(str(folder))  # noqa: PTH116
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        stamp.update(ascii((name, status.st_size, status.st_mtime_ns, status.st_ino)).encode())
    return stamp.hexdigest()


def decode_all(pictures: Sequence[Picture], size: int | None) -> np.ndarray:
    """Images as `[N, height, width, 3]`, or as `[N, height, width]` if all are grey.

    Files are decoded once. Each folder and size has one cache file, which a change replaces.
    """
    check_size(size)
    size = size and int(size)
    if not all(isinstance(picture, str | os.PathLike) for picture in pictures):
        return _decode_all(pictures, size)
    paths, here = list(map(os.fspath, pictures)), Path.cwd()
    folder = Path(os.path.commonpath([os.path.join(here, path) for path in paths]))  # noqa: PTH118
    name = f"{slug(folder.resolve().name)}-{digest([str(folder.resolve()), size, _CACHE_FORMAT])}"

    def decode_files() -> np.ndarray:
        _log.info("Decoding %s images. Later runs read them from a cache.", f"{len(paths):,}")
        return _decode_all(paths, size)

    return cached(f"images/{name}", _stamp(folder, paths), decode_files)


def decode_like(pictures: Sequence[Picture], size: int | None, grey: bool) -> np.ndarray:
    """Later images in the form that `decode_all` gave earlier ones. Nothing is cached."""
    x = _decode_all(pictures, size)
    if grey:
        return x if x.ndim == 3 else x.mean(axis=3).round().astype(np.uint8)
    return x if x.ndim == 4 else np.repeat(x[..., None], 3, axis=3)
