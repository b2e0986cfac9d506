"""A linear model that is retrained on all training examples so far. It needs scikit-learn."""

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bcl_jax
from bcl_jax.experiment.build import Data

PENALTIES = 0.1, 10.0, 1000.0, 100_000.0


def _tasks(data: Data, stream: bcl_jax.Stream, split: str) -> list[bcl_jax.Split]:
    if len(data) > 1:
        return [dataset.splits[split] for dataset in data]
    x, y = data[0].splits[split]
    masks = (np.isin(y, head.labels) for head in stream.heads)
    return [bcl_jax.Split(x[own].reshape(own.sum(), -1), y[own]) for own in masks]


def linear_scores(data: Data, stream: bcl_jax.Stream, penalty: float) -> np.ndarray:
    """The score matrix of ridge or logistic regression on standardised inputs."""
    train, tests = _tasks(data, stream, "training"), _tasks(data, stream, "test")
    regression, scores = stream.heads[0].regression, []
    for seen in range(1, len(train) + 1):
        model = Ridge(penalty) if regression else LogisticRegression(C=1 / penalty, max_iter=1000)
        fitted = make_pipeline(StandardScaler(), model)
        fitted.fit(*map(np.concatenate, zip(*train[:seen], strict=True)))
        if regression:
            scores.append(
                [np.square(fitted.predict(x).ravel() - y.ravel()).mean() for x, y in tests]
            )
        else:
            scores.append([fitted.score(x, y) for x, y in tests])
    return np.array(scores)
