"""One update of each reservoir method, worked in NumPy. The memory is replayed whole."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj
from bcl_jax.store.snapshots import of_run

TOY, SGD, ADD = toys.Linear(), optax.sgd(1.0), jax.jit(bj.Reservoir.add)


def er(theta, first):
    return TOY.gradient(theta, TOY.x[:8], TOY.y[:8], 1)


def derpp(theta, first):
    x, y = TOY.data(0)
    dark = TOY.backward(2 * (TOY.logits(theta, x) - TOY.logits(first, x)) / (4 * 6), x)
    return TOY.gradient(theta, *TOY.data(1), 1) + 0.2 * dark + 0.5 * TOY.gradient(theta, x, y, 1)


def er_ace(theta, first):
    x, y = TOY.data(1)
    error = toys.softmax(TOY.logits(theta, x), np.isin(np.arange(6), y)) - np.eye(6)[y]
    return TOY.backward(error / 4, x) + TOY.gradient(theta, *TOY.data(0), 1)


@pytest.mark.parametrize(
    ("method", "gradient"), [(bj.er, er), (bj.derpp, derpp), (bj.er_ace, er_ace)]
)
def test_an_update_on_each_of_two_tasks(method, gradient):
    learner = method(TOY.problem, SGD, memory_size=10)
    state = TOY.after(learner, 0)
    first = TOY.theta(learner, state)
    theta = first - TOY.gradient(first, *TOY.data(0), 0)
    state = TOY.update(learner, state, 0)
    np.testing.assert_allclose(TOY.theta(learner, state), theta, atol=1e-6)
    state = TOY.update(learner, state, 1)
    np.testing.assert_allclose(TOY.theta(learner, state), theta - gradient(theta, first), atol=1e-6)


def test_er_ace_is_plain_training_on_the_first_task():
    thetas = []
    for learner in (bj.er_ace(TOY.problem, SGD), bj.finetune(TOY.problem, SGD)):
        state, update = TOY.after(learner, 0), jax.jit(learner.update)
        for rows in ([2, 3], [0, 1]):  # One class at a time, with the other in the memory.
            state, _ = update(
                state, TOY.tasks[0].take(jnp.array(rows)), toys.clock(0), jax.random.key(0)
            )
        thetas.append(TOY.theta(learner, state))
    np.testing.assert_allclose(*thetas, atol=1e-6)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("stored", "replays"), [(0, 0), (2, 2), (8, 3)])
def test_mer(stored, replays, count):
    learner = bj.mer(
        TOY.problem,
        optax.sgd(0.3),
        memory_size=20,
        replay_steps=3,
        within_rate=0.4,
        across_rate=0.7,
    )
    state = TOY.after(learner, 0)
    if stored:  # Copies of one example, so that it does not matter which are drawn.
        copies = TOY.tasks[0].take(jnp.zeros(stored * count, int))
        state = state._replace(memory=ADD(state.memory, copies, jax.random.key(0)))
    start = theta = TOY.theta(learner, state)
    for _ in range(2):
        before = theta
        for rows in [4 + np.arange(count)] + [[0]] * replays:
            theta = theta - 0.3 * TOY.gradient(theta, TOY.x[rows], TOY.y[rows], 1)
        theta = before + 0.4 * (theta - before)
    state, _ = jax.jit(learner.update)(
        state, TOY.tasks[1].take(jnp.arange(count)), toys.clock(1), jax.random.key(0)
    )
    np.testing.assert_allclose(TOY.theta(learner, state), start + 0.7 * (theta - start), atol=1e-6)
    assert (state.memory.size, learner.updates_per_batch) == ((stored + 1) * count, 8)


@pytest.mark.parametrize("method", [bj.er, bj.derpp, bj.er_ace, bj.mer])
def test_a_step_writes_to_the_reservoir_without_copying_it(method):
    capacity, key = 100_000, jax.random.key(0)
    learner = method(TOY.problem, optax.sgd(0.1), memory_size=capacity)

    def steps(state, batches):
        return jax.lax.scan(lambda s, b: learner.update(s, b, toys.clock(1), key), state, batches)

    state = jax.eval_shape(learner.init, key)
    batches = jax.eval_shape(jax.vmap(TOY.tasks[0].take), np.arange(24).reshape(3, 8))
    program = jax.jit(steps, donate_argnums=0).lower(state, batches).compile()
    assert program.memory_analysis().temp_size_in_bytes < capacity


def test_a_diverged_step_stores_nothing():
    batch, key = TOY.tasks[0].take(jnp.arange(4)), jax.random.key(0)
    empty = bj.Reservoir.empty(TOY.problem, 20)
    assert [ADD(empty, batch, key, after=loss).size for loss in (1.5, jnp.nan)] == [4, 0]


@pytest.mark.parametrize(
    ("kind", "task", "task_free"), [("domain", 1, False), ("task", 1, False), ("class", 0, True)]
)
def test_er_ace_leaves_a_class_that_the_batch_lacks_alone(kind, task, task_free):
    stream, key = bj.split_stream(toys.blobs(), 2), jax.random.key(0)
    learner = bj.er_ace(toys.problem_for(stream, kind, depth=0), SGD, task_free=task_free)
    state, batch = jax.jit(learner.init)(key), toys.everything(list(stream)[task])
    batch = batch._replace(weight=np.float32(batch.y != 1))
    after, _ = jax.jit(learner.update)(state, batch, toys.clock(task), key)
    old, new = (learner.weights(s).params["head"]["bias"] for s in (state, after))
    start = learner.problem.scenario.starts[task]
    assert np.flatnonzero(old != new).tolist() == [start, start + 2]


@pytest.mark.parametrize(("method", "passes"), [(bj.derpp, 3), (bj.er_ace, 2)])
@pytest.mark.integration
def test_separate_passes_each_move_the_batch_statistics(method, passes):
    problem, key = toys.problem_for(TOY.stream, model=toys.Normalised(6)), jax.random.key(0)
    batch_mean = problem.inputs(TOY.batch(0).x).mean(axis=0)
    for separate, count in (False, 1), (True, passes):
        learner = method(problem, SGD, memory_size=4, separate_passes=separate)
        # An empty memory pads its batches with the current one.
        state = TOY.update(learner, jax.jit(learner.init)(key), 0)
        mean = learner.weights(state).stats["batch_stats"]["norm"]["mean"]
        np.testing.assert_allclose(mean, (1 - 0.9**count) * batch_mean, atol=1e-6)


def test_updates_per_batch_repeats_the_update_and_stores_the_batch_once():
    learner = bj.er(TOY.problem, SGD, memory_size=10, updates_per_batch=3, balanced=True)
    state = TOY.after(learner, 0)
    theta = TOY.theta(learner, state)
    for task in 0, 1:
        state, seen = TOY.update(learner, state, task), slice(4 * task + 4)
        for _ in range(3):
            theta = theta - TOY.gradient(theta, TOY.x[seen], TOY.y[seen], task)
    np.testing.assert_allclose(TOY.theta(learner, state), theta, atol=1e-5)
    assert state.memory.offered == 8


def test_bcl_without_boundaries_weighs_the_past_and_the_present():
    game = bj.Game(rule="unit", ascent_rate=100.0, radius=0.3, lookahead_steps=0)
    learner = bj.bcl(TOY.problem, SGD, memory_size=10, task_free=True, gamma=[0.7, 0.3], game=game)
    state = TOY.update(learner, TOY.after(learner, 0), 0)  # The task never ends.
    theta, weight = TOY.theta(learner, state), np.repeat([0.7, 0.3], 4) / 4
    _, ascent = TOY.gradients(theta, TOY.x[:8], TOY.y[:8], 1, weight)
    moved = TOY.x[:8] + 0.3 * ascent / np.linalg.norm(ascent, axis=1, keepdims=True)
    expected = theta - TOY.gradient(theta, moved, TOY.y[:8], 1, weight)
    np.testing.assert_allclose(TOY.theta(learner, TOY.update(learner, state, 1)), expected, 0, 1e-5)


def test_bcl_plus_without_boundaries_is_taught_and_tested_by_its_average():
    game = bj.Game(ascent_steps=0, lookahead_steps=0)
    settings = {"teaching": 1.0, "temperature": 1.0, "momentum": 0.99}
    learner = bj.bcl_plus(TOY.problem, SGD, memory_size=2, task_free=True, game=game, **settings)
    state = TOY.after(learner, 0)
    first = TOY.theta(learner, state)
    theta = first - TOY.gradient(first, *TOY.data(0), 0) / 2
    teacher, state = (first + theta) / 2, TOY.update(learner, state, 0)
    # Two of four examples are stored, so half of their loss is the teacher's.
    x, y = np.asarray(state.memory.store.examples.x), np.asarray(state.memory.store.examples.y)
    ours, taught = (toys.softmax(TOY.logits(w, x), np.arange(6) < 4) for w in (theta, teacher))
    past = (TOY.gradient(theta, x, y, 1) + TOY.backward((ours - taught) / 2, x)) / 2
    theta = theta - (TOY.gradient(theta, *TOY.data(1), 1) + past) / 2
    tested = TOY.theta(learner, TOY.update(learner, state, 1))
    np.testing.assert_allclose(tested, (2 * teacher + theta) / 3, atol=1e-6)


def test_clser_learns_from_the_surer_average_and_tests_the_stable_one():
    def thetas(state, consistency):
        moves = {"plastic_momentum": 0.2, "stable_momentum": 0.6, "stable_frequency": 1.0}
        learner = bj.clser(TOY.problem, SGD, memory_size=10, consistency=consistency, **moves)
        after = TOY.update(learner, state, 1)
        return after.train.weights, after.memory.averages[0], learner.weights(after)

    learner = bj.clser(TOY.problem, SGD, memory_size=10)
    state, (x, y) = TOY.update(learner, TOY.after(learner, 0), 0), TOY.data(0)
    averages = tuple(TOY.problem.init(jax.random.key(seed)) for seed in (1, 2))
    state = state._replace(memory=state.memory._replace(averages=averages))
    theta, plastic, stable = (TOY.matrix(w.params) for w in (state.train.weights, *averages))
    logits = np.stack([TOY.logits(plastic, x), TOY.logits(stable, x)])
    surer = np.argmax([toys.softmax(z, np.arange(6) < 4)[np.arange(4), y] for z in logits], axis=0)
    assert set(surer) == {0, 1}
    pull = TOY.backward(2 * (TOY.logits(theta, x) - logits[surer, np.arange(4)]) / (4 * 6), x)
    found = jax.jit(jax.vmap(thetas, (None, 0)))(state, jnp.array([0.0, 2.0]))
    for run, consistency in enumerate([0, 2]):
        new = theta - TOY.gradient(theta, TOY.x[:8], TOY.y[:8], 1) - consistency * pull
        expected = new, 0.2 * plastic + 0.8 * new, 0.6 * stable + 0.4 * new
        for weights, matrix in zip(of_run(found, run), expected, strict=True):
            np.testing.assert_allclose(TOY.matrix(weights.params), matrix, atol=1e-5)


def test_gdumb_trains_the_initial_weights_on_the_memory_alone():
    def tested(rate):
        learner = bj.gdumb(TOY.problem, optax.sgd(rate), memory_size=10, retrain_steps=3)
        first = state = TOY.after(learner, 0)
        for task in 0, 1:
            state = TOY.update(learner, state, task)
        ready = learner.ready(state, jnp.int32(1), jax.random.key(0))
        return [learner.weights(own).params for own in (first, state, ready)]

    found = jax.jit(jax.vmap(tested))(jnp.array([0.1, 0.5]))
    for run, rate in enumerate([0.1, 0.5]):
        theta, streamed, retrained = map(TOY.matrix, of_run(found, run))
        np.testing.assert_array_equal(streamed, theta)
        for _ in range(3):
            theta = theta - rate * TOY.gradient(theta, TOY.x[:8], TOY.y[:8], 1)
        np.testing.assert_allclose(retrained, theta, atol=1e-6)
