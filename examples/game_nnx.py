"""The game on a Flax NNX network with batch norm and dropout, on pixels that stay in [0, 1]."""

import jax
import numpy as np
import optax
from flax import nnx

import bcl_jax

data, rngs = bcl_jax.load_dataset("mnist_sample"), nnx.Rngs(0)
hidden = nnx.Linear(784, 128, rngs=rngs), nnx.BatchNorm(128, momentum=0.9, rngs=rngs), nnx.relu
model = nnx.Sequential(*hidden, nnx.Dropout(0.2, rngs=rngs), nnx.Linear(128, 10, rngs=rngs))
graph = nnx.graphdef(model)
params, stats = nnx.state(model, nnx.Param, ...)  # stats: batch norm's, and dropout's RNG
optimizer, game = optax.adam(0.003), bcl_jax.Game(rule="unit", ascent_rate=0.5, radius=0.5)


@jax.jit
def step(state: bcl_jax.SaddleState, stats: nnx.State, x: jax.Array, y: jax.Array) -> tuple:
    def cost(params: nnx.State, x: jax.Array) -> tuple[jax.Array, nnx.State]:
        model = nnx.merge(graph, params, stats, copy=True)  # Each pass updates its own copy.
        loss = optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()
        return loss, nnx.state(model, nnx.Not(nnx.Param))

    return bcl_jax.saddle_step(
        cost, state, x, None, optimizer=optimizer, game=game, has_aux=True, bounds=(0, 1)
    )


if __name__ == "__main__":
    state, x, y = bcl_jax.saddle_init(params, optimizer), data.train.x / 255, data.train.y
    for rows in np.random.default_rng(0).integers(len(y), size=(300, 64)):
        state, _, _, stats = step(state, stats, x[rows].reshape(-1, 784), y[rows])
    nnx.update(model, state.params, stats)
    model.eval()
    predicted = jax.jit(lambda x: model(x).argmax(axis=1))(data.test.x.reshape(-1, 784) / 255)
    print(f"Accuracy: {(predicted == data.test.y).mean():.3f}")
