import functools

import jax
import jax.numpy as jnp
import numpy as np
import toys

import bcl_jax as bj
from bcl_jax.learning.memory import BalancedReservoir

STREAM = toys.tagged([20])
PROBLEM, (TASK,) = toys.problem_for(STREAM), STREAM


@functools.partial(jax.jit, static_argnums=(1, 2))
def fill(key, capacity, batches):
    memory = bj.Reservoir.empty(PROBLEM, capacity, jax.ShapeDtypeStruct((), jnp.float32))
    for index in range(batches):
        batch = TASK.take(8 * index + jnp.arange(8))
        memory = memory.add(batch, jax.random.fold_in(key, index), -batch.x[:, 0])
    return memory


def test_it_fills_in_order_and_passes_over_padding():
    memory = fill(jax.random.key(0), 30, 3)
    assert (memory.offered, memory.size) == (20, 20)
    assert memory.examples.x[:20, 0].tolist() == list(range(20))
    assert memory.examples.weight.tolist() == [1] * 20 + [0] * 10


def test_every_example_is_equally_likely_to_be_kept_with_its_extras():
    memories = jax.jit(jax.vmap(lambda key: fill(key, 3, 3)))(
        jax.random.split(jax.random.key(0), 10_000)
    )
    tags = np.asarray(memories.examples.x[..., 0]).astype(int)
    np.testing.assert_allclose(np.bincount(tags.ravel()) / 10_000, 3 / 20, atol=0.012)
    np.testing.assert_array_equal(memories.extras, -tags)
    assert (np.diff(np.sort(tags)) > 0).all()


def test_an_empty_slot_is_never_replayed():
    like, sample = TASK.take(jnp.arange(10, 20)), jax.jit(bj.Reservoir.sample)
    for batches in (0, 1):
        batch = toys.host(sample(fill(jax.random.key(0), 30, batches), jax.random.key(1), like))
        assert sorted(batch.x[batch.weight > 0, 0]) == list(range(8 * batches))
        assert (batch.x[batch.weight == 0] >= 10).all()


def test_a_balanced_one_keeps_rare_classes_whole_and_a_uniform_share_of_the_others():
    stream = toys.tagged([20, 2, 10])
    problem = toys.problem_for(stream)

    def kept(key):
        memory = BalancedReservoir.empty(problem, 8)
        for index, task in enumerate(stream):
            batch = task.take(jnp.arange(20))  # The smaller tasks end in padding.
            memory = memory.add(batch, batch.task, jax.random.fold_in(key, index))
        return memory.store.examples.x[:, 0].astype(int), memory.offered

    tags, offered = toys.host(jax.jit(jax.vmap(kept))(jax.random.split(jax.random.key(0), 4000)))
    assert (offered == 32).all()
    assert (np.sort(np.digitize(tags, [20, 22])) == [0, 0, 0, 1, 1, 2, 2, 2]).all()
    expected = np.repeat([3 / 20, 1, 3 / 10], [20, 2, 10])
    np.testing.assert_allclose(np.bincount(tags.ravel()) / 4000, expected, atol=0.025)
