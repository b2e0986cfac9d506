"""When a run is looked at within a task, and what was seen."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Watch(NamedTuple):
    """The batches between the points of a curve, and the examples that each point scores."""

    every: int
    examples: int

    def next_point(self, step: int, steps: int) -> int:
        """The first point after `step` in a task of `steps` batches.

        Accuracy moves fastest after a switch, so there the points lie at 1, 4, 16 and so on.

        >>> [Watch(10, 1).next_point(step, 25) for step in (0, 1, 4, 9, 10, 20)]
        [1, 4, 10, 10, 20, 25]
        """
        early = 4 ** ((step.bit_length() + 1) // 2)
        return min(early if early < self.every else (step // self.every + 1) * self.every, steps)


class Curves(NamedTuple):
    """What some runs showed so far. Each array leads with the run axis."""

    points: Mapping[str, np.ndarray] = {}
    """Along the second axis: "task", "step", "total_step", "scores" by task, and diagnostics."""
    images: Mapping[str, np.ndarray] = {}
    """A few of the latest point's inputs, "clean" and "perturbed" by player 1."""

    @property
    def length(self) -> int:
        return self.points["step"].shape[1] if self.points else 0

    def since(self, start: int) -> "Curves":
        return self._replace(points={name: v[:, start:] for name, v in self.points.items()})

    def extended(self, points: list[dict[str, np.ndarray]]) -> "Curves":
        """With further points. A diagnostic that the earlier ones lack is NaN there."""

        def column(name: str) -> np.ndarray:
            new = np.stack([point[name] for point in points], axis=1)
            blank = np.full((len(new), self.length, *new.shape[2:]), np.nan, np.float32)
            return (
                np.concatenate([self.points.get(name, blank), new], axis=1) if self.length else new
            )

        return self._replace(points={name: column(name) for name in points[0]}) if points else self
