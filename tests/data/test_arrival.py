"""Streams as they arrive: classes that come back, blurry tasks, and no shuffling."""

import functools

import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj

DATA = toys.blobs()


def task_of(*classes):
    (x, y), (test_x, test_y), names = DATA.train, DATA.test, np.array(list("abcdef"))
    own, test = np.isin(y, classes), np.isin(test_y, classes)
    return x[own], names[y[own]], test_x[test], names[test_y[test]]


def test_a_label_has_one_output_in_all_tasks():
    method = functools.partial(bj.er, memory_size=60)
    recipe = bj.Recipe(toys.SmallMLP, method=method, optimizer=optax.adam(0.05), epochs=20)
    trained = recipe.fit([task_of(1, 2), task_of(0, 2, 3), task_of(1)])
    assert trained.output_labels() == trained.labels() == ("b", "c", "a", "d")
    assert trained.scores[-1].tolist() == [1, 1, 1]
    assert trained.evaluate(*task_of(0, 1, 2, 3)[2:]).accuracy == 1


def test_a_blurry_stream_deals_a_share_of_each_class_evenly_to_the_other_tasks():
    stream = bj.split_stream(DATA, 3, blur=0.1)
    seen = []
    for number, (task, head) in enumerate(zip(stream, stream.heads, strict=True)):
        batch = toys.everything(task)
        labels = np.array(head.labels)[batch.y]
        np.testing.assert_array_equal(labels, batch.x.argmax(1) // 2)
        assert np.bincount(labels).tolist() == [36 if c // 2 == number else 2 for c in range(6)]
        seen += batch.x.tolist()
    assert sorted(seen) == sorted(DATA.train.x.tolist())
    assert bj.Recipe().problem(stream).scenario.outputs == 6
    with pytest.raises(bj.UserError, match="blur"):
        bj.split_stream(DATA, 3, blur=0.9)


@pytest.mark.parametrize("shuffle", [False, True])
def test_without_shuffling_examples_come_in_their_order(shuffle):
    method = functools.partial(bj.er, memory_size=40)  # A reservoir with room fills in order.
    recipe = bj.Recipe(toys.SmallMLP, method=method, batch_size=4, epochs=2, shuffle=shuffle)
    arrived = recipe.fit(toys.tagged([10, 7])).state.memory.examples.x[:17, 0].tolist()
    assert (arrived == [*range(17)]) != shuffle
