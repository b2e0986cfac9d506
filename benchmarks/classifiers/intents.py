"""How well probabilities are calibrated on Banking77, and how they tell unknown intents."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import bcl_jax

METHODS = "ranpac", "slda", "bcl_plus"
UNKNOWN, THRESHOLD, BINS = 20, 0.8, 15


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """The expected calibration error over bins of equal width (Guo et al. 2017)."""
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))


def _tasks(data: bcl_jax.Dataset, labels: np.ndarray, count: int) -> list[tuple]:
    x, y = data.train
    return [(x[own], y[own]) for own in (np.isin(y, part) for part in np.split(labels, count))]


def _rejection(confidence: np.ndarray, known: np.ndarray) -> dict[str, float]:
    return {
        "AUROC": roc_auc_score(known, confidence),
        "Known, kept": np.mean(confidence[known] >= THRESHOLD),
        "Unknown, caught": np.mean(confidence[~known] < THRESHOLD),
    }


def intents(folder: Path, seed: int) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Each table's name, a row's, and its figures. The seed also orders the intents."""
    encoder = "sentence-transformers/all-MiniLM-L6-v2"
    data = bcl_jax.load_dataset(folder / "banking77", label="category", encoder=encoder)
    (x, y), labels = data.test, np.random.default_rng(seed).permutation(data.head.labels)
    tasks, known = _tasks(data, labels, 7), np.isin(y, labels[UNKNOWN:])
    for name in METHODS:
        recipe = bcl_jax.Recipe(method=getattr(bcl_jax, name))
        at_once, in_turn = recipe.fit(tasks, seed=seed), recipe.fit(tasks[:1], seed=seed)
        for task in tasks[1:]:
            in_turn = in_turn.learn([task])
        right, raw = at_once.predict(x) == y, at_once.outputs(x).astype(float)
        raw = 1 / np.exp(raw - raw.max(axis=1, keepdims=True)).sum(axis=1)
        shares, later = at_once.probabilities(x), in_turn.probabilities(x).max(axis=1)
        assert (np.array(at_once.labels())[shares.argmax(axis=1)] == at_once.predict(x)).all()
        figures = {
            "Accuracy": right.mean(),
            "Error of the plain softmax": calibration_error(raw, right),
            "Error after one `fit`": calibration_error(shares.max(axis=1), right),
            "After six calls of `learn`": calibration_error(later, in_turn.predict(x) == y),
        }
        yield "calibration", f"`{name}`", figures
        partial = recipe.fit(_tasks(data, labels[UNKNOWN:], 3), seed=seed)
        yield "unknown", f"`{name}`", _rejection(partial.probabilities(x).max(axis=1), known)
    for c in 1, 100:
        model = LogisticRegression(C=c, max_iter=1000).fit(*_tasks(data, labels[UNKNOWN:], 1)[0])
        figures = _rejection(model.predict_proba(x).max(axis=1), known)
        yield "unknown", f"logistic regression, C = {c}", figures
