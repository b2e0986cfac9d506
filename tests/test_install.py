"""pyproject.toml ships every package."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_lists_every_folder_of_the_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    files = [*ROOT.glob("bcl_jax/**/*.py"), *ROOT.glob("bcl_jax/**/*.gz")]
    folders = {".".join(file.parent.relative_to(ROOT).parts) for file in files}
    assert set(listed["packages"]) == folders | {"bcl_jax.configs"}
