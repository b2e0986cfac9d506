"""The scikit-learn estimators."""

import functools
import pickle

import numpy as np
import pytest
import toys
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import bcl_jax as bj
from bcl_jax.training.endless import TASK_FREE

SMALL = {"width": 32, "depth": 1, "memory_size": 120, "learning_rate": 0.01}
Classifier = functools.partial(bj.sklearn.ContinualClassifier, **SMALL)
Regressor = functools.partial(bj.sklearn.ContinualRegressor, **SMALL)
(X, Y), TEST = toys.blobs().train, toys.blobs().test


@pytest.mark.integration
@parametrize_with_checks([Classifier(), Regressor()])
def test_the_checks_of_scikit_learn(estimator, check):
    check(estimator)


@pytest.mark.integration
def test_the_defaults_learn_digits_two_at_a_time():
    x, test_x, y, test_y = train_test_split(*load_digits(return_X_y=True), random_state=0)
    model = bj.sklearn.ContinualClassifier()
    for task in range(5):
        model.partial_fit(x[y // 2 == task], y[y // 2 == task])
    assert model.score(test_x, test_y) > 0.88


@pytest.mark.parametrize("method", toys.first_tier("bcl_plus", *TASK_FREE[1:]))
def test_one_row_at_a_time_class_after_class_in_any_order(method):
    model, names = Classifier(method), np.array(["f", "a", "e", "b", "d", "c"])
    for row in np.argsort(Y, kind="stable"):
        model.partial_fit(X[[row]], [str(names[Y[row]])])
    assert model.classes_.tolist() == list("abcdef")
    assert model.score(TEST.x, names[TEST.y]) > 0.9
    shares = model.predict_proba(TEST.x)
    np.testing.assert_array_equal(model.classes_[shares.argmax(axis=1)], model.predict(TEST.x))


def test_later_calls_compile_nothing_and_do_not_grow():
    model = Classifier().partial_fit(X, Y)
    size = len(pickle.dumps(model))
    with toys.compilations(clear=False) as compiled:
        for call in range(1100):  # More than a stream may have tasks.
            model.partial_fit(X[: 1 + call % 3], Y[: 1 + call % 3])
    assert not compiled
    assert len(pickle.dumps(model)) <= size + 16


def test_a_late_rare_class_is_kept():
    model = Classifier().partial_fit(*(np.repeat(own[Y < 5], 20, axis=0) for own in (X, Y)))
    model.partial_fit(X[Y == 5][:10], Y[Y == 5][:10])
    for _ in range(10):
        model.partial_fit(X[Y < 5], Y[Y < 5])
    assert model.score(TEST.x[TEST.y == 5], TEST.y[TEST.y == 5]) == 1


def test_outputs_grow_and_keep_their_classes():
    y = np.arange(600) % 20
    x = np.eye(20)[y] + np.random.default_rng(0).normal(0, 0.05, (600, 20))
    model = Classifier().partial_fit(x[y >= 8], y[y >= 8]).partial_fit(x[y < 8], y[y < 8])
    assert model.score(x, y) > 0.95


def test_a_pickle_goes_on_alike_and_fit_starts_afresh():
    model = Classifier().partial_fit(X[Y < 4], Y[Y < 4], classes=[4])
    assert model.classes_.tolist() == [0, 1, 2, 3, 4]
    twins = model, pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(*(m.partial_fit(X, Y).predict_proba(TEST.x) for m in twins))
    fits = [m.fit(X[Y > 3], Y[Y > 3]).predict_proba(TEST.x) for m in (model, clone(model))]
    np.testing.assert_array_equal(*fits)


def test_confidence_is_near_the_accuracy_where_labels_are_noise():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 12)), rng.integers(2, size=400)
    assert Classifier().fit(x[:200], y[:200]).predict_proba(x[200:]).max(axis=1).mean() < 0.65


@pytest.mark.parametrize("first", [1, 0])
def test_a_class_that_was_announced_or_hardly_seen_leaves_the_confidence_right(first):
    model = Classifier().partial_fit(X[Y < 3], Y[Y < 3], classes=set(range(6)))
    assert len(model.classes_) == 6
    for label in range(3, 6):
        for part in np.split(X[label == Y], [1] * first):
            model.partial_fit(part, [label] * len(part))
    assert model.predict_proba(TEST.x).max(axis=1).mean() > model.score(*TEST) - 0.15


def test_columns_and_targets_that_start_constant_get_their_scale_later():
    x = np.random.default_rng(0).normal(size=(1000, 1))
    model = Regressor().partial_fit(np.zeros((100, 1)), np.zeros(100))
    assert model.partial_fit(1e-4 * x, 1e4 * x[:, 0]).score(1e-4 * x, 1e4 * x[:, 0]) > 0.9


def test_first_labels_of_two_types_are_refused():
    with pytest.raises(ValueError, match="Mix of"):
        Classifier().partial_fit(X[:1], ["a"]).partial_fit(X[:1], [1])


@pytest.mark.parametrize(
    "rows", [(X[:2, :5], Y[:2]), (X[:2] * np.nan, Y[:2]), (X[:2], ["a", "b"]), (X[:2], [0.5, 7])]
)
def test_a_refused_call_changes_nothing(rows):
    model = Classifier().partial_fit(X, Y)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=r"features|NaN|Mix "):
        model.partial_fit(*rows)
    assert pickle.dumps(model) == before


def test_grid_search_over_a_pipeline():
    grid = {"continualclassifier__epochs": [1, 20]}
    search = GridSearchCV(make_pipeline(StandardScaler(), Classifier()), grid, cv=2).fit(X, Y)
    assert search.best_params_ == {"continualclassifier__epochs": 20}


def test_the_regressor_keeps_an_earlier_range_in_any_units():
    x = np.linspace(-3, 3, 600)[:, None]
    y = np.hstack([1e6 + 1e4 * np.sin(x), 1e-3 * x])
    model = Regressor(epochs=100)
    for part in np.split(np.arange(600), 3):
        model.partial_fit(1e9 + x[part], y[part])
    assert model.score(1e9 + x, y) > 0.9
    with pytest.raises(bj.UserError, match="1 targets, but had 2"):
        model.partial_fit(x, y[:, 0])
