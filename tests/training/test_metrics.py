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
        (lambda scores: bj.pooled_accuracy(scores, [6, 2, 2]), 0.68),
        (lambda scores: bj.average_incremental_accuracy(scores, [6, 2, 2]), (0.8 + 0.9 + 0.68) / 3),
        (
            lambda scores: bj.anytime_accuracy(scores, [6, 2, 2], steps=[2, 6, 8], tasks=[0, 1, 2]),
            np.mean([0.8, 0.8, 0.825, 0.85, 0.875, 0.9, 0.79, 0.68]),
        ),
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


def test_merged_tasks_have_no_increments_and_wrong_sizes_are_refused():
    assert np.isnan(bj.average_incremental_accuracy([[0.7, 0.9]], [1, 1]))
    with pytest.raises(bj.UserError, match="each of 3 tasks"):
        bj.pooled_accuracy(SCORES, [1])
    with pytest.raises(bj.UserError, match="steps must rise"):
        bj.anytime_accuracy(SCORES, [1, 1, 1], steps=[1, 4, 1], tasks=[0, 0, 1])
