"""The game on token ids, two topics at a time. Player 1 moves the embeddings, which still train."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

import bcl_jax

rng, optimizer, game = np.random.default_rng(0), optax.adam(0.03), bcl_jax.Game()
params = {"table": rng.normal(0, 0.1, (50, 16)), "query": np.zeros(16), "head": np.zeros((16, 6))}


def draw(task: int, size: int) -> dict:
    """Padded sentences of 4 to 12 tokens. The first is the topic word, 0 to 5, and the label."""
    ids = np.c_[y := 2 * task + rng.integers(2, size=size), rng.integers(6, 50, (size, 11))]
    return {"ids": ids, "mask": np.arange(12) < rng.integers(4, 13, (size, 1)), "y": y}


def logits(params: dict, batch: dict, offset: jax.Array | float = 0.0) -> jax.Array:
    embeddings = params["table"][batch["ids"]] + offset
    attention = jax.nn.softmax(embeddings @ params["query"], where=batch["mask"])
    return (attention[..., None] * embeddings).sum(axis=1) @ params["head"]


@jax.jit
def step(state: bcl_jax.SaddleState, memory: bcl_jax.Reservoir, new: dict) -> tuple:
    sample_key, add_key = jax.random.split(jax.random.key(state.step))
    batch = jax.tree.map(lambda *both: jnp.concatenate(both), new, memory.sample(sample_key, new))
    x, y = state.params["table"][batch["ids"]], batch["y"]
    cost = lambda w, moved: cross_entropy(logits(w, batch, moved - x), y).mean()  # noqa: E731
    played = bcl_jax.saddle_step(cost, state, x, None, optimizer=optimizer, game=game, targets=y)
    return played[0], memory.add(new, add_key)


if __name__ == "__main__":
    state, tests = bcl_jax.saddle_init(params, optimizer), [draw(task, 500) for task in range(3)]
    memory = bcl_jax.Reservoir.empty(jax.tree.map(lambda leaf: leaf[0], tests[0]), capacity=200)
    for task in range(3):
        for _ in range(100):
            state, memory = step(state, memory, draw(task, 32))
        scores = [np.mean(logits(state.params, t).argmax(1) == t["y"]) for t in tests[: task + 1]]
        print(f"After task {task + 1}:", *(f"{score:.2f}" for score in scores))
    print(f"Accuracy: {np.mean(scores):.3f}")
