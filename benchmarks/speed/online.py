"""The time of an update under online CIFAR's protocol A, on random images, beside PyTorch's."""

import numpy as np

import bcl_jax
from bcl_jax.experiment.build import config_job
from bcl_jax.report.markup import markdown_grid
from benchmarks.plus import cells
from benchmarks.speed.convolutions import batch_timer, interleaved
from benchmarks.speed.torch_resnet import step_timer

CASES = {
    "er": ("er", {}),
    "er_ace": ("er_ace", {}),
    "derpp": ("derpp", {}),
    "bcl_plus, no player 1": ("bcl_plus", {"method.ascent_steps": 0}),
    "bcl_plus": ("bcl_plus", {"method.ascent_steps": 1}),
}


def online_table() -> str:
    x = np.random.default_rng(0).integers(0, 256, (20_000, 32, 32, 3), np.uint8)
    y = np.arange(len(x)) % 100
    data = (bcl_jax.Dataset((x, y), (x[:100], y[:100])),)
    configs = [
        cells.configured(f"scifar100_online:{method}", {"train.epochs": 100, **settings})
        for method, settings in CASES.values()
    ]
    timers = [step_timer(batch=20, steps=15), *(batch_timer(config_job(c, data)) for c in configs)]
    rounds = interleaved(timers) / [1, *(config.method.updates_per_batch for config in configs)]
    columns = ("PyTorch", *CASES), np.median(rounds, 0), np.median(rounds / rounds[:, :1], 0)
    rows = [(name, f"{1000 * s:.0f}", f"{r:.2f}") for name, s, r in zip(*columns, strict=True)]
    return markdown_grid([("Method", "ms per update", "Relative time"), *rows])
