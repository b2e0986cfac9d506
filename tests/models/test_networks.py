import functools

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import toys
from flax import nnx

import bcl_jax as bj
from bcl_jax.models import convolutional

STREAM = bj.split_stream(toys.blobs(), 3)
KEYS = jax.random.split(jax.random.key(0))


class ByField(nn.Module):
    training: bool = True

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(not self.training, momentum=0.9)(x)
        return nn.Dense(6)(nn.Dropout(0.5, deterministic=not self.training, rng_collection="a")(x))


class ByArgument(nn.Module):
    @nn.compact
    def __call__(self, x, *, deterministic):
        x = nn.BatchNorm(deterministic, momentum=0.9)(x)
        return nn.Dense(6)(nn.Dropout(0.5)(x, deterministic))


def sequential(rngs):
    norm, dropout = nnx.BatchNorm(12, momentum=0.9, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(norm, dropout, nnx.Linear(12, 6, rngs=rngs))


class Keyed(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.dropout = nnx.BatchNorm(12, momentum=0.9, rngs=rngs), nnx.Dropout(0.5)
        self.layers = nnx.List([nnx.Linear(12, 6, rngs=rngs)])

    def __call__(self, x, rngs):
        return self.layers[0](self.dropout(self.norm(x), rngs=rngs))


MODELS = [toys.Normalised(6), ByField(), ByArgument(), sequential, Keyed, sequential(nnx.Rngs(0))]


@pytest.mark.parametrize("model", MODELS, ids=["train", "field", "arg", "fn", "class", "instance"])
def test_dropout_and_batch_norm_act_in_training_alone(model):
    problem, x = toys.problem_for(STREAM, model=model), np.arange(768.0).reshape(64, 12) / 99
    weights, forward = jax.jit(problem.init)(KEYS[0]), jax.jit(problem.forward)
    (first, stats), (again, _), (second, _) = (forward(weights, x, KEYS[i]) for i in (0, 0, 1))
    assert (first == again).all()
    assert (first != second).any()
    mean, _ = jax.tree.leaves(stats)
    np.testing.assert_allclose(mean, 0.1 * x.mean(axis=0), rtol=1e-5)
    weights, predict = weights._replace(stats=stats), jax.jit(problem.predict)
    np.testing.assert_allclose(predict(weights, x[:1]), predict(weights, x)[:1], atol=1e-5)
    bj.check_learner(bj.ewc(problem, optax.adam(0.1)), STREAM)


def test_an_nnx_instance_brings_its_weights_and_is_left_alone():
    module, x = sequential(nnx.Rngs(3)), np.ones((2, 12), np.float32)
    before = toys.host(nnx.state(module, nnx.Param, nnx.BatchStat))
    problem = toys.problem_for(STREAM, model=module)
    outcome = bj.train(bj.finetune(problem, optax.sgd(0.1)), STREAM.first(1), seeds=[0, 1])
    assert (outcome.initial_scores[0] == outcome.initial_scores[1]).all()
    after = toys.host(nnx.state(module, nnx.Param, nnx.BatchStat))
    np.testing.assert_equal(jax.tree.leaves(after), jax.tree.leaves(before))
    assert not module.layers[1].deterministic
    module.eval()
    np.testing.assert_allclose(problem.predict(problem.init(KEYS[0]), x), module(x), rtol=1e-6)


def test_initial_weights_replace_the_seeds_and_must_fit():
    def start(width):
        variables = bj.MLP(6, width).init(KEYS[1], np.zeros((1, 12)))
        initial = bj.Weights.from_variables(variables)
        scenario = bj.Scenario("class", STREAM.heads)
        problem = bj.Problem(bj.MLP(6, 4), scenario, STREAM.example, initial=initial)
        return toys.host(problem.init(KEYS[0]).params), toys.host(variables["params"])

    np.testing.assert_equal(*start(4))
    with pytest.raises(
        bj.UserError, match=r"'kernel'\] is float32\[6, 5\] as given and .*\[6, 4\]"
    ):
        start(5)


@pytest.mark.parametrize(("outputs", "count"), [(100, 1_479_220), (20, 1_468_900)])
def test_the_wide_resnet_has_the_published_number_of_parameters(outputs, count):
    variables = jax.eval_shape(bj.WideResNet(outputs).init, KEYS[0], np.zeros((1, 32, 32, 3)))
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == count


def test_a_channel_axis_changes_nothing():
    x, model = toys.sample().train.x[:2] / 255, bj.ConvNet(3, channels=2, hidden=4)
    variables, apply = jax.jit(model.init)(KEYS[0], x), jax.jit(model.apply)
    np.testing.assert_array_equal(apply(variables, x), apply(variables, x[..., None]))


def test_a_fisher_pass_leaves_batch_statistics_alone():
    learner = bj.ewc(toys.problem_for(STREAM, model=toys.Normalised(6)), optax.sgd(0.1))
    state = jax.jit(learner.init)(KEYS[0])
    ended = jax.jit(learner.end_task)(state, next(iter(STREAM)), KEYS[1])
    np.testing.assert_equal(*(toys.host(learner.weights(s)) for s in (state, ended)))


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 2)])
def test_the_cpus_convolution_and_its_gradients_equal_flaxs(size, stride):
    ours = convolutional._conv(5, size, stride)
    plain = ours.clone(conv_general_dilated=None)
    x = jax.random.normal(KEYS[0], (2, 7, 8, 3))
    variables = plain.init(KEYS[1], x)

    @functools.partial(jax.jit, static_argnums=0)
    def results(module):
        y, pull = jax.vjp(module.apply, variables, x)
        return y, pull(jax.numpy.sin(y))

    with jax.default_matmul_precision("highest"):
        chex.assert_trees_all_close(results(ours), results(plain), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("xavier", "bound"), [(False, 1 / 20), (True, (6 / 500) ** 0.5)])
def test_initial_weights_fill_their_range(xavier, bound):
    model = bj.MLP(100, depth=0, xavier=xavier)
    head = model.init(KEYS[0], np.zeros((1, 400), np.float32))["params"]["head"]
    assert np.abs(head["kernel"]).max() == pytest.approx(bound, rel=1e-3)
    assert np.any(head["bias"]) != xavier
