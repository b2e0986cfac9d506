import numpy as np
import pytest

import bcl_jax as bj

SCORES = np.array([[0.8, 0.95, 0.0], [0.9, 0.9, 0.3], [0.6, 0.7, 0.9]])


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (bj.average_accuracy, 2.2 / 3),
        (bj.backward_transfer, -0.2),
        (bj.forgetting, 0.25),  # The 0.95 that task 2 scored before it was learned does not count.
        (lambda scores: bj.forward_transfer(scores, [0.5, 0.15, 0.1]), 0.5),
    ],
)
def test_a_worked_matrix_alone_and_with_a_seed_axis(metric, expected):
    np.testing.assert_allclose(metric(SCORES), expected)
    np.testing.assert_allclose(metric([SCORES, SCORES]), [expected] * 2)


@pytest.mark.parametrize("row", [[0.8], [0.7, 0.9]])
def test_transfer_is_undefined_after_a_single_task(row):
    assert bj.average_accuracy([row]) == pytest.approx(0.8)
    assert np.isnan(
        [bj.forgetting([row]), bj.backward_transfer([row]), bj.forward_transfer([row], row)]
    ).all()
