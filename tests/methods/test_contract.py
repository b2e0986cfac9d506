"""What every registered method must do. The costly checks have a few methods in the first tier."""

import dataclasses
import functools
import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj
from bcl_jax.methods.table import METHODS
from bcl_jax.training import growth
from bcl_jax.training.compiling import trace

STREAM = bj.split_stream(toys.blobs(), 3)
SMALL = {
    "memory_size": 30,
    "updates_per_batch": 2,
    "radius": 0.5,
    "generator_width": 16,
    "latents": 4,
    "strength": 0.01,
    "retrain_steps": 60,
    "replay_size": 32,
    "width": 24,
    "held_out": 30,
    "stable_momentum": 0.9,  # The tasks are shorter than the default's horizon of 100 batches.
}
KEY = jax.random.key(0)


def every_method(*first_tier):
    second_tier = [name for name in METHODS if name not in first_tier]
    marked = [pytest.param(name, marks=pytest.mark.integration) for name in second_tier]
    return pytest.mark.parametrize("name", [*first_tier, *marked])


def build(name, problem, rate=0.02, **settings):
    small = {key: value for key, value in SMALL.items() if key in METHODS[name].settings()}
    return METHODS[name].bind(small | settings)(problem, optax.adam(rate))


def interfering():
    """Tasks of the shapes of `STREAM`, each about one of three bits, with 5% of wrong labels."""
    rng = np.random.default_rng(0)

    def examples(task, count, noise):
        bits = rng.integers(2, size=(count, 3))
        lit = np.repeat(np.stack([bits, 1 - bits], axis=2), 2, axis=2).reshape(count, 12)
        x = (200 * lit + rng.integers(0, 50, lit.shape)).astype(np.uint8)
        return x, 2 * task + (bits[:, task] ^ (rng.random(count) < noise))

    return bj.task_stream([(*examples(t, 80, 0.05), *examples(t, 20, 0)) for t in range(3)])


INTERFERING = interfering()
NARROW = toys.problem_for(INTERFERING, "task", width=8)


def train(name, stream, epochs, strength, **options):
    settings = {"strength": strength} if "strength" in METHODS[name].settings() else {}
    learner = build(name, NARROW, **settings)
    return bj.train(learner, stream, seeds=range(6), epochs=epochs, batch_size=32, **options)


@functools.cache
def retention(name):
    """The final accuracy on the first task, over seeds."""
    return train(name, INTERFERING, 60, 10.0).scores[:, -1, 0].mean()


@every_method("si")
def test_it_learns_and_resumes_exactly(name, tmp_path):
    unbroken = train(name, STREAM, 12, 0.001)
    assert unbroken.scores.diagonal(0, 1, 2).min() >= 0.95
    assert unbroken.initial_scores.mean() < 0.75

    def stop(progress):
        if progress.task == 1:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(bj.Stopped):
        train(name, STREAM, 12, 0.001, workdir=tmp_path, callbacks=toys.hearing(stop))
    heard = []
    resumed = train(name, STREAM, 12, 0.001, workdir=tmp_path, callbacks=toys.hearing(heard.append))
    assert heard[0].task >= 1
    chex.assert_trees_all_equal((resumed.state, resumed.scores), (unbroken.state, unbroken.scores))


@every_method("si")
def test_it_remembers_if_it_claims_to(name):
    if METHODS[name].factory is bj.finetune:
        pytest.skip("It does nothing against forgetting.")
    assert retention(name) > retention("adam") + 0.05


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(
    "kind", ["task", *(pytest.param(k, marks=pytest.mark.integration) for k in ("domain", "class"))]
)
def test_its_state_keeps_its_shapes_and_types_with_traced_settings(name, kind):
    problem = toys.problem_for(
        STREAM, kind, toys.Normalised(bj.Scenario(kind, STREAM.heads).outputs)
    )
    real = {
        key: value for key, value in METHODS[name].settings().items() if isinstance(value, float)
    }

    def states(rate, real, task):
        learner = build(name, problem, rate, **real)
        first = learner.init(KEY)
        batch = learner.epoch.take(first, task, jnp.arange(8))
        updated, info = learner.update(first, batch, toys.clock(1), KEY)
        chex.assert_rank([info["loss"], *info.values()], 0)
        chex.assert_trees_all_equal_shapes(learner.weights(updated), problem.init(KEY))
        return first, updated, learner.end_task(updated, task, KEY)

    chex.assert_trees_all_equal_shapes_and_dtypes(
        *jax.eval_shape(states, 0.01, real, next(iter(STREAM)))
    )


@every_method("bcl_plus", "derpp")
def test_padding_does_not_count(name):
    if name in toys.WITHOUT_GRADIENTS:
        pytest.skip("It takes no batches. test_closed_form.py has tasks that are padded.")
    learner, (first, second, _) = build(name, toys.problem_for(STREAM)), STREAM
    state, update = (
        jax.jit(lambda: learner.end_task(learner.init(KEY), first, KEY))(),
        jax.jit(learner.update),
    )

    ready = jax.jit(learner.ready)

    def weights_after(positions):
        batch = second.take(jnp.array(positions))._replace(weight=jnp.array([1.0, 1.0, 1.0, 0.0]))
        stepped, _ = update(state, first.take(jnp.arange(4)), toys.clock(1), KEY)
        for _ in range(2):
            stepped, _ = update(stepped, batch, toys.clock(1), KEY)
        stepped = ready(stepped, jnp.int32(1), KEY)
        return np.asarray(learner.weights(stepped).params["hidden_0"]["kernel"])

    np.testing.assert_array_equal(weights_after([0, 1, 2, 3]), weights_after([0, 1, 2, 9]))
    assert (weights_after([0, 1, 2, 3]) != weights_after([0, 1, 9, 3])).any()


@every_method("bcl_plus", "ewc", "derpp", "rtf")
def test_its_state_keeps_its_types_when_the_network_computes_in_bfloat16(name):
    problem = dataclasses.replace(toys.problem_for(STREAM), compute_dtype="bfloat16")
    bj.check_learner(build(name, problem), STREAM)


def one_task(learner, key, task):
    state = learner.init(key)
    state, _ = learner.update(state, task.take(jnp.arange(8)), toys.clock(1), key)
    return learner.ready(learner.end_task(state, task, key), task.index, key)


@every_method("bcl", "gem", "slda")
def test_its_programs_lower_for_cuda_and_tpu(name):
    learner, task = build(name, NARROW), next(iter(STREAM))

    def program(key, task):
        return learner.logits(one_task(learner, key, task), task.inputs)

    traced = jax.jit(jax.vmap(program, (0, None))).trace(jax.random.split(KEY), task)
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "callback" not in text  # It would make each step wait for the host.


@every_method("bcl_plus", "ewc")
def test_frozen_weights_are_neither_in_its_state_nor_constants_of_its_programs(name):
    """The frozen layer is the only array with 17·12 entries."""
    problem = dataclasses.replace(toys.problem_for(STREAM, width=17), trainable="head")
    settings = {"from_model": True} if name in toys.WITHOUT_GRADIENTS else {}
    learner, task = build(name, problem, **settings), next(iter(STREAM))
    traced, weights = trace(functools.partial(one_task, learner), (KEY, task), "cpu")
    assert (17, 12) in [leaf.shape for leaf in weights.values()]
    assert (17, 12) not in [leaf.shape for leaf in jax.tree.leaves(traced.out_info)]
    constants = [line for line in traced.lower().as_text().splitlines() if "constant dense" in line]
    assert not any('"0x' in line and "17x12" in line for line in constants)


@every_method("bcl_plus", "icarl")
def test_it_grows_and_then_takes_the_layout_of_its_labels_as_an_argument(name):
    factory = growth.LearnerFactory(toys.SmallMLP, functools.partial(build, name))
    small, (_, _, third) = factory.learner(toys.problem_for(STREAM.first(2))), STREAM
    state, x = jax.jit(small.init)(KEY), toys.blobs().test.x
    needed = bj.Scenario("class", STREAM.heads)
    learner, grown = growth.grow(factory, small, state, needed, STREAM.heads[:2], 0, x)
    before, after = (
        own.params["head"]["kernel"] for own in (small.weights(state), learner.weights(grown))
    )
    np.testing.assert_array_equal(after[:4], before)
    make_learner, settings, _ = growth.traced_learner(factory, learner)

    def program(settings, state):
        own = make_learner(**settings)
        batch = own.epoch.take(state, third, jnp.arange(8))
        state = own.end_task(own.update(state, batch, toys.clock(2), KEY)[0], third, KEY)
        return own.logits(own.ready(state, jnp.int32(2), KEY), x)

    assert jax.eval_shape(program, settings, grown).shape == (len(x), growth.LEAST_ROOM)
