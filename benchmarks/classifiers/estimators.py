"""`partial_fit` on digits and on weather, beside scikit-learn's and River's own learners."""

import pickle
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from bcl_jax.sklearn import ContinualClassifier

BATCH, UNSCORED_DAYS, CALLS = 50, 3000, 100_000
Rows = Iterator[tuple[str, str, dict[str, float]]]


class Scaled:
    """A scikit-learn classifier on inputs that a running scaler standardises."""

    def __init__(self, model: Any, passes: int) -> None:
        self.model, self.passes, self.scaler = model, passes, StandardScaler()

    def partial_fit(self, x: np.ndarray, y: np.ndarray, classes: Any) -> None:
        x = self.scaler.partial_fit(x).transform(x)
        for _ in range(self.passes):
            self.model.partial_fit(x, y, classes=classes)

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.model.predict(self.scaler.transform(x))


class Forest:
    """River's adaptive random forest (Gomes et al. 2017), which takes one row at a time."""

    def __init__(self, seed: int) -> None:
        from river.forest import ARFClassifier

        self.model = ARFClassifier(seed=seed)

    def partial_fit(self, x: np.ndarray, y: np.ndarray, classes: Any) -> None:
        for row, label in zip(x.tolist(), y.tolist(), strict=True):
            self.model.learn_one(dict(enumerate(row)), label)

    def predict(self, x: np.ndarray) -> np.ndarray:
        return np.array([self.model.predict_one(dict(enumerate(row))) for row in x.tolist()])


def _models(seed: int) -> dict[str, Any]:
    models: dict[str, Any] = {"`ContinualClassifier`": ContinualClassifier(random_state=seed)}
    for kind in MLPClassifier, SGDClassifier:
        models[f"`{kind.__name__}`"] = Scaled(kind(random_state=seed), 1)
        models[f"`{kind.__name__}`, 20 passes"] = Scaled(kind(random_state=seed), 20)
    return models | {"River's `ARFClassifier`": Forest(seed)}


def _teach(model: Any, x: np.ndarray, y: np.ndarray, classes: int) -> None:
    announced = None if isinstance(model, ContinualClassifier) else range(classes)
    model.partial_fit(x, y, classes=announced)


def _weather(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    days = np.loadtxt(folder / "drift/weather.csv", delimiter=",", skiprows=1)
    return days[:, :-1], days[:, -1].astype(int)


def estimators(folder: Path, seed: int) -> Rows:
    x, y = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(x, y, random_state=0, stratify=y)
    for name, model in _models(seed).items():
        for task in range(5):
            _teach(model, x[y // 2 == task], y[y // 2 == task], 10)
        yield "estimators", name, {"Digits": np.mean(model.predict(test_x) == test_y)}
    x, y = _weather(folder)
    for name, model in _models(seed).items():
        right = []
        for days in np.split(np.arange(len(y)), range(BATCH, len(y), BATCH)):
            if days[0] >= UNSCORED_DAYS:
                right += list(model.predict(x[days]) == y[days])
            _teach(model, x[days], y[days], 2)
        yield "estimators", name, {"Weather": float(np.mean(right))}


def calls(folder: Path, seed: int) -> Rows:
    """The cost of one-row calls, as they add up."""
    (x, y), model, seconds = _weather(folder), ContinualClassifier(random_state=seed), []
    for call in range(1, CALLS + 1):
        start, day = time.perf_counter(), [call % len(y)]
        model.partial_fit(x[day], y[day])
        seconds.append(time.perf_counter() - start)
        if call in (2000, 10_000, CALLS):
            figures = {
                "Milliseconds a call": 1000 * float(np.mean(seconds[-1000:])),
                "Process, MB": psutil.Process().memory_info().rss / 1e6,
                "Pickle, MB": len(pickle.dumps(model)) / 1e6,
            }
            yield "calls", f"after {call:,} calls", figures
