"""pyproject.toml admits no version of a library that is known to fail, and extras are named."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import bcl_jax as bj

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
ADMITTED = {r.name: r.specifier for r in map(Requirement, PROJECT["project"]["dependencies"])}


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("flax", "0.12.0"),  # Cannot import NNX beside jax 0.10.
        ("jax", "0.10.0"),  # `wrap_key_data` has no `dtype`.
        ("tensorflow-datasets", "4.9.8"),  # Contacts Cloud Storage unasked.
        ("tensorflow-datasets", "4.9.9"),  # Needs `FieldDescriptor.label`, which protobuf dropped.
    ],
)
def test_a_version_that_fails_is_ruled_out(name, version):
    assert version not in ADMITTED[name]


def test_without_the_extra_for_encoders_the_error_names_the_command(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(bj.UserError, match=r'pip install "bcl-jax\[pretrained\]"'):
        bj.Encoder("some/model")(["a cat"])


def test_only_the_extra_for_backbones_needs_a_pre_release_and_it_pins_that():
    extras = PROJECT["project"]["optional-dependencies"]
    early = [
        (extra, own.name, [bound.operator for bound in own.specifier])
        for extra, lines in extras.items()
        for own in map(Requirement, lines)
        if own.specifier.prereleases
    ]
    assert early == [("backbone", "torchax", ["=="])]
    assert not any("backbone" in line for line in extras["pretrained"] + extras["tables"])
