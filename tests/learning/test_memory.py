import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

import bcl_jax as bj
from bcl_jax.learning.memory import stratified_sample
from bcl_jax.training.job import TrainingOptions, count_steps

ADD, TAKE, SAMPLE = map(jax.jit, (bj.TaskMemory.add, bj.Task.take, bj.TaskMemory.sample))


def stored(memory):
    examples = toys.host(memory.examples)
    assert examples.weight.sum() == memory.size
    return examples.x[examples.weight > 0, 0].astype(int), examples.task[examples.weight > 0]


@pytest.mark.parametrize(
    ("sizes", "counts"),
    [
        ([10, 500, 500], [[10], [10, 90], [10, 45, 45]]),
        ([500, 10, 500], [[100], [90, 10], [45, 10, 45]]),
        ([500, 40, 500], [[100], [60, 40], [33, 33, 33]]),
    ],
)
def test_tasks_share_the_capacity_without_duplicates_or_empty_slots(sizes, counts):
    stream = toys.tagged(sizes)
    memory, before = bj.TaskMemory.empty(toys.problem_for(stream), 100), set()
    for t, task in enumerate(stream):
        memory = ADD(memory, task, jax.random.key(t))
        tags, tasks = stored(memory)
        assert np.bincount(tasks).tolist() == counts[t]
        assert len(set(tags)) == len(tags) == bj.TaskMemory.size_after(100, sizes[: t + 1])
        np.testing.assert_array_equal(np.repeat(np.arange(3), sizes)[tags], tasks)
        assert set(tags[tasks < t]) <= before
        before = set(tags)
        sample = toys.host(SAMPLE(memory, jax.random.key(t), TAKE(task, np.arange(32))))
        assert set(sample.x[:, 0]) <= before
        assert len(set(sample.x[sample.weight > 0, 0])) == sample.weight.sum() == min(32, len(tags))


SIX = toys.tagged([200] * 6)
SIX_PROBLEM, SIX_TASKS = toys.problem_for(SIX), list(SIX)


def counts_after(capacity, sizes):
    memory = bj.TaskMemory.empty(SIX_PROBLEM, capacity)
    for task, size in zip(SIX_TASKS, sizes, strict=False):
        memory = ADD(memory, dataclasses.replace(task, size=np.int32(size)), jax.random.key(0))
    return memory.counts.tolist()[: len(sizes)]


def test_a_small_task_leaves_its_places_to_the_others():
    assert counts_after(60, [6, 200, 200]) == [6, 27, 27]
    assert bj.TaskMemory.size_after(60, [6, 200, 200]) == 60


def test_places_that_rounding_left_over_do_not_favour_the_last_task():
    assert counts_after(7, [200] * 5) == [1] * 5
    assert counts_after(7, [3, 4]) == [3, 3]
    assert counts_after(11, [2, 2, 2, 200, 1]) == [2, 2, 2, 2, 1]
    assert bj.TaskMemory.size_after(11, [2, 2, 2, 200, 1]) == 9


@settings(max_examples=200)
@given(st.lists(st.integers(1, 5) | st.integers(1, 40), min_size=1, max_size=6))
@pytest.mark.parametrize("capacity", [7, 60])
def test_shares_are_equal_fill_the_memory_and_are_known_on_the_host(capacity, sizes):
    counts = counts_after(capacity, sizes)
    assert counts == np.minimum(sizes, max(counts)).tolist()
    assert counts == sizes or 0 <= capacity - sum(counts) < len(sizes)
    assert sum(counts) == bj.TaskMemory.size_after(capacity, sizes)
    if min(sizes) >= capacity // len(sizes):
        assert counts == [capacity // len(sizes)] * len(sizes)


draw = jax.jit(lambda seed, size: stratified_sample(jax.random.key(seed), size, 16))


@given(st.integers(0, 1000), st.integers(0, 40) | st.integers(0, 2**30))
def test_a_draw_has_no_repeats(seed, size):
    positions, weight = toys.host(draw(seed, size))
    assert len(set(positions[weight > 0])) == weight.sum() == min(size, 16)
    assert 0 <= positions.min() <= positions.max() < max(size, 1)


def test_every_position_is_equally_likely():
    positions, _ = jax.vmap(draw, (0, None))(jnp.arange(4000), 23)
    np.testing.assert_allclose(np.bincount(positions.ravel()) / 4000, 16 / 23, atol=0.03)


def test_a_mixed_epoch_holds_the_task_once_and_copies_of_the_memory():
    stream = toys.tagged([3, 10])
    (first, second), learner = (
        stream,
        bj.naive_rehearsal(toys.problem_for(stream), optax.sgd(0.1), memory_size=4),
    )

    @jax.jit
    def epoch(key):
        state = learner.end_task(learner.init(key), first, key)
        return learner.epoch.take(state, second, jnp.arange(learner.epoch.size([3, 10])))

    batch = toys.host(epoch(jax.random.key(0)))
    assert sorted(batch.x[:, 0]) == [0, 0, 1, 1, 2, 2, *range(3, 13)]
    assert batch.weight.all()


SPLIT_MNIST = [12665, 12089, 11263, 12183, 11791]


@pytest.mark.parametrize(
    ("sizes", "memory_size", "steps"),
    [
        (SPLIT_MNIST, 1100, (99, 181, 174, 190, 179)),
        (SPLIT_MNIST, 4400, (99, 164, 157, 164, 161)),
        ([60_000] * 2, 4000, (469, 938)),
        ([60_000] * 2, 16_000, (469, 844)),
    ],
)
def test_steps_per_epoch_equal_the_reference_codes(sizes, memory_size, steps):
    stream = toys.tagged(sizes)
    learner = bj.naive_rehearsal(toys.problem_for(stream), optax.sgd(0.1), memory_size=memory_size)
    assert count_steps(learner, stream, TrainingOptions(1, 128)).task_steps == steps


@settings(max_examples=8)  # Each list of sizes compiles anew.
@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(4, 40), st.integers(0, 99))
@pytest.mark.integration
def test_both_memories_hold_distinct_examples_of_their_own_tasks(sizes, capacity, seed):
    stream = toys.tagged(sizes)
    problem, tasks = toys.problem_for(stream), list(stream)

    @jax.jit
    def fill(tasks):
        memory, reservoir = (
            kind.empty(problem, capacity) for kind in (bj.TaskMemory, bj.Reservoir)
        )
        for task, key in zip(
            tasks, jax.random.split(jax.random.key(seed), len(sizes)), strict=True
        ):
            memory, reservoir = memory.add(task, key), reservoir.add(task.take(jnp.arange(30)), key)
        return memory, reservoir

    shares = bj.TaskMemory.size_after(capacity, sizes)
    for memory, size in zip(fill(tasks), (shares, min(sum(sizes), capacity)), strict=True):
        tags, origins = stored(memory)
        assert len(set(tags)) == len(tags) == size
        np.testing.assert_array_equal(np.repeat(np.arange(len(sizes)), sizes)[tags], origins)


def test_a_memory_holds_clean_examples_and_augments_them_at_each_draw():
    stream = toys.tagged([4, 4])
    problem = dataclasses.replace(toys.problem_for(stream), augment=lambda key, x: x + 100)
    learner, (first, second) = bj.er(problem, optax.sgd(0.1), memory_size=4), stream
    key = jax.random.key(0)

    @jax.jit
    def play():
        start = learner.init(key)
        memory = learner.update(start, first.take(jnp.arange(4)), toys.clock(0), key)[0].memory
        replayed = memory.sample(key, second.take(jnp.arange(4)))
        return memory, replayed.x, problem.inputs(replayed.x, key), problem.inputs(replayed.x)

    memory, x, trained_on, tested_on = play()
    assert sorted(stored(memory)[0]) == [0, 1, 2, 3]
    np.testing.assert_allclose(trained_on, (x + 100 - problem.mean) / problem.std, rtol=1e-6)
    np.testing.assert_allclose(tested_on, (x - problem.mean) / problem.std, rtol=1e-6)


def test_a_reservoir_holds_any_pytree_and_keeps_each_example_whole():
    count = 100_000  # A whole task at once, which must not take count² bytes.
    batch = {"id": np.arange(count), "x": (np.arange(count)[:, None] * np.ones(2), None)}
    memory = bj.Reservoir.empty(jax.tree.map(lambda leaf: leaf[0], batch), 1000)
    memory = jax.jit(bj.Reservoir.add)(memory, batch, jax.random.key(0))
    drawn = memory.sample(jax.random.key(1), 1000)
    np.testing.assert_array_equal(drawn["x"][0][:, 1], drawn["id"])
    assert len(set(drawn["id"].tolist())) == 1000
    assert abs(drawn["id"].mean() / count - 0.5) < 0.03


def test_a_sample_of_a_pytree_is_never_unused_room():
    key, batch = jax.random.key(0), np.arange(1.0, 9.0)
    memory = bj.Reservoir.empty(0.0, 50)
    np.testing.assert_array_equal(memory.sample(key, batch), batch)
    assert set(memory.add(-batch[:3], key).sample(key, batch).tolist()) == {-1, -2, -3}


@pytest.mark.parametrize(
    "example", [(np.zeros((4, 2)), np.zeros(4)), (np.zeros(2), 0), {"x": np.zeros(2), "y": 0.0}]
)
def test_a_reservoir_refuses_a_batch_unlike_its_example(example):
    with pytest.raises(bj.UserError, match="`empty` takes one example"):
        bj.Reservoir.empty(example, 10).add((np.ones((4, 2)), np.full(4, 0.5)), jax.random.key(0))


def test_a_batch_whose_arrays_differ_in_length_is_refused():
    memory = bj.Reservoir.empty((np.zeros(2), 0), 5)
    with pytest.raises(bj.UserError, match="different lengths"):
        memory.add((np.zeros((3, 2)), np.zeros(1, int)), jax.random.key(0))
