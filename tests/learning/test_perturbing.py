"""Token ids, player 1 on a hidden layer, and its relative radius."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import toys
from flax import nnx

import bcl_jax as bj
from bcl_jax.game.moves import opening_move
from bcl_jax.methods.table import METHODS

IDS, Y = toys.sentences()
TOKENS = bj.split_stream(bj.Dataset((IDS, Y), (IDS[:8], Y[:8]), tokens=True), 2)
KEY = jax.random.key(0)


class Stack(nnx.Module):
    def __init__(self, outputs, rngs):
        self.hidden_0, self.head = nnx.Linear(12, 16, rngs=rngs), nnx.Linear(16, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.hidden_0(x)))


def first_move(recipe, stream, **settings):
    """The weights, a batch with one row of padding, and player 1's Δx on it."""
    learner = recipe.method(recipe.problem(stream), recipe.optimizer, **settings)

    @jax.jit
    def move(task):
        batch = task.take(np.arange(6))._replace(weight=np.float32([1, 1, 1, 1, 1, 0]))
        state = learner.init(KEY)
        delta = opening_move(learner.position(state, batch, toys.clock(0), KEY))
        return learner.weights(state).params, batch, learner.problem.inputs(batch.x), delta[:5]

    return toys.host(move(next(iter(stream))))


def covariance(rows, y):
    """That of the rows about their class's mean."""
    residuals = rows - np.array([rows[y == label].mean(0) for label in y])
    return residuals.T @ residuals / (len(y) - len(set(y)))


def worst_point(gradient, sigma, radius=0.2):
    moves = gradient @ sigma
    return radius * moves / np.sqrt((moves * gradient).sum(1, keepdims=True))


def test_masks_ragged_rows_and_arrays_give_the_same_ids():
    left = {"input_ids": [[0, 0, 7], [0, 5, 0]], "attention_mask": [[0, 0, 1], [0, 1, 1]]}
    for x in left, [[7], [5, 0]], np.array([[7, -1, -1], [5, 0, -1]]):
        data = bj.Dataset((x, [0, 1]), ([[1, 2, 3]], [0]), tokens=True)
        assert data.train.x.tolist() == [[7, -1, -1, -1], [5, 0, -1, -1]]
    large = np.array([[2**24 + 1]])  # float32 would round it.
    stream = bj.task_stream([bj.Dataset((large, [0]), (large, [0]), tokens=True)])
    assert bj.Recipe(toys.BagOfWords).problem(stream).inputs(next(iter(stream)).inputs) == large


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (["a cat", "a dog"], "must be token ids"),
        ([[1.5], [2.0]], "must be token ids"),
        ([[1], []], "Row 1 of the training inputs has no token"),
        ([[1], [-100]], "run from -100"),
        (np.ones((2, 5), int), r"shape \(2,\) each|shape \(5,\)"),
    ],
)
def test_what_is_no_ids_is_refused(x, message):
    with pytest.raises(bj.UserError, match=message):
        bj.Dataset((x, [0, 1]), (np.ones((1, 2), int), [0]), tokens=True)


@pytest.mark.integration
def test_ids_pass_through_the_memory_a_checkpoint_and_a_later_task(tmp_path):
    method = functools.partial(bj.bcl, memory_size=20, relative_radius=0.1)
    recipe = bj.Recipe(toys.BagOfWords, method=method, optimizer=optax.adam(0.03), epochs=40)
    for _ in range(2):  # The second call reads the checkpoint.
        trained = recipe.fit(TOKENS.first(1), workdir=tmp_path / "run")
    stored = np.asarray(trained.state.memory.examples.x)
    assert stored.dtype == np.int32
    assert all(row[row >= 0].tolist() in IDS for row in stored)
    trained.save(tmp_path / "ids.bcl")
    later = recipe.load(tmp_path / "ids.bcl").learn(
        [([IDS[i] for i in np.flatnonzero(Y > 1)], Y[Y > 1])]
    )
    assert later.evaluate(IDS, Y).accuracy > 0.8
    assert later.predict([[3]]).tolist() == [3]
    with pytest.raises(bj.UserError, match="more than 6 tokens"):
        later.predict([[3] * 7])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n in ("bcl_plus", "ewc", "slda") else pytest.mark.integration)
        for n in METHODS
        if n not in ("dgr", "dgr_distill", "rtf")
    ],
)
def test_every_method_that_draws_no_pixels_takes_ids(name):
    settings = {"from_model": True} if "from_model" in METHODS[name].settings() else {}
    problem = bj.Recipe(toys.BagOfWords).problem(TOKENS)
    bj.check_learner(METHODS[name].bind(settings)(problem, optax.sgd(0.1)), TOKENS)


@pytest.mark.parametrize("model", [toys.SmallMLP, Stack])
def test_on_a_hidden_layer_player_1_follows_the_gradient_there(model):
    recipe, stream = bj.Recipe(model, scenario="domain"), bj.split_stream(toys.blobs(), 3)
    params, batch, x, delta = first_move(recipe, stream, layer="hidden_0")
    (first, _), (last, _) = layers = [
        (params[n]["kernel"] if model is Stack else params[n]["kernel"].T, params[n]["bias"])
        for n in ("hidden_0", "head")
    ]
    h = x[:5] @ first + layers[0][1]
    error = toys.softmax(np.maximum(h, 0) @ last + layers[1][1]) - np.eye(2)[batch.y[:5]]
    gradient = error @ last.T * (h > 0)
    expected = worst_point(gradient, covariance(h, batch.y[:5]))
    np.testing.assert_allclose(delta, expected, atol=1e-5)


def test_on_token_ids_it_moves_the_embeddings_of_real_tokens():
    _, batch, _, delta = first_move(bj.Recipe(toys.BagOfWords), TOKENS, radius=3.0)
    np.testing.assert_array_equal(delta.reshape(5, -1, 8).any(axis=2), batch.x[:5] >= 0)


def test_on_token_ids_its_default_move_is_a_fifth_of_the_embeddings_deviation():
    params, batch, _, delta = first_move(bj.Recipe(toys.BagOfWords), TOKENS)
    embedded = params["words"]["embedding"][batch.x[:5]].reshape(5, -1).astype(float)
    inverse = np.linalg.pinv(covariance(embedded, batch.y[:5]), 1e-6)
    np.testing.assert_allclose(np.einsum("ni,ij,nj->n", delta, inverse, delta), 0.2**2, rtol=1e-3)


@pytest.mark.parametrize("method", [bj.bcl, bj.bcl_plus])
@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.integration
def test_on_the_inputs_it_moves_as_examples_with_the_same_target_differ(method, regression):
    x, y = np.random.default_rng(0).normal(size=(6, 3)), np.array([0, 1, 1, 0, 1, 0])
    y = y + x[:, 0] if regression else y
    stream = bj.task_stream([bj.Dataset((x, y), regression=regression)])
    model = functools.partial(bj.MLP, depth=0)
    recipe = bj.Recipe(model, scenario="domain", method=method, normalize=False)
    params, _, _, delta = first_move(recipe, stream)
    x, y, kernel = x[:5], y[:5], params["head"]["kernel"]
    outputs = x @ kernel.T + params["head"]["bias"]
    error = outputs - y[:, None] if regression else toys.softmax(outputs) - np.eye(2)[y]
    design = np.column_stack([np.ones(5), y])
    residuals = x - design @ np.linalg.lstsq(design, x)[0]
    expected = worst_point(error @ kernel, residuals.T @ residuals / 3)
    np.testing.assert_allclose(delta, expected, atol=1e-5)


class Rematerialised(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs)(nn.remat(nn.Dense)(4, name="inner")(x))


def test_a_layer_whose_outputs_cannot_be_read_asks_for_a_radius():
    recipe, stream = bj.Recipe(Rematerialised), bj.split_stream(toys.blobs(), 3)
    with pytest.raises(bj.UserError, match="Give a `radius`"):
        first_move(recipe, stream, layer="inner")
    assert first_move(recipe, stream, layer="inner", radius=1.0)[-1].any()


@pytest.mark.parametrize("method", [bj.bcl, bj.bcl_plus, bj.bcl_released])
def test_a_game_in_which_player_1_cannot_move_is_refused(method):
    floats = bj.split_stream(bj.Dataset(*[(np.float32([[1, 2], [3, 4]]), [0, 1])] * 2), 1)
    problem = bj.Recipe(toys.BagOfWords, normalize=False).problem(floats)
    with pytest.raises(bj.UserError, match=r"cannot move anything.*tokens=True.*words, mix, head"):
        method(problem, optax.sgd(1))
    with pytest.raises(bj.UserError, match="Did you mean words"):
        method(problem, optax.sgd(1), layer="word")
    bj.check_learner(method(problem, optax.sgd(1), layer="words"), floats)
    if method is not bj.bcl_released:
        bj.check_learner(method(problem, optax.sgd(1), ascent_steps=0), floats)


def test_the_mlp_refuses_ids():
    with pytest.raises(bj.UserError, match="a model that embeds them"):
        bj.Recipe().problem(TOKENS)
