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
from bcl_jax.data.scaling import LateScale, moments, robust_moments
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
        self._inputs = LateScale.of(x, *robust_moments(x))

    def _run_after(self, x: np.ndarray, y: np.ndarray, from_fit: bool) -> endless.Run:
        """The run after these rows, which is not yet the estimator's."""
        size = self._run.settings.batch_size
        batches = math.ceil(len(x) / size)
        steps = max(LEAST_UPDATES, LEAST_EPOCHS * batches)
        if self.epochs is not None:
            check_count("epochs", self.epochs)
            steps = self.epochs * batches
        elif not from_fit:
            steps = min(steps, math.ceil(MOST_EPOCHS * len(x) / size))
        return endless.learn(self._run, self._inputs.scaled(x), y, steps)

    def _fit(self, X: ArrayLike, y: ArrayLike, from_fit: bool, **options: Any) -> Self:
        """Learns on a copy, so that a call that fails changes nothing."""
        new, fresh = copy.copy(self), from_fit or not self.__sklearn_is_fitted__()
        regression = isinstance(self, RegressorMixin)
        x, y = validate_data(
            new, X, y, reset=fresh, dtype=float, multi_output=regression, y_numeric=regression
        )
        if not fresh and self._first:
            if not regression:
                unique_labels(self._first[1], y)  # Refuses a mix, which NumPy would make texts of.
            x, y = (np.concatenate(both) for both in zip(self._first, (x, y), strict=True))
            fresh = True
        if not fresh:
            new._inputs = self._inputs.after(x)
        new._learn(x, y, fresh, from_fit, **options)
        few = fresh and not from_fit and len(x) < SCALING_ROWS
        new._first = (x.copy(), np.copy(y)) if few else ()
        self.__dict__ = new.__dict__
        return self

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Forgets all, and learns these rows. `partial_fit` can go on from there."""
        return self._fit(X, y, from_fit=True)

    def _outputs(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, dtype=float)
        return endless.outputs(self._run, self._inputs.scaled(x))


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
            `partial_fit` at most 20 updates for each full batch of rows.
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
    _counts: dict[Any, int]
    """The rows so far of each label, in the order of the outputs."""

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Learns further rows, of known or new classes. `classes` may announce some early."""
        return self._fit(X, y, from_fit=False, classes=classes)

    def _learn(
        self, x: np.ndarray, y: np.ndarray, fresh: bool, from_fit: bool, classes: Any = None
    ) -> None:
        known = () if from_fit else getattr(self, "classes_", ())
        others = [list(own) for own in (known, () if classes is None else classes) if len(own)]
        self.classes_ = unique_labels(y, *others)
        earlier = {} if fresh else self._counts
        self._counts = earlier | {k: 0 for k in self.classes_.tolist() if k not in earlier}
        units = self._units[np.searchsorted(self.classes_, y)]
        if fresh:
            self._start(x, len(self.classes_), regression=False)
            self._confidences, self._least_temperature = calibration.Confidences(), 0
        self._run = tested = endless.with_outputs(self._run, len(self.classes_))
        learned = np.array(list(self._counts.values()))
        brought = np.bincount(units, minlength=len(learned))
        if (brought > learned).any():  # The run hardly knows a class, so a twin learns it first.
            held = calibration.held_out(units, calibration.HELD_OUT_SHARE)
            tested = self._run_after(x[~held], units[~held], from_fit) if held.any() else tested
        else:  # Rows like the last ones are all predicted right, which says nothing of the others.
            held, self._least_temperature = np.ones(len(y), bool), 1
        if len(rows := np.flatnonzero(held)[-calibration.MOST_HELD_OUT :]):
            logits = endless.outputs(tested, self._inputs.scaled(x[rows]))
            right = logits.argmax(axis=1) == units[rows]
            most, sums = calibration.MOST_HELD_OUT, self._confidences
            self._confidences = sums.discounted(most / max(sums.examples, most)).add(logits, right)
        self._counts = dict(zip(self._counts, (learned + brought).tolist(), strict=True))
        self._run = self._run_after(x, units, from_fit)

    @property
    def _units(self) -> np.ndarray:
        """The output of each of `classes_`."""
        return np.argsort(list(self._counts)).astype(np.int32)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """`[rows, classes]`: calibrated probabilities, in the order of `classes_`."""
        logits = self._outputs(X)[:, self._units]
        temperature = max(self._confidences.temperature, self._least_temperature)
        return calibration.softmax(logits, temperature)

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
        return self._fit(X, y, from_fit=False)

    def _learn(self, x: np.ndarray, y: np.ndarray, fresh: bool, from_fit: bool) -> None:
        targets = y.reshape(len(y), -1).astype(float)
        if fresh:
            self._start(x, targets.shape[1], regression=True)
            self._targets = LateScale.of(targets, *moments(targets, per_channel=True))
            self._shape = y.shape[1:]
        if targets.shape[1] != self._run.used:
            raise UserError(f"y has {targets.shape[1]} targets, but had {self._run.used} before.")
        self._targets = self._targets.after(targets)
        self._run = self._run_after(x, self._targets.scaled(targets), from_fit)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Each row's value, or its row of values."""
        values = self._outputs(X) * self._targets.std + self._targets.mean
        return values.reshape(len(values), *self._shape)
