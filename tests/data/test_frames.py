"""Data frames are read by column name, between splits, between tasks and after training."""

import numpy as np
import pandas as pd
import pyarrow
import pytest

import bcl_jax as bj
from bcl_jax.data import streams
from bcl_jax.data.building import append_to_past
from bcl_jax.data.dataset import fingerprint
from bcl_jax.sources.arrays import clean_inputs
from bcl_jax.sources.labels import align_labels

X = pd.DataFrame(np.arange(18.0).reshape(6, 3), columns=["age", "mass", "size"])
Y = np.array([0, 1, 2, 3, 3, 1])
WORDS = np.array(["ant", "bee", "cat", "dog"])
HOT = pd.get_dummies(WORDS[Y])
TARGETS = X[["age", "size"]]


def held_out_labels(train, test, **options):
    return bj.Dataset((X, train), (X[: len(test)], test), **options).test.y.tolist()


@pytest.mark.parametrize("dtype", [bool, int])
@pytest.mark.parametrize("names", [WORDS, np.arange(4), np.arange(1, 5), np.arange(4.0)], ids=str)
@pytest.mark.parametrize("present", [[0, 2, 3], [1, 2], [2, 2], [0]], ids=str)
def test_dummies_of_a_split_that_lacks_classes(names, present, dtype):
    train, test = (pd.get_dummies(names[y], dtype=dtype) for y in (Y, present))
    assert held_out_labels(train, test.iloc[:, ::-1]) == names[present].tolist()


@pytest.mark.parametrize("names", [WORDS, np.arange(4), np.arange(5, 9)], ids=str)
def test_dummies_in_one_split_and_labels_in_the_other(names):
    present = [1, 3]
    assert held_out_labels(names[Y], pd.get_dummies(names[present])) == names[present].tolist()
    assert held_out_labels(pd.get_dummies(names[Y]), names[present]) == names[present].tolist()


def test_classes_are_a_frames_column_names_or_an_arrays_column_numbers():
    for hot, labels in (HOT, WORDS[Y]), (HOT.to_numpy(), Y), (pd.get_dummies(Y + 1), Y + 1):
        assert fingerprint(bj.Dataset((X, hot), (X, hot))) == fingerprint(
            bj.Dataset((X, labels), (X, labels))
        )
    assert held_out_labels(HOT, pyarrow.Table.from_pandas(HOT)) == WORDS[Y].tolist()
    assert bj.Dataset((X, HOT), labels=HOT.columns[::-1]).head.labels == tuple(WORDS[::-1])


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (HOT, pd.get_dummies(["ant", "eel"]), "Label 'eel' is in the test labels"),
        (HOT, HOT.add_suffix("s"), "Label 'ants' is in the test labels"),
        (HOT, pd.get_dummies(["ant", " "]), "1 of the test labels is blank: missing"),
        (HOT, pd.get_dummies(["ant", None], dummy_na=True), "1 of the test labels .* missing"),
        (HOT, ["ant", "eel"], "Label 'eel' is in the test labels"),
        (HOT, np.eye(4), "Label 0 is in the test labels.* as one type"),
        (HOT, HOT.set_axis(list("aabc"), axis=1), "need a name each"),
        (pd.get_dummies(Y + 1), np.eye(4), "4 columns, but the classes run to 4"),
        (Y, pd.Series([1, None], dtype="Int64"), "1 of the test labels .* missing"),
        (Y, pd.Series([True, None], dtype="boolean"), "1 of the test labels .* missing"),
        (WORDS[Y], pd.Series(["ant", None], dtype="string"), "1 of the test labels .* missing"),
        (WORDS[Y], pd.Categorical(["ant", None]), "1 of the test labels .* missing"),
        (WORDS[Y], pd.Series(["ant", " "]), "1 of the test labels is blank"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_that_cannot_be_read(train, test, message):
    with pytest.raises(bj.UserError, match=message):
        held_out_labels(train, test)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X.rename(columns={"mass": "weight"}), "they lack 'mass' and have 'weight'"),
        (X.assign(legs=4), "they have 'legs'"),
        (X[["age", "mass", "size", "age"]], "repeat a name"),
        (X.assign(mass="heavy"), "Row 0 .* holds 'heavy' in 'mass'"),
        (
            X.astype("Int64").mask(X == 7),
            "Row 2 of the test inputs has nothing in the column 'mass'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inputs_that_cannot_be_read(x, message):
    with pytest.raises(bj.UserError, match=message):
        bj.Dataset((X, Y), (x, Y))


@pytest.mark.parametrize("names", [WORDS, np.arange(4), np.arange(1, 5)], ids=str)
def test_dummies_with_a_prefix_are_read_by_the_rest_of_their_names(names):
    test = pd.get_dummies(names[[3, 0, 2]], prefix="y").iloc[:, ::-1]
    assert held_out_labels(names[Y], test) == names[[3, 0, 2]].tolist()


def test_an_empty_column_for_missing_labels_is_harmless():
    assert held_out_labels(HOT, pd.get_dummies(["cat", "ant"], dummy_na=True)) == ["cat", "ant"]


def test_other_columns_of_a_numbered_frame_are_refused():
    wide = pd.DataFrame(np.arange(24.0).reshape(6, 4))
    with pytest.raises(bj.UserError, match="they lack '2' and have '3'"):
        bj.Dataset((wide[[0, 1, 2]], Y), (wide[[3, 1, 0]], Y))


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_a_column_that_float32_would_flatten_is_named(dtype):
    with pytest.warns(UserWarning, match="Column 1 of the (training|test) inputs varies too"):
        bj.Dataset(*[(X.assign(mass=(1_700_000_000 + Y).astype(dtype)), Y)] * 2)


def test_columns_without_names_are_taken_by_position():
    for bare in (X.to_numpy(), pd.DataFrame(X.to_numpy())):
        for train, test in (X, bare), (bare, X):
            dataset = bj.Dataset((train, Y), (test, Y))
            np.testing.assert_array_equal(dataset.test.x, X)
            assert dataset.columns.inputs == tuple(X)


def test_an_arrow_table_is_aligned_too():
    table = pyarrow.Table.from_pandas(X.iloc[:, ::-1])
    np.testing.assert_array_equal(bj.Dataset((X, Y), (table, Y)).test.x, X)


def test_regression_targets_are_aligned_unless_there_is_only_one():
    expected = TARGETS.to_numpy().tolist()
    assert held_out_labels(TARGETS, TARGETS.iloc[:, ::-1], regression=True) == expected
    assert held_out_labels(X[["age"]], X[["size"]], regression=True) == [[s] for _, s in expected]
    with pytest.raises(bj.UserError, match="lack 'size' and have 'mass'"):
        held_out_labels(TARGETS, X[["age", "mass"]], regression=True)


def rolled(frame):
    return frame[np.roll(frame.columns, 1)]


def sequel(first, second):
    """The second task, as a learner of the first is taught it later."""
    stream = bj.task_stream([first])
    past = streams.PastTasks(stream.heads, stream.sizes, stream.columns)
    return append_to_past(bj.task_stream([second]), past, 0)


@pytest.mark.parametrize("join", [lambda *tasks: bj.task_stream(tasks), sequel])
@pytest.mark.parametrize(("y", "regression"), [(HOT, False), (X, True)])
def test_a_later_task_is_aligned_to_the_first(join, y, regression):
    def task(x, y):
        return bj.Dataset((x[2:], y[2:]), (rolled(x)[2:], y[2:]), regression=regression)

    stream, expected = join(task(X, y), task(rolled(X), rolled(y))), join(task(X, y), task(X, y))
    assert streams.fingerprint(stream) == streams.fingerprint(expected)
    assert stream.columns == expected.columns
    with pytest.raises(bj.UserError, match="they lack 'age'"):
        join(task(X, y), task(X.drop(columns="age"), y))


def test_a_stream_has_what_aligns_new_examples():
    stream = bj.split_stream((X, HOT, X, HOT), 2)
    np.testing.assert_array_equal(clean_inputs(rolled(X), "inputs", stream.columns), X)
    for y in (pd.get_dummies(["dog", "bee"]), ["dog", "bee"]):
        assert align_labels(y, "labels", WORDS.tolist(), stream.columns).tolist() == [3, 1]
