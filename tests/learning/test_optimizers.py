import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj
from bcl_jax.experiment.registry import make_optimizer


def configured(spec, **settings):
    config = bj.load_config(spec)
    config.optimizer.update(settings)
    return make_optimizer(config.optimizer, bj.Scenario(config.scenario, (1, 1)))


def test_a_new_heads_first_adam_step_is_the_learning_rate():
    def first_steps(optimizer):
        state = optimizer.init({"head": {"kernel": jnp.zeros((2, 1))}, "body": jnp.zeros(1)})
        for task in [0] * 30 + [1]:
            gradient = {"head": {"kernel": jnp.array([[1.0 - task], [task]])}, "body": jnp.ones(1)}
            updates, state = optimizer.update(gradient, state, gradient, clock=toys.clock(task))
        return np.append(updates["head"]["kernel"], updates["body"]) / -0.001

    old, new, body = first_steps(configured("smnist_itl:adam"))
    np.testing.assert_allclose([new, body], 1, rtol=1e-4)
    assert 0.8 < old < 1  # The old head drifts on while its momentum decays.
    shared = 0.1 / (1 - 0.9**31) / (0.001 / (1 - 0.999**31)) ** 0.5
    np.testing.assert_allclose(first_steps(optax.chain(optax.adam(0.001)))[1], shared, rtol=1e-4)


def test_under_a_penalty_all_heads_start_with_the_second_task():
    config = bj.load_config("smnist_itl:ewc").optimizer
    optimizer, zero = make_optimizer(config, bj.Scenario("task", (1, 1, 1))), {"head": jnp.zeros(3)}
    state = optimizer.init(zero)
    for task in (0, 0, 1):
        _, state = optimizer.update(zero, state, zero, clock=toys.clock(task))
    counts = [count.tolist() for _, count in optax.tree.get_all_with_path(state, "count")]
    assert [3, 1, 1] in counts


def test_the_linear_schedule_restarts_with_each_task():
    optimizer = configured("smnist_icl:sgd", schedule="linear", learning_rate=2.0)
    state, steps = optimizer.init(0.0), []
    for task in range(2):
        for step in range(4):
            update, state = optimizer.update(
                jnp.float32(-1), state, clock=toys.clock(task, step, 4)
            )
            steps.append(update)
    np.testing.assert_allclose(steps, [2, 1.5, 1, 0.5] * 2)


@pytest.mark.parametrize(
    "schedule", ["linear", math.pi, math.cos, optax.linear_schedule, lambda p: jnp.ones(2)]
)
def test_a_bad_schedule_is_refused_before_training(schedule):
    with pytest.raises(bj.UserError, match="such as lambda p: 1 - p"):
        bj.scale_by_task_progress(schedule)


@pytest.mark.parametrize("name", ["math:pi", "math:cos", "optax:linear_schedule"])
def test_a_bad_optimiser_is_refused_before_training(name):
    with pytest.raises(bj.UserError, match=f"rate → optax optimiser, which {name} is not"):
        configured("smnist_icl:er", name=name)


def test_adagrad_starts_its_sum_at_zero():
    optimizer, gradient = configured("smnist_icl:adagrad"), jnp.array([1e-4, 0.0, -3.0])
    update, _ = optimizer.update(gradient, optimizer.init(gradient), clock=toys.clock(0))
    np.testing.assert_allclose(update, [-0.01, 0, 0.01], rtol=1e-5)
