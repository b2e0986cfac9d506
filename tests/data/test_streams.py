import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from toys import everything

import bcl_jax as bj
from bcl_jax.data.dataset import fingerprint as dataset_fingerprint
from bcl_jax.data.streams import fingerprint, sampled_task
from bcl_jax.data.tasks import shuffled
from bcl_jax.experiment.build import make_stream
from bcl_jax.experiment.values import list_entries


def test_split_deals_out_the_classes_and_can_be_iterated_again():
    dataset = toys.blobs()
    stream = bj.split_stream(dataset, 3)
    assert (len(stream), stream.heads[1].labels, stream.sizes) == (3, (2, 3), (80, 80, 80))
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


MANY = (np.arange(94.0), np.arange(94) % 47) * 2


@pytest.mark.parametrize(
    ("tasks", "options", "sizes"),
    [
        (5, {}, [10, 10, 9, 9, 9]),
        (5, {"first_classes": 10}, [10, 10, 9, 9, 9]),
        (5, {"first_classes": 2}, [2, 12, 11, 11, 11]),
        (5, {"classes_per_task": 10}, [10, 10, 10, 10, 7]),
        (4, {"first_classes": 20, "classes_per_task": 10}, [20, 10, 10, 7]),
        (5, {"order": range(46, 6, -1)}, [8] * 5),
        (1, {"first_classes": 47}, [47]),
    ],
)
def test_classes_that_do_not_divide_equally(tasks, options, sizes):
    stream = bj.split_stream(MANY, tasks, **options)
    assert [head.size for head in stream.heads] == sizes
    assert list(stream.sizes) == [2 * size for size in sizes]


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        (48, {}, "47 classes cannot be split into 48 tasks.*from 1 to 47"),
        (1, {"first_classes": 10}, "with 10 in the first.*from 2 to 38"),
        (2, {"first_classes": 47}, "from 1 to 1"),
        (4, {"classes_per_task": 10}, "make 5 tasks, not 4. Set stream.tasks to 5"),
        (5, {"classes_per_task": 0}, "classes_per_task must be"),
        (2, {"order": [0, 1, 0]}, "names class 0 more than once"),
        (2, {"order": [0, 47]}, "names 47, but the classes are 0, 1, 2"),
        (2, {"order": ["0", "1"]}, "names '0', but the classes are 0, 1, 2"),
        (2, {"order": [[0, 1], [2, 3]]}, "must list classes"),
        (2, {"order": [[0, 1], [2]]}, "must list classes"),
        (1, {"order": []}, "must list classes"),
    ],
)
def test_a_split_that_cannot_be_made(tasks, options, message):
    with pytest.raises(bj.UserError, match=message):
        bj.split_stream(MANY, tasks, **options)


@pytest.mark.parametrize("names", [np.arange(6), np.array(list("abcdef"))])
def test_classes_that_an_order_leaves_out_take_no_part(names):
    kept, blobs = [4, 1, 5, 0], toys.blobs().splits.values()
    whole = [(x, names[y]) for x, y in blobs]
    part = [(x[np.isin(y, kept)], names[y[np.isin(y, kept)]]) for x, y in blobs]
    stream, expected = (bj.split_stream(data, 2, order=names[kept]) for data in (whole, part))
    assert (fingerprint(stream), stream.nbytes) == (fingerprint(expected), expected.nbytes)
    np.testing.assert_array_equal(stream.moments(), expected.moments())


def configured(dataset, **settings):
    config = bj.make_config("", {f"stream.{key}": value for key, value in settings.items()})
    return [head.labels for head in make_stream(config, (dataset,)).heads]


@pytest.mark.parametrize("spell", [str, lambda v: str(tuple(v))], ids=["list", "tuple"])
@pytest.mark.parametrize("order", [[10, -1, 7], ["a, b", "o'clock", "c (d)"], ["7", "[UNK]", "é"]])
def test_a_config_takes_an_order_as_python_prints_it(order, spell):
    dataset = bj.Dataset(*[([0.0, 1.0, 2.0], order)] * 2)
    assert configured(dataset, tasks=1, order=spell(order)) == [tuple(order)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" 3 1 ", ["3", "1"]),
        ("sea lion, o'clock,rock'n", ["sea lion", "o'clock", "rock'n"]),
        ("[ab]*,block_[12]", ["[ab]*", "block_[12]"]),
        ("[10 -1  7]", ["10", "-1", "7"]),
        ("[head, body]", ["head", "body"]),
        ("('head',)", ["head"]),
        ("[]", []),
    ],
)
def test_bare_lists_and_shell_patterns_keep_their_words(text, words):
    assert list_entries(text) == words


def test_a_config_sets_the_classes_per_task_of_a_split_alone():
    assert configured(toys.blobs(), tasks=2, classes_per_task=4) == [(0, 1, 2, 3), (4, 5)]
    with pytest.raises(bj.UserError, match="classes_per_task is for split streams"):
        configured(toys.blobs(), kind="permuted", classes_per_task=4)


def test_a_class_order_decides_tasks_and_labels():
    dataset = toys.blobs()
    first = everything(next(iter(bj.split_stream(dataset, 3, order=[4, 1, 0, 5, 2, 3]))))
    for label, original in enumerate([4, 1]):
        np.testing.assert_array_equal(
            first.x[first.y == label], dataset.train.x[dataset.train.y == original]
        )


@hypothesis.given(
    st.integers(1, 3), st.integers(1, 4), st.integers(1, 3), st.integers(0, 99), st.integers(0, 9)
)
def test_a_split_gives_each_example_to_one_task_with_its_label(later, first, width, seed, extra):
    labels = 3 * np.arange(first + later * width) - 4
    y = np.append(labels, np.random.default_rng(seed).choice(labels, extra))
    pair = np.arange(len(y)), y
    stream, again = (
        bj.split_stream((pair, pair), 1 + later, order_seed=seed, first_classes=first) for _ in "12"
    )
    assert ([h.size for h in stream.heads], stream.heads) == (
        [first] + [width] * later,
        again.heads,
    )
    found = [
        (row, head.labels[label])
        for head, task in zip(stream.heads, stream.train_tasks(put=lambda a: a), strict=True)
        for row, label in zip(task.rows[: task.size], task.labels[: task.size], strict=True)
    ]
    assert sorted(found) == list(enumerate(y))


@hypothesis.given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3)), min_size=1, max_size=4))
def test_given_tasks_keep_their_examples_and_targets(shapes):
    rng, datasets = np.random.default_rng(0), []
    for size, values in shapes:
        y = rng.normal(size=(size, values)) if values else np.arange(size)
        datasets.append(bj.Dataset(*[(rng.normal(size=(size, 2)), y)] * 2, regression=values > 0))
    tasks = list(bj.task_stream(datasets).train_tasks(put=lambda arrays: arrays))
    assert len({(task.labels.shape, task.labels.dtype) for task in tasks}) == 1
    for task, dataset in zip(tasks, datasets, strict=True):
        x, y = (array.reshape(len(array), -1) for array in dataset.train)
        np.testing.assert_array_equal(task.inputs[task.rows[: task.size]], x)
        targets = task.labels.reshape(len(task.rows), -1)
        np.testing.assert_array_equal(targets[: task.size, : y.shape[1]], y)


@pytest.mark.parametrize("shape", [(5, 5), (4, 4, 3)])
def test_quarter_turns_are_numpys(shape):
    x = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    stream = bj.rotated_stream((x, [0, 1], x, [0, 1]), 4, degrees=360)
    for turns, task in enumerate(stream.test_tasks()):
        np.testing.assert_array_equal(everything(task).x, np.rot90(x, turns, (1, 2)))
    drawn = bj.rotated_stream((x, [0, 1], x, [0, 1]), 1, random_angles=True)
    assert len({everything(next(drawn.test_tasks(seed))).x.tobytes() for seed in (0, 0, 1)}) == 2


def test_augmentation_draws_every_crop_and_flip_and_nothing_else():
    image = np.arange(1, 33, dtype=np.uint8).reshape(4, 4, 2)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    crops = [padded[i : i + 4, j : j + 4] for i in range(3) for j in range(3)]
    drawn = bj.crop_and_flip(jax.random.key(0), np.tile(image, (300, 1, 1, 1)), border=1)
    expected = {view.tobytes() for crop in crops for view in (crop, crop[:, ::-1])}
    assert {one.tobytes() for one in np.asarray(drawn)} == expected


@pytest.mark.parametrize("period", [2, 4, 10])
def test_the_curves_sample_ignores_the_order_of_the_test_examples(period):
    x = np.arange(1000.0)
    y = np.arange(1000) % period
    sample = sampled_task(bj.task_stream([(x, y, x, y)]), 100)
    rows = sample.take(jnp.arange(100)).x.ravel().astype(int)
    assert np.bincount(rows % period).tolist() == [100 // period] * period
    assert len(set(rows.tolist())) == 100 and len(set((rows % 20).tolist())) > 10


def test_fingerprints_are_those_that_workdirs_have_stored():
    data = bj.Dataset((np.arange(24.0).reshape(12, 2), list("abcd") * 3))
    assert dataset_fingerprint(data.with_test(0.4)).startswith("d182b929593ba50f")
    data = data.with_test(0.4, by="position")
    assert dataset_fingerprint(data).startswith("8d7d774c4b4f6a1f")
    assert fingerprint(bj.split_stream(data, 2)).startswith("6638fef734ce4560")
    assert fingerprint(bj.task_stream([data, data]).first(1)).startswith("05717dfcb8e48a45")


def test_every_way_to_hold_out_tests_takes_the_same_examples():
    pair = np.arange(30.0), np.arange(30) % 3
    ways = [
        read(data, test_fraction=0.3)
        for data in (pair, bj.Dataset(pair))
        for read in (bj.Dataset, bj.load_dataset)
    ]
    assert set(map(dataset_fingerprint, ways)) == {
        dataset_fingerprint(bj.Dataset(pair).with_test(0.3))
    }
    with pytest.raises(bj.UserError, match="test fraction must lie between 0 and 1"):
        bj.Dataset(pair, test_fraction=0)
