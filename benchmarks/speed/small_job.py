"""A short script: it fits 1,000 rows, learns 1,000 more and predicts. Any release can run it."""

import numpy as np

import bcl_jax

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    y = np.concatenate([rng.integers(0, 5, 1000), rng.integers(5, 10, 1000)])
    x = (rng.normal(size=(10, 20))[y] + rng.normal(size=(2000, 20))).astype(np.float32)
    recipe = bcl_jax.Recipe(method=bcl_jax.bcl_plus, steps=400)
    trained = recipe.fit([(x[:1000], y[:1000], x[:200], y[:200])]).learn([(x[1000:], y[1000:])])
    print(f"It labels {np.mean(trained.predict(x) == y):.1%} of its rows correctly.")
