"""The time of an update under online CIFAR's protocol A, on random images."""

import numpy as np

import bcl_jax
from bcl_jax.experiment.build import config_job
from bcl_jax.report.markup import markdown_grid
from benchmarks.plus import cells
from benchmarks.speed.convolutions import batch_timer, interleaved

CASES = {
    "er": ("er", {}),
    "er_ace": ("er_ace", {}),
    "derpp": ("derpp", {}),
    "bcl_plus, no player 1": ("bcl_plus", {"method.ascent_steps": 0}),
    "bcl_plus": ("bcl_plus", {"method.ascent_steps": 1}),
}


def online_table() -> str:
    x = np.random.default_rng(0).integers(0, 256, (10_000, 32, 32, 3), np.uint8)
    y = np.arange(len(x)) % 100
    data = (bcl_jax.Dataset((x, y), (x[:100], y[:100])),)
    configs = [
        cells.configured(f"scifar100_online:{method}", {"train.epochs": 100, **settings})
        for method, settings in CASES.values()
    ]
    seconds = np.median(interleaved([batch_timer(config_job(c, data)) for c in configs]), axis=0)
    rows = [
        (name, f"{1000 * batch / config.method.updates_per_batch:.0f}")
        for name, config, batch in zip(CASES, configs, seconds, strict=True)
    ]
    return markdown_grid([("Method", "ms per update"), *rows])
