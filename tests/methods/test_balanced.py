"""One update of BCL and of the released code's methods, worked in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj
from bcl_jax.methods.bcl_released import _draw

TOY, SGD = toys.Linear(), optax.sgd(1.0)


def bcl_gradient(theta, x, y, task, weight, beta):
    clean, g = TOY.gradients(theta, x, y, task, weight)
    delta_x = 0.1 * g / (g**2).sum()
    delta_x *= np.minimum(1, 0.2 / np.linalg.norm(delta_x, axis=1, keepdims=True))
    ahead = TOY.gradient(theta - 0.3 * clean, x, y, task, weight)
    return (beta - 2) * clean + ahead + TOY.gradient(theta, x + delta_x, y, task, weight)


@pytest.mark.parametrize(
    ("task", "gamma", "weights", "repeats"),
    [
        (0, "equal", [1], 1),
        (2, "equal", [1, 1, 1], 2),
        (2, "half", [1, 1, 2], 1),
        (2, "discount", [1, 2, 4], 1),
    ],
)
def test_bcl(task, gamma, weights, repeats):
    betas = np.array([1.0, 0.9, 0.6], np.float32)
    game = bj.Game(beta=betas, radius=0.2, lookahead_rate=0.3)
    learner = bj.bcl(
        TOY.problem,
        SGD,
        memory_size=4,
        gamma=gamma,
        discount=0.5,
        updates_per_batch=repeats,
        game=game,
    )
    state = TOY.after(learner, task)
    # The memory is no larger than a batch, so all of it is replayed.
    stored = toys.host(jax.tree.map(lambda column: column[: 2 * task], state.memory.examples))
    x = np.vstack([stored.x, TOY.data(task)[0]])
    y = np.append(2 * stored.task + stored.y, TOY.data(task)[1])
    weight = (np.array(weights) / sum(weights) / np.bincount(y // 2))[y // 2]
    theta = TOY.theta(learner, state)
    for _ in range(repeats):
        theta = theta - bcl_gradient(theta, x, y, task, weight, betas[task])
    np.testing.assert_allclose(
        TOY.theta(learner, TOY.update(learner, state, task)), theta, atol=1e-6
    )


@pytest.mark.parametrize("task", [0, 1])
@pytest.mark.parametrize("method", [bj.bcl_released, bj.dpmcl])
def test_released(method, task, monkeypatch):
    monkeypatch.setattr("bcl_jax.methods.bcl_released._draw", lambda *args: TOY.batch(0))
    learner = method(TOY.problem, SGD, memory_size=4, updates_per_batch=3)
    state = TOY.after(learner, task)
    theta, (x, y) = TOY.theta(learner, state), TOY.data(0)
    for _ in range(3):
        gradient = TOY.gradient(theta, *TOY.data(task), task)
        extra, g = TOY.gradients(theta, x, y, task)
        if method is bj.bcl_released:
            extra = TOY.gradient(theta, x + 0.1 * np.sign(g), y, task) - extra
        theta = theta - (0.99 * gradient + extra if task else gradient)
    np.testing.assert_allclose(
        TOY.theta(learner, TOY.update(learner, state, task)), theta, atol=1e-6
    )


def test_released_draws_evenly_from_the_memory_and_the_real_examples():
    stream = toys.tagged([3, 4])
    first, second = stream
    empty = bj.TaskMemory.empty(toys.problem_for(stream), 10)
    memory = jax.jit(bj.TaskMemory.add)(empty, first, jax.random.key(0))
    batch = second.take(jnp.arange(4))._replace(weight=jnp.array([1.0, 0.0, 1.0, 0.0]))
    drawn = jax.jit(jax.vmap(_draw, (None, None, 0)))(
        memory, batch, jax.random.split(jax.random.key(0), 2000)
    )
    shares = np.bincount(np.ravel(drawn.x).astype(int), minlength=7) / 8000
    np.testing.assert_allclose(shares, np.array([1, 1, 1, 1, 0, 1, 0]) / 5, rtol=0.1)
    assert (drawn.weight == 1).all()


def test_batch_statistics_move_once_per_update_on_the_clean_batch():
    problem = bj.Problem(toys.Normalised(6), TOY.problem.scenario, TOY.stream.example)
    learner = bj.bcl(problem, SGD, memory_size=4, game=bj.Game(ascent_steps=3, lookahead_steps=3))
    stats = learner.weights(TOY.update(learner, TOY.after(learner, 1), 1)).stats
    np.testing.assert_allclose(
        stats["batch_stats"]["norm"]["mean"], 0.1 * TOY.x[:8].mean(0), atol=1e-6
    )
