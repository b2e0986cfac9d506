"""The loss of LwF and of generative replay on a third task, worked in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj

STREAM, KEY = bj.split_stream(toys.blobs(), 3), jax.random.key(0)
TASK = list(STREAM)[2]
BATCH = toys.host(TASK.take(jnp.arange(4)))
NOISE = 0.5


def layers(params, x):
    """An MLP's last hidden layer and its output."""
    for name in sorted(params.keys() - {"head"}):
        x = np.maximum(x @ params[name]["kernel"].T + params[name]["bias"], 0)
    return x, x @ params["head"]["kernel"].T + params["head"]["bias"]


def distil(student, teacher, kind, head):
    """Each example's KD at τ = 2, divided by the student's classes."""
    own = slice(2 * head, 2 * head + 2)
    new, old = {"task": (own, own), "domain": (slice(2), slice(2)), "class": (slice(6), slice(4))}[
        kind
    ]
    p, q = toys.softmax(teacher[:, old] / 2), toys.softmax(student[:, new] / 2)
    return -4 * (p * np.log(q[:, : p.shape[1]])).sum(1) / q.shape[1]


def imitate(student, teacher, kind, head):
    """Each example's cross-entropy against the teacher's most likely class."""
    if kind == "task":
        student, teacher = (z[:, 2 * head : 2 * head + 2] for z in (student, teacher))
    return -np.log(toys.softmax(student)[np.arange(len(student)), teacher[:, :4].argmax(1)])


def current_loss(logits, kind):
    z, y = (logits, BATCH.y + 4) if kind == "class" else (logits[:, -2:], BATCH.y)
    return -np.log(toys.softmax(z)[np.arange(4), y]).mean()


def third_task(learner):
    """The reported loss, the student's and the teacher's parameters, and the step taken."""
    state = learner.end_task(learner.init(KEY), TASK, KEY)
    frozen, student = state.train.weights.params, learner.init(jax.random.key(1)).train
    after, info = jax.jit(learner.update)(state._replace(train=student), BATCH, toys.clock(2), KEY)
    step = optax.tree.sub(after.train.weights.params, student.weights.params)
    return info["loss"], *jax.tree.map(np.float64, (student.weights.params, frozen, step))


def assert_descends(loss, expected, params, step):
    """The loss is `expected(params)`, and the step is minus its gradient, along a random line."""
    np.testing.assert_allclose(loss, expected(params), rtol=1e-5)
    rng = np.random.default_rng(0)
    line = jax.tree.map(lambda p: rng.normal(size=p.shape), params)
    ahead, behind = (
        expected(jax.tree.map(lambda p, d, h=h: p + h * d, params, line)) for h in (1e-7, -1e-7)
    )
    along = sum(jax.tree.leaves(jax.tree.map(np.vdot, step, line)))
    np.testing.assert_allclose(-along, (ahead - behind) / 2e-7, rtol=1e-3)


@pytest.mark.parametrize("kind", ["task", "domain", "class"])
def test_lwf(kind):
    problem = toys.problem_for(STREAM, kind)
    loss, student, teacher, step = third_task(
        bj.lwf(problem, optax.sgd(1.0), divide_by_classes=True)
    )
    x = (BATCH.x - problem.mean) / problem.std

    def expected(params):
        logits, targets = layers(params, x)[1], layers(teacher, x)[1]
        replay = np.mean([distil(logits, targets, kind, head) for head in (0, 1)])
        return current_loss(logits, kind) / 3 + 2 / 3 * replay

    assert_descends(loss, expected, student, step)


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        pytest.param(method, kind, marks=() if row == column else pytest.mark.integration)
        for row, method in enumerate([bj.dgr, bj.dgr_distill, bj.rtf])
        for column, kind in enumerate(["task", "domain", "class"])
    ],
)
def test_generative_replay(method, kind, monkeypatch):
    monkeypatch.setattr(
        jax.random, "normal", lambda key, shape, dtype: jnp.full(shape, NOISE, dtype)
    )
    problem = toys.problem_for(STREAM, kind)
    divided = {} if method is bj.dgr else {"divide_by_classes": True}
    loss, student, teacher, step = third_task(
        method(problem, optax.sgd(1.0), generator_width=8, latents=3, **divided)
    )
    frozen_vae = teacher.pop("replay_generator")
    dreams = 1 / (1 + np.exp(-layers(frozen_vae["decoder"], np.full((4, 3), NOISE))[1]))

    def losses(params, images):
        vae, x = params["replay_generator"], (255 * images - problem.mean) / problem.std
        features, logits = layers({k: v for k, v in params.items() if k != "replay_generator"}, x)
        mean, log_variance = np.split(
            layers(vae["encoder"], features if method is bj.rtf else x)[1], 2, 1
        )
        decoded = 1 / (
            1 + np.exp(-layers(vae["decoder"], mean + np.exp(log_variance / 2) * NOISE)[1])
        )
        entropy = -(images * np.log(decoded) + (1 - images) * np.log(1 - decoded)).sum(1)
        divergence = -(1 + log_variance - mean**2 - np.exp(log_variance)).sum(1) / 2
        return logits, layers(teacher, x)[1], ((entropy + divergence) / 12).mean()

    def expected(params):
        logits, _, vae_loss = losses(params, BATCH.x / 255)
        dream_logits, targets, dream_vae_loss = losses(params, dreams)
        rule = imitate if method is bj.dgr else distil
        replay = np.mean([rule(dream_logits, targets, kind, head) for head in (0, 1)])
        return (current_loss(logits, kind) + vae_loss) / 3 + 2 / 3 * (replay + dream_vae_loss)

    assert_descends(loss, expected, student, step)


def test_the_first_task_has_no_replay_term():
    toy = toys.Linear()
    learner = bj.lwf(toy.problem, optax.sgd(1.0))
    state = toy.after(learner, 0)
    theta = toy.theta(learner, state)
    expected = theta - toy.gradient(theta, *toy.data(0), 0)
    np.testing.assert_allclose(
        toy.theta(learner, toy.update(learner, state, 0)), expected, atol=1e-6
    )


def test_generative_replay_refuses_inputs_that_are_not_images():
    with pytest.raises(bj.UserError, match="uint8 images"):
        bj.dgr(toys.Linear().problem, optax.sgd(1.0))
