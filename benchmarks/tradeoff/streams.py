"""The streams of the study, each as a config and its data."""

from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

import bcl_jax
from bcl_jax.experiment.build import Data, load_data
from bcl_jax.experiment.config import Settings, update

VALIDATION_FRACTION = 0.2


class Case(NamedTuple):
    """A config or None for the defaults, its method with the game, and its data in the folder."""

    config: str | None
    method: str
    path: str
    settings: Settings | None = None
    drifts: bool = True
    """Whether the score on the next task says anything, as it does not for new classes."""

    def configured(self, folder: Path, method: str | None = None) -> ConfigDict:
        method = method or self.method
        if self.config is None:
            config = bcl_jax.make_config(method, {"method.memory_size": 500})
        else:
            config = bcl_jax.load_config(f"{self.config}:{method}")
        key = "data.dir" if self.path in ("mnist", "cifar100") else "data.source"
        update(config, {key: str(folder / self.path), **(self.settings or {})})
        return config


CASES = {
    "gas": Case("gas", "bcl", "drift/gas"),
    "weather": Case("weather", "bcl", "drift/weather.csv"),
    "ett": Case("ett", "bcl", "drift/ETTh1.csv"),
    "mnist": Case(None, "bcl_plus", "mnist", drifts=False),
    "banking77": Case("banking77", "bcl_plus", "banking77", drifts=False),
}


def data_of(config: ConfigDict, validate: bool) -> Data:
    """The config's data. With `validate`, a fifth of the training examples replaces the tests."""
    periods = config.stream.kind == "periods"
    config.validation.fraction = VALIDATION_FRACTION if validate and periods else 0.0
    data = load_data(config)
    config.validation.fraction = 0.0
    if not validate:
        return data
    if not periods:
        data = (data[0].with_validation(VALIDATION_FRACTION, by="position"),)
    return tuple(bcl_jax.Dataset(d.train, d.validation, regression=d.head.regression) for d in data)
