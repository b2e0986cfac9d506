"""In the task scenario an idle head stays as it is, and its step count starts when it should."""

import dataclasses
import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from flax import nnx

import bcl_jax as bj
from bcl_jax.common.seeds import seed_key
from bcl_jax.experiment.build import make_recipe
from bcl_jax.learning.heads import head_owners, hold_idle_heads
from bcl_jax.methods.table import METHODS

STREAM = bj.split_stream(toys.blobs(), 3)
BATCHES = [toys.everything(task) for task in STREAM]
KEY = jax.random.key(0)
DECAYING = optax.chain(optax.add_decayed_weights(5e-4), optax.adam(0.01))
WIDE = [0, 0, 1, 1, 2, 2]


class Wide(nn.Module):
    """Its hidden layer is as wide as its output."""

    @nn.compact
    def __call__(self, x):
        return nn.Dense(6, name="out")(nn.relu(nn.Dense(6)(x)))


class Separate(nn.Module):
    outputs: int = 6

    @nn.compact
    def __call__(self, x):
        heads = [nn.Dense(2, name=f"head{t}")(x) for t in range(self.outputs // 2)]
        return jnp.concatenate(heads, axis=1)


class Cosine(nn.Module):
    @nn.compact
    def __call__(self, x):
        w = self.param("w", nn.initializers.normal(), (6, 12))
        scale = self.param("scale", nn.initializers.ones, ())
        return scale * x @ (w / jnp.linalg.norm(w, axis=1, keepdims=True)).T


class Towers(nnx.Module):
    def __init__(self, rngs):
        dense = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.body = dense(12, 2)
        self.towers = nnx.List(nnx.Sequential(dense(2, 3), nnx.relu, dense(3, 2)) for _ in range(3))

    def __call__(self, x):
        return jnp.stack([tower(self.body(x)) for tower in self.towers], 1).reshape(len(x), -1)


def problem_of(model):
    return toys.problem_for(STREAM, "task", model)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (toys.SmallMLP(6), {"head/kernel": [[t] for t in WIDE], "head/bias": WIDE}),
        (Wide(), {"out/kernel": [WIDE], "out/bias": WIDE}),
        (lambda rngs: nnx.Linear(12, 6, rngs=rngs), {"kernel": [WIDE], "bias": WIDE}),
        (Cosine(), {"w": [[t] for t in WIDE]}),
        (
            Separate(),
            {f"head{t}/{k}": v for t in range(3) for k, v in [("kernel", [[t]]), ("bias", [t])]},
        ),
        (Towers, {f"towers/{t}/layers/{n}/kernel": [[t]] for t in range(3) for n in (0, 2)}),
    ],
    ids=["mlp", "wide", "nnx", "cosine", "separate", "towers"],
)
def test_each_heads_weights_are_found_and_no_others(model, expected):
    name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")
    assert {name(k): v.tolist() for k, v in head_owners(problem_of(model)).items()} == expected


def test_a_model_whose_heads_cannot_be_told_apart_gets_a_warning():
    mixing = nn.Sequential([nn.Dense(6), functools.partial(jnp.cumsum, axis=1)])
    with pytest.warns(UserWarning, match="serve one head alone"):
        assert head_owners(problem_of(mixing)) == {}


def test_weight_decay_spares_the_heads_of_other_tasks():
    recipe = bj.Recipe(Separate(), scenario="task", method=bj.finetune, optimizer=DECAYING)
    first = dataclasses.replace(recipe, steps=30).fit(STREAM.first(1), reserve=[2, 2])
    last = first.learn([(batch.x, batch.y) * 2 for batch in BATCHES[1:]])
    chex.assert_trees_all_equal(*(t.weights.params["head0"] for t in (first, last)))
    assert last.evaluate(BATCHES[0].x, BATCHES[0].y, task=0).accuracy == 1


def states(learner, tasks, edit=lambda state: state):
    """The state before and after an update on each of these tasks. None of them ends."""
    update, found = jax.jit(learner.update), [edit(jax.jit(learner.init)(KEY))]
    for task in tasks:
        found.append(update(found[-1], BATCHES[task], toys.clock(task), KEY)[0])
    return found


def test_an_idle_head_keeps_its_moments_and_a_dead_hidden_unit_still_decays():
    def kill(state):
        state.weights.params["Dense_0"]["bias"] = jnp.array([-99.0, -99, 1, 1, 1, 1])
        return state

    _, before, after = states(bj.finetune(problem_of(Wide()), DECAYING), [0, 1], kill)
    moved = jax.tree.map(lambda a, b: np.asarray(a != b).tolist(), before, after)
    for tree in moved.weights.params, moved.opt_state[1][0].mu, moved.opt_state[1][0].nu:
        assert tree["out"]["bias"] == [t == 1 for t in WIDE]
        assert all(tree["Dense_0"]["bias"])


@pytest.mark.parametrize(
    "name", {m.factory: n for n, m in METHODS.items() if n not in toys.WITHOUT_GRADIENTS}.values()
)
def test_every_method_looks_for_idle_heads(name, monkeypatch):
    calls = []
    monkeypatch.setattr("bcl_jax.learning.heads.head_owners", lambda p: calls.append(p) or {})
    learner = METHODS[name].factory(problem_of(toys.SmallMLP(6)), optax.sgd(0.1))

    def program(batch, key):
        state, _ = learner.update(learner.init(key), batch, toys.clock(0), key)
        return learner.ready(state, toys.clock(0).task, key)

    jax.eval_shape(program, BATCHES[0], KEY)
    assert calls


def test_a_recipe_holds_idle_heads_for_a_users_method():
    def own(problem, optimizer):
        def update(state, batch, clock, key):
            loss = lambda weights: problem.loss(*weights, batch, clock.task, key)  # noqa: E731
            return bj.minimize(loss, state, optimizer, clock)

        return bj.finetune(problem, optimizer)._replace(update=update)

    recipe = bj.Recipe(Separate(), scenario="task", method=own, optimizer=DECAYING, steps=2)
    first = recipe.fit(STREAM.first(1), reserve=[2, 2])
    initial = first.learner.init(seed_key(0, "init")).weights.params
    chex.assert_trees_all_close(first.weights.params["head2"], initial["head2"], atol=1e-6)


def test_a_penalty_still_moves_a_head_that_has_no_examples():
    def displace(state):
        zeros = optax.tree.zeros_like(state.weights.params)
        penalty = bj.Penalty(optax.tree.ones_like(zeros), zeros)
        return state._replace(opt_state=state.opt_state._replace(penalty=penalty))

    learner = bj.l2(problem_of(Separate()), optax.sgd(0.25))
    before, after = (s.weights.params["head0"]["kernel"] for s in states(learner, [1], displace))
    np.testing.assert_allclose(after, before / 2, rtol=1e-6)


@pytest.mark.parametrize("kind", ["class", "domain"])
def test_other_scenarios_keep_their_optimiser(kind):
    assert hold_idle_heads(toys.problem_for(STREAM, kind), DECAYING) is DECAYING


def test_an_accumulated_gradient_is_applied_although_the_last_batch_is_of_another_head():
    problem = problem_of(Separate())
    start, *_, end = states(bj.finetune(problem, optax.MultiSteps(optax.sgd(1.0), 2)), [0, 1])
    _, gradient = jax.jit(problem.gradient)(start.weights, BATCHES[0].join(BATCHES[1]), 1, KEY)
    expected = optax.tree.sub(start.weights.params, gradient)
    chex.assert_trees_all_close(end.weights.params, expected, atol=1e-6)


def configured_learner(problem, optimizer, head_start):
    settings = {"optimizer.name": optimizer, "optimizer.head_start": head_start}
    settings |= {"optimizer.schedule": "constant", "optimizer.warmup": 0}
    return make_recipe(bj.make_config("bcl_jax:finetune", settings))._learner(problem)


@pytest.mark.parametrize("head_start", ["own_task", "second_task", "first_task"])
@pytest.mark.parametrize("optimizer", ["adam", "optax:adam"])
def test_head_start_sets_the_step_count_for_any_model_and_optimiser(optimizer, head_start):
    problem = problem_of(bj.MLP(6, depth=0) if optimizer == "adam" else Separate())
    learner = configured_learner(problem, optimizer, head_start)
    update, state = jax.jit(learner.update), jax.jit(learner.init)(KEY)
    for task, step in list(np.ndindex(3, 3))[:7]:
        clock = toys.clock(task, step, 3)._replace(starts=np.int32([0, 3, 6]))
        before, (state, _) = state, update(state, BATCHES[task], clock, KEY)
    steps = optax.tree.sub(state.weights.params, before.weights.params)
    count = {"own_task": 1, "second_task": 4, "first_task": 7}[head_start]
    expected = 0.001 * 0.1 / (1 - 0.9**count) / (0.001 / (1 - 0.999**count)) ** 0.5
    assert optax.tree.norm(steps, ord="inf") == pytest.approx(expected, rel=1e-3)


def test_head_start_leaves_the_layout_of_a_users_optimiser_as_it_is():
    state = jax.eval_shape(configured_learner(problem_of(None), "optax:adam", "own_task").init, KEY)
    plain = optax.chain(optax.adam(0.1), optax.identity())
    chex.assert_trees_all_equal_shapes(
        state.opt_state, jax.eval_shape(plain.init, state.weights.params)
    )


def test_a_count_inside_multi_steps_is_shared_by_all_heads():
    optimizer = optax.MultiSteps(optax.adam(0.01), 2)
    recipe = bj.Recipe(
        toys.SmallMLP, scenario="task", method=bj.finetune, optimizer=optimizer, steps=4
    )
    shared = bj.train(bj.finetune(recipe.problem(STREAM), optimizer), STREAM, steps=4)
    chex.assert_trees_all_close(recipe.fit(STREAM).weights, shared.trained(0).weights)


def test_a_frozen_output_layer_needs_no_late_start():
    problem = dataclasses.replace(problem_of(None), trainable="hidden_0")
    bj.check_learner(configured_learner(problem, "adam", "own_task"), STREAM)


def test_late_heads_refuse_a_layer_that_does_not_exist():
    with pytest.raises(bj.UserError, match="Unknown output layer 'head'"):
        bj.with_late_heads(optax.adam(0.1), np.array(WIDE)).init({"out": jnp.zeros(6)})
