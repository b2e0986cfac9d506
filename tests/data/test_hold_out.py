"""Held-out examples are no copies of training examples, and keep their side as data grows."""

import numpy as np
import pandas as pd
import pytest

import bcl_jax as bj
from bcl_jax.experiment.build import load_data

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(510, 3)).astype(np.float32), RNG.integers(0, 3, 510)


def rows(x):
    return {row.tobytes() for row in x}


@pytest.mark.parametrize("y", [Y, X[:, 0]], ids=["classes", "regression"])
def test_copies_stay_on_one_side(y):
    copies = RNG.permutation(300) % 100
    data = bj.Dataset((X[copies], y[copies]), test_fraction=0.2).with_validation(0.1)
    assert [len(split.y) for split in data.splits.values()] == [216, 60, 24]
    assert sum(len(rows(split.x)) for split in data.splits.values()) == 100


def table(count):
    """The last rows bring a category of their own, and so a column."""
    words = np.where(np.arange(count) < 505, "old", "new")
    return pd.DataFrame({"a": X[:count, 0], "word": words, "label": Y[:count]})


def tokens(count):
    """The last rows are longer, and so pad the others."""
    return [[n] * (1 + n // 505) for n in range(count)], Y[:count]


@pytest.mark.parametrize("form", [lambda count: (X[:count], Y[:count]), table, tokens])
def test_nearly_all_rows_keep_their_side_when_some_are_added(form):
    options = {"test_fraction": 0.2, "tokens": form is tokens}
    before, after = (bj.Dataset(form(count), **options) for count in (500, 510))
    assert len(rows(before.train.x[:, 0]) & rows(after.test.x[:, 0])) <= 3


def test_the_order_of_the_rows_changes_no_side():
    ways = (bj.Dataset((X[::step], Y[::step]), test_fraction=0.2) for step in (1, -1))
    assert rows(next(ways).test.x) == rows(next(ways).test.x)


def test_a_class_of_copies_is_only_trained_on_unless_all_classes_are_such():
    data = bj.Dataset(([1, 2, 3, 9, 9, 9], list("aaabbb")), test_fraction=0.3)
    assert data.test.y.tolist() == ["a"]
    data = bj.Dataset(([1, 1, 1, 9, 9, 9], list("aaabbb")), test_fraction=0.3)
    assert data.test.y.tolist() == ["a", "b"]


def test_a_config_draws_by_content_unless_it_says_otherwise(tmp_path):
    table(500).to_csv(tmp_path / "a.csv")
    data = bj.load_dataset(tmp_path / "a.csv")
    for setting, by in (None, "content"), ("position", "position"):
        settings = {"data.source": str(tmp_path / "a.csv"), "data.hold_out": setting}
        (loaded,) = load_data(bj.make_config("er", settings))
        np.testing.assert_array_equal(loaded.test.x, data.with_test(0.2, by).test.x)
