"""A transformer's oil temperature six hours on, from 24 hours of readings, in eight periods.

bcl-jax run --config ett --config.data.source=ETTh1.csv

Scores are mean squared errors in °C². docs/drift.md names the file's source.
`quick` forecasts the next day's temperature in the weather sample.
"""

from bcl_jax.configs.weather import QUICK
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = {
    "name": "ett",
    "scenario": "domain",
    "data.source": "ETTh1.csv",
    "data.label": "OT",
    "stream.kind": "periods",
    "stream.tasks": 8,
    "stream.history": 24,
    "stream.horizon": 6,
    "method.memory_size": 1000,
}

OPTIONS = {"quick": QUICK | {"data.label": "temperature", "stream.history": 3, "stream.horizon": 1}}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, options=OPTIONS)
