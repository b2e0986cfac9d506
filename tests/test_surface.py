"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from scripts.record_surface import surface

RELEASES = sorted(Path(__file__).with_name("released").glob("*.json"))
# A learner is read by field. Its optional hooks may grow in number, after the released ones.
GROWING = {"Learner length"}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_the_released_surface_holds(release, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    released, now = json.loads(release.read_bytes()), surface()
    changed = {k: (v, now.get(k)) for k, v in released.items() if now.get(k) != v}
    # An argument may gain a default, if it keeps its place.
    relaxed = {
        k for k, (was, new) in changed.items() if was == f"{str(new).split(',')[0]}, required"
    }
    assert {k: v for k, v in changed.items() if k not in GROWING | relaxed} == {}
    demanded = [
        name
        for name, what in now.items()
        if what.endswith("required") and name not in released and name.split("(")[0] in released
    ]
    assert demanded == []
