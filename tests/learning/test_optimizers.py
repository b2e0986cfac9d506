import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj
from bcl_jax.experiment.registry import make_optimizer


def configured(spec, tasks=2, **settings):
    config = bj.load_config(spec)
    config.optimizer.update(settings)
    scenario = bj.Scenario(config.scenario, [1] * tasks)
    problem = bj.Problem(bj.MLP(tasks, depth=0), scenario, jax.ShapeDtypeStruct((1,), "float32"))
    return make_optimizer(config.optimizer, problem, "mlp", None)


def test_a_new_heads_first_adam_step_is_the_learning_rate():
    def first_steps(optimizer):
        state = optimizer.init({"head": {"kernel": jnp.zeros((2, 1))}, "body": jnp.zeros(1)})
        for task in [0] * 30 + [1]:
            gradient = {"head": {"kernel": jnp.array([[1.0 - task], [task]])}, "body": jnp.ones(1)}
            updates, state = optimizer.update(gradient, state, gradient, clock=toys.clock(task))
        return np.append(updates["head"]["kernel"], updates["body"]) / -0.001

    old, new, body = first_steps(configured("smnist_itl:adam"))
    np.testing.assert_allclose([new, body], 1, rtol=1e-4)
    assert old == 0
    shared = 0.1 / (1 - 0.9**31) / (0.001 / (1 - 0.999**31)) ** 0.5
    np.testing.assert_allclose(first_steps(optax.chain(optax.adam(0.001)))[1], shared, rtol=1e-4)


def test_under_a_penalty_all_heads_start_with_the_second_task():
    optimizer, zero = configured("smnist_itl:ewc", tasks=3), {"head": {"bias": jnp.zeros(3)}}
    state = optimizer.init(zero)
    for task in (0, 0, 1):
        gradient = {"head": {"bias": jnp.eye(3)[task]}}
        _, state = optimizer.update(gradient, state, zero, clock=toys.clock(task))
    counts = [count.tolist() for _, count in optax.tree.get_all_with_path(state, "count")]
    assert [2, 1, 1] in counts  # The first head is idle in the second task.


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


def test_two_accumulated_batches_are_one_of_twice_the_size():
    def weights(optimizer, batch_size):
        fields = {"method": bj.finetune, "optimizer": optimizer, "batch_size": batch_size}
        stream = bj.split_stream(toys.blobs(classes=4, train=32), 2)
        return bj.Recipe(bj.MLP(4, depth=0), **fields).fit(stream).weights

    sgd = optax.chain(
        optax.sgd(0.1), bj.scale_by_task_progress(lambda p: 1.0)
    )  # It needs the clock.
    chex.assert_trees_all_close(weights(optax.MultiSteps(sgd, 2), 16), weights(sgd, 32), atol=1e-6)
