"""What a run's record and its confusion matrix say."""

import functools

import numpy as np
import optax
import pytest
import toys
from jobs import job_of

import bcl_jax as bj
from bcl_jax.store.arrays import read_confusion
from bcl_jax.training.records import stored_bytes

DATA = toys.blobs()
UNEVEN = bj.split_stream(DATA, 3, first_classes=4, order=[5, 4, 3, 2, 1, 0])
WEIGHTS = 4 * (13 * 16 + 17 * 6)
EXAMPLE = 12 + 3 * 4  # Its pixels, its label, its task and its weight.


def test_the_pooled_score_and_the_confusion_matrix_are_those_of_all_test_examples(tmp_path):
    recipe = bj.Recipe(
        toys.SmallMLP, method=bj.finetune, optimizer=optax.adam(0.003), batch_size=16
    )
    expected = recipe.fit(UNEVEN, workdir=tmp_path).evaluate(*DATA.test)
    (run,) = bj.read_results(tmp_path)["runs"]
    assert run["test_sizes"] == [40, 10, 10]
    assert run["pooled"] == pytest.approx(expected.accuracy)
    assert abs(run["pooled"] - run["final"]) > 0.01

    def check():
        true, predicted, counts, labels, tasks = read_confusion(tmp_path, {}, 0)
        matrix = np.zeros((6, 6), int)
        matrix[true, predicted] = counts
        np.testing.assert_array_equal(matrix, expected.confusion)
        assert ("".join(labels), tasks.tolist()) == ("543210", [0, 0, 0, 0, 1, 2])

    check()
    # As after a crash between the last checkpoint and the record.
    next(tmp_path.glob("confusion/*")).unlink()
    bj.store.results.write_results(tmp_path, bj.read_results(tmp_path) | {"runs": []})
    recipe.fit(UNEVEN, workdir=tmp_path)
    check()
    assert bj.read_results(tmp_path)["runs"] == [run]


@pytest.mark.parametrize(
    ("method", "merged", "expected"),
    [
        (bj.finetune, False, 0),
        (bj.finetune, True, 240 * 12),
        (bj.lwf, False, WEIGHTS),
        (bj.ewc, False, 2 * WEIGHTS),
        (functools.partial(bj.er, memory_size=30), False, 30 * EXAMPLE + 4),
        (functools.partial(bj.derpp, memory_size=30), False, 30 * (EXAMPLE + 6 * 4) + 4),
    ],
)
def test_stored_bytes_leave_out_the_network_and_its_optimiser(method, merged, expected):
    learner = method(toys.problem_for(UNEVEN), optax.adam(0.1))
    stream = UNEVEN.merged() if merged else UNEVEN
    job = job_of(learner, stream, 1, 8)
    assert stored_bytes(job) == expected
