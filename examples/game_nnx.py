"""The game on a Flax NNX network with batch norm and dropout, which learns two digits at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import bcl_jax

data, rngs = bcl_jax.load_dataset("mnist_sample"), nnx.Rngs(0)
hidden = nnx.Linear(784, 128, rngs=rngs), nnx.BatchNorm(128, momentum=0.9, rngs=rngs), nnx.relu
model = nnx.Sequential(*hidden, nnx.Dropout(0.2, rngs=rngs), nnx.Linear(128, 10, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.adam(0.002), wrt=nnx.Param)
game = bcl_jax.Game(bounds=(0, 1))  # Pixels stay between black and white.


@nnx.jit
def step(model: nnx.Module, optimizer: nnx.Optimizer, new: tuple, stored: tuple) -> None:
    x, y = map(jnp.concatenate, zip(new, stored, strict=True))
    graph, (params, stats) = nnx.graphdef(model), nnx.state(model, nnx.Param, ...)

    def cost(params: nnx.State, x: jax.Array) -> tuple[jax.Array, nnx.State]:
        model = nnx.merge(graph, params, stats, copy=True)  # Each pass updates its own copy.
        loss = optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()
        return loss, nnx.state(model, nnx.Not(nnx.Param))

    (_, moved), gradient = bcl_jax.value_and_grad(cost, game, has_aux=True)(params, x, targets=y)
    nnx.update(model, moved)
    optimizer.update(model, gradient)


if __name__ == "__main__":
    (x, y), (test_x, test_y) = ((x.reshape(-1, 784) / 255, y) for x, y in (data.train, data.test))
    memory, sample = bcl_jax.Reservoir.empty((x[0], y[0]), 500), jax.jit(bcl_jax.Reservoir.sample)
    keys = iter(jax.random.split(jax.random.key(1), 5 * 81))
    for task in range(5):
        own = np.flatnonzero(y // 2 == task)
        model.train()
        for rows in np.random.default_rng(task).choice(own, (80, 32)):
            step(model, optimizer, new := (x[rows], y[rows]), sample(memory, next(keys), new))
        memory = memory.add((x[own], y[own]), next(keys))
        model.eval()
        right = model(test_x).argmax(axis=1) == test_y
        scores = (f"{right[test_y // 2 == old].mean():.2f}" for old in range(task + 1))
        print(f"After task {task + 1}:", *scores)
    print(f"Accuracy: {right.mean():.3f}")
