"""The docs' examples run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

from bcl_jax.experiment.config import default_config, flatten

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page):
    text, namespace = page.read_text(encoding="utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, namespace)
    for target in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_every_config_key_is_described():
    text = (ROOT / "docs/configs.md").read_text(encoding="utf-8")
    for key in flatten(default_config()):
        assert f"`{key}`" in text or key.startswith("method."), key
