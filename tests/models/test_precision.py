"""The bfloat16 compute mode."""

import dataclasses

import chex
import jax
import numpy as np
import optax
import pytest
import toys
from flax import nnx

import bcl_jax as bj
from bcl_jax.game.saddle import diagnose

STREAM = bj.split_stream(toys.blobs(), 3)
KEY = jax.random.key(0)
BATCH = toys.everything(next(iter(STREAM)))


def both(model=None):
    problem = toys.problem_for(STREAM, model=model)
    return problem, dataclasses.replace(problem, compute_dtype="bfloat16")


def normalised(rngs):
    return nnx.Sequential(nnx.Linear(12, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs))


@pytest.mark.parametrize("model", [toys.SmallMLP(6), toys.Normalised(6), normalised])
def test_products_are_in_bfloat16_and_all_else_stays_float32(model):
    plain, half = both(model)
    arguments = jax.jit(half.init)(KEY), BATCH, 0, KEY
    lines = jax.jit(half.gradient).lower(*arguments).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert not any("xf32>" in line for line in products)
    ours, exact = (jax.jit(problem.gradient)(*arguments) for problem in (half, plain))
    chex.assert_trees_all_equal_dtypes(ours, exact)
    error = optax.tree.norm(optax.tree.sub(ours[1], exact[1])) / optax.tree.norm(exact[1])
    assert 0 < error < 0.05


def test_the_terms_of_h_are_measured_in_float32():
    def figures(problem):
        learner = bj.bcl(problem, optax.sgd(0.1), memory_size=30)
        return diagnose(learner.position(learner.init(KEY), BATCH, toys.clock(0), KEY))[0]

    # Not under `jit`, where a GPU may sum in another order in each program.
    np.testing.assert_equal(*(toys.host(figures(p)) for p in both()))


def test_a_recipe_learns_in_bfloat16_and_refuses_other_types():
    recipe = bj.Recipe(toys.SmallMLP, method=bj.ewc, scenario="task", optimizer=optax.adam(0.02))
    trained = dataclasses.replace(recipe, epochs=30, compute_dtype="bfloat16").fit(STREAM)
    assert trained.learner.problem.compute_dtype == "bfloat16"
    assert trained.scores.diagonal().min() >= 0.95
    with pytest.raises(bj.UserError, match="Did you mean bfloat16"):
        dataclasses.replace(recipe, compute_dtype="bfloat").fit(STREAM)
    with pytest.raises(bj.UserError, match="by name"):
        dataclasses.replace(recipe, compute_dtype=jax.numpy.bfloat16).fit(STREAM)
