"""Folders of images, and CIFAR's Python form, on files that the tests write."""

import os
import pickle
import struct
import tarfile
import tracemalloc
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

import bcl_jax as bj
from bcl_jax.data.columns import ReadSettings
from bcl_jax.sources import cifar, images

RED, BLUE, WHITE = (200, 0, 0), (0, 0, 200), (255, 255, 255)


def write(path, colour=RED, size=(8, 8), mode="RGB", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path, **options)
    return path


def pets(folder, count=5):
    """Each image has its number as its green."""
    for name, (red, _, blue) in {"cat": RED, "dog": BLUE}.items():
        for number in range(count):
            write(folder / name / f"{number}.png", (red, number, blue))
    return folder


@pytest.mark.parametrize(
    "names",
    [("train", "test"), ("Train", "VAL"), ("training", "test", "valid"), ("seg_train", "eval1")],
)
def test_splits_are_found_by_name_and_stray_files_are_passed_over(tmp_path, names):
    for count, name in enumerate(names, 1):
        pets(tmp_path / name, count)
    for stray in ".DS_Store", "cat/._0.png", "cat/Thumbs.db", ".ipynb_checkpoints/0.png", "a.txt":
        (path := tmp_path / names[0] / stray).parent.mkdir(exist_ok=True)
        path.write_bytes(b"no image")
    data = bj.load_dataset(tmp_path)
    assert [len(split.y) for split in data.splits.values()] == [2, 4, 6][: len(names)]
    assert data.train.y.tolist() == ["cat", "dog"]
    np.testing.assert_array_equal(data.train.x[:, 3, 3], [RED, BLUE])


def test_a_class_may_be_called_train_and_links_are_followed_once(tmp_path):
    folder, elsewhere = pets(tmp_path / "data"), write(tmp_path / "more" / "a.png").parent
    (folder / "dog").rename(folder / "train")
    (folder / "cat" / "more").symlink_to(elsewhere)
    (elsewhere / "back").symlink_to(folder / "cat")
    data = bj.load_dataset(folder)
    assert sorted(data.train.y) == ["cat"] * 6 + ["train"] * 5


def test_a_class_without_images_is_named(tmp_path, caplog):
    (pets(tmp_path / "train") / "emu").mkdir()
    assert bj.load_dataset(tmp_path, test_fraction=0.2).test.y.tolist() == ["cat", "dog"]
    assert "no images in emu" in caplog.text


def test_without_splits_a_seeded_share_of_each_class_is_held_out(tmp_path):
    first, copy = (bj.load_dataset(pets(tmp_path / name, 10), test_fraction=0.2) for name in "ab")
    assert first.test.y.tolist() == ["cat", "cat", "dog", "dog"]
    np.testing.assert_array_equal(first.test.x, copy.test.x)
    every = np.concatenate([first.train.x, first.test.x])[:, 0, 0]
    assert len(np.unique(every, axis=0)) == 20
    assert len(bj.load_dataset(tmp_path / "a", test_fraction=0.5).test.y) == 10


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("a.JPG", "RGB", RED, RED),
        ("a.jpeg", "CMYK", (55, 255, 255, 0), RED),
        ("a.WebP", "RGB", RED, RED),
        ("a.bmp", "1", 1, WHITE),
        ("a.gif", "RGB", RED, RED),
        ("a.tif", "L", 90, (90, 90, 90)),
        ("a.png", "I;16", 90 * 257, (90, 90, 90)),
        ("a.png", "RGBA", (0, 0, 0, 0), WHITE),
        ("a.png", "LA", (90, 255), (90, 90, 90)),
    ],
)
def test_any_format_and_mode_gives_what_a_viewer_shows(tmp_path, name, mode, colour, expected):
    image = images.decode(str(write(tmp_path / name, colour, (30, 20), mode)), 4)
    np.testing.assert_allclose(image, np.broadcast_to(expected, (4, 4, 3)), atol=3)


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize(("suffix", "dtype"), [("png", "<u2"), ("tif", "<u2"), ("tif", ">u2")])
def test_all_levels_of_16_bit_grey_images_stay_apart(tmp_path, suffix, dtype, size):
    levels = np.array([0, 300, 301, 450, 65535])
    paths = [tmp_path / f"{level}.{suffix}" for level in levels]
    for path, level in zip(paths, levels, strict=True):
        Image.fromarray(np.full((8, 8), level, dtype)).save(path)
    x, settings = images.decode_all(paths, size)
    assert (x.shape, x.dtype) == ((5, size or 8, size or 8), np.float32)
    np.testing.assert_allclose(x[:, 2, 2], levels / 65535, rtol=1e-6)
    np.testing.assert_array_equal(images.decode_all(paths[1:3], size)[0], x[1:3])
    later = images.decode_like([write(tmp_path / "8.png", (0, 51, 102)), paths[3]], settings)
    np.testing.assert_allclose(later[:, 2, 2], [0.2, 450 / 65535], rtol=1e-6)


def write_16_bit_colour(path, levels):
    """Pillow writes no such file."""
    pixels = np.broadcast_to(np.array(levels, ">u2"), (8, 8, 3))
    if path.suffix == ".ppm":
        return path.write_bytes(b"P6 8 8 65535\n" + pixels.tobytes())
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    chunks = b"IHDR" + struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + rows, b"IEND"
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    return path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize("name", ["a.png", "a.ppm"])
def test_16_bit_colours_are_refused_where_their_levels_would_merge(tmp_path, name):
    write_16_bit_colour(path := tmp_path / name, np.multiply(RED, 257))
    np.testing.assert_array_equal(images.decode_all([path], None)[0][0, 0, 0], RED)
    write_16_bit_colour(path, [300, 450, 1023])
    with pytest.raises(bj.UserError, match="levels would merge"):
        images.open_rgb(path)


@pytest.mark.parametrize("levels", [[300, 300], [0, 4095], [30000, 30200]])
def test_16_bit_grey_is_refused_where_8_bits_are_needed_and_would_merge_it(levels):
    image = Image.fromarray(np.array([levels], np.uint16))
    for read in images.open_rgb, lambda image: images.decode_like([image], ReadSettings()):
        with pytest.raises(bj.UserError, match="levels would merge"):
            read(image)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_a_stack_of_frames_is_refused(tmp_path, suffix):
    frames = {"save_all": True, "append_images": [Image.new("RGB", (8, 8), BLUE)]}
    write(pets(tmp_path) / "dog" / f"stack.{suffix}", **frames)
    with pytest.raises(bj.UserError, match=rf"stack\.{suffix}: it is a stack"):
        bj.load_dataset(tmp_path)


def test_a_photo_with_a_preview_is_its_first_frame(tmp_path):
    frames = {"save_all": True, "append_images": [Image.new("RGB", (8, 8), BLUE)]}
    path = write(tmp_path / "a.jpg", format="MPO", **frames)
    np.testing.assert_allclose(images.decode(path, None)[0, 0], RED, atol=3)


def test_later_images_get_the_colours_of_the_first(tmp_path):
    grey, colour = write(tmp_path / "a.png", 90, mode="L"), write(tmp_path / "b.png", (0, 30, 61))
    for first, expected in ([grey], [90, 30]), ([grey] * 40 + [colour], [[90] * 3, [0, 30, 61]]):
        later = images.decode_like([grey, colour], images.decode_all(first, None)[1])
        assert later[:, 0, 0].tolist() == expected


@pytest.mark.parametrize(("mode", "colour"), [("L", 90), ("RGB", RED)])
def test_a_folder_takes_little_more_memory_than_its_images(tmp_path, mode, colour):
    first = write(tmp_path / "cat" / "0.bmp", colour, (128, 128), mode)
    (tmp_path / "dog").mkdir()
    for number in range(1, 200):
        (tmp_path / ["cat", "dog"][number % 2] / f"{number}.bmp").hardlink_to(first)
    for _ in "decoded", "cached":
        tracemalloc.start()
        x = bj.load_dataset(tmp_path).train.x
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2 * x.nbytes


def test_a_photo_is_turned_upright_and_cut_to_its_central_square(tmp_path):
    upright = np.arange(24, dtype=np.uint8).reshape(6, 4) * 10
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown a quarter turn clockwise.
    Image.fromarray(np.rot90(upright)).save(path := tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(images.decode(str(path), None)[..., 0], upright)
    np.testing.assert_array_equal(images.decode(str(path), 4)[..., 0], upright[1:5])


def test_grey_images_have_no_channels_and_accents_make_one_class(tmp_path):
    for split, form in ("train", "NFC"), ("test", "NFD"):
        for name in "café", "thé":
            write(tmp_path / split / unicodedata.normalize(form, name) / "a.png", 90, mode="L")
    data = bj.load_dataset(tmp_path)
    assert (data.train.x.shape, data.head.labels) == ((2, 8, 8), ("café", "thé"))


def test_mixed_sizes_need_a_size_and_a_broken_image_is_named(tmp_path):
    write(pets(tmp_path) / "dog" / "wide.png", size=(12, 8))
    with pytest.raises(bj.UserError, match=r"wide\.png has 12×8.*data\.image_size"):
        bj.load_dataset(tmp_path)
    assert bj.load_dataset(tmp_path, image_size=6).train.x.shape[1:] == (6, 6, 3)
    for path in tmp_path.glob("*/3.png"):
        path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(
        bj.UserError, match=r"(?s)read the image .*cat.3\.png.*dog.3\.png.*2 in all"
    ):
        bj.load_dataset(tmp_path, image_size=6)


def test_images_are_decoded_once_until_the_folder_changes(tmp_path, monkeypatch):
    decoded, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *a: decoded.append(a) or decode(*a))
    for split in "train", "test":
        pets(tmp_path / split, 1)
    first, count = bj.load_dataset(tmp_path), len(decoded)
    np.testing.assert_array_equal(bj.load_dataset(tmp_path).train.x, first.train.x)
    assert len(decoded) == count
    os.utime(write(tmp_path / "train" / "cat" / "0.png", WHITE), ns=(1, 1))
    np.testing.assert_array_equal(bj.load_dataset(tmp_path).train.x[0, 0, 0], WHITE)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.png"], "no images in a folder per class"),
        (["photos/cat/a.png", "photos/dog/a.png"], "only the class 'photos'"),
        (["train/cat.1.png", "test1/1.png"], "train has no images in a folder per class"),
        (["test/cat/a.png", "test/dog/a.png"], "no data for training"),
    ],
)
def test_a_folder_of_another_layout_says_what_it_lacks(tmp_path, files, message):
    for name in files:
        write(tmp_path / name)
    with pytest.raises(bj.UserError, match=message):
        bj.load_dataset(tmp_path)


def test_too_many_pixels_are_refused_after_one_image(tmp_path, monkeypatch):
    (pets(tmp_path) / "dog" / "4.png").write_bytes(b"never read")
    monkeypatch.setattr(images, "MAX_BYTES", 1000)
    with pytest.raises(bj.UserError, match="1,920 bytes; the limit is 1,000"):
        bj.load_dataset(tmp_path)


def test_cifars_images_get_the_labels_of_their_sorted_names(tmp_path):
    for split in "train", "test":
        for label, name in enumerate("abcdefghij"):
            write(tmp_path / split / name / "0.png", (label, 0, 200), (32, 32))
    data = bj.load_dataset("cifar10", tmp_path)
    assert data.test.y.tolist() == data.test.x[:, 0, 0, 0].tolist() == list(range(10))
    with pytest.raises(bj.UserError, match="is not CIFAR-100: it has 10 classes"):
        bj.load_dataset("cifar100", tmp_path)


def write_python_form(folder, layout):
    x = np.random.default_rng(0).integers(0, 256, (layout.classes, 32, 32, 3), np.uint8)
    fields = {
        b"data": x.transpose(0, 3, 1, 2).reshape(len(x), -1),
        b"fine_labels" if layout.classes == 100 else b"labels": list(range(len(x))),
    }
    folder.mkdir(parents=True)
    for name in layout.train + layout.test:
        (folder / name.removesuffix(".bin")).write_bytes(pickle.dumps(fields, 4))
    return x


@pytest.mark.parametrize("source", cifar.VERSIONS)
@pytest.mark.parametrize("place", ["{0}", "{0}-target/{0}", "archive"])
def test_cifars_python_form_is_read_where_torchvision_and_keras_leave_it(tmp_path, source, place):
    layout = cifar.VERSIONS[source]
    x = write_python_form(folder := tmp_path / place.format(layout.python_folder), layout)
    if place == "archive":
        with tarfile.open(tmp_path / layout.archive.replace("binary", "python"), "w:gz") as archive:
            archive.add(folder, layout.python_folder)
    data = bj.load_dataset(source, tmp_path)
    np.testing.assert_array_equal(data.test.x, x)
    assert data.train.y.tolist() == list(range(len(x))) * len(layout.train)


def test_a_pickle_can_call_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_python_form(folder := tmp_path / "cifar-100-python", cifar.VERSIONS["cifar100"])
    objects = {b"data": np.full((1, 3072), None), b"fine_labels": [0]}
    for content, message in (MakesFolder(), "not only arrays"), (objects, "no row of 3072 bytes"):
        (folder / "train").write_bytes(pickle.dumps(content, 4))
        with pytest.raises(bj.UserError, match=message):
            bj.load_dataset("cifar100", tmp_path)
    assert not (tmp_path / "made").exists()
