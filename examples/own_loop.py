"""The game inside a training loop of your own. It needs nothing else from the library.

python examples/own_loop.py
"""

import jax
import jax.numpy as jnp
import optax

import bcl_jax

optimizer, game = optax.adam(0.05), bcl_jax.Game()


@jax.jit
def step(state: bcl_jax.SaddleState, x: jax.Array, y: jax.Array) -> bcl_jax.SaddleState:
    def cost(weights: jax.Array, x: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(x @ weights, y).mean()

    return bcl_jax.saddle_step(cost, state, x, None, optimizer=optimizer, game=game, targets=y)[0]


def draw(seed: int) -> tuple[jax.Array, jax.Array]:
    x = jax.random.normal(jax.random.key(seed), (256, 2))
    return x, x[:, 0] > 2 * x[:, 1]


if __name__ == "__main__":
    state = bcl_jax.saddle_init(jnp.zeros(2), optimizer)
    for batch in range(100):
        state = step(state, *draw(batch))
    x, y = draw(100)
    print(f"Accuracy: {jnp.mean((x @ state.params > 0) == y):.3f}")
