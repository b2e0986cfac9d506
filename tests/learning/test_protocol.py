"""Frozen weights, hidden features, a method's own prediction, and bounds."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from flax import nnx

import bcl_jax as bj

STREAM, KEY = bj.split_stream(toys.blobs(), 3), jax.random.key(0)
METHOD = functools.partial(bj.bcl, memory_size=30, game=bj.Game(radius=0.3))
FROZEN = bj.Recipe(
    toys.SmallMLP, method=METHOD, optimizer=optax.adam(0.1), epochs=20, trainable="head"
)


def test_frozen_weights_are_shared_stay_still_and_are_saved(tmp_path):
    initial = bj.Weights.from_variables(jax.jit(toys.SmallMLP(6).init)(KEY, np.zeros((1, 12))))
    outcome = FROZEN.sweep(STREAM, seeds=[0, 1], initial=initial)
    assert {leaf.shape for leaf in jax.tree.leaves(outcome.state.train)} == {
        (2,),
        (2, 6),
        (2, 6, 16),
    }
    trained, (x, y) = outcome.trained(1), toys.blobs().test
    chex.assert_trees_all_equal(trained.weights.params["hidden_0"], initial.params["hidden_0"])
    assert trained.evaluate(x, y).accuracy > 0.9
    trained.save(tmp_path / "a")
    np.testing.assert_array_equal(FROZEN.load(tmp_path / "a").outputs(x), trained.outputs(x))
    with pytest.raises(bj.UserError, match="does not fit the method"):
        dataclasses.replace(FROZEN, trainable=None).load(tmp_path / "a")


def test_the_look_ahead_leaves_frozen_weights_alone():
    """The network is y = head·relu(hidden·x + b) + c, and the cost its squared error."""
    stream = bj.task_stream([bj.Dataset(*[([1.0, 1.0], [3.0, 3.0])] * 2, regression=True)])
    layers = {"hidden_0": (2.0, 0.0), "head": (0.5, 0.0)}
    params = {
        n: {"kernel": np.float32([[w]]), "bias": np.float32([b])} for n, (w, b) in layers.items()
    }
    problem = bj.Problem(
        bj.MLP(1, 1, 1),
        bj.Scenario("task", stream.heads),
        stream.example,
        initial=bj.Weights(params, {}),
        trainable="head/kernel",
    )
    game = bj.Game(ascent_steps=0, lookahead_rate=0.1)
    learner, batch = bj.bcl(problem, optax.sgd(1.0), game=game), toys.everything(next(iter(stream)))
    state, _ = jax.jit(lambda: learner.update(learner.init(KEY), batch, toys.clock(0), KEY))()

    def slope(head):
        return 2 * (2 * head - 3) * 2

    expected = 0.5 - slope(0.5 - 0.1 * slope(0.5))
    np.testing.assert_allclose(state.train.weights.params["head"]["kernel"], [[expected]], 1e-6)


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(bj.UserError, match="Did you mean head"):
        dataclasses.replace(FROZEN, trainable=["hidden_*", "haed"]).fit(STREAM)


class Sowing(nnx.Module):
    def __init__(self, outputs, rngs):
        self.body, self.head = nnx.Linear(12, 4, rngs=rngs), nnx.Linear(4, outputs, rngs=rngs)

    def __call__(self, x):
        self.sow(nnx.Intermediate, "features", hidden := nnx.relu(self.body(x)))
        return self.head(hidden)


@pytest.mark.parametrize(
    ("model", "widths"), [(Sowing, [4]), (functools.partial(bj.MLP, width=5, depth=3), [5] * 3)]
)
def test_the_last_features_are_what_the_head_reads(model, widths):
    problem = bj.Recipe(model, trainable="head").problem(STREAM)
    weights, x = jax.jit(problem.init)(KEY), np.linspace(-1, 1, 24, dtype="f").reshape(2, 12)
    logits, stats, features = jax.jit(problem.features)(weights, x, KEY)
    assert ([h.shape[1] for h in features], stats) == (widths, weights.stats)
    kernel, bias = (np.asarray(weights.params["head"][name]) for name in ("kernel", "bias"))
    kernel = kernel if model is Sowing else kernel.T
    np.testing.assert_allclose(np.asarray(features[-1]) @ kernel + bias, logits, atol=1e-6)


def test_a_model_without_features_says_how_to_expose_them():
    problem = toys.problem_for(STREAM, depth=0)
    with pytest.raises(bj.UserError, match=r"self\.sow"):
        jax.eval_shape(lambda: problem.features(problem.init(KEY), jnp.zeros((2, 12))))


def nearest_mean(problem, optimizer):
    """Sums each class's inputs, and turns the sums into means before an evaluation."""

    def init(key):
        return problem.init(key), jnp.zeros((6, 12)), jnp.zeros((6, 1))

    def update(state, batch, clock, key):
        hot = jax.nn.one_hot(problem.scenario.units(batch), 6).T * batch.weight[None]
        sums, counts = state[1] + hot @ problem.inputs(batch.x), state[2] + hot.sum(1)[:, None]
        return (state[0], sums, counts), {"loss": 0.0}

    return bj.Learner(
        problem,
        init,
        update,
        lambda state: state[0],
        predict=lambda state, inputs: -((inputs[:, None] - state[1][None]) ** 2).sum(2),
        before_evaluation=lambda s, task, key: (s[0], s[1] / jnp.maximum(s[2], 1), s[2]),
    )


def test_a_methods_own_rule_gives_its_scores_curves_and_predictions(tmp_path):
    trained = bj.Recipe(toys.SmallMLP, method=nearest_mean, epochs=1, normalize_by="all_tasks").fit(
        STREAM, workdir=tmp_path
    )
    (x, y), test_x = toys.blobs().train, toys.blobs().test.x
    means = np.array([x[y == label].mean(0) for label in range(6)])
    distances = (((test_x[:, None] - means) / x.std()) ** 2).sum(2)
    np.testing.assert_allclose(trained.outputs(test_x), -distances, rtol=1e-3, atol=1e-4)
    assert trained.scores[-1].tolist() == [1, 1, 1]
    assert (tmp_path / "curves.csv").read_text().splitlines()[-1].endswith("test_accuracy,3,1.0")
    # Training went on from the sums.
    np.testing.assert_allclose(trained.state[1], 40 * (means - x.mean()) / x.std(), atol=1e-3)


@pytest.mark.parametrize(
    "method",
    [
        bj.bcl,
        *(pytest.param(m, marks=pytest.mark.integration) for m in (bj.bcl_plus, bj.bcl_released)),
    ],
)
@pytest.mark.parametrize("bounds", [None, (0, 255)])
def test_with_bounds_the_network_sees_only_valid_pixels(method, bounds):
    seen, stream = [], bj.split_stream(toys.blobs(), 2)

    class Spy(toys.SmallMLP.func):
        def __call__(self, x):
            jax.debug.callback(lambda x: seen.append(x), x)
            return super().__call__(x)

    problem = bj.Recipe(Spy(6, 4, 0), per_channel=True, bounds=bounds).problem(stream)
    learner, (first, second) = method(problem, optax.sgd(0.1), memory_size=30), stream

    def second_task():
        state = learner.end_task(learner.init(KEY), first, KEY)
        return learner.update(state, second.take(jnp.arange(32)), toys.clock(1), KEY)

    jax.block_until_ready(jax.jit(second_task)())
    jax.effects_barrier()
    pixels = np.concatenate(seen) * problem.std + problem.mean
    assert (pixels.min() > -1e-3 and pixels.max() < 255 + 1e-3) == (bounds is not None)


@pytest.mark.parametrize(("bounds", "message"), [((0, 1), "run from 0 to 249"), (255, "low, high")])
def test_bounds_that_cannot_be_meant_are_refused(bounds, message):
    with pytest.raises(bj.UserError, match=message):
        bj.Recipe(bounds=bounds).fit(STREAM)


def test_a_reservoir_method_can_update_several_times_per_batch():
    toy, sgd = toys.Linear(), optax.sgd(1.0)

    def step(train, memory, batch, clock, key):
        return bj.minimize(
            lambda w: toy.problem.loss(*w, batch, clock.task, key), train, sgd, clock
        )

    policy = bj.MemoryPolicy.reservoir(toy.problem, 10)
    learner = bj.replay_learner(toy.problem, sgd, step, policy, updates_per_batch=3)
    theta = toy.theta(learner, state := toy.after(learner, 0))
    for _ in range(3):
        theta = theta - toy.gradient(theta, *toy.data(0), 0)
    state = toy.update(learner, state, 0)
    np.testing.assert_allclose(toy.theta(learner, state), theta, atol=1e-6)
    assert state.memory.size == 4


def _mistaken(result=lambda train, memory: (train, {"loss": 0.0}), extras=None, policy=None):
    def method(problem, optimizer):
        own = policy or bj.MemoryPolicy.reservoir(problem, 5, extras)
        return bj.replay_learner(problem, optimizer, lambda *step: result(*step[:2]), own)

    return method


TEACHER = bj.MemoryPolicy.teacher()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (_mistaken(lambda train, memory: train), "TrainState and a dict"),
        (_mistaken(lambda train, memory: (train, {})), 'must hold "loss"'),
        (_mistaken(extras=jax.ShapeDtypeStruct((2,), "float32")), "room for the extras"),
        (_mistaken(policy=bj.MemoryPolicy.teacher), r"like MemoryPolicy\.teacher\(\)"),
        (_mistaken(lambda train, memory: memory.params, policy=TEACHER), "if memory is None"),
        (
            _mistaken(lambda t, m: (t, {"loss": 0.0} | ({"kd": 0.0} if m else {})), policy=TEACHER),
            "same diagnostics in every task",
        ),
        (functools.partial(bj.bcl, game=bj.Game(bounds=(0, 255))), "give them to Recipe"),
    ],
)
def test_a_mistake_in_a_replay_method_is_named(method, message):
    with pytest.raises(bj.UserError, match=message):
        bj.Recipe(toys.SmallMLP, method=method).fit(STREAM)


def test_the_top_modules_features_come_last():
    class Outer(nnx.Module):
        def __init__(self, outputs, rngs):
            self.stem, self.head = Sowing(3, rngs), nnx.Linear(3, outputs, rngs=rngs)

        def __call__(self, x):
            self.sow(nnx.Intermediate, "features", hidden := self.stem(x))
            return self.head(hidden)

    problem = bj.Recipe(Outer).problem(STREAM)
    *_, features = jax.eval_shape(lambda: problem.features(problem.init(KEY), jnp.zeros((2, 12))))
    assert [h.shape for h in features] == [(2, 4), (2, 3)]


def test_a_feature_without_an_example_axis_is_named():
    class Pooling(Sowing):
        def __call__(self, x):
            hidden = self.body(x)
            self.sow(nnx.Intermediate, "features", hidden.mean(axis=0))
            return self.head(hidden)

    problem = bj.Recipe(Pooling).problem(STREAM)
    with pytest.raises(bj.UserError, match=r"leading example axis.*\(4,\)"):
        jax.eval_shape(lambda: problem.features(problem.init(KEY), jnp.zeros((2, 12))))
