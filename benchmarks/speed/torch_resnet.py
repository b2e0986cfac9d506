"""Replay on the slim ResNet-18 in PyTorch: channels last, and without augmentation or a buffer."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = _layer(inputs, outputs, 3, stride), _layer(outputs, outputs)
        self.shortcut = _layer(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def slim_resnet(outputs: int) -> nn.Module:
    widths = 20, 20, 20, 40, 40, 80, 80, 160, 160
    return nn.Sequential(
        *(_layer(3, 20), nn.ReLU(inplace=True), *map(_Block, widths, widths[1:])),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(160, outputs)),
    )


def step_timer(batch: int, steps: int) -> Callable[[], float]:
    """A function that takes steps of SGD, and gives the seconds that one took."""
    torch.manual_seed(0)
    model: Any = slim_resnet(100)
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    x = torch.randn(batch, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    y = torch.arange(batch)

    def seconds() -> float:
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        return (time.perf_counter() - start) / steps

    return seconds
