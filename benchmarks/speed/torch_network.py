"""The MLP in PyTorch, with its backward pass written out: no autograd, and no unused matmul."""

import timeit
from collections.abc import Callable

import torch
from torch import Tensor

Params = list[Tensor]
"""Each layer's kernel `[features, fan_in]`, then its bias."""


def _blas(x: Tensor, kernel: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    y = torch.nn.functional.linear(x, kernel, bias)
    return y.relu_() if relu else y


def _onednn(x: Tensor, kernel: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, kernel, bias, "relu" if relu else "none", [], "")


def _faster_matmul() -> Callable[..., Tensor]:
    """On AMD's CPUs, oneDNN's has twice the throughput of PyTorch's default."""
    if torch.cuda.is_available() or not torch.backends.mkldnn.is_available():
        return _blas
    x = torch.ones(512, 512)
    return min(_blas, _onednn, key=lambda f: min(timeit.repeat(lambda: f(x, x), number=1)))


# As XLA does, or Adam's moments would be slow. Threads inherit this, so it precedes any matmul.
torch.set_flush_denormal(True)
_linear = _faster_matmul()


def init(sizes: list[int]) -> Params:
    layers = map(torch.nn.Linear, sizes, sizes[1:])
    return [p.detach() for layer in layers for p in layer.parameters()]


def forward(params: Params, x: Tensor) -> list[Tensor]:
    """Each layer's input, and last the logits."""
    values = [x]
    for i in range(0, len(params), 2):
        values.append(_linear(values[-1], *params[i : i + 2], i + 2 < len(params)))
    return values


def gradient(
    params: Params,
    x: Tensor,
    y: Tensor | None,
    weight: Tensor | float,
    classes: int,
    *,
    of_input: bool = False,
    squared: bool = False,
) -> list[Tensor]:
    """The gradient of Σ weight·cross-entropy over the first `classes` outputs.

    With `y` None the labels are the predictions. `of_input` appends the gradient in `x`, and
    `squared` sums the squares of the examples' gradients instead.
    """
    *values, error = forward(params, x)
    error[:, classes:] = -torch.inf
    y = error.argmax(1) if y is None else y
    error = error.softmax(1).scatter_(1, y[:, None], -1.0, reduce="add").mul_(weight)
    result: list[Tensor] = []
    for layer, value in reversed(list(enumerate(values))):
        e, a = (error.square(), value.square()) if squared else (error, value)
        result[:0] = _linear(e.T, a.T), e.sum(0)
        if layer or of_input:
            error = _linear(error, params[2 * layer].T)
        if layer:
            error = torch.ops.aten.threshold_backward(error, value, 0)
    return [*result, error] if of_input else result
