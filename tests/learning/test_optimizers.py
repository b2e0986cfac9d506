import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj
from bcl_jax.experiment.build import make_recipe
from bcl_jax.learning.optimizers import with_weight_decay


def configured(spec, tasks=2, **settings):
    config = bj.load_config(spec)
    config.optimizer.update(settings)
    scenario = bj.Scenario(config.scenario, [1] * tasks)
    problem = bj.Problem(bj.MLP(tasks, depth=0), scenario, jax.ShapeDtypeStruct((1,), "float32"))
    return make_recipe(config)._optimizer(problem, {}, None)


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


def steps_of(optimizer, steps, task=0):
    clocks = (toys.clock(task, step, steps) for step in range(steps))
    one = jnp.float32(1)
    return [optimizer.update(-one, optimizer.init(one), one, clock=clock)[0] for clock in clocks]


@pytest.mark.parametrize("task", [0, 1])
def test_the_rate_warms_up_in_each_task_and_the_schedule_takes_the_rest(task):
    optimizer = configured("smnist_icl:sgd", schedule="linear", learning_rate=12.0, warmup=1 / 3)
    np.testing.assert_allclose(steps_of(optimizer, 6, task), [4, 8, 12, 9, 6, 3], rtol=1e-6)


def test_a_task_of_one_step_learns_despite_the_warm_up():
    optimizer = bj.scale_by_task_progress(lambda p: 1 - p, warmup=0.25)
    np.testing.assert_allclose(steps_of(optimizer, 1), [-0.8])


def test_weight_decay_is_that_of_adamw_and_follows_the_schedule():
    ours = configured("smnist_icl:adam", schedule="linear", learning_rate=0.1, weight_decay=0.5)
    theirs = optax.adamw(optax.linear_schedule(0.1, 0, 4), weight_decay=0.5)

    def trained(optimizer):
        params = jnp.array([1.0, -2.0])
        state = optimizer.init(params)
        for step in range(4):
            bound = bj.with_clock(optimizer, toys.clock(0, step, 4))
            params, state = bj.player2_step(params, params - 3, bound, state)
        return params

    np.testing.assert_allclose(trained(ours), trained(theirs), rtol=1e-6)


def test_a_checkpoint_has_one_form_for_any_weight_decay_and_warm_up():
    plain, both = (
        configured("smnist_icl:er"),
        configured("smnist_icl:er", warmup=0.1, weight_decay=1.0),
    )
    chex.assert_trees_all_equal(plain.init(jnp.ones(2)), both.init(jnp.ones(2)))


def test_weight_decay_spares_idle_heads():
    optimizer = configured("smnist_itl:sgd", learning_rate=0.5, weight_decay=1.0)
    params, gradient = ({"head": {"bias": jnp.array(v)}} for v in ([4.0, 4.0], [0.0, 2.0]))
    updates, _ = optimizer.update(gradient, optimizer.init(params), params, clock=toys.clock(1))
    assert updates["head"]["bias"].tolist() == [0, -3]


def test_weight_decay_spares_what_the_optimiser_freezes():
    freezing = optax.selective_transform(optax.sgd(1.0), freeze_mask={"a": True, "b": False})
    optimizer, ones = with_weight_decay(freezing, 0.25), {"a": jnp.ones(()), "b": jnp.ones(())}
    assert optimizer.update(ones, optimizer.init(ones), ones)[0] == {"a": 0, "b": -1.25}


@pytest.mark.parametrize(
    "setting", [{"warmup": 1.0}, {"warmup": 100.0}, {"warmup": -0.1}, {"weight_decay": -0.1}]
)
def test_a_warm_up_or_weight_decay_out_of_range_is_refused(setting):
    with pytest.raises(bj.UserError, match=next(iter(setting))):
        configured("smnist_icl:er", **setting)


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
        return bj.Recipe(bj.MLP(4, depth=0), epochs=2, **fields).fit(stream).weights

    sgd = optax.chain(
        optax.sgd(0.1), bj.scale_by_task_progress(lambda p: 1.0)
    )  # It needs the clock.
    chex.assert_trees_all_close(weights(optax.MultiSteps(sgd, 2), 16), weights(sgd, 32), atol=1e-6)
