"""One data set, in any form and cut into files in any way, gives the same classes and arrays."""

import itertools
import tempfile
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pandas as pd
import pyarrow
import pytest
import toys
from PIL import Image

import bcl_jax as bj
from bcl_jax.data.building import append_to_past, join_datasets
from bcl_jax.data.labels import label_key
from bcl_jax.data.streams import PastTasks
from bcl_jax.sources.later import read_tasks, reading_after

ROWS = 24
RNG = np.random.default_rng(0)
CLASS = np.r_[0, 0, RNG.integers(0, 3, ROWS - 2)]
INPUTS = pd.DataFrame(
    {
        "mass": RNG.integers(0, 9000, ROWS) / 4 + 1000 * CLASS,
        "legs": RNG.integers(0, 9, ROWS),
        "tame": RNG.random(ROWS) < 0.5,
        "island": np.r_[["Dream", "Île 2"] * 2, RNG.choice(["Dream", "Île 2", None], ROWS - 4)],
    }
)
ARRAYS = np.float32(
    [*INPUTS.iloc[:, :3].T.to_numpy(), INPUTS.island == "Dream", INPUTS.island == "Île 2"]
).T
LABELS = {
    "words": ["old hen", "café, cat", 'the "dog"'],
    "whole numbers": [10, 2, -1],
    "fractions": [1.0, 1.5, 2.0],
    "codes": ["401", "other", "500"],
    "bools": [True, False, False],
}


def text_file(suffix, title="", **options):
    def write(frame, stem):
        if title:
            stem.with_suffix(suffix).write_text(title + frame.to_csv(**options), "utf-8-sig")
        else:
            frame.to_csv(stem.with_suffix(suffix), **options)
        return stem.with_suffix(suffix)

    return write


def other_file(suffix, method):
    def write(frame, stem):
        getattr(frame, method)(stem.with_suffix(suffix))
        return stem.with_suffix(suffix)

    return write


FILES = {
    "csv": text_file(".csv", index=False),
    "csv with row numbers": text_file(".csv", index_label="Unnamed: 0"),
    "continental csv": text_file(".csv", "Birds;;\n\n", sep=";", decimal=","),
    "packed tsv": text_file(".tsv.gz", sep="\t", na_rep="NA"),
    "xlsx": other_file(".xlsx", "to_excel"),
    "parquet": other_file(".parquet", "to_parquet"),
}
FORMS = FILES | {
    "frame": lambda frame, stem: frame,
    "nullable frame": lambda frame, stem: frame.convert_dtypes(),
    "arrow": lambda frame, stem: pyarrow.Table.from_pandas(frame),
    "pair": lambda frame, stem: (frame.drop(columns="label"), frame.label),
}


@st.composite
def cut_tables(draw, forms):
    """The labels, and each part's rows with its form. The first part has all the categories."""
    y = np.array(LABELS[draw(st.sampled_from(list(LABELS)))])[CLASS]
    frame, cuts = INPUTS.assign(label=y), draw(st.sets(st.integers(4, ROWS - 1), max_size=3))
    parts = []
    for start, end in itertools.pairwise([0, *sorted(cuts), ROWS]):
        columns = draw(st.permutations(frame.columns.tolist())) if start else frame.columns
        parts.append((frame[start:end][columns], draw(st.sampled_from(list(forms)))))
    return y, parts


def assert_same(x, labels, y):
    np.testing.assert_array_equal(x, ARRAYS)
    assert list(map(label_key, labels)) == list(map(label_key, y))
    assert len(set(labels)) == len(set(y))


def examples(stream):
    tasks = [toys.everything(task) for task in stream.train_tasks(put=lambda arrays: arrays)]
    labels = [h.labels[c] for h, task in zip(stream.heads, tasks, strict=True) for c in task.y]
    return np.concatenate([task.x for task in tasks]), labels


@hypothesis.settings(max_examples=40)
@hypothesis.given(cut_tables(FILES))
def test_shards_give_the_whole_data_set(case):
    y, parts = case
    with tempfile.TemporaryDirectory() as folder:
        stems = (Path(folder, f"train-{n}-of-{len(parts)}") for n in range(len(parts)))
        paths = [FILES[form](frame, next(stems)) for frame, form in parts]
        for data in bj.load_dataset(folder), bj.Dataset(paths):
            assert_same(data.train.x, data.train.y.tolist(), y)


@hypothesis.settings(max_examples=60)
@hypothesis.given(cut_tables(FORMS))
def test_tasks_give_the_whole_data_set_to_fit_to_learn_and_to_predict(case):
    y, parts = case
    with tempfile.TemporaryDirectory() as folder:
        tasks = [FORMS[form](part, Path(folder, str(n))) for n, (part, form) in enumerate(parts)]
        assert_same(*examples(bj.task_stream(tasks)), y)
        data = bj.load_dataset(tasks[0])
        inputs = [toys.read_like(data, t[0] if isinstance(t, tuple) else t) for t in tasks]
        x, labels, past = [], [], PastTasks()
        for task in tasks:
            reading = reading_after(past.heads, past.columns, ARRAYS[0]) if x else None
            stream = append_to_past(join_datasets(read_tasks([task], reading)), past, 0)
            past = PastTasks(past.heads + stream.heads, (), past.columns + stream.columns)
            x, labels = [*x, examples(stream)[0]], labels + examples(stream)[1]
    assert_same(np.concatenate(x), labels, y)
    np.testing.assert_array_equal(np.concatenate(inputs), ARRAYS)


def test_a_saved_learner_takes_every_form_at_every_entry(tmp_path):
    frame = INPUTS.assign(label=np.array(LABELS["fractions"])[CLASS])
    recipe = bj.Recipe(toys.SmallMLP, method=bj.slda)
    first = FILES["csv"](frame[CLASS != 1], tmp_path / "first")
    recipe.fit([first]).save(tmp_path / "learner")
    later = FILES["xlsx"](frame[CLASS > 0], tmp_path / "later")
    trained = recipe.load(tmp_path / "learner").learn([later], earlier_tests=[first])
    assert trained.labels() == (1, 2, 1.5) and trained.scores[1, 0] > 0.5
    predicted = trained.predict(ARRAYS)
    assert predicted.dtype == float and (accuracy := np.mean(predicted == frame.label)) > 0.6
    for form in FORMS.values():
        data = form(frame, tmp_path / "all")
        assert trained.evaluate(data).accuracy == accuracy
        assert trained.evaluate(bj.load_dataset(data)).accuracy == accuracy
        if not isinstance(data, tuple):
            for table in data, form(INPUTS, tmp_path / "unlabelled"):
                np.testing.assert_array_equal(trained.predict(table), predicted)


def photos(folder, mode, **classes):
    for name, level in classes.items():
        (folder / name).mkdir(parents=True)
        for number in range(2):
            Image.new("L", (4 + number, 6), level).convert(mode).save(
                folder / name / f"{number}.png"
            )
    return folder


def test_a_later_folder_is_read_as_the_first_was(tmp_path):
    colour = photos(tmp_path / "colour", "RGB", cat=10, dog=90)
    Image.new("RGB", (5, 5), "red").save(colour / "dog" / "red.png")
    grey, hens = (
        photos(tmp_path / "grey", "L", cat=10, owl=50),
        photos(tmp_path / "hens", "L", hen=7),
    )
    first = bj.load_dataset(colour, image_size=3)
    stream = bj.task_stream([first, hens, bj.load_dataset(grey, image_size=3)])
    x, labels = examples(stream)
    assert labels[5:] == ["hen", "hen", "cat", "cat", "owl", "owl"]
    assert x.shape == (11, 3, 3, 3) and x[5:, 1, 1, 2].tolist() == [7, 7, 10, 10, 50, 50]
    np.testing.assert_array_equal(toys.read_like(first, grey), x[7:])
    for unlabelled in hens / "hen", pd.Series(sorted(map(str, hens.glob("*/*")))):
        np.testing.assert_array_equal(toys.read_like(first, unlabelled), x[5:7])


def test_splits_may_be_files_but_none_is_passed_over_or_joined_to_another(tmp_path):
    frame = INPUTS.assign(label=CLASS)
    train, test = (FILES["csv"](frame, tmp_path / name) for name in ("train", "test"))
    for data in bj.Dataset(train, test), bj.Dataset((train, test)), bj.Dataset(tmp_path):
        np.testing.assert_array_equal(data.test.x, ARRAYS)
    with pytest.raises(bj.UserError, match="A list of files is one split"):
        bj.Dataset([train, test])
    with pytest.raises(bj.UserError, match="not 'train', 'holdout'"):
        bj.Dataset({"train": frame, "holdout": frame})


@pytest.mark.parametrize("name", ["MNIST", "Fashion-MNIST", "FashionMNIST"])
def test_a_standard_data_set_may_be_spelled_as_its_authors_do(name):
    sample = Path(bj.__file__).parent / "data" / "mnist_sample"
    assert bj.load_dataset(name, sample).train.x.shape == (6000, 28, 28)
