"""The PyTorch baseline's updates. Each equals that of this library's method of the same name."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from benchmarks.speed.cases import BATCH
from benchmarks.speed.torch_network import Params, gradient


class Examples(NamedTuple):
    """Normalised, flat inputs, and the output that stands for each one's class."""

    x: Tensor
    y: Tensor

    def take(self, rows: Tensor) -> "Examples":
        return Examples(self.x.index_select(0, rows), self.y[rows])


def join(parts: Sequence[Examples]) -> Examples:
    return Examples(*map(torch.cat, zip(*parts, strict=True)))


class Baseline:
    """A network in training, with a config's settings by dotted key."""

    def __init__(self, params: Params, settings: Mapping[str, Any]) -> None:
        self.params, self.settings = params, settings
        self.learning_rate = settings["optimizer.learning_rate"]
        self.task = self.classes = 0
        self.slots: list[Examples] = []
        self.first, self.second, self.importance, self.anchor = (
            [torch.zeros_like(p) for p in params] for _ in range(4)
        )
        self.halves = torch.tensor([0.99, 1.0]).repeat_interleave(BATCH)[:, None] / BATCH
        self.counts = [torch.zeros(()) for _ in params]

    def update(self, batch: Examples, drawn: Examples | None) -> None:
        """`drawn` is the replay batch of the methods that have one."""
        g = getattr(self, f"_{self.settings['method.name']}")(batch, drawn)
        if self.settings["optimizer.name"] == "sgd":
            torch._foreach_add_(self.params, g, alpha=-self.learning_rate)
            return
        adam(
            *(self.params, g, self.first, self.second, [], self.counts),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.learning_rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    def end_task(self, examples: Examples) -> None:
        self.task += 1
        if self.settings["method.name"] == "ewc":
            self._consolidate(examples)
        elif capacity := self.settings.get("method.memory_size"):
            share = capacity // self.task
            kept = [Examples(x[:share], y[:share]) for x, y in self.slots]
            self.slots = [*kept, examples.take(torch.randperm(len(examples.y))[:share])]

    def _consolidate(self, examples: Examples) -> None:
        """The penalty's gradient is importance·(θ − anchor), for all tasks together."""
        fisher = [torch.zeros_like(p) for p in self.params]
        for x in examples.x.split(8 * BATCH):
            squares = gradient(self.params, x, None, 1.0, self.classes, squared=True)
            torch._foreach_add_(fisher, squares)
        torch._foreach_mul_(fisher, 2 * self.settings["method.strength"] / len(examples.y))
        torch._foreach_add_(self.importance, fisher)
        for anchor, p, own, total in zip(
            self.anchor, self.params, fisher, self.importance, strict=True
        ):
            anchor.lerp_(p, own.div_(total).nan_to_num_(1.0))

    def _adam(self, batch: Examples, drawn: Examples | None = None) -> Params:
        return gradient(self.params, *batch, 1 / len(batch.y), self.classes)

    _naive_rehearsal = _adam

    def _ewc(self, batch: Examples, drawn: None) -> Params:
        g = self._adam(batch)
        if self.task:
            torch._foreach_addcmul_(
                g, self.importance, torch._foreach_sub(self.params, self.anchor)
            )
        return g

    def _gem(self, batch: Examples, drawn: None) -> Params:
        from scipy.optimize import nnls  # The other methods' runs should not wait for it.

        g, references = self._adam(batch), [self._adam(slot) for slot in self.slots]
        overlap = np.array([_dot(g, r) for r in references])
        if (overlap < 0).any():
            margin, gram = self.settings["method.margin"], np.zeros(2 * overlap.shape)
            for i, j in zip(*np.triu_indices(len(gram)), strict=True):
                gram[i, j] = gram[j, i] = _dot(references[i], references[j])
            gram += self.settings["method.ridge"] * np.eye(len(gram))
            root = np.linalg.cholesky(gram)
            target = -np.linalg.solve(root, overlap + margin * gram.sum(axis=1))
            for v, r in zip(nnls(root.T, target)[0], references, strict=True):
                torch._foreach_add_(g, r, alpha=margin + v)
        return g

    def _bcl(self, batch: Examples, drawn: Examples | None) -> Params:
        settings, weight = self.settings, torch.full((BATCH, 1), 1 / BATCH)
        if drawn is not None:
            new = 0.5 if settings["method.gamma"] == "half" else 1 / (self.task + 1)
            batch, weight = join([batch, drawn]), torch.cat([new * weight, (1 - new) * weight])
        x, rest = batch.x, (batch.y, weight, self.classes)
        *clean, ascent = gradient(self.params, x, *rest, of_input=True)
        norms = ascent.norm(dim=1, keepdim=True)
        scale = settings["method.ascent_rate"] / norms.square().sum().clamp_min(1e-30)
        scale = torch.minimum(scale, settings["method.radius"] / norms)
        ahead = torch._foreach_add(self.params, clean, alpha=-settings["method.lookahead_rate"])
        g = gradient(list(ahead), x, *rest)
        torch._foreach_add_(g, gradient(self.params, x.addcmul(ascent, scale), *rest))
        torch._foreach_add_(g, clean, alpha=settings["method.beta"] - 2)
        return g

    def _bcl_released(self, batch: Examples, drawn: Examples | None) -> Params:
        if drawn is None:
            return self._adam(batch)
        *clean, ascent = gradient(self.params, *drawn, 1 / BATCH, self.classes, of_input=True)
        moved = drawn.x.add(ascent.sign_(), alpha=self.settings["method.epsilon"])
        both = join([batch, Examples(moved, drawn.y)])
        g = gradient(self.params, *both, self.halves, self.classes)
        torch._foreach_sub_(g, clean)
        return g


def _dot(a: Params, b: Params) -> float:
    return float(sum(torch.dot(p.view(-1), q.view(-1)) for p, q in zip(a, b, strict=True)))
