import gzip
import struct

import numpy as np
import pytest
import toys

import bcl_jax as bj


def assert_is_the_toy(dataset):
    for loaded, expected in zip([*dataset.train, *dataset.test], toys.idx_arrays(), strict=True):
        np.testing.assert_array_equal(loaded, expected)


@pytest.mark.parametrize("place", ["", "raw", "MNIST/raw"])
@pytest.mark.parametrize("spelling", ["-idx", ".idx"])
@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_every_usual_layout_gives_the_same_data(tmp_path, place, spelling, suffix, pack):
    toys.write_idx(tmp_path / place, lambda name: name.replace("-idx", spelling) + suffix, pack)
    assert_is_the_toy(bj.load_dataset("mnist", tmp_path))


def test_a_torchvision_root_never_gives_another_data_set(tmp_path):
    toys.write_idx(tmp_path / "FashionMNIST/raw")
    assert_is_the_toy(bj.load_dataset("fashion_mnist", tmp_path))
    with pytest.raises(bj.UserError, match="lacks train-images"):
        bj.load_dataset("mnist", tmp_path)


def test_the_environment_names_a_root_folder(tmp_path, monkeypatch):
    toys.write_idx(tmp_path / "kmnist")
    monkeypatch.setenv("BCL_JAX_DATA_DIR", str(tmp_path))
    assert_is_the_toy(bj.load_dataset("kmnist"))


IMAGES = toys.idx_bytes(toys.idx_arrays()[0])
PACKED = gzip.compress(IMAGES)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        (IMAGES[:-1], "truncated"),
        (IMAGES + b"\0", "too long"),
        (PACKED[:-20], "truncated"),
        (PACKED[:-8] + bytes(4) + PACKED[-4:], "CRC"),
        (b"<html>Not found, sorry</html>", "not an IDX file of images"),
        (toys.idx_bytes(toys.idx_arrays()[1]), "not an IDX file of images"),
        (struct.pack(">4I", 0x803, 2**31, 28, 28), "the limit is"),
        (toys.idx_bytes(toys.idx_arrays()[2]), "one label for each example"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named_with_its_cause(tmp_path, content, cause):
    (toys.write_idx(tmp_path) / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(bj.UserError, match=cause) as error:
        bj.load_dataset("mnist", tmp_path)
    assert str(tmp_path) in str(error.value)


def test_a_missing_file_is_named(tmp_path):
    (toys.write_idx(tmp_path) / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(bj.UserError, match=r"lacks t10k-labels-idx1-ubyte\."):
        bj.load_dataset("mnist", tmp_path)


def test_the_sample_is_balanced_real_mnist():
    sample = bj.load_dataset("mnist_sample")
    assert np.bincount(sample.train.y).tolist() == [600] * 10
    assert np.bincount(sample.test.y).tolist() == [200] * 10
    assert sample.train.y[:5].tolist() == [5, 0, 4, 1, 9]
    # The published normalisation of padded MNIST.
    moments = bj.split_stream(sample.padded(2), 5).moments(by="all_tasks")
    np.testing.assert_allclose(np.array(moments) / 255, [0.1, 0.2752], atol=2e-3)


def test_moments_come_from_the_training_data():
    train = bj.Split(np.array([[1.0, 3.0], [1.0, 3.0]]), np.zeros(2, int))
    assert bj.task_stream([(train, train._replace(x=100 * train.x))]).moments() == (2, 1)


def test_plain_pairs_serve_as_splits_but_vectors_cannot_be_padded():
    pair = [[1.0, 2.0], [3.0, 4.0]], [0, 1]
    dataset = bj.Dataset(pair, pair)
    assert bj.split_stream(dataset, 2).sizes == (1, 1)
    with pytest.raises(bj.UserError, match="Padding needs images"):
        dataset.padded(2)
