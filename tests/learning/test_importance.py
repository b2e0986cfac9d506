import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys

import bcl_jax as bj

TOY, KEY = toys.Linear(), jax.random.key(0)


def fisher(problem, *arguments, **settings):
    return jax.jit(functools.partial(bj.fisher, problem, **settings))(*arguments)


class Wrapped(nn.Module):
    """An MLP that the fast path for MLPs does not recognise."""

    inner: nn.Module

    def __call__(self, x):
        return self.inner(x)


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(
    "model", [bj.MLP(2, depth=0), Wrapped(bj.MLP(2, depth=0))], ids=["mlp", "any"]
)
def test_the_empirical_fisher_of_a_logistic_unit(model, batch_size):
    split = bj.Split(np.ones((2, 1), np.float32), np.arange(2))
    stream = bj.split_stream(bj.Dataset(split, split), 1)
    problem = bj.Problem(model, bj.Scenario("class", (2,)), stream.example)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(problem.init, KEY))
    for leaf in jax.tree.leaves(
        fisher(problem, zero, *stream, KEY, labels="true", batch_size=batch_size)
    ):
        np.testing.assert_allclose(leaf, 0.25)


@pytest.mark.parametrize("labels", ["argmax", "true"])
@pytest.mark.parametrize(("form", "batch_size"), [("per_example", 3), ("batch", 1), ("batch", 8)])
def test_each_named_fisher(form, batch_size, labels):
    weights = TOY.problem.init(KEY)
    theta, (x, y) = TOY.matrix(weights.params), TOY.data(1)
    y = y if labels == "true" else TOY.logits(theta, x)[:, :4].argmax(1)
    expected = (
        4 * TOY.gradient(theta, x, y, 1) ** 2 if batch_size == 8 else TOY.fisher(theta, x, y, 1)
    )
    found = fisher(
        TOY.problem, weights, TOY.tasks[1], KEY, form=form, labels=labels, batch_size=batch_size
    )
    np.testing.assert_allclose(TOY.matrix(found), expected, atol=1e-6)


def test_sampled_labels_estimate_the_true_fisher():
    weights = TOY.problem.init(KEY)
    theta, (x, _) = TOY.matrix(weights.params), TOY.data(1)
    p = toys.softmax(TOY.logits(theta, x), np.arange(6) < 4)
    expected = (p * (1 - p)).T @ np.column_stack([x, np.ones(4)]) ** 2 / 4
    draws = jax.vmap(
        lambda key: fisher(TOY.problem, weights, TOY.tasks[1], key, labels="sampled", batch_size=4)
    )(jax.random.split(KEY, 5000))
    np.testing.assert_allclose(
        TOY.matrix(jax.tree.map(lambda leaf: leaf.mean(0), draws)), expected, rtol=0.08
    )


@pytest.mark.parametrize("labels", ["argmax", "sampled"])
def test_the_fast_fisher_of_a_deep_mlp_equals_the_plain_one(labels):
    stream = bj.split_stream(toys.blobs(), 3)
    fast = toys.problem_for(stream, "task", depth=2)
    plain = toys.problem_for(stream, "task", Wrapped(fast.model))
    params, task = jax.jit(fast.init)(KEY).params, list(stream)[1]
    found = fisher(fast, bj.Weights(params, {}), task, KEY, labels=labels, batch_size=32)
    expected = fisher(
        plain, bj.Weights({"inner": params}, {}), task, KEY, labels=labels, batch_size=32
    )
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert b.max() > 0
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-9)
