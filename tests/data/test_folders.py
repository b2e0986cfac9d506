"""Whatever looks like data in a folder is listed as its split, or the folder is refused."""

import os

import pytest

from bcl_jax import UserError
from bcl_jax.sources.folders import list_images, list_tables, named_split


def touch(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("training", "train Training seg_train trainset TrainData train-00000-of-00002"),
        ("test", "test1 TEST testset testSet test_images"),
        ("validation", "dev devset val valid eval validation_set"),
        (None, "train_val trainval contest device invalid data"),
    ],
)
def test_names_of_splits(split, names):
    assert set(map(named_split, names.split())) == {split}


@pytest.mark.parametrize(
    ("splits", "others"),
    [
        (["train.csv", "dev.csv"], "README.md NOTICE train.py ~$train.xlsx .test.csv"),
        (["train.csv.gz", "testset.xlsx", "dev.tsv"], ""),
        (["train.csv", "test.csv"], "sample_submission.csv train.csv.zip test.json"),
        (["train.csv", "test.csv"], "runs/test1/curves.csv runs/table.csv"),
        (["submission.csv"], "notes.txt"),
        (["data/train-00000-of-00001-ab.parquet", "data/test-00000-of-00001.parquet"], "README.md"),
        (["train/a.csv", "test/2024/a.csv"], ""),
        (["train.csv", "more/test.csv"], ""),
        ([" ".join(f"train-{n}-of-11.csv" for n in range(1, 12))], ""),
    ],
)
def test_tables_are_listed_by_split(tmp_path, splits, others):
    found = list_tables(touch(tmp_path, " ".join([*splits, others])), labelled=False)
    assert list(found) == ["training", "test", "validation"][: len(splits)]
    assert list(found.values()) == [[tmp_path / name for name in own.split()] for own in splits]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.csv holdout.csv", "holdout.csv belongs to no one split"),
        ("train.csv train_val.csv", "train_val.csv belongs to no one split"),
        ("january.csv february.csv", "belongs to no one split"),
        ("data/train.csv data/extra.csv", "extra.csv belongs to no one split"),
        ("train.csv val.csv dev.csv", "both hold one split"),
        ("train.csv train.parquet", "both hold one split"),
        ("train.csv train-0-of-1.csv", "both hold one split"),
        ("train.csv dev.jsonl", "dev.jsonl, which is named as validation data"),
        ("train.csv x_test.npy", "x_test.npy, which is named as test data"),
        ("test.csv", "no data for training"),
        ("train-00000-of-00003.csv train-00002-of-00003.csv", r"of 3 shards.*\[0, 2\]"),
        ("train-00001-of-00003.csv train-00002-of-00003.csv", r"of 3 shards.*\[1, 2\]"),
        ("part-00000-of-00002.csv", r"of 2 shards.*\[0\]"),
        ("train-0-of-2.csv train-0-of-2.parquet", r"of 2 shards.*\[0, 0\]"),
        ("train-0-of-2.csv train-1-of-3.csv", "Give each shard once"),
    ],
)
def test_tables_in_doubt_are_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        list_tables(touch(tmp_path, names), labelled=True)


def test_tables_beside_folders_of_images_are_the_data_only_with_a_named_label(tmp_path):
    touch(tmp_path, "index.csv cat/1.png dog/1.png")
    assert list_tables(tmp_path, labelled=False) == {}
    assert list_tables(tmp_path, labelled=True) == {"training": [tmp_path / "index.csv"]}


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("emu/1.png", [["emu"]]),
        ("freight_train/1.png", [["freight_train"]]),
        ("freight_train/1.png test_tube/1.png", [["freight_train", "test_tube"]]),
        ("bus/red/1.png train/1.png labels.csv", [["bus", "train"]]),
        ("train_set/a/1.png dev/b/1.png notes/c.md", [["a"], ["b"]]),
        ("train/a/1.png test/1.png seg_pred/1.png", [["a"]]),
        ("seg_train/a/1.png seg_test/b/1.png train.csv test.csv", [["a"], ["b"]]),
    ],
)
def test_images_are_listed_by_split(tmp_path, names, labels):
    assert [own for _, own in list_images(touch(tmp_path, names)).values()] == labels


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("bus/a/1.png car/a/1.png freight_train/a/1.png", "rename freight_train"),
        ("freight_train/a/1.png test_tube/a/1.png", "splits or classes"),
        ("freight_train/a/1.png freight_train/b/1.png", "splits or classes"),
        ("train/a/1.png holdout/a/1.png", "splits or classes"),
        ("train/a/1.png val/a/1.png dev/a/1.png", "splits or classes"),
        ("train/1.png test/1.png extra/1.png", "splits or classes"),
        ("cat/1.png dog/1.png 2.png", "2.png is in no class's folder"),
        ("train/cat/1.png train/2.png", "2.png is in no class's folder"),
        ("cat/train/1.png cat/test/1.png", "cat holds splits"),
        ("cat/1.png dog/1.png test.zip", "test.zip, which is named as test data"),
    ],
)
def test_images_in_doubt_are_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        list_images(touch(tmp_path, names))


def test_classes_whose_names_are_not_utf_8_stay_apart(tmp_path):
    names = [os.fsdecode(name) for name in (b"caf\xe8", b"caf\xe9")]
    try:
        touch(tmp_path, " ".join(f"{name}/1.png" for name in names))
    except OSError:
        pytest.skip("This file system takes only UTF-8.")
    assert list_images(tmp_path)["training"][1] == names
