"""The short path from arrays and a model to a predictor."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.seeds import MAX_SEED
from bcl_jax.data.labels import Head
from bcl_jax.data.streams import Past, normalization
from bcl_jax.learning.learner import Learner, check_learner
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.scenario import Scenario
from bcl_jax.methods.bcl import bcl
from bcl_jax.models.mlp import MLP
from bcl_jax.models.network import Model, Weights, sized
from bcl_jax.training.cohort import Progress
from bcl_jax.training.trained import Tasks, Trained, as_stream, read_saved, restored_state


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to learn, apart from the data. Files hold no code, so the recipe also loads them.

    Attributes:
        model: a Flax module, or a class or function that makes one from its number of outputs.
        scenario: "class", "domain" or "task", as in `Scenario`.
        method: `(problem, optimizer) → Learner`, such as `partial(bcl_jax.er, memory_size=500)`.
        optimizer: any of optax's.
        epochs, batch_size, steps: as in `train`.
        normalize: by the training inputs' mean and deviation. False only scales uint8 to [0, 1].
        per_channel: normalises each channel or feature by itself, rather than all entries alike.
        augment, compute_dtype: as in `Problem`.
    """

    model: Model | Callable[..., Model] = MLP
    _: dataclasses.KW_ONLY
    scenario: str = "class"
    method: Callable[[Problem, optax.GradientTransformation], Learner] = bcl
    optimizer: optax.GradientTransformation = optax.adam(0.001)  # noqa: RUF009
    epochs: int = 2
    batch_size: int = 128
    steps: int | None = None
    normalize: bool = True
    per_channel: bool = False
    augment: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    compute_dtype: str = "float32"

    @property
    def _schedule(self) -> dict[str, int | None]:
        return {"epochs": self.epochs, "batch_size": self.batch_size, "steps": self.steps}

    def _learner(
        self,
        scenario: Scenario,
        example: jax.ShapeDtypeStruct,
        moments: tuple[ArrayLike, ArrayLike],
        initial: Weights | None = None,
    ) -> Learner:
        if not callable(self.method):
            raise UserError(f"method must be a function, such as bcl_jax.er, not {self.method!r}.")
        if not isinstance(self.optimizer, optax.GradientTransformation):
            raise UserError(f"optimizer must be like optax.adam(0.001), not {self.optimizer!r}.")
        model = sized(self.model, scenario.outputs)
        problem = Problem(
            model, scenario, example, *moments, self.augment, initial, self.compute_dtype
        )
        return self.method(problem, self.optimizer)

    def fit(
        self,
        tasks: Tasks,
        *,
        seed: int = 0,
        reserve: Sequence[Head | int] = (),
        initial: Weights | None = None,
        on_progress: Callable[[Progress], None] = lambda progress: None,
    ) -> Trained:
        """Learns the tasks in turn.

        Args:
            tasks: a stream, or what `task_stream` takes.
            seed: fixes the initial weights, batches and memory.
            reserve: room for `Trained.learn`: each later task's number of classes, or its `Head`.
            initial: the weights to start from.
            on_progress: called every few seconds.
        """
        check_count("seed", seed, 0, MAX_SEED)
        if not isinstance(reserve, Sequence) or isinstance(reserve, Head):
            raise UserError("reserve must list the later tasks' numbers of classes, as in [2, 2].")
        stream = as_stream(tasks)
        scenario = Scenario(self.scenario, (*stream.heads, *reserve))
        moments = normalization(stream, self.normalize, self.per_channel)
        learner = self._learner(scenario, stream.example, moments, initial)
        check_learner(learner, stream)
        untrained = Trained(learner, None, np.empty((0, 0)), Past(), seed, self._schedule)
        return untrained.learn(stream, on_progress=on_progress)

    def load(self, path: str | os.PathLike[str]) -> Trained:
        """What `Trained.save` wrote. The model, method and optimiser must have the same state."""
        saved = read_saved(Path(path).expanduser())
        if saved.scenario.kind != self.scenario:
            raise UserError(f"{path} needs a recipe with scenario={saved.scenario.kind!r}.")
        learner = self._learner(saved.scenario, saved.example, (saved.mean, saved.std))
        state = restored_state(learner, saved.leaves)
        return Trained(
            learner, state, saved.scores, saved.past, saved.seed, self._schedule, saved.padding
        )
