"""A user's own convolutional network in the training loop, against one `jit` call per step."""

import functools
import time
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import numpy as np
import optax

import bcl_jax
from bcl_jax.report.markup import markdown_grid
from bcl_jax.store.snapshots import RunSpec
from bcl_jax.training.job import Job, TrainingOptions, make_job
from bcl_jax.training.run_batch import RunBatch

BATCH, STEPS, ROUNDS = 20, 10, 5


class SlimResNet(nn.Module):
    """A ResNet-18 of 20 to 160 channels, in plain Flax."""

    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def layer(x: jax.Array, channels: int, size: int = 3, stride: int = 1) -> jax.Array:
            convolution = nn.Conv(channels, (size, size), stride, size // 2, use_bias=False)
            return nn.BatchNorm(use_running_average=not train)(convolution(x))

        x = nn.relu(layer(x, 20))
        for channels in (20, 20, 40, 40, 80, 80, 160, 160):
            stride = channels // x.shape[-1]
            residual = layer(nn.relu(layer(x, channels, 3, stride)), channels)
            x = nn.relu(residual + (x if stride == 1 else layer(x, channels, 1, stride)))
        return nn.Dense(self.outputs)(x.mean(axis=(1, 2)))


def _bare(x: np.ndarray, y: np.ndarray) -> Callable[[], float]:
    model, inputs = SlimResNet(10), jax.device_put(x[:BATCH] / np.float32(255))
    variables = jax.jit(functools.partial(model.init, train=False))(jax.random.key(0), inputs)

    def loss(params: dict, stats: dict, x: jax.Array) -> tuple[jax.Array, dict]:
        logits, moved = model.apply({"params": params, **stats}, x, True, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y[:BATCH])
        return losses.mean(), dict(moved)

    @jax.jit
    def step(params: dict, stats: dict, x: jax.Array) -> tuple[dict, dict]:
        gradient, stats = jax.grad(loss, has_aux=True)(params, stats, x)
        return optax.tree.add_scale(params, -0.01, gradient), stats

    def seconds() -> float:
        state = variables["params"], {"batch_stats": variables["batch_stats"]}
        start = time.perf_counter()
        for _ in range(STEPS):
            state = step(*state, inputs)
        jax.block_until_ready(state)
        return (time.perf_counter() - start) / STEPS

    return seconds


def _ours(x: np.ndarray, y: np.ndarray) -> Callable[[], float]:
    stream = bcl_jax.task_stream([(x, y, x[:BATCH], y[:BATCH])])
    learner = bcl_jax.finetune(bcl_jax.Recipe(SlimResNet).problem(stream), optax.sgd(0.01))
    job = make_job(lambda: learner, stream, TrainingOptions(1000, BATCH))
    return batch_timer(job)


def batch_timer(job: Job) -> Callable[[], float]:
    """A function that trains for a chunk, and gives the seconds that a batch took."""
    runs = RunBatch(job, [RunSpec(0, {})])
    runs.advance()  # The first chunk is one batch, which sets the length of the others.

    def seconds() -> float:
        first, start = runs.step, time.perf_counter()
        runs.advance()
        return (time.perf_counter() - start) / (runs.step - first)

    return seconds


def interleaved(timers: Sequence[Callable[[], float]]) -> np.ndarray:
    """`[rounds, timers]`, after one round that warms up."""
    return np.array([[timer() for timer in timers] for _ in range(ROUNDS + 1)])[1:]


def convolution_table() -> str:
    x = np.random.default_rng(0).integers(0, 256, (100 * BATCH, 32, 32, 3), np.uint8)
    rounds = interleaved([make(x, np.arange(len(x)) % 10) for make in (_bare, _ours)])
    times, ratios = np.median(rounds, axis=0), np.median(rounds / rounds[:, :1], axis=0)
    rows = zip(("one jit call per step", "bcl_jax"), times, ratios, strict=True)
    header = "Slim ResNet-18", "ms per step", "Relative time"
    return markdown_grid([header, *((name, f"{1000 * s:.0f}", f"{r:.2f}") for name, s, r in rows)])
