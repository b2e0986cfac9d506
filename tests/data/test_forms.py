"""Data as people have it gives its clean form, or a message that names the cause."""

import numpy as np
import pytest
import toys
from scipy import sparse

import bcl_jax as bj
from bcl_jax.data.preparation import check_new_classes

Y = np.array([0, 1, 2, 3, 3, 1])
X = np.arange(24, dtype=np.uint8).reshape(6, 2, 2)
WORDS = np.array(["ant", "bee", "cat", "dög"])
LABELS = {
    "sparse": (np.array([-1, 3, 7, 2**40])[Y], (-1, 3, 7, 2**40)),
    "strings": (WORDS[Y], tuple(WORDS)),
    "objects": (WORDS[Y].astype(object), tuple(WORDS)),
    "list": (WORDS[Y].tolist(), tuple(WORDS)),
    "bytes": (np.char.encode(WORDS[Y], "utf-8"), tuple(WORDS)),
    "numerals": (np.array(["8", "9", "10", "11"])[Y], ("8", "9", "10", "11")),
    "floats": (Y - 1.0, (-1, 0, 1, 2)),
    "halves": (Y.astype(np.float16), (0, 1, 2, 3)),
    "column": (Y[:, None], (0, 1, 2, 3)),
    "one-hot": (np.eye(4)[Y], (0, 1, 2, 3)),
    "one-hot bools": (np.eye(4, dtype=bool)[Y].tolist(), (0, 1, 2, 3)),
}


@pytest.mark.parametrize("form", LABELS)
def test_labels_in_any_form_give_the_same_tasks(form):
    y, labels = LABELS[form]
    stream, clean = (bj.split_stream((X, y, X, y), 2) for y in (y, Y))
    assert [head.labels for head in stream.heads] == [labels[:2], labels[2:]]
    np.testing.assert_equal(*([toys.everything(task) for task in s] for s in (stream, clean)))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (X.astype(np.float64), X.astype(np.float64)),
        (X.astype(np.int64), X),
        (X[..., None], X),
        (X.tolist(), X.astype(">f4")),
        (np.asfortranarray(X), X.astype(object)),
    ],
)
def test_inputs_in_any_form_reach_the_network_alike(train, test):
    stream = bj.task_stream([((train, Y), (test, Y))])
    seen = toys.problem_for(stream).inputs(toys.everything(next(stream.test_tasks())).x)
    np.testing.assert_allclose(seen.reshape(X.shape), (X - X.mean()) / X.std(), rtol=1e-6)


def test_bools_stay_small_and_a_constant_feature_is_harmless():
    x = np.array([[True, False], [True, True]])
    stream = bj.task_stream([(x, [False, True], x, [False, True])])
    assert (stream.example.dtype, stream.heads[0].labels) == (bool, (False, True))
    np.testing.assert_array_equal(stream.moments(per_channel=True), [[1, 0.5], [1, 0.5]])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, [0, 1, 2, 3, 3, 99], "Label 99 is in the test labels, but is not among the known"),
        (X, WORDS[Y], "Label 'ant' is in the test labels.* as one type"),
        (X, ["a", "", "a", "a", "a", "a"], "Row 1 of the test labels is blank: missing"),
        (X, np.array([b"a", b"a", b" \t"] * 2), "Row 2 of the test labels is blank: missing"),
        (X, np.ma.masked_equal(Y, 2), "Row 2 of the test labels is masked as missing"),
        (np.ma.masked_equal(X, 9), Y, "Row 2 of the test inputs is masked as missing"),
        (sparse.coo_array((6, 2**31)), Y, "sparse matrix of shape .*the limit is"),
        (X, np.eye(3)[Y % 3], "one-hot rows with 3 columns, but the classes run to 3"),
        (X, Y + 0.5, "Label 0.5 is in the test labels"),
        (X, np.where(Y == 2, np.nan, Y), "Row 2 of the test labels is nan"),
        (X, ["a", np.nan, "a", "a", "a", "a"], "Entry 1 of the test labels is nan"),
        (X, [0, 1, None, 0, 0, 0], "Entry 2 of the test labels is None"),
        (X, np.ones((6, 4)) / 4, "Row 0 of the test labels is not one-hot"),
        (X, np.eye(4)[Y] + np.eye(4)[Y - 1], "Row 0 .* several ones. Multi-label"),
        (X, [[0], [1, 2], [0], [0], [0], [0]], "Entry 0 of the test labels is a list. Multi-label"),
        (X, Y[:5], "one label for each example"),
        (X / 255, Y, "test inputs are float32 from 0 to 0.09.*other inputs are uint8"),
        (X.reshape(6, 4), Y, r"shape \(4,\) each, but the training inputs \(2, 2\)"),
        (np.where(X == 9, np.nan, X), Y, "Row 2 of the test inputs holds NaN"),
        (X * 1e300, Y, "Row 0 of the test inputs holds NaN or infinity, as float32"),
        ([[1, 2], [3]], [0, 1], "in one shape for all"),
        (X * 1j, Y, "real numbers"),
        (X[:0], Y[:0], "at least one example"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_is_named(x, y, message):
    with pytest.raises(bj.UserError, match=f"Task 2: .*{message}"):
        bj.task_stream([(X, Y, X, Y), (X, Y, x, y)])


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (WORDS[Y], Y, "Label 0 is in the test labels.*'ant'.* as one type"),
        (np.eye(4)[Y], np.eye(3)[Y % 3], "3 columns, but the training labels have 4"),
        (np.eye(4)[Y], np.eye(5)[Y], "5 columns, but the training labels have 4"),
    ],
)
def test_splits_whose_labels_are_encoded_differently(train, test, message):
    with pytest.raises(bj.UserError, match=message):
        bj.Dataset((X, train), (X, test))


def test_one_hot_rows_may_widen_from_task_to_task_and_have_fewer_columns_than_labels():
    tasks = [(X[:2], y, X[:2], y) for y in (np.eye(2), np.eye(4)[2:])]
    assert [head.labels for head in bj.task_stream(tasks).heads] == [(0, 1), (2, 3)]
    assert bj.Dataset(*[(X[:2], np.eye(2))] * 2, labels=range(4)).test.y.tolist() == [0, 1]


def test_every_form_of_a_task_serves_also_from_a_generator():
    keras = dict(x_train=X, y_train=Y, x_test=X[:2], y_test=Y[:2])  # noqa: C408
    forms = [keras, tuple(keras.values()), ((X, Y), (X[:2], Y[:2])), bj.Dataset((X, Y), (X, Y))]
    assert bj.task_stream(form for form in forms).sizes == (6,) * 4
    for tasks, message in [([(X, Y, X)], "training and test"), (forms[-1], "list of tasks")]:
        with pytest.raises(bj.UserError, match=message):
            bj.task_stream(tasks)


def test_images_with_their_channels_first_are_not_padded_or_turned():
    dataset = bj.Dataset(*[(np.zeros((2, 3, 8, 8)), [0, 1])] * 2)
    for use in (lambda: dataset.padded(1), lambda: bj.rotated_stream(dataset, 2)):
        with pytest.raises(bj.UserError, match="moveaxis"):
            use()


def images(shape, dtype):
    x = np.random.default_rng(0).integers(0, 256, (2, *shape)).astype(dtype)
    return x, bj.task_stream([(x, [0, 1], x, [0, 1])])


@pytest.mark.parametrize(
    ("shape", "dtype", "channels"),
    [
        ((8, 8, 3), float, 3),
        ((8, 8, 1), float, 1),
        ((8, 8), np.uint8, 1),
        ((3, 3, 16), float, 16),
        ((8, 6), float, 6),
        ((8, 1, 8), float, 8),
    ],
)
def test_per_channel_finds_the_channels(shape, dtype, channels):
    x, stream = images(shape, dtype)
    x = x.reshape(-1, channels)
    np.testing.assert_allclose(stream.moments(per_channel=True), [x.mean(0), x.std(0)])


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        *(((channels, 28, 28), "moveaxis") for channels in (1, 2, 3, 4, 13)),
        ((3, 8, 6), "moveaxis"),
        ((8, 8), "grey images or sequences"),
    ],
)
def test_per_channel_never_takes_an_images_columns_for_channels(shape, message):
    with pytest.raises(bj.UserError, match=message):
        bj.Recipe(per_channel=True).problem(images(shape, float)[1])


@pytest.mark.parametrize("tasks", ["ab ac", "ab cd ab", "ab abc", "ab ab"])
def test_a_scenario_with_two_outputs_for_one_label_is_refused_with_a_remedy_that_works(tasks):
    stream = bj.task_stream((X[: len(y)], list(y)) * 2 for y in tasks.split())
    with pytest.raises(bj.UserError, match=r"shared_labels=True, or by Recipe\.problem"):
        bj.Scenario("class", stream.heads).check(stream.heads)
        check_new_classes(stream)
    assert bj.Recipe().problem(stream).scenario.outputs == len(set(tasks) - {" "})


def test_a_label_that_comes_back_must_keep_its_meaning():
    def heads(labels=None):
        pairs = [(X[:3], ["a", "b", "c"]), (X[:2], ["a", "c"])]
        return bj.task_stream(bj.Dataset(pair, pair, labels=labels) for pair in pairs).heads

    for kind, message in ("domain", "'c'.*different outputs"), ("class", "'a'.*shared_labels"):
        with pytest.raises(bj.UserError, match=message):
            bj.Scenario(kind, heads()).check(heads())
    bj.Scenario("task", heads()).check(heads())
    bj.Scenario("domain", heads("abc")).check(heads("abc"))
