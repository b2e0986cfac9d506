"""Sixteen gas sensors that age over three years: which of six gases, with one file per period.

bcl-jax run --config gas --config.data.source=FOLDER

docs/drift.md names the files' source. No gas data is bundled, so `quick` runs on the weather
sample.
"""

from bcl_jax.configs.weather import QUICK
from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = {
    "name": "gas",
    "data.source": "gas/",
    "data.label": "gas",
    # The concentration in the column ppm is no reading of the sensors.
    "data.inputs": ",".join(f"f{number}" for number in range(1, 129)),
    "stream.kind": "periods",
    "method.memory_size": 1000,
}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, options={"quick": QUICK})
