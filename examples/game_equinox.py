"""The game on an Equinox network under `scan`, which learns a circle quadrant by quadrant."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import bcl_jax

model = eqx.nn.MLP(2, "scalar", width_size=32, depth=1, key=jax.random.key(0))
params, static = eqx.partition(model, eqx.is_inexact_array)  # Player 2 moves only the arrays.
optimizer, game = optax.adam(0.03), bcl_jax.Game(radius=0.05)


def logits(params: eqx.nn.MLP, points: jax.Array) -> jax.Array:
    return jax.vmap(eqx.combine(params, static))(points)


def cost(params: eqx.nn.MLP, batch: dict) -> jax.Array:
    # The labels are booleans, so player 1 leaves them alone.
    return optax.sigmoid_binary_cross_entropy(logits(params, batch["x"]), batch["inside"]).mean()


def step(carry: tuple, new: dict) -> tuple:
    state, memory, key = carry
    key, sample_key, add_key = jax.random.split(key, 3)
    batch = jax.tree.map(lambda *both: jnp.concatenate(both), new, memory.sample(sample_key, new))
    state, _, info = bcl_jax.saddle_step(cost, state, batch, None, optimizer=optimizer, game=game)
    return (state, memory.add(new, add_key), key), info


def draw(quadrant: int, *shape: int) -> dict:
    signs = (-1) ** (quadrant // 2), (-1) ** quadrant
    x = np.abs(np.random.default_rng((quadrant, *shape)).normal(size=(*shape, 2))) * signs
    return {"x": x, "inside": (x**2).sum(axis=-1) < 1.4}


if __name__ == "__main__":
    memory = bcl_jax.Reservoir.empty({"x": np.zeros(2), "inside": False}, capacity=500)
    carry = bcl_jax.saddle_init(params, optimizer), memory, jax.random.key(1)
    for task in range(4):
        carry, _ = jax.lax.scan(step, carry, draw(task, 200, 128))
        tests = (draw(old, 500) for old in range(task + 1))
        scores = [np.mean((logits(carry[0].params, t["x"]) > 0) == t["inside"]) for t in tests]
        print(f"After task {task + 1}:", *(f"{score:.2f}" for score in scores))
    print(f"Accuracy: {np.mean(scores):.3f}")
