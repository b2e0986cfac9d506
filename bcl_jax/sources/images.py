"""Images as people have them, decoded to arrays. docs/data.md gives the rules."""

import concurrent.futures
import contextlib
import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.files import digest, slug
from bcl_jax.data.arrays import WHITE
from bcl_jax.data.columns import ReadSettings
from bcl_jax.sources.arrays import MAX_BYTES
from bcl_jax.sources.cache import cached, track

MAX_SIZE = 4096
# Those from HEIC on are listed so that such an image is named as unreadable, and not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".mpo", ".heic", ".heif", ".jp2", ".jxl", ".dcm"),
)
# Pillow hands some other formats, such as EPS, to programs that run the file as code.
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"
_DEEP_MODES = "I;16", "I;16B", "I;16L", "I;16N"
_CACHE_FORMAT = 2
_FILES_PER_CHUNK = 32
_MOST_NAMED = 20

Picture = Any
"""A path, a PIL image, a uint8 array, or a dict of "bytes" and "path" as Hugging Face has it."""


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


@contextlib.contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    """A picture with one frame. Whatever fails while it is open is reported with its name."""
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    try:
        with (
            contextlib.nullcontext(picture)
            if isinstance(picture, Image.Image)
            else Image.open(_picture_file(picture), formats=_FORMATS)
        ) as image:
            # The further frames of a phone's photo are previews or maps of depth.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                raise ValueError("it is a stack of several frames. Save each as a file of its own")
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {_name(picture)}: {error}.") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have no known range. Save it as a PNG file of 8 or 16 bits")
    # Pillow keeps the upper half of 16-bit colours, and only its decoder's arguments tell of that.
    halved = re.search(r";16[BLN]|'RGB', 65535\)", str(getattr(image, "tile", "")))
    image = ImageOps.exif_transpose(image)
    if (grey := image.mode in _DEEP_MODES) or halved:
        levels = np.asarray(image) if grey else np.asarray(image, np.uint16)[..., :3] << 8
        if levels.max() < 2**12 or 0 < np.ptp(levels) < 2**12:
            raise ValueError("its 16-bit levels would merge in 8 bits. Scale such images to 8 bits")
        image = Image.fromarray((levels >> 8).astype(np.uint8)) if grey else image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def open_rgb(picture: Picture) -> Image.Image:
    """The image, upright and in RGB of 8 bits."""
    with _opened(picture) as image:
        return _upright_rgb(image)


def decode(picture: Picture, size: int | None, deep: bool = False) -> np.ndarray:
    """An upright image, `[height, width, 3]` in uint8. With a size, its central square at that.

    With `deep` it is float32 from 0 to 1, which keeps all levels of a 16-bit grey image.
    """
    with _opened(picture) as image:
        if size and image is not picture:
            image.draft(None, (4 * size, 4 * size))  # A large JPEG then decodes faster.
        if deep and image.mode in _DEEP_MODES:
            image = Image.fromarray(np.asarray(ImageOps.exif_transpose(image), np.float32) / 257)
        else:
            image = _upright_rgb(image)
    pixels = np.atleast_3d(np.asarray(ImageOps.fit(image, (size, size)) if size else image))
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    return pixels.clip(0, WHITE).astype(np.float32) / WHITE if deep else pixels


def check_size(size: int | None) -> None:
    if size is not None:
        check_count("data.image_size", size, 1, MAX_SIZE)


def check_image_bytes(images: int, height: int, width: int, pixel_bytes: int = 3) -> None:
    if (needed := images * height * width * pixel_bytes) > MAX_BYTES:
        raise UserError(
            f"{images:,} images of {width}×{height} pixels take {needed:,} bytes; the limit is "
            f"{MAX_BYTES:,}. Make them smaller with data.image_size."
        )


def decode_like(pictures: Sequence[Picture], settings: ReadSettings, exact: bool = False) -> Any:
    """Images in the form of `settings`. Colour becomes grey, or with `exact` the result is None."""
    size, grey, deep = settings.image_size, settings.grey, settings.deep
    first = decode(pictures[0], size, deep)
    height, width, _ = first.shape
    check_image_bytes(len(pictures), height, width, first.itemsize * (1 if grey else 3))
    x, broken = np.empty((len(pictures), *first.shape[: 2 if grey else 3]), first.dtype), []

    def fill(start: int) -> bool:
        for row, picture in enumerate(pictures[start : start + _FILES_PER_CHUNK], start):
            try:
                image = decode(picture, size, deep)
            except UserError as error:  # All are named at once, since each try decodes them all.
                broken.append(str(error))
                continue
            if image.shape != first.shape:
                raise UserError(
                    f"The image {_name(pictures[0])} has {width}×{height} pixels, but "
                    f"{_name(picture)} has {image.shape[1]}×{image.shape[0]}. Give them one size, "
                    "as with data.image_size=32."
                )
            if grey and (image != image[..., :1]).any():
                if exact:
                    return False
                image = image.mean(axis=2, keepdims=True).round(7 if deep else 0)
            x[row] = image[..., 0] if grey else image
        return True

    starts = range(0, len(pictures), _FILES_PER_CHUNK)
    pool = concurrent.futures.ThreadPoolExecutor(os.cpu_count())
    try:
        if not all(track(pool.map(fill, starts), "decoding", len(starts))):
            return None
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C or an error, the rest must not run.
    if broken:
        total = f"Replace or remove the unreadable images: {len(broken):,} in all."
        raise UserError("\n".join([*sorted(broken)[:_MOST_NAMED], total]))
    return x


def _stamp(paths: Sequence[Picture]) -> str:
    """A hash that changes when a file is added, removed, moved or written."""
    stamp = hashlib.sha256()
    for path in paths:
        try:
            status, name = os.stat(path), os.path.abspath(path)  # noqa: PTH100, PTH116
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        stamp.update(ascii((name, status.st_size, status.st_mtime_ns, status.st_ino)).encode())
    return stamp.hexdigest()


def decode_all(pictures: Sequence[Picture], size: int | None) -> tuple[np.ndarray, ReadSettings]:
    """Images as `[N, height, width, 3]`, or `[N, height, width]` if all are grey, and their form.

    Files are decoded once. Each folder and size has one cache file, which a change replaces.
    """
    check_size(size)
    size = size and int(size)
    with _opened(pictures[0]) as first:
        settings = ReadSettings(image_size=size, deep=first.mode in _DEEP_MODES)

    def compute() -> np.ndarray:
        # Grey is tried first, since in colour those images would take three times the memory.
        grey = decode_like(pictures, settings._replace(grey=True), exact=True)
        return decode_like(pictures, settings) if grey is None else grey

    if all(isinstance(picture, str | os.PathLike) for picture in pictures):
        folder = os.path.commonpath([*map(os.path.realpath, {*map(os.path.dirname, pictures)})])
        name = f"images/{slug(Path(folder).name)}-{digest([folder, size, _CACHE_FORMAT])}"
        x = cached(name, _stamp(pictures), compute)
    else:
        x = compute()
    return x, settings._replace(grey=x.ndim == 3)


def decode_splits(
    splits: Sequence[Sequence[Picture]], size: int | None
) -> tuple[list[np.ndarray], ReadSettings]:
    """`decode_all` of the splits together, so that they have one form."""
    x, settings = decode_all([picture for split in splits for picture in split], size)
    return np.split(x, np.cumsum(list(map(len, splits)))[:-1]), settings
