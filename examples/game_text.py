"""The game on token ids: player 1 moves the embeddings, and the table still trains."""

import jax
import numpy as np
import optax
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

import bcl_jax

rng, optimizer, game = np.random.default_rng(0), optax.adam(0.03), bcl_jax.Game()
params = {"table": rng.normal(0, 0.1, (50, 16)), "query": np.zeros(16), "head": np.zeros((16, 4))}


def draw(size: int) -> dict:
    """Padded sentences of 4 to 12 tokens. The first is the topic word, 0 to 3, and the label."""
    ids = np.c_[y := rng.integers(4, size=size), rng.integers(4, 50, (size, 11))]
    return {"ids": ids, "mask": np.arange(12) < rng.integers(4, 13, (size, 1)), "y": y}


def logits(params: dict, batch: dict, offset: jax.Array | float = 0.0) -> jax.Array:
    embeddings = params["table"][batch["ids"]] + offset
    attention = jax.nn.softmax(embeddings @ params["query"], where=batch["mask"])
    return (attention[..., None] * embeddings).sum(axis=1) @ params["head"]


@jax.jit
def step(state: bcl_jax.SaddleState, batch: dict) -> tuple:
    x, y = state.params["table"][batch["ids"]], batch["y"]
    cost = lambda w, moved: cross_entropy(logits(w, batch, moved - x), y).mean()  # noqa: E731
    return bcl_jax.saddle_step(cost, state, x, None, optimizer=optimizer, game=game, targets=y)


if __name__ == "__main__":
    state, test = bcl_jax.saddle_init(params, optimizer), draw(1000)
    for _ in range(200):
        state, delta_x, info = step(state, draw(64))
    print(f"Accuracy: {np.mean(jax.jit(logits)(state.params, test).argmax(1) == test['y']):.3f}")
