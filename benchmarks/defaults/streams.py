"""The five streams, from a folder with the public files that README.md names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import bcl_jax

HISTORY, HORIZON = 24, 6


def _with_test(*arguments: Any, **options: Any) -> bcl_jax.Dataset:
    """A data set with a fifth held out, by the draw of the recorded scores."""
    return bcl_jax.Dataset(*arguments, **options).with_test(0.2, by="position")


def _held_out(data: bcl_jax.Dataset, validate: bool) -> bcl_jax.Dataset:
    """With `validate`, a fifth of the training examples takes the place of the test examples."""
    return _with_test(data.train) if validate else data


def _periods(frames: list[pd.DataFrame], label: str, validate: bool) -> bcl_jax.Stream:
    periods = (_with_test(frame, label=label) for frame in frames)
    return bcl_jax.task_stream([_held_out(period, validate) for period in periods])


def weather(folder: Path, validate: bool) -> bcl_jax.Stream:
    """Ten equal periods, each tested on a random fifth."""
    days = pd.read_csv(folder / "drift/weather.csv")
    periods = [days.iloc[rows] for rows in np.array_split(np.arange(len(days)), 10)]
    return _periods(periods, "target", validate)


def gas(folder: Path, validate: bool) -> bcl_jax.Stream:
    """Eight batches, each tested on a random fifth. The concentration is no input."""
    files = (folder / f"drift/gas/batch{number}.csv.gz" for number in (1, 2, 3, 4, 5, 6, 8, 9))
    return _periods([pd.read_csv(file).drop(columns="ppm") for file in files], "gas", validate)


def ett(folder: Path, validate: bool) -> bcl_jax.Stream:
    """Oil temperature six hours on, from 24 hours. Eight periods, tested on their last fifth."""
    hours = pd.read_csv(folder / "drift/ETTh1.csv").drop(columns="date")
    y = hours["OT"].to_numpy()[HISTORY + HORIZON - 1 :]
    x = hours.to_numpy()[np.arange(len(y))[:, None] + np.arange(HISTORY)].reshape(len(y), -1)
    periods = []
    for rows in np.array_split(np.arange(len(y)), 8):
        rows = rows[: len(rows) * 4 // 5] if validate else rows
        train, test = np.split(rows, [len(rows) * 4 // 5])
        periods.append(bcl_jax.Dataset((x[train], y[train]), (x[test], y[test]), regression=True))
    return bcl_jax.task_stream(periods)


def mnist(folder: Path, validate: bool) -> bcl_jax.Stream:
    data = bcl_jax.load_dataset("mnist", folder / "mnist")
    return bcl_jax.split_stream(_held_out(data, validate), tasks=5)


def banking77(folder: Path, validate: bool) -> bcl_jax.Stream:
    encoder = "sentence-transformers/all-MiniLM-L6-v2"
    data = bcl_jax.load_dataset(folder / "banking77", label="category", encoder=encoder)
    if validate:
        data = _with_test(data.train, encoder=encoder)
    return bcl_jax.split_stream(data, tasks=7)


class Case(NamedTuple):
    """A stream, and all that its recipe sets."""

    stream: Callable[[Path, bool], bcl_jax.Stream]
    scenario: str
    memory_size: int
    drifts: bool = True
    """Whether the score on the next task says anything, as it does not for new classes."""


CASES = {
    "weather": Case(weather, "domain", 1000),
    "gas": Case(gas, "class", 1000),
    "ett": Case(ett, "domain", 1000),
    "mnist": Case(mnist, "class", 500, drifts=False),
    "banking77": Case(banking77, "class", 770, drifts=False),
}
