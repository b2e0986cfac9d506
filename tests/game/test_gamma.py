import jax
import numpy as np
import pytest

import bcl_jax as bj


@pytest.mark.parametrize(
    ("gamma", "task", "expected"),
    [
        ("equal", 2, [1 / 3, 1 / 3, 1 / 3, 0]),
        ("half", 0, [1, 0, 0, 0]),
        ("half", 3, [1 / 6, 1 / 6, 1 / 6, 1 / 2]),
        ("discount", 2, [1 / 7, 2 / 7, 4 / 7, 0]),
        ([4, 3, 2, 1], 1, [4, 3, 0, 0]),
        (lambda tau, task: tau + task, 2, [2, 3, 4, 0]),
    ],
)
def test_weights(gamma, task, expected):
    weights = jax.jit(lambda task, rho: bj.task_weights(gamma, task, 4, discount=rho))(task, 0.5)
    np.testing.assert_allclose(weights, expected, rtol=1e-6)


@pytest.mark.parametrize("k", [1, 10, 1000])
def test_lemma_1_and_corollary_1(k):
    low, high, rho = 0.1, 2.0, 0.8
    losses = np.random.default_rng(k).uniform(low, high, 1000)

    def cost(gamma):
        return np.asarray(bj.task_weights(gamma, k - 1, 1000)) @ losses

    assert cost(np.ones(1000)) >= k * low
    assert low <= cost(lambda tau, task: rho ** (task - tau).astype(float)) <= high / (1 - rho)
    for normalised in ("equal", "half", "discount"):
        assert low <= cost(normalised) <= high


@pytest.mark.parametrize(
    ("gamma", "message"),
    [("equl", "Did you mean equal"), ([1, 2], "4 weights"), ([1, -1, 1, 1], "at least 0")],
)
def test_bad_weights_are_refused(gamma, message):
    with pytest.raises(bj.UserError, match=message):
        bj.task_weights(gamma, 0, 4)


def test_a_task_counted_from_1_is_refused():
    with pytest.raises(bj.UserError, match="from 0 to 2"):
        bj.task_weights("half", 3, 3)
