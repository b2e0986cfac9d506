"""One label is one class in every file of a stream, and a measurement is no class."""

import numpy as np
import pandas as pd
import pytest

import bcl_jax as bj
from bcl_jax.experiment.build import load_data

RNG = np.random.default_rng(0)


@pytest.fixture
def files(tmp_path):
    def files(*months):
        paths = [tmp_path / f"{number}.csv" for number in range(len(months))]
        for path, labels in zip(paths, months, strict=True):
            frame = pd.DataFrame({"a": RNG.normal(size=len(labels)), "label": labels})
            frame.to_csv(path, index=False)
        return paths

    return files


@pytest.mark.parametrize(
    ("first", "second", "classes"),
    [
        (["1.0", "1.5", "2.0"], ["1.0", "2.0"], [1, 1.5, 2]),
        (["1", "2"], ["1,5", "2,0"], [1, 2, 1.5]),
        (["401", "other"], ["401", "500"], ["401", "other", "500"]),
        (["401", "500"], ["401", "other"], [401, 500, "other"]),
        (["007", "010"], ["7", "10"], ["007", "010"]),
        (["True", "False"], ["TRUE", "maybe"], [False, True, "maybe"]),
        (["Old hen", "café"], ["old  HEN", "cafe\u0301"], ["Old hen", "café"]),
        (["1.1", "1.10", "x"], ["1.10"], ["1.1", "1.10", "x"]),
        (["1.1", "1.2", "x"], ["1.10", "y"], ["1.1", "1.2", "x", "1.10", "y"]),
        (["+1", "-1"], ["1", "-1"], ["+1", "-1"]),
        ([2**55, 2**55 + 1], [2**55 + 1], [2**55, 2**55 + 1]),
    ],
    ids=str,
)
def test_a_later_file_has_the_classes_of_the_first(files, first, second, classes):
    paths = files(first, second)
    heads = bj.task_stream(paths).heads
    assert list(dict.fromkeys(label for head in heads for label in head.labels)) == classes
    if second != ["1.10"]:  # Read alone, that is the number 1.1.
        heads = bj.task_stream(map(bj.load_dataset, paths)).heads
        assert len({label for head in heads for label in head.labels}) == len(classes)


def test_arrays_are_matched_as_tables_are_but_listed_classes_and_letters_stay_apart():
    x = np.arange(3)
    heads = bj.task_stream([(x, ["Cat", "cat ", "Cat"]), (x, ["CAT", "a", "A"])]).heads
    assert [head.labels for head in heads] == [("Cat",), ("A", "Cat", "a")]
    listed = bj.Dataset((x, ["Polish", "polish", "Polish"]), labels=["Polish", "polish"])
    assert bj.task_stream([(x, ["polish"] * 3), listed]).heads[1].labels == ("Polish", "polish")
    assert bj.Dataset((x, ["1", "2", "3"]), (x, [3, 2, 1])).test.y.tolist() == ["3", "2", "1"]
    tenths = np.array([0.1, 0.2, 0.1])
    assert bj.Dataset((x, tenths), (x, np.float32(tenths))).head.labels == (0.1, 0.2)


@pytest.mark.parametrize(
    ("months", "message"),
    [
        ([["1.1", "1.10"]], "'1.1' and '1.10' could be one class or two"),
        ([["y", "n"], ["Y"]], "'y' and 'Y' could be one class or two"),
        ([["[1, 1, 0]", "[0, 1, 0]"]], "Multi-label"),
        ([["1", "2", "NA"]], "Row 4 .* nothing in the column 'label'"),
        ([[*(f"{n}.5" for n in range(20)), "error"]], "Row 22 .* holds 'error'"),
        ([[f"{n}.5 °C" for n in range(20)]], "Row 2 .* no number"),
        ([np.arange(200) % 100 * 25], "regression=True .* regression=False"),
    ],
)
def test_labels_in_doubt_are_refused(files, months, message):
    with pytest.raises(bj.UserError, match=message):
        bj.task_stream(files(*months))


def test_a_measurement_is_a_regression_also_where_a_later_file_has_whole_numbers(files):
    degrees = RNG.normal(20, 5, 40).round(1)
    stream = bj.task_stream(files(degrees, [20, 21]))
    assert stream.metrics == ("mse", "mse")
    assert bj.Recipe().problem(stream).scenario.kind == "domain"
    assert bj.Dataset((degrees, degrees)).head.regression
    np.testing.assert_array_equal(
        bj.load_dataset(*files(degrees)).train.y[:, 0], np.float32(degrees)
    )


def test_regression_settles_numbers_in_python_and_in_a_config(files):
    (path,) = files(np.arange(120) % 60 * 25)
    assert bj.load_dataset(path, regression=True).head.regression
    assert bj.load_dataset(path, regression=False).head.size == 60
    config = bj.make_config("er", {"data.source": str(path), "data.regression": True})
    assert load_data(config)[0].head.regression
    assert bj.load_dataset(*files(["1.1", "1.10"]), regression=False).head.labels == ("1.1", "1.10")


@pytest.mark.parametrize("number", ["2.0", "1.50"])
def test_the_files_of_one_split_are_typed_together(files, number):
    assert bj.Dataset(files([number, "x"], [number, "3"])).head.labels == (number, "3", "x")


def test_codes_that_were_declared_classes_stay_classes(files):
    first, later = files(*([f"{start + n}.1" for n in range(20)] for start in (100, 200)))
    stream = bj.task_stream([bj.load_dataset(first, regression=False), later])
    assert [head.labels[0] for head in stream.heads] == ["100.1", "200.1"]


def test_numbered_names_are_classes(files):
    names = [f"1.{n} {letter}" for n, letter in enumerate("abcdefghijkl")]
    assert bj.load_dataset(*files(names)).head.size == 12
