"""iCaRL, worked in NumPy on a linear network whose features are its inputs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import toys

import bcl_jax as bj
from bcl_jax.store.snapshots import of_run

X, Y = np.random.default_rng(0).normal(size=(28, 3)).astype(np.float32), np.arange(28) // 7
STREAM, KEY = bj.split_stream((X, Y, X, Y), 2), jax.random.key(0)


class Exposed(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("intermediates", "features", x)
        return nn.Dense(4, name="head")(x)


PROBLEM = bj.Problem(Exposed(), bj.Scenario("class", STREAM.heads), STREAM.example)
TEACHER = PROBLEM.init(jax.random.key(1))


def matrix(params):
    return np.column_stack([params["head"]["kernel"].T, params["head"]["bias"]])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def herd(x, count):
    """Algorithm 4 of the paper."""
    features, chosen = unit(x), []
    for k in range(1, count + 1):
        gaps = np.linalg.norm(features.mean(0) - (features + features[chosen].sum(0)) / k, axis=1)
        gaps[chosen] = np.inf
        chosen.append(gaps.argmin())
    return x[chosen]


def test_it_herds_an_equal_share_of_each_class_and_predicts_the_nearest_mean():
    learner = bj.icarl(PROBLEM, optax.sgd(1.0), memory_size=9)
    state = learner.init(KEY)
    for task, classes, share in zip(STREAM, (2, 4), (4, 2), strict=True):
        state = jax.jit(learner.end_task)(state, task, KEY)
        herded = [herd(X[label == Y], share) for label in range(classes)]
        stored = toys.host(state.memory.examples)
        for label, expected in enumerate(herded):
            own = (stored.weight > 0) & (2 * stored.task + stored.y == label)
            np.testing.assert_array_equal(stored.x[own], expected)
        means = unit(np.array([unit(x).mean(0) for x in herded]))
        nearest = np.linalg.norm(unit(X)[:, None] - means, axis=2).argmin(1)
        np.testing.assert_array_equal(learner.logits(state, X).argmax(1), nearest)


def test_old_outputs_learn_the_teachers_sigmoids_and_new_ones_the_labels():
    first, second = STREAM

    def updated(rate):
        learner = bj.icarl(PROBLEM, optax.sgd(rate), memory_size=4)
        state = start = learner.end_task(learner.init(KEY), first, KEY)
        state = state._replace(memory=state.memory._replace(teacher=TEACHER))
        batch = learner.epoch.take(state, second, jnp.arange(20))  # 14 new, 4 stored, 2 of padding.
        for _ in range(2):
            state, _ = learner.update(state, batch, toys.clock(1), KEY)
        return [learner.weights(own).params for own in (start, state)]

    found = jax.jit(jax.vmap(updated))(jnp.array([0.5, 2.0]))
    x = np.concatenate([X[14:], herd(X[:7], 2), herd(X[7:14], 2)])
    labels = np.eye(4)[[*Y[14:], 0, 0, 1, 1]]

    def sigmoids(theta):
        return 1 / (1 + np.exp(-toys.Linear.logits(theta, x)))

    targets = np.where(np.arange(4) < 2, sigmoids(matrix(TEACHER.params)), labels)
    for run, rate in enumerate([0.5, 2.0]):
        theta, result = map(matrix, of_run(found, run))
        for _ in range(2):
            theta = theta - rate * toys.Linear.backward((sigmoids(theta) - targets) / (18 * 4), x)
        np.testing.assert_allclose(result, theta, atol=1e-6)
