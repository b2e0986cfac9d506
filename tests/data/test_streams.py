import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax.data.tasks import shuffled


def everything(task):
    return toys.host(task.take(jnp.arange(int(task.size))))


def test_split_deals_out_the_classes_and_can_be_iterated_again():
    dataset = toys.blobs()
    stream = bj.split_stream(dataset, 3)
    assert (len(stream), stream.classes, stream.sizes) == (3, (2, 2, 2), (80, 80, 80))
    for tasks, (x, y) in [
        (stream, dataset.train),
        (stream, dataset.train),
        (stream.test_tasks(), dataset.test),
    ]:
        for t, task in zip(range(3), tasks, strict=True):
            batch = everything(task)
            np.testing.assert_array_equal(batch.x, x[y // 2 == t])
            np.testing.assert_array_equal(batch.y, y[y // 2 == t] % 2)
            assert set(batch.task) == {t}


def test_padding_is_real_examples_of_weight_zero():
    small, large = toys.tagged([3, 7])
    assert small.rows.shape == large.rows.shape
    batch = small.take(jnp.arange(5))
    assert batch.x.ravel().tolist() == [0, 1, 2, 0, 1]
    assert batch.weight.tolist() == [1, 1, 1, 0, 0]


def test_one_permutation_per_task_in_training_test_and_memory():
    split = bj.Split(np.tile(np.arange(16, dtype=np.uint8).reshape(4, 4), (2, 1, 1)), np.arange(2))
    stream = bj.permuted_stream(bj.Dataset(split, split), 3)

    def orders(tasks):
        return np.array([everything(task).x.reshape(2, 16) for task in tasks])

    train = orders(stream.train_tasks(seed=5))
    memory = bj.TaskMemory.empty(toys.problem_for(stream), 6)
    for task in stream.train_tasks(seed=5):
        memory = memory.add(task, jax.random.key(0))
    np.testing.assert_array_equal(orders(stream.test_tasks(seed=5)), train)
    np.testing.assert_array_equal(memory.examples.x.reshape(3, 2, 16), train)
    np.testing.assert_array_equal(train[:, 0], train[:, 1])
    np.testing.assert_array_equal(np.sort(train), np.broadcast_to(np.arange(16), train.shape))
    assert train[0, 0].tolist() == list(range(16))
    assert len(np.unique(train[:, 0], axis=0)) == 3
    assert (orders(stream.train_tasks(seed=6))[1] != train[1]).any()


def test_a_merged_stream_keeps_each_examples_task_and_permutation():
    stream = bj.permuted_stream(toys.blobs(), 3)
    (merged,) = stream.merged()
    assert (merged.index, stream.merged().sizes) == (2, (720,))
    for whole, *parts in zip(everything(merged), *map(everything, stream), strict=True):
        np.testing.assert_array_equal(whole, np.concatenate(parts))


def test_a_shuffle_covers_its_size_whatever_the_capacity():
    order = shuffled(jax.random.key(0), 20, 50).tolist()
    assert order[:20] != sorted(order[:20]) == list(range(20))
    assert order[:20] == shuffled(jax.random.key(0), 20, 20).tolist()


def test_classes_must_divide_into_tasks():
    with pytest.raises(bj.UserError, match=r"6 classes do not divide into 4 tasks.*1, 2, 3, 6"):
        bj.split_stream(toys.blobs(), 4)


def test_a_class_order_decides_tasks_and_labels():
    dataset = toys.blobs()
    first = everything(next(iter(bj.split_stream(dataset, 3, order=[4, 1, 0, 5, 2, 3]))))
    for label, original in enumerate([4, 1]):
        np.testing.assert_array_equal(
            first.x[first.y == label], dataset.train.x[dataset.train.y == original]
        )
    with pytest.raises(bj.UserError, match="each class from 0 to 5 once"):
        bj.split_stream(dataset, 3, order=[0, 0, 1, 2, 3, 4])
