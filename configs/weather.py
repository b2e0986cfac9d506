"""Fifty years of weather in ten periods: whether it rained, from eight readings of the day.

bcl-jax run --config weather --config.data.source=weather.csv

docs/drift.md names the file's source.
"""

from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = {
    "name": "weather",
    "data.source": "weather.csv",
    "data.label": "target",
    "stream.kind": "periods",
    "stream.tasks": 10,
    "method.memory_size": 1000,
}

# The bundled first ten years.
QUICK: dict[str, object] = {
    "data.source": "weather_sample",
    "data.label": "rain",
    "data.inputs": None,
    "stream.tasks": 5,
    "model.width": 64,
    "train.steps": 100,
}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, options={"quick": QUICK})
