import functools

import jax
import pytest
import tiny_models


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(kind)` is the folder of a tiny pretrained model."""
    return functools.cache(lambda kind: tiny_models.write(tmp_path_factory.mktemp(kind), kind))
