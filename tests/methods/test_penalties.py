"""Two task boundaries and an update of each penalty method, worked in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj

TOY, RATE, STRENGTH = toys.Linear(), 0.5, 0.3


def fisher(theta, task):
    x, _ = TOY.data(task)
    return TOY.fisher(theta, x, TOY.logits(theta, x)[:, : 2 * task + 2].argmax(1), task)


def sensitivity(theta, task):
    x, active = TOY.data(task)[0], np.arange(6) < 2 * task + 2
    return np.abs(TOY.backward(2 * TOY.logits(theta, x) * active / (4 * active.sum()), x))


def omega(pairs):
    return pairs[0][0] if pairs else 0


# Each gives the pairs (Ω, θ*) that hold after a task.
RULES = {
    bj.l2: lambda pairs, theta, task, path, start: [(1, theta)],
    bj.ewc: lambda pairs, theta, task, path, start: [*pairs, (fisher(theta, task), theta)],
    functools.partial(bj.online_ewc, decay=0.7): lambda pairs, theta, task, path, start: [
        (0.7 * omega(pairs) + fisher(theta, task), theta)
    ],
    bj.si: lambda pairs, theta, task, path, start: [
        (omega(pairs) + path / ((theta - start) ** 2 + 0.1), theta)
    ],
    bj.mas: lambda pairs, theta, task, path, start: [
        (omega(pairs) + sensitivity(theta, task), theta)
    ],
}


@pytest.mark.parametrize("method", RULES, ids=["l2", "ewc", "online_ewc", "si", "mas"])
def test_three_tasks_of_two_updates(method):
    learner = method(TOY.problem, optax.sgd(RATE), strength=STRENGTH)
    state, pairs = TOY.after(learner, 0), []
    theta = TOY.theta(learner, state)
    for task in range(3):
        start, path = theta, 0
        for _ in range(2):
            gradient = TOY.gradient(theta, *TOY.data(task), task)
            step = -RATE * (
                gradient + sum(2 * STRENGTH * w * (theta - anchor) for w, anchor in pairs)
            )
            theta, path = theta + step, path - gradient * step
            state = TOY.update(learner, state, task)
        np.testing.assert_allclose(TOY.theta(learner, state), theta, atol=1e-5)
        pairs = RULES[method](pairs, theta, task, path, start)
        state = jax.jit(learner.end_task)(state, TOY.tasks[task], jax.random.key(0))


def test_the_path_integral_pairs_the_task_gradient_with_the_step_taken():
    optimizers = []

    def base(problem, optimizer):
        optimizers.append(optimizer)
        return bj.finetune(problem, optimizer)

    bj.si(TOY.problem, optax.sgd(0.1), base, strength=1.0)
    zero = jnp.float32(0)
    state = optimizers[0].init(zero)._replace(penalty=bj.Penalty(zero + 1, zero - 0.25))
    _, state = optimizers[0].update(zero - 1, state, zero)
    np.testing.assert_allclose(state.path, 0.05)


def test_the_value_of_a_penalty():
    def tree(a, b):
        return {"a": jnp.array(a), "b": jnp.array(b)}

    penalty = bj.Penalty(tree([1.0, 2.0], 3.0), tree([1.0, 0.0], 1.0))
    assert penalty.value(tree([3.0, 1.0], 0.0)) == 4 + 2 + 3


def test_ewc_with_replay_adds_both_gradients():
    learner = bj.ewc(
        TOY.problem, optax.sgd(RATE), functools.partial(bj.er, memory_size=4), strength=STRENGTH
    )
    state = TOY.update(learner, TOY.after(learner, 0), 0)
    anchor = TOY.theta(learner, state)
    state = jax.jit(learner.end_task)(state, TOY.tasks[0], jax.random.key(0))
    state = state._replace(train=state.train._replace(weights=TOY.problem.init(jax.random.key(5))))
    theta = TOY.theta(learner, state)
    gradient = TOY.gradient(theta, TOY.x[:8], TOY.y[:8], 1) + 2 * STRENGTH * fisher(anchor, 0) * (
        theta - anchor
    )
    np.testing.assert_allclose(
        TOY.theta(learner, TOY.update(learner, state, 1)), theta - RATE * gradient, atol=1e-6
    )


@pytest.mark.parametrize(
    ("base", "message"),
    [(bj.dgr, "trains just the network"), (bj.l2, "cannot be a penalty"), (100.0, "strength=")],
)
def test_an_unfit_base_is_refused_before_any_training(base, message):
    problem = toys.problem_for(bj.split_stream(toys.blobs(), 3))
    with pytest.raises(bj.UserError, match=message):
        jax.eval_shape(bj.ewc(problem, optax.sgd(RATE), base).init, jax.random.key(0))
