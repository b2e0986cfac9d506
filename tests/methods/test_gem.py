import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
import scipy.optimize
import toys

import bcl_jax as bj
from bcl_jax.methods.gem import _slot_gradients

TOY, SGD = toys.Linear(), optax.sgd(1.0)


def scipy_projection(g, references, margin, ridge):
    """The same program as bounded least squares: ‖Gᵀv + g‖² + ridge·‖v‖²."""
    g, references = np.float64(g), np.float64(references)
    if (references @ g >= 0).all():
        return g
    rows = len(references)
    a, b = np.vstack([references.T, ridge**0.5 * np.eye(rows)]), np.append(-g, np.zeros(rows))
    return g + references.T @ (margin + scipy.optimize.nnls(a, b - margin * a.sum(1))[0])


def problems(kind, count=200):
    rng = np.random.default_rng(0)
    g, references = rng.normal(size=(count, 30)), rng.normal(size=(count, 9, 30))
    if kind == "repeated":
        references[:, 3:6] = references[:, :3] * [[1], [1], [2]]
        references[:, 6] = 0
    if kind == "low_rank":
        references = np.abs(rng.normal(size=(count, 9, 3))) @ references[:, :3]
    if kind == "uneven":
        references *= 10 ** rng.uniform(-3, 1, (count, 9, 1))
    if kind == "aligned":
        references = references[:, :1] + 0.05 * references
    return g.astype(np.float32), (references / 5).astype(np.float32)


@pytest.mark.parametrize(("margin", "ridge"), [(0.5, 0.001), (0.0, 0.0), (0.05, 0.0)])
@pytest.mark.parametrize("kind", ["random", "repeated", "low_rank", "uneven", "aligned"])
def test_the_projection_equals_scipys(kind, margin, ridge):
    g, references = problems(kind)
    found = solve(g, references, margin, ridge)
    expected = np.array(
        [scipy_projection(*pair, margin, ridge) for pair in zip(g, references, strict=True)]
    )
    assert (expected != g).any(1).mean() > 0.4
    np.testing.assert_allclose(found, expected, atol=1e-3)


@jax.jit
def solve(g, references, margin, ridge):
    return jax.vmap(functools.partial(bj.gem_projection, margin=margin, ridge=ridge))(g, references)


def test_repeated_and_zero_gradients_at_any_scale():
    scales = np.array([1, 1e-4, 1e4], np.float32)[:, None]
    g, references = (
        scales * np.float32([-1, 1]),
        scales[:, None] * np.float32([[1, 0], [1, 0], [0, 0]]),
    )
    np.testing.assert_allclose(solve(g, references, 0.0, 0.0) / scales, [[0, 1]] * 3, atol=1e-5)
    assert np.isfinite(solve(g, references, 0.0, 0.001)).all()


def conflicted(learner, task):
    """A state after `task` tasks, its weights, the new batch's gradient and the stored examples."""
    state = TOY.after(learner, task)
    theta = TOY.theta(learner, state)
    stored = toys.host(
        jax.tree.map(lambda column: column[: state.memory.size], state.memory.examples)
    )
    return (
        state,
        theta,
        TOY.gradient(theta, *TOY.data(task), task),
        stored.x,
        2 * stored.task + stored.y,
    )


@pytest.mark.parametrize(("task", "memory_size"), [(1, 7), (2, 7), (2, 20)])
def test_gem(task, memory_size, monkeypatch):
    monkeypatch.setattr("bcl_jax.methods.gem._block_size", lambda *args: 3)
    learner = bj.gem(TOY.problem, SGD, memory_size=memory_size)
    state, theta, g, x, y = conflicted(learner, task)
    references = [
        TOY.gradient(theta, x[y // 2 == t], y[y // 2 == t], task).ravel() for t in range(task)
    ]
    step = scipy_projection(g.ravel(), references, 0.5, 0.001).reshape(g.shape)
    assert np.abs(step - g).max() > 0.01
    np.testing.assert_allclose(
        TOY.theta(learner, TOY.update(learner, state, task)), theta - step, atol=1e-5
    )


def test_gem_sees_all_of_a_share_that_a_small_task_has_enlarged(monkeypatch):
    monkeypatch.setattr("bcl_jax.methods.gem._block_size", lambda *args: 1)
    key, (first, second, _) = jax.random.key(0), TOY.tasks
    weights = TOY.problem.init(key)

    def rows(key):
        memory = bj.TaskMemory.empty(TOY.problem, 5)
        memory = memory.add(dataclasses.replace(first, size=np.int32(1)), key).add(second, key)
        return _slot_gradients(TOY.problem, weights, memory, np.int32(2), key)

    stacked = jax.jit(jax.vmap(rows))(jax.random.split(key))
    found = TOY.matrix(jax.tree.map(lambda leaf: leaf[0, 1], stacked))
    expected = TOY.gradient(TOY.matrix(weights.params), *TOY.data(1), 2)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_gem_rehearses_unless_told_not_to():
    sizes = [
        bj.gem(TOY.problem, SGD, memory_size=4, rehearse=flag).epoch.size([4, 4])
        for flag in (True, False)
    ]
    assert sizes == [8, 4]


def test_agem_projects_only_a_conflicting_gradient():
    learner = bj.agem(TOY.problem, SGD, memory_size=4)
    state, theta, g, x, y = conflicted(learner, 1)
    r = TOY.gradient(theta, x, y, 1)
    assert np.vdot(g, r) < 0
    step = g - np.vdot(g, r) / np.vdot(r, r) * r
    np.testing.assert_allclose(
        TOY.theta(learner, TOY.update(learner, state, 1)), theta - step, atol=1e-6
    )
    agreeing, _ = jax.jit(learner.update)(state, TOY.batch(0), toys.clock(1), jax.random.key(0))
    np.testing.assert_allclose(TOY.theta(learner, agreeing), theta - r, atol=1e-6)
