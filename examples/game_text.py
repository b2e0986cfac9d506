"""The game on token ids: player 1 moves an offset to the embeddings, and the table still trains."""

from functools import partial

import jax
import numpy as np
import optax

import bcl_jax

rng, optimizer, game = np.random.default_rng(0), optax.adam(0.03), bcl_jax.Game(radius=0.1)
params = {"table": rng.normal(0, 0.1, (50, 16)), "query": np.zeros(16), "head": np.zeros((16, 4))}


def draw(size: int) -> dict:
    """Padded sentences of 4 to 12 tokens. The label is the one topic word, 0 to 3, in each."""
    ids, y = rng.integers(4, 50, (size, 12)), rng.integers(4, size=size)
    lengths = rng.integers(4, 13, size)
    ids[np.arange(size), rng.integers(lengths)] = y
    mask = np.arange(12) < lengths[:, None]
    return {"ids": ids, "mask": mask, "y": y, "offset": np.zeros((size, 12, 16))}


def logits(params: dict, x: dict) -> jax.Array:
    embeddings = params["table"][x["ids"]] + x["offset"]  # The only float leaf of x.
    attention = jax.nn.softmax(embeddings @ params["query"], where=x["mask"])
    return (attention[..., None] * embeddings).sum(axis=1) @ params["head"]


def cost(params: dict, x: dict) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), x["y"]).mean()


if __name__ == "__main__":
    step = jax.jit(partial(bcl_jax.saddle_step, cost, optimizer=optimizer, game=game))
    state, test = bcl_jax.saddle_init(params, optimizer), draw(1000)
    for _ in range(200):
        state, delta_x, info = step(state, draw(64), None)
    print(f"Accuracy: {np.mean(jax.jit(logits)(state.params, test).argmax(1) == test['y']):.3f}")
