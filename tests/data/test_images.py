"""Folders of images, and CIFAR's Python form, on files that the tests write."""

import os
import pickle
import tarfile
import unicodedata

import numpy as np
import pytest
from PIL import Image

import bcl_jax as bj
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


def test_images_without_a_label_and_classes_without_images_are_named(tmp_path, caplog):
    (pets(tmp_path / "train") / "emu").mkdir()
    write(tmp_path / "test" / "1.png")
    assert bj.load_dataset(tmp_path, test_fraction=0.2).test.y.tolist() == ["cat", "dog"]
    assert "images in test are passed over" in caplog.text and "no images in emu" in caplog.text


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
        (["test/cat/a.png", "other/cat/a.png"], "no folder train beside it"),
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
