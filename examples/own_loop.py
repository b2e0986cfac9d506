"""The game inside a training loop of your own, which learns the digits two at a time.

python examples/own_loop.py

Two things are added to a plain optax step: a replay buffer, and `bcl_jax.value_and_grad` in place
of JAX's.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import bcl_jax

model, optimizer = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(10)]), optax.adam(0.002)


def cost(params: dict, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()


@jax.jit
def step(state: tuple, batch: tuple, key: jax.Array) -> tuple:
    params, opt_state, memory = state
    sample_key, add_key = jax.random.split(key)
    x, y = map(jnp.concatenate, zip(batch, memory.sample(sample_key, batch), strict=True))
    _, gradient = bcl_jax.value_and_grad(cost)(params, x, y, targets=y)
    updates, opt_state = optimizer.update(gradient, opt_state)
    return optax.apply_updates(params, updates), opt_state, memory.add(batch, add_key)


if __name__ == "__main__":
    data, key = bcl_jax.load_dataset("mnist_sample"), jax.random.key(0)
    (x, y), (test_x, test_y) = ((x.reshape(-1, 784) / 255, y) for x, y in (data.train, data.test))
    params = model.init(key, x[:1])
    state = params, optimizer.init(params), bcl_jax.Reservoir.empty((x[0], y[0]), capacity=500)
    for task in range(5):
        for rows in np.random.default_rng(task).choice(np.flatnonzero(y // 2 == task), (80, 32)):
            key, step_key = jax.random.split(key)
            state = step(state, (x[rows], y[rows]), step_key)
        right = np.asarray(model.apply(state[0], test_x)).argmax(axis=1) == test_y
        scores = (f"{right[test_y // 2 == old].mean():.2f}" for old in range(task + 1))
        print(f"After task {task + 1}:", *scores)
    print(f"Accuracy: {right.mean():.3f}")
