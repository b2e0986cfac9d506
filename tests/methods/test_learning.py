"""Learning on real digits. Each test compares with the same run without the part it is about."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj


@functools.cache
def learn(method, tasks=5, epochs=3, **settings):
    # Every other row and column, which takes a quarter of the time.
    digits = bj.Dataset(*((x[:, ::2, ::2], y) for x, y in toys.sample().splits.values()))
    stream = bj.split_stream(digits, tasks)
    problem = toys.problem_for(stream, width=64)
    learner = method(problem, optax.adam(0.002), **settings)
    return problem, stream, bj.train(learner, stream, epochs=epochs, batch_size=64)


def test_without_replay_only_the_last_task_is_known():
    scores = learn(bj.finetune)[2].scores[0]
    assert scores.diagonal().min() > 0.85
    assert scores[-1, :-1].max() < 0.1


OTHERS = bj.naive_rehearsal, bj.dpmcl, bj.bcl_released


@pytest.mark.parametrize(
    "method", [bj.bcl, *(pytest.param(m, marks=pytest.mark.integration) for m in OTHERS)]
)
def test_replay_keeps_the_earlier_tasks(method):
    assert learn(method, memory_size=1000)[2].scores[0, -1, :-1].mean() > 0.75


@pytest.mark.integration
def test_player_1_lowers_the_loss_under_perturbation():
    def perturbed_loss(problem, stream, outcome):
        weights = jax.tree.map(lambda leaf: leaf[0], outcome.state.train.weights)
        batch = functools.reduce(
            bj.Batch.join,
            [jax.jit(bj.Task.take)(task, jnp.arange(400)) for task in stream.test_tasks()],
        )

        @jax.jit
        def loss(x):
            return problem.scenario.losses(problem.predict(weights, x), batch, 4).mean()

        x = problem.inputs(batch.x)
        g = np.asarray(jax.grad(loss)(x))
        return loss(x + 3 * g / (np.linalg.norm(g, axis=(1, 2), keepdims=True) + 1e-30))

    played = perturbed_loss(*learn(bj.bcl, memory_size=1000, radius=3.0))
    unplayed = perturbed_loss(*learn(bj.bcl, memory_size=1000, game=bj.Game(ascent_steps=0)))
    assert played < 0.8 * unplayed


@pytest.mark.integration
def test_one_class_per_task_stays_finite_and_learns():
    # The first task has one output, so its loss and all its gradients are exactly 0.
    outcome = learn(bj.bcl, tasks=10, memory_size=1000, epochs=8)[2]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(outcome.state))
    assert outcome.scores[0, -1].mean() > 0.75
