"""The .npz, CIFAR and TFDS readers, on files that the tests write."""

import io
import struct
import sys
import tarfile
import tracemalloc
import unittest.mock
import zipfile

import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax.data.dataset import SPLIT_NAMES, fingerprint
from bcl_jax.sources import cifar
from bcl_jax.sources.array_files import KERAS_NAMES

TOY = dict(zip(KERAS_NAMES, toys.idx_arrays(), strict=True))


@hypothesis.given(
    arrays.arrays(
        st.sampled_from(["?", "u1", "<i2", ">f4", "f8"]),
        arrays.array_shapes(min_dims=2, max_dims=4),
        elements={"min_value": 0, "max_value": 1},
    ),
    st.sampled_from([np.savez, np.savez_compressed]),
)
def test_an_npz_gives_back_what_was_saved(tmp_path_factory, x, save):
    path, y = tmp_path_factory.mktemp("npz") / "a b.npz", np.arange(len(x)).astype(str)
    save(path, X_train=x, y_train=y, X_test=np.asfortranarray(x), y_test=y[:, None], other=[None])
    for split in bj.load_dataset(path).splits.values():
        np.testing.assert_equal(tuple(split), (x.astype(np.float32), y))


def cifar_files(layout):
    """Each file's bytes, with all their images and fine labels."""
    rng, names = np.random.default_rng(0), layout.train + layout.test
    images = rng.integers(0, 256, (len(names), 2, 32, 32, 3), np.uint8)
    labels = [0, layout.classes - 1]

    def record(image, label):
        coarse = [19] * (layout.label_bytes - 1)
        return bytes([*coarse, label]) + b"".join(image[..., c].tobytes() for c in range(3))

    files = {n: b"".join(map(record, pair, labels)) for n, pair in zip(names, images, strict=True)}
    return files, images.reshape(-1, 32, 32, 3), labels * len(names)


def write_tar(path, layout, files, mode="w:gz"):
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{layout.folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize("source", cifar.VERSIONS)
@pytest.mark.parametrize("form", ["w:gz", "w", "unpacked"])
def test_cifar_in_the_official_layout(tmp_path, source, form):
    layout = cifar.VERSIONS[source]
    files, images, labels = cifar_files(layout)
    if form == "unpacked":
        (tmp_path / layout.folder).mkdir()
        for name, content in files.items():
            (tmp_path / layout.folder / name).write_bytes(content)
    else:
        write_tar(tmp_path / layout.archive, layout, files | {"readme.html": b"?"}, form)
    dataset = bj.load_dataset(source, tmp_path)
    np.testing.assert_equal(tuple(dataset.train), (images[:-2], labels[:-2]))
    np.testing.assert_equal(tuple(dataset.test), (images[-2:], labels[-2:]))


@pytest.mark.parametrize("source", cifar.VERSIONS)
def test_the_catalogue_has_cifars_archive(source, offline):
    with pytest.raises(bj.UserError, match="could not be downloaded"):
        bj.load_dataset(source)
    assert [url.rpartition("/")[2] for url in offline] == [cifar.VERSIONS[source].archive]


def write_valid(kind, folder):
    """A file, and how to load it."""
    if kind == "npz":
        np.savez_compressed(folder / "a.npz", **TOY)
        return folder / "a.npz", lambda: bj.load_dataset(folder / "a.npz")
    if kind == "idx":
        path = toys.write_idx(folder) / f"{toys.IDX_NAMES[0]}.gz"
        return path, lambda: bj.load_dataset("mnist", folder)
    layout = cifar.VERSIONS["cifar100"]
    path = write_tar(folder / layout.archive, layout, cifar_files(layout)[0])
    return path, lambda: bj.load_dataset("cifar100", folder)


@pytest.mark.parametrize("kind", ["npz", "idx", "cifar"])
@hypothesis.given(place=st.floats(0, 0.999), cut=st.booleans())
def test_a_damaged_file_is_refused_or_read_right(tmp_path_factory, kind, place, cut):
    path, load = write_valid(kind, tmp_path_factory.mktemp(kind))
    content, expected = bytearray(path.read_bytes()), fingerprint(load())
    index = int(place * len(content))
    content[index] ^= 0x55
    path.write_bytes(content[:index] if cut else content)
    try:
        assert fingerprint(load()) == expected
    except bj.UserError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("kind", ["npz", "idx", "cifar"])
@pytest.mark.parametrize(("size", "message"), [(2**30, "truncated"), (2**40, "the limit is")])
def test_a_header_that_claims_too_much_allocates_nothing(tmp_path, kind, size, message):
    path, load = write_valid(kind, tmp_path)
    if kind == "npz":
        header = {"descr": "|u1", "fortran_order": False, "shape": (size,)}
        with zipfile.ZipFile(path, "w") as archive:
            for name in KERAS_NAMES:
                with archive.open(f"{name}.npy", "w") as file:
                    np.lib.format.write_array_header_1_0(file, header)
    elif kind == "idx":
        path.write_bytes(struct.pack(">4I", 0x803, size // 1024, 32, 32))
    else:
        member = tarfile.TarInfo("train.bin")
        member.size = size
        path.write_bytes(member.tobuf() + bytes(1024))
    tracemalloc.start()
    with pytest.raises(bj.UserError, match=message):
        load()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TOY | {"y_train": TOY["y_train"].astype(object)}, "y_train in .* never unpickled"),
        ({"images": TOY["x_train"]}, r"needs x_train and y_train.* It holds \['images"),
        (TOY | {"x_val": TOY["x_test"]}, "one such pair each"),
        (TOY | {"x_test_2": TOY["x_test"], "y_test_2": TOY["y_test"]}, "one such pair each"),
        (TOY | {"val_images": TOY["x_test"]}, "val_images.npy, which is named as validation"),
    ],
)
def test_an_npz_that_cannot_serve(tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(bj.UserError, match=message):
        bj.load_dataset(tmp_path / "a.npz")


@pytest.mark.parametrize("form", ["npz", "npy"])
@pytest.mark.parametrize("splits", [["train"], ["train", "val"], ["train", "test", "dev"]])
def test_every_pair_of_arrays_is_read_as_its_split(tmp_path, form, splits):
    named = {}
    for number, split in enumerate(splits):
        named |= {f"X_{split}": np.full((2, 3), number), f"y_{split}": np.arange(2)}
    np.savez(tmp_path / "all.npz", **named)
    for name, array in named.items():
        np.save(tmp_path / name, array)
    data = bj.load_dataset(tmp_path / "all.npz" if form == "npz" else tmp_path)
    firsts = {name: x[0][0] for name, (x, _) in data.splits.items()}
    assert firsts == dict(zip(SPLIT_NAMES, range(len(splits)), strict=False))


@pytest.mark.parametrize("other", ["x_test.npy", "y_test.npy", "test.csv", "val/x.npy"])
def test_npy_files_beside_a_split_that_cannot_be_read_are_refused(tmp_path, other):
    for name in "x_train", "y_train":
        np.save(tmp_path / name, TOY[name])
    (tmp_path / other).parent.mkdir(exist_ok=True)
    (tmp_path / other).touch()
    with pytest.raises(bj.UserError, match=other.removesuffix(".npy")):
        bj.load_dataset(tmp_path)


@pytest.mark.parametrize("file_format", ["parquet", "array_record"])
def test_a_prepared_tfds_data_set_needs_no_tensorflow(tmp_path, file_format, monkeypatch):
    if file_format == "array_record":
        pytest.importorskip("array_record", reason="TFDS installs it only on Linux")
    import PIL.Image
    import tensorflow_datasets as tfds

    with tfds.core.registered.skip_registration():

        class ToyDigits(tfds.core.GeneratorBasedBuilder):
            name, VERSION = "toy_digits", tfds.core.Version("1.0.0")

            def _info(self):
                image = tfds.features.Image(shape=(4, 4, 1))
                label = tfds.features.ClassLabel(num_classes=10)
                return tfds.core.DatasetInfo(
                    builder=self,
                    features=tfds.features.FeaturesDict({"image": image, "label": label}),
                    supervised_keys=("image", "label"),
                    disable_shuffling=True,
                )

            def _split_generators(self, downloads):
                parts = {"train": "train", "test": "test", "validation": "train"}
                return {split: self._generate_examples(part) for split, part in parts.items()}

            def _generate_examples(self, split):
                for i, (x, y) in enumerate(zip(TOY[f"x_{split}"], TOY[f"y_{split}"], strict=True)):
                    yield i, {"image": PIL.Image.fromarray(x), "label": int(y)}

    ToyDigits(data_dir=tmp_path, file_format=file_format).download_and_prepare()
    dataset = bj.load_dataset("toy_digits", tmp_path)
    np.testing.assert_equal(tuple(dataset.test), (TOY["x_test"][..., None], TOY["y_test"]))
    np.testing.assert_equal(dataset.validation.y, TOY["y_train"])

    monkeypatch.setattr("bcl_jax.sources.tfds.find_spec", lambda name: None)
    if file_format == "parquet":
        assert fingerprint(bj.load_dataset("toy_digits", tmp_path)) == fingerprint(dataset)
    else:
        with pytest.raises(bj.UserError, match=r"only on Linux\. Delete .*toy_digits"):
            bj.load_dataset("toy_digits", tmp_path)


@pytest.mark.usefixtures("offline")
def test_tensorflow_sees_no_gpu_and_no_network_is_found_before_tfds_retries(monkeypatch):
    tensorflow = unittest.mock.Mock()
    monkeypatch.setattr("bcl_jax.sources.tfds.find_spec", lambda name: True)
    monkeypatch.setitem(sys.modules, "tensorflow", tensorflow)
    with pytest.raises(bj.UserError, match=r"(?s)no network.*prepare svhn_cropped"):
        bj.load_dataset("svhn_cropped")
    tensorflow.config.set_visible_devices.assert_called_once_with([], "GPU")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("svhn_cropped", r"bcl-jax\[tensorflow\]"),
        ("iris", r"bcl-jax\[tensorflow\]"),
        ("titanic", r"bcl-jax\[tensorflow\]"),
        ("oxford_flowers102", "image of oxford_flowers102 is not numbers of one shape"),
        ("cars196", "image of cars196 is not numbers of one shape"),
        ("dsprites", "no one input and label"),
        ("mnsit", "Did you mean mnist"),
        ("gs://a", "npz"),
    ],
)
@pytest.mark.usefixtures("offline")
def test_a_source_that_is_not_at_hand(source, message, monkeypatch):
    monkeypatch.setattr("bcl_jax.sources.tfds.find_spec", lambda name: None)
    with pytest.raises(bj.UserError, match=message):
        bj.load_dataset(source)
