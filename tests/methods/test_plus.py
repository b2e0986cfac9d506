"""One update of bcl_plus, worked in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj

TOY, SGD = toys.Linear(), optax.sgd(1.0)
GAME = bj.Game(rule="unit", ascent_rate=100.0, radius=0.3, lookahead_steps=0)
SETTINGS = {"growth": 0.5, "teaching": 0.7, "temperature": 3.0, "smoothing": 0.2}


def moved(learner, state):
    """The state with weights that differ from the teacher's."""
    weights = learner.weights(learner.init(jax.random.key(5)))
    return state._replace(train=state.train._replace(weights=weights))


def cost_at(learner, state, batch, shift=0.0):
    """The x of the second task's game on this batch, and J at x + shift."""

    def evaluate(state, batch):
        cost, params, x, *_ = learner.position(state, batch, toys.clock(1), jax.random.key(0))
        return x, cost(params, x + shift)

    return toys.host(jax.jit(evaluate)(state, batch))


def errors(theta, teacher, x, y, task, trust):
    """The gradient of each example's loss in its logits."""
    now, known = (np.arange(6) < 2 * t + 2 for t in (task, max(task - 1, 0)))
    z = TOY.logits(theta, x)
    labelled = toys.softmax(z, now) - 0.8 * np.eye(6)[y] - 0.2 * now / now.sum()
    taught = 3 * (toys.softmax(z / 3, now) - toys.softmax(TOY.logits(teacher, x) / 3, known))
    return trust * labelled + (1 - trust) * taught


@pytest.mark.parametrize(("task", "thinning"), [(0, 1), (1, 4 / 3), (2, 4)])
def test_an_update(task, thinning):
    learner = bj.bcl_plus(
        TOY.problem, SGD, memory_size=3, updates_per_batch=2, game=GAME, **SETTINGS
    )
    ended = TOY.after(learner, task)
    teacher, state = TOY.theta(learner, ended), moved(learner, ended)
    # The memory is no larger than a batch, so all of it is replayed.
    memory = state.memory.store
    stored = toys.host(jax.tree.map(lambda column: column[: int(memory.size)], memory.examples))
    x = np.vstack([stored.x, TOY.data(task)[0]])
    y = np.append(2 * stored.task + stored.y, TOY.data(task)[1])
    weight = (1 / (task + 1) / np.bincount(y // 2))[y // 2, None]
    rho = np.where(y // 2 < task, thinning, 1.0)[:, None]
    theta = TOY.theta(learner, state)
    for _ in range(2):
        g = errors(theta, teacher, x, y, task, rho**-0.7) @ theta[:, :-1]
        pushed = x + 0.3 * rho**0.5 * g / np.linalg.norm(g, axis=1, keepdims=True)
        error = errors(theta, teacher, pushed, y, task, rho**-0.7)
        theta = theta - TOY.backward(weight * error, pushed)
    np.testing.assert_allclose(
        TOY.theta(learner, TOY.update(learner, state, task)), theta, atol=2e-6
    )


def test_the_feature_term_holds_each_hidden_layer_on_the_stored_examples():
    problem = dataclasses.replace(TOY.problem, model=bj.MLP(6, width=5, depth=2))
    plain, holding = (bj.bcl_plus(problem, SGD, memory_size=3, features=f) for f in (0.0, 7.0))
    state = moved(plain, TOY.after(plain, 1))
    # Both networks see the inputs as player 1 has moved them.
    (x, without), (_, cost) = (cost_at(one, state, TOY.batch(1), 0.1) for one in (plain, holding))
    x, params = x + 0.1, state.train.weights.params
    expected, student, teacher = 0, x[4:7], x[4:7]  # The last row pads the three stored ones.
    for name in "hidden_0", "hidden_1":
        student, teacher = (
            np.maximum(h @ np.array(own[name]["kernel"]).T + np.array(own[name]["bias"]), 0)
            for h, own in [(student, params), (teacher, state.memory.teacher.params)]
        )
        expected += ((student - teacher) ** 2).sum() / (teacher**2).sum()
    gamma = 1 / 2
    assert cost - without == pytest.approx(7 * gamma * expected, rel=1e-5)


def test_a_model_without_features_learns_without_that_term():
    asking = bj.bcl_plus(TOY.problem, SGD, memory_size=3, features=5.0)
    plain = bj.bcl_plus(TOY.problem, SGD, memory_size=3, features=0.0)
    thetas = [TOY.theta(one, TOY.update(one, TOY.after(one, 2), 2)) for one in (asking, plain)]
    np.testing.assert_array_equal(*thetas)


@pytest.mark.parametrize("method", [bj.bcl, bj.bcl_plus])
def test_a_radius_of_0_switches_player_1_off(method):
    learners = (
        method(TOY.problem, SGD, memory_size=3, game=dataclasses.replace(GAME, **off))
        for off in ({"radius": 0.0}, {"ascent_steps": 0})
    )
    thetas = [TOY.theta(one, TOY.update(one, TOY.after(one, 2), 2)) for one in learners]
    np.testing.assert_allclose(*thetas, atol=1e-6, equal_nan=False)


def test_with_its_ingredients_off_it_is_bcl():
    shared = {"memory_size": 3, "updates_per_batch": 2, "game": bj.Game(radius=0.2)}
    plus = bj.bcl_plus(TOY.problem, SGD, growth=0.0, teaching=0.0, smoothing=0.0, **shared)
    plain = bj.bcl(TOY.problem, SGD, **shared)
    thetas = [TOY.theta(one, TOY.update(one, TOY.after(one, 2), 2)) for one in (plus, plain)]
    np.testing.assert_allclose(*thetas, atol=1e-6)


def test_the_teacher_is_the_network_as_the_last_task_left_it():
    learner = bj.bcl_plus(TOY.problem, SGD, memory_size=3)
    learned = TOY.update(learner, TOY.after(learner, 0), 0)
    ended = jax.jit(learner.end_task)(learned, TOY.tasks[0], jax.random.key(0))
    later = TOY.update(learner, ended, 1)
    np.testing.assert_array_equal(
        TOY.matrix(later.memory.teacher.params), TOY.theta(learner, learned)
    )
    assert (TOY.theta(learner, later) != TOY.theta(learner, learned)).any()


def test_a_regression_is_taught_by_squared_distance_and_not_smoothed():
    x = np.array([[1.0], [1.0]], np.float32)
    tasks = [bj.Dataset(*[(x, np.full(2, y))] * 2, regression=True) for y in (2.0, -1.0)]
    stream = bj.task_stream(tasks)
    scenario = bj.Scenario("domain", stream.heads)
    problem = bj.Problem(bj.MLP(1, depth=0), scenario, stream.example)
    game = bj.Game(ascent_steps=0, lookahead_steps=0)
    learner = bj.bcl_plus(problem, SGD, memory_size=2, teaching=1.0, smoothing=0.5, game=game)
    first, second = stream
    state = jax.jit(lambda key: learner.end_task(learner.init(key), first, key))(jax.random.key(0))
    state = state._replace(memory=state.memory._replace(sizes=jnp.array([8, 0])))
    teacher = TOY.theta(learner, state).sum()
    state = moved(learner, state)
    output = TOY.theta(learner, state).sum()
    _, cost = cost_at(learner, state, second.take(jnp.arange(2)))
    old = (output - 2) ** 2 / 4 + (output - teacher) ** 2 * 3 / 4
    assert cost == pytest.approx((old + (output + 1) ** 2) / 2, rel=1e-5)


@pytest.mark.integration
def test_the_balance_check_takes_a_radius_for_each_example():
    learner = bj.bcl_plus(TOY.problem, SGD, memory_size=3, game=GAME, **SETTINGS)
    state = TOY.after(learner, 2)
    cost, params, x, game, *_ = learner.position(
        state, TOY.batch(2), toys.clock(2), jax.random.key(0)
    )
    np.testing.assert_allclose(game.radius[:6], [0.3] * 4 + [0.6] * 2)
    assert not bj.check_balance(cost, params, x, game=game, steps=3).is_saddle


@pytest.mark.parametrize(
    "setting",
    [
        {"growth": 1.5},
        {"teaching": -1.0},
        {"temperature": 0.0},
        {"smoothing": 2.0},
        {"features": -1.0},
    ],
)
def test_settings_out_of_range_are_refused(setting):
    with pytest.raises(bj.UserError, match=next(iter(setting))):
        bj.bcl_plus(TOY.problem, SGD, **setting)
