import pytest
import toys

from bcl_jax import cli
from bcl_jax.training.devices import Devices


@pytest.fixture
def run(tmp_path, capsys):
    """Runs a tiny experiment. Gives its exit code and output."""
    data = toys.write_idx(tmp_path / "data")

    def run(*flags, config="smnist_icl:sgd"):
        places = f"--config.data.dir={data}", f"--workdir={tmp_path}/run"
        bare = "--config.figures=False", "--config.curves.every=0"
        code = cli.main(["run", f"--config={config}", *places, *bare, *flags])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(Devices, "prepare", lambda *args, **kwargs: pytest.fail("It compiled."))
