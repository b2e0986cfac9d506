"""A trained learner's logits for any number of inputs, from a few programs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bcl_jax.common.pytrees import PyTree
from bcl_jax.common.seeds import seed_key
from bcl_jax.learning.learner import State
from bcl_jax.learning.scenario import Layout
from bcl_jax.training.compiling import compile_hoisted
from bcl_jax.training.growth import ProgramCache, TracedLearner
from bcl_jax.training.held_out import EVALUATION_BATCH


@dataclasses.dataclass(frozen=True, eq=False)
class Inference:
    """The run with this `seed`, whose last task was `task`."""

    traced: TracedLearner
    state: State
    seed: int
    task: int
    programs: ProgramCache

    def _program(self, method: str, *arguments: PyTree) -> Callable[[], Any]:
        """A call of one of the learner's methods, compiled once for arguments of these shapes."""
        make_learner, settings, built_in = self.traced

        def program(settings: dict[str, Layout], *arguments: PyTree) -> Any:
            return getattr(make_learner(**settings), method)(*arguments)

        key, compiled = (method, arguments[-1].shape, built_in), self.programs.compiled
        if key not in compiled:
            compiled[key] = compile_hoisted(program, (settings, *arguments))
        return functools.partial(compiled[key], settings, *arguments)

    def _before_evaluation(self) -> Callable[[], State]:
        if self.traced.make_learner().before_evaluation is None:
            return lambda: self.state
        task = np.int32(self.task)
        return self._program("ready", self.state, task, seed_key(self.seed, "evaluate", task))

    def compile(self) -> None:
        """Compiles what whole batches need, and computes nothing."""
        example = self.traced.make_learner().problem.example
        batch = jax.ShapeDtypeStruct((EVALUATION_BATCH, *example.shape), example.dtype)
        self._before_evaluation()
        self._program("logits", self.state, batch)

    @functools.cached_property
    def ready(self) -> State:
        """The state after the method's step before evaluation, as the scores had it."""
        return self._before_evaluation()()

    def logits(self, x: np.ndarray, sizes: Sequence[int] = (1, 8, 64)) -> np.ndarray:
        """The logits of stored inputs. Batches of a few `sizes` serve any number of examples."""
        parts = []
        for start in range(0, len(x), EVALUATION_BATCH):
            part = x[start : start + EVALUATION_BATCH]
            size = next(size for size in (*sizes, EVALUATION_BATCH) if size >= len(part))
            padded = part[np.arange(size) % len(part)]
            parts.append(np.asarray(self._program("logits", self.ready, padded)())[: len(part)])
        return np.concatenate(parts)
