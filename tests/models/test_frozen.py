"""Layers that are frozen by their mode or by `trainable` stay as they are."""

import dataclasses

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import toys
from flax import nnx

import bcl_jax as bj

STREAM = bj.split_stream(toys.blobs(), 3)
KEY = jax.random.key(0)
X = np.arange(96, dtype=np.float32).reshape(8, 12) / 9


class Linen(nn.Module):
    way: str

    @nn.compact
    def __call__(self, x, train):
        if self.way == "field":
            x = nn.BatchNorm(not train, name="norm")(x)
        elif self.way == "keyword":
            x = nn.BatchNorm(name="norm")(x, use_running_average=not train)
        else:
            x = nn.BatchNorm(name="norm")(x, not train)
        return nn.Dense(6, name="head")(x)


class Nnx(nnx.Module):
    def __init__(self, frozen=False, rate=0.0):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(12, use_running_average=frozen, rngs=rngs)
        self.dropout = nnx.Dropout(rate, deterministic=frozen, rngs=rngs)
        self.head = nnx.Linear(12, 6, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.norm(x)))


class NnxByArgument(Nnx):
    def __call__(self, x, train):
        return self.head(self.norm(x, use_running_average=not train))


class Bare(nn.Module):
    """Its batch norm has no parameters."""

    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(not train, use_scale=False, use_bias=False)(nn.Dense(4)(x))


class Nested(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(6, name="head")(Bare(name="norm")(x, train))


def as_in_inference(model, **fields):
    """Whether a training pass gives the logits of inference, and whether its statistics stay."""
    problem = dataclasses.replace(toys.problem_for(STREAM, model=model), **fields)

    @jax.jit
    def passes():
        weights = problem.init(KEY)
        return problem.forward(weights, X, KEY), (problem.predict(weights, X), weights.stats)

    training, inference = passes()
    return [
        all(jax.tree.leaves(jax.tree.map(np.array_equal, *pair)))
        for pair in zip(training, inference, strict=True)
    ]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nnx_layers_in_inference_mode_stay_in_it(dtype):
    assert as_in_inference(Nnx(frozen=True, rate=0.5), compute_dtype=dtype) == [True, True]


def test_eval_freezes_an_nnx_module_and_train_undoes_that():
    module = Nnx(rate=0.5)
    module.eval()
    assert as_in_inference(module) == [True, True]
    module.train()
    assert as_in_inference(module) == [False, False]


@pytest.mark.parametrize(
    "model",
    [Linen("field"), Linen("keyword"), Linen("position"), Nested(), Nnx(), NnxByArgument()],
    ids=["field", "keyword", "position", "nested", "nnx", "nnx_argument"],
)
def test_a_batch_norm_is_frozen_with_the_last_of_its_parameters(model):
    assert as_in_inference(model, trainable="head") == [True, True]
    assert as_in_inference(model, trainable=["head", "norm*/bias"]) == [False, False]


def test_a_frozen_layer_of_another_kind_keeps_its_statistics():
    class Counting(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            passes = self.variable("batch_stats", "passes", np.float32, 0)
            if train:
                passes.value += 1
            return nn.Dense(4)(x)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(6, name="head")(Counting()(x, train))

    assert [as_in_inference(Model(), trainable=t)[1] for t in ("head", None)] == [True, False]


@pytest.mark.parametrize("frozen", [True, False])
def test_layers_after_an_nnx_batch_norm_compute_in_bfloat16(frozen):
    problem = bj.Recipe(Nnx(frozen), compute_dtype="bfloat16").problem(STREAM)
    weights = jax.eval_shape(problem.init, KEY)
    lines = jax.jit(problem.forward).lower(weights, X, KEY).as_text().splitlines()
    assert ["xf32>" in line for line in lines if "dot_general" in line] == [False]


def test_a_shifted_task_leaves_a_frozen_backbone_and_the_first_task_alone():
    x, y = toys.blobs(classes=2).train
    tasks = [(x / 100 + shift, y, x / 100 + shift, y) for shift in (0, 6)]
    recipe = bj.Recipe(
        Nnx(), scenario="task", method=bj.finetune, optimizer=optax.sgd(0.1), trainable="head"
    )
    trained = dataclasses.replace(recipe, steps=200, normalize=False).fit(tasks, reserve=[2])
    assert trained.scores[:, 0].tolist() == [1, 1]
    chex.assert_trees_all_equal(trained.weights.stats, trained.learner.problem.init(KEY).stats)


class Product(nn.Module):
    """x ↦ a·w·x, from a = 1 and w = 4.85."""

    @nn.compact
    def __call__(self, x):
        return (
            self.param("a", lambda _: np.float32(1))
            * self.param("w", lambda _: np.float32(4.85))
            * x
        )


def gradient_of_w(optimizer, trainable, **game):
    """That of `bcl` on J = ½·(a·w − 4.66)², by one step of SGD at rate 1."""
    data = np.full((1, 1), 0.5**0.5, np.float32), np.float32([4.66 * 0.5**0.5])
    stream = bj.task_stream([bj.Dataset(bj.Split(*data), bj.Split(*data), regression=True)])
    problem = bj.Problem(
        Product(), bj.Scenario("domain", stream.heads), stream.example, trainable=trainable
    )
    game = bj.Game(ascent_steps=0, lookahead_rate=0.1, **game)
    learner = bj.bcl(problem, optimizer, memory_size=1, game=game)
    batch = toys.everything(next(iter(stream)))
    state, _ = jax.jit(learner.update)(learner.init(KEY), batch, toys.clock(0), KEY)
    return 4.85 - float(learner.weights(state).params["w"])


def test_the_look_ahead_obeys_trainable_and_freezing_by_the_optimiser():
    sgd = optax.sgd(1.0)
    # The residual 0.19 shrinks by 0.9 in the look-ahead, and so does its derivative in w.
    assert gradient_of_w(sgd, "w") == pytest.approx(0.19 * 0.9, abs=1e-4)
    assert gradient_of_w(sgd, "w", exact=True) == pytest.approx(0.19 * 0.9**2, abs=1e-4)
    freezing = optax.partition({"a": optax.set_to_zero(), "w": sgd}, {"a": "a", "w": "w"})
    assert gradient_of_w(freezing, None) == pytest.approx(0.19 * 0.9, abs=1e-4)
    assert gradient_of_w(freezing, None, lookahead_steps=0) == pytest.approx(0.19, abs=1e-4)
