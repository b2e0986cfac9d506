"""scikit-learn estimators whose `partial_fit` takes new classes and replays the past.

They need the extra `sklearn`. See docs/sklearn.md.
"""

import copy
import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.seeds import MAX_SEED
from bcl_jax.data.scaling import TargetScale, robust_moments
from bcl_jax.learning.memory import MEMORY_SIZE
from bcl_jax.training import calibration, endless
from bcl_jax.training.job import LEAST_EPOCHS, LEAST_UPDATES

SCALING_ROWS = 100
"""The fewest rows that set the scale for good. Until then, each call starts afresh on all."""
MOST_EPOCHS = 20
"""The passes of `partial_fit` over a few rows, counted in full batches."""


class _Continual(BaseEstimator):
    _run: endless.Run
    _first: tuple[np.ndarray, ...]
    """All rows and targets so far, while they are fewer than `SCALING_ROWS`."""

    def __init__(
        self,
        method: str = "bcl_plus",
        *,
        memory_size: int = MEMORY_SIZE,
        width: int = 400,
        depth: int = 2,
        learning_rate: float = 0.001,
        epochs: int | None = None,
        batch_size: int = 64,
        random_state: Any = 0,
    ) -> None:
        self.method, self.memory_size, self.width, self.depth = method, memory_size, width, depth
        self.learning_rate, self.epochs, self.batch_size = learning_rate, epochs, batch_size
        self.random_state = random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_run")

    def _start(self, x: np.ndarray, outputs: int, regression: bool) -> None:
        sizes = self.memory_size, self.width, self.depth, self.learning_rate, self.batch_size
        settings = endless.Settings(self.method, *sizes, x.shape[1], outputs, regression)
        self._run = endless.start(settings, check_random_state(self.random_state).randint(MAX_SEED))
        self._moments = robust_moments(x)

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        return np.clip((x - self._moments[0]) / self._moments[1], -1e30, 1e30).astype(np.float32)

    def _trained(self, x: np.ndarray, y: np.ndarray, whole: bool) -> endless.Run:
        size = self._run.settings.batch_size
        batches = math.ceil(len(x) / size)
        steps = max(LEAST_UPDATES, LEAST_EPOCHS * batches)
        if self.epochs is not None:
            check_count("epochs", self.epochs)
            steps = self.epochs * batches
        elif not whole:
            steps = min(steps, math.ceil(MOST_EPOCHS * len(x) / size))
        return endless.learn(self._run, self._scaled(x), y, steps)

    def _fit(self, X: ArrayLike, y: ArrayLike, whole: bool, **options: Any) -> Self:
        """Learns on a copy, so that a call that fails changes nothing."""
        new, fresh = copy.copy(self), whole or not self.__sklearn_is_fitted__()
        regression = isinstance(self, RegressorMixin)
        x, y = validate_data(
            new, X, y, reset=fresh, dtype=float, multi_output=regression, y_numeric=regression
        )
        if not fresh and self._first:
            x, y = (np.concatenate(both) for both in zip(self._first, (x, y), strict=True))
            fresh = True
        new._learn(x, y, fresh, whole, **options)
        few = fresh and not whole and len(x) < SCALING_ROWS
        new._first = (x.copy(), np.copy(y)) if few else ()
        self.__dict__ = new.__dict__
        return self

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Forgets all, and learns these rows. `partial_fit` can go on from there."""
        return self._fit(X, y, whole=True)

    def _outputs(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, dtype=float)
        return endless.outputs(self._run, self._scaled(x))


class ContinualClassifier(ClassifierMixin, _Continual):
    """A multilayer perceptron that learns new rows and classes, and replays stored ones.

    It scales its inputs by itself. A fitted one, and so its pickle, holds training examples.

    Args:
        method: "bcl_plus", "bcl", "er", "er_ace" or "derpp", each without task boundaries.
        memory_size: the replay buffer's capacity in examples.
        width: the units of each hidden layer.
        depth: the number of hidden layers.
        learning_rate: that of `default_optimizer`, whose schedule starts anew in each call.
        epochs: the passes over each call's rows. By default `fit` takes a `Recipe`'s, and
            `partial_fit` at most one update for every three rows.
        batch_size: the examples in one batch.
        random_state: fixes the initial weights, batches and buffer.

    Attributes:
        classes_: the labels so far, sorted.

    Examples:
        >>> from bcl_jax.sklearn import ContinualClassifier
        >>> model = ContinualClassifier(width=32, epochs=100)
        >>> _ = model.partial_fit([[0.0], [0.1]], ["cat", "cat"]).partial_fit([[1.0]], ["dog"])
        >>> model.predict([[0.05], [0.9]]).tolist()
        ['cat', 'dog']
    """

    classes_: np.ndarray
    _arrived: list[Any]
    """The label of each output."""

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Learns further rows, of known or new classes. `classes` may announce some early."""
        return self._fit(X, y, whole=False, classes=classes)

    def _learn(
        self, x: np.ndarray, y: np.ndarray, fresh: bool, whole: bool, classes: Any = None
    ) -> None:
        known = () if whole else getattr(self, "classes_", ())
        self.classes_ = unique_labels(
            y, *(own for own in (known, classes) if np.any(np.shape(own)))
        )
        arrived = [] if fresh else self._arrived
        self._arrived = list(dict.fromkeys([*arrived, *self.classes_.tolist()]))
        units = self._units[np.searchsorted(self.classes_, y)]
        if fresh:
            self._start(x, len(self.classes_), regression=False)
            self._confidences = calibration.Confidences()
        self._run = judge = endless.with_outputs(self._run, len(self.classes_))
        # Rows are held out of the run as it stands. Where they bring a class, a twin learns it.
        held = np.ones(len(y), bool)
        if units.max() >= len(arrived):
            held = calibration.held_out(units, calibration.HELD_OUT_SHARE)
            judge = self._trained(x[~held], units[~held], whole) if held.any() else judge
        if len(rows := np.flatnonzero(held)[-calibration.MOST_HELD_OUT :]):
            logits = endless.outputs(judge, self._scaled(x[rows]))
            right = logits.argmax(axis=1) == units[rows]
            self._confidences = self._confidences.recent().add(logits, right)
        self._run = self._trained(x, units, whole)

    @property
    def _units(self) -> np.ndarray:
        """The output of each of `classes_`."""
        return np.argsort(self._arrived).astype(np.int32)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """`[rows, classes]`: calibrated probabilities, in the order of `classes_`."""
        logits = self._outputs(X)[:, self._units]
        # A run of rows of one class is all predicted right, which says nothing of other classes.
        return calibration.softmax(logits, max(self._confidences.temperature, 1))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Each row's label."""
        winners = self._outputs(X)[:, self._units].argmax(axis=1)
        return self.classes_[winners]


class ContinualRegressor(MultiOutputMixin, RegressorMixin, _Continual):
    """`ContinualClassifier` for one or several real targets, which it scales too.

    It has the same arguments, but "er_ace" needs classes.

    Examples:
        >>> from bcl_jax.sklearn import ContinualRegressor
        >>> ContinualRegressor(width=32).partial_fit([[0.0]], [5.0]).predict([[1.0]]).shape
        (1,)
    """

    def partial_fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learns further rows."""
        return self._fit(X, y, whole=False)

    def _learn(self, x: np.ndarray, y: np.ndarray, fresh: bool, whole: bool) -> None:
        targets = y.reshape(len(y), -1).astype(float)
        if fresh:
            self._start(x, targets.shape[1], regression=True)
            self._scale, self._shape = TargetScale.of(targets), y.shape[1:]
        if targets.shape[1] != self._run.used:
            raise UserError(f"y has {targets.shape[1]} targets, but had {self._run.used} before.")
        self._run = self._trained(x, self._scale.scaled(targets).astype(np.float32), whole)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Each row's value, or its row of values."""
        outputs = self._outputs(X)
        return self._scale.unscaled(outputs).reshape(len(outputs), *self._shape)
