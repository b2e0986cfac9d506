"""Your own dated table, or folder of tables, as periods of time, with the default settings.

bcl-jax run --config periods --config.data.source=log.csv --config.data.label=faulty

docs/drift.md says how periods are cut. Unless told otherwise, this learns the weather sample.
"""

from ml_collections import ConfigDict

from bcl_jax import make_config

SETTINGS = {"name": "periods", "data.source": "weather_sample", "stream.kind": "periods"}
QUICK: dict[str, object] = {"model.width": 64, "train.steps": 100}


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, SETTINGS, options={"quick": QUICK})
