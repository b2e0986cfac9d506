"""The methods without gradients equal NumPy, in float64, on all the examples at once."""

import functools

import jax
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj
from bcl_jax.methods import closed_form
from bcl_jax.methods.ranpac import _search_is_due, best_power

RNG = np.random.default_rng(0)
# Class 0 spans two chunks. The offset makes G as badly conditioned as real features do.
Y = RNG.permutation(np.repeat(np.arange(4), [600, 40, 25, 7]))
X = (5 + RNG.normal(size=(4, 6))[Y] + RNG.normal(size=(len(Y), 6))).astype(np.float32)
QUERIES, HOT = X[::30] + np.float32(0.1), np.eye(4)[Y]
MEANS = HOT.T @ X.astype(float) / HOT.sum(0)[:, None]
RANPAC = functools.partial(bj.ranpac, width=200)


def pair(rows):
    return X[rows], Y[rows]


def fit(method, rows=Y < 2, **fields):
    """Two tasks, of which the second arrives later."""
    recipe = bj.Recipe(method=method, normalize=False, **fields)
    return recipe.fit([(pair(rows), pair(rows))]).learn([pair(~rows)])


def logits(trained):
    columns = [trained.output_labels().index(label) for label in range(4)]
    return trained.outputs(QUERIES)[:, columns]


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def hidden(trained, x):
    return np.maximum(x.astype(float) @ np.asarray(trained.state.projection.matrix), 0)


def ridge_regression(h, y, ridge):
    return np.linalg.solve(h.T @ h + ridge * np.eye(h.shape[1]), h.T @ y)


def test_ncm_gives_the_cosine_with_each_class_mean():
    np.testing.assert_allclose(logits(fit(bj.ncm)), unit(QUERIES) @ unit(MEANS).T, atol=1e-6)


def test_slda_is_lda_although_classes_come_back_and_epochs_repeat():
    residuals = X - MEANS[Y]
    sigma = residuals.T @ residuals / len(Y)
    kernel = MEANS @ np.linalg.inv(0.9 * sigma + 0.1 * sigma.diagonal().mean() * np.eye(6))
    trained = fit(functools.partial(bj.slda, shrinkage=0.1), np.arange(len(Y)) < 90, epochs=3)
    expected = QUERIES @ kernel.T - 0.5 * (kernel * MEANS).sum(1)
    np.testing.assert_allclose(logits(trained), expected, rtol=1e-5)


def nearest_in_float64(method, x, queries):
    """The logits less their largest, from differences alone."""
    x, queries = x.astype(float), queries.astype(float)
    means = HOT.T @ x / HOT.sum(0)[:, None]
    if method is bj.ncm:
        gaps, metric = unit(queries)[:, None] - unit(means), np.eye(6)
    else:
        sigma = (x - means[Y]).T @ (x - means[Y]) / len(Y)
        shrunk = (1 - 1e-4) * sigma + 1e-4 * sigma.diagonal().mean() * np.eye(6)
        gaps, metric = queries[:, None] - means, np.linalg.inv(shrunk)
    scores = -0.5 * ((gaps @ metric) * gaps).sum(2)
    return scores - scores.max(1, keepdims=True)


OFFSETS = {
    "year": lambda x, y: np.insert(x[:, 1:], 2, 2024, axis=1),
    "timestamp": lambda x, y: np.insert(x[:, 1:], 2, 1.7e9, axis=1),
    "each task's day": lambda x, y: np.insert(x[:, 1:], 2, 19000.1 + 365 * (y // 2), axis=1),
    "all columns": lambda x, y: x + np.float32(1000),
}


@pytest.mark.parametrize("offset", toys.first_tier(*OFFSETS))
@pytest.mark.parametrize("method", [bj.slda, bj.ncm])
def test_features_far_from_the_origin_are_classified_as_in_float64(method, offset):
    x, first = OFFSETS[offset](X, Y), Y < 2
    trained = bj.Recipe(method=method, normalize=False).fit(
        [(x[own], Y[own]) for own in (first, ~first)]
    )
    found, expected = trained.outputs(x), nearest_in_float64(method, x, x)
    assert np.mean(found.argmax(1) == expected.argmax(1)) > 0.995
    if method is bj.slda:
        np.testing.assert_allclose(*map(jax.nn.softmax, (found, expected)), atol=1e-3)


def test_a_saved_head_that_was_solved_about_a_distant_origin_keeps_its_logits():
    means = np.float32([[1000, 0], [1000, 2]])
    head = closed_form.LinearHead(means, -0.5 * np.square(means).sum(1))
    logits = jax.jit(closed_form._nearest_mean_logits)(means, means, head, np.ones(2, bool))
    np.testing.assert_array_equal(logits, means @ means.T + head.bias)


@pytest.mark.integration
@pytest.mark.parametrize("offset", ["year", "all columns"])
def test_ranpac_is_ridge_regression_far_from_the_origin(offset):
    x, first = OFFSETS[offset](X, Y), Y < 2
    recipe = bj.Recipe(method=functools.partial(RANPAC, ridge=100.0), normalize=False)
    trained = recipe.fit([(x[own], Y[own]) for own in (first, ~first)])
    h = hidden(trained, x)
    np.testing.assert_allclose(trained.outputs(x), h @ ridge_regression(h, HOT, 100), atol=1e-3)


def test_ranpac_is_ridge_regression_where_plain_float32_is_not():
    trained = fit(functools.partial(RANPAC, ridge=0.1))
    h, queries = hidden(trained, X), hidden(trained, QUERIES)
    expected = queries @ ridge_regression(h, HOT, 0.1)
    np.testing.assert_allclose(logits(trained), expected, atol=1e-3)
    single = h.astype(np.float32)
    plain = np.linalg.solve(single.T @ single + np.float32(0.1) * np.eye(200, dtype="f"), h.T @ HOT)
    assert np.abs(queries @ plain - expected).max() > 1e-3


@pytest.mark.integration
def test_ranpac_fits_all_examples_at_the_ridge_that_it_chose():
    trained = fit(RANPAC)
    head = ridge_regression(hidden(trained, X), HOT, float(trained.state.projection.ridge))
    np.testing.assert_allclose(logits(trained), hidden(trained, QUERIES) @ head, atol=1e-3)


def test_the_ridge_is_the_best_on_examples_that_its_head_never_saw():
    h = np.maximum((X - 5.0) @ np.random.default_rng(1).normal(size=(6, 400)), 0)
    held = (np.arange(len(Y)) % 5 == 0) | (Y == 3)  # One class is held out whole.
    ridges = np.mean(np.sum(h**2, axis=0)) * 10.0 ** np.arange(-4, 2)
    errors = [
        np.sum((h[held] @ ridge_regression(h[~held], HOT[~held], ridge) - HOT[held]) ** 2)
        for ridge in ridges
    ]
    assert 0 < np.argmin(errors) < 5

    @jax.jit
    def chosen(h, start):
        empty = closed_form.Moments(np.zeros(4), np.zeros((4, 400)), np.zeros((400, 400)))
        moments = empty.in_blocks().add(h, Y, np.ones(len(Y))).whole()
        return best_power(moments, h, Y, held.astype(float), start)

    assert {float(chosen(h, start)) for start in range(-4, 2)} == {np.argmin(errors) - 4}
    assert list(jax.vmap(chosen, (None, 0))(h, np.array([-4, 1]))) == [np.argmin(errors) - 4] * 2


def test_the_ridge_of_a_clean_task_does_not_stay_for_a_noisy_one():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 3))
    y = np.where(np.arange(len(x)) < 300, x[:, 0] > 0, rng.random(len(x)) < 0.5).astype(int)
    x[:300, 0] = 4 * y[:300] - 2  # A linear fit is then exact.
    first = bj.Recipe(method=RANPAC, scenario="domain", normalize=False).fit([(x[:300], y[:300])])
    before, after = (
        np.log10(own.state.projection.ridge / np.square(hidden(own, seen)).sum(0).mean())
        for own, seen in ((first, x[:300]), (first.learn([(x[300:], y[300:])]), x))
    )
    assert before < -1.9 and after > before + 0.9


def test_the_usual_ridge_stays_until_the_examples_more_than_double_or_reach_a_power_of_four():
    counts = np.array([[0, 3], [300, 600], [300, 601], [1000, 1024], [1024, 2000]], np.float32)
    due = jax.vmap(_search_is_due, (None, 0, 0))(-1.0, *counts.T)
    assert due.tolist() == [True, False, True, True, False]


def test_a_scatter_of_several_blocks_is_whole_and_takes_half_its_size_in_a_file(tmp_path):
    method = functools.partial(bj.ranpac, width=1100, ridge=1.0)
    trained = bj.Recipe(toys.SmallMLP, method=method, normalize=False).fit([(X, Y)])
    h, scatter = hidden(trained, X), np.asarray(trained.state.moments.scatter)
    residuals = h - (HOT.T @ h / HOT.sum(0)[:, None])[Y]
    np.testing.assert_allclose(scatter, residuals.T @ residuals, atol=1e-5 * scatter.max())
    trained.save(path := tmp_path / "learner")
    assert path.stat().st_size < 0.55 * scatter.nbytes
    np.testing.assert_array_equal(bj.load(path, model=toys.SmallMLP).state.moments.scatter, scatter)


def test_from_model_reads_the_last_hidden_layer():
    trained = fit(functools.partial(bj.ncm, from_model=True), model=toys.SmallMLP)
    layer = trained.weights.params["hidden_0"]
    train, queries = (
        np.maximum(x @ layer["kernel"].T + layer["bias"][None], 0) for x in (X, QUERIES)
    )
    np.testing.assert_allclose(logits(trained), unit(queries) @ unit(HOT.T @ train).T, atol=1e-6)


def test_a_grid_varies_the_ridge_under_vmap():
    recipe = bj.Recipe(method=functools.partial(bj.ranpac, width=20, ridge=1.0), normalize=False)
    outcome = recipe.sweep([((X, Y), (X, Y))], grid={"method.ridge": [100.0, 1e4]})
    for run, ridge in enumerate([100.0, 1e4]):
        trained = outcome.trained(run)
        expected = hidden(trained, QUERIES) @ ridge_regression(hidden(trained, X), HOT, ridge)
        np.testing.assert_allclose(logits(trained), expected, atol=1e-4)


def test_token_ids_are_no_features():
    stream = bj.task_stream([bj.Dataset(*[([[1], [2]], [0, 1])] * 2, tokens=True)])
    with pytest.raises(bj.UserError, match="needs features, not token ids"):
        bj.slda(bj.Recipe(toys.BagOfWords).problem(stream), optax.sgd(1))
