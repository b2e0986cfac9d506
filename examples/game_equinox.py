"""The game on an Equinox network, which learns whether a point lies inside a circle."""

import equinox as eqx
import jax
import numpy as np
import optax

import bcl_jax

model = eqx.nn.MLP(2, "scalar", width_size=32, depth=1, key=jax.random.key(0))
params, static = eqx.partition(model, eqx.is_inexact_array)  # Player 2 moves only the arrays.
optimizer, game = optax.adam(0.03), bcl_jax.Game(radius=0.05)


@jax.jit
def logits(params: eqx.nn.MLP, points: jax.Array) -> jax.Array:
    return jax.vmap(eqx.combine(params, static))(points)


def cost(params: eqx.nn.MLP, batch: tuple) -> jax.Array:
    points, inside = batch  # The labels are booleans, so player 1 leaves them alone.
    return optax.sigmoid_binary_cross_entropy(logits(params, points), inside).mean()


def step(state: bcl_jax.SaddleState, batch: tuple) -> tuple:
    state, _, info = bcl_jax.saddle_step(cost, state, batch, None, optimizer=optimizer, game=game)
    return state, info


if __name__ == "__main__":
    points = np.random.default_rng(0).normal(size=(301, 256, 2))  # Batch 0 is held out.
    inside = (points**2).sum(axis=-1) < 1.4
    state, _ = jax.lax.scan(step, bcl_jax.saddle_init(params, optimizer), (points[1:], inside[1:]))
    print(f"Accuracy: {np.mean((logits(state.params, points[0]) > 0) == inside[0]):.3f}")
