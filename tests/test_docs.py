"""The docs' examples run, and their links lead somewhere."""

import re
from pathlib import Path

import optax
import pytest
import toys

import bcl_jax as bj
from bcl_jax.experiment.config import default_config, flatten
from scripts.update_tables import recorded_tables, with_tables

ROOT = Path(__file__).parents[1]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_blocks(page, encoder=ENCODER):
    namespace, text = {}, page.read_text(encoding="utf-8").replace(ENCODER, encoder)
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, namespace)
    return namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, model, tmp_path, monkeypatch):
    """A tiny model and table stand in for the README's."""
    text = page.read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path if page.name == "README.md" else ROOT)
    rows = (f"{message},{intent}\n" for message, intent in zip(*toys.texts(), strict=True))
    (tmp_path / "messages.csv").write_text("text,intent\n" + "".join(rows))
    run_blocks(page, model("bert") if page.name == "README.md" else ENCODER)
    for target in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize(
    ("page", "name"), [("architecture", "my_method"), ("methods", "ewc_with_replay")]
)
def test_the_docs_own_methods_remember(page, name):
    factory = run_blocks(ROOT / f"docs/{page}.md")[name]
    stream = bj.split_stream(toys.blobs(), 3)
    outcome = bj.train(factory(toys.problem_for(stream), optax.adam(0.02)), stream, epochs=20)
    assert outcome.scores[0, -1, 0] > 0.9


def test_the_supplements_page_names_functions_and_tests_that_exist():
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/*/test_*.py"))
    names = re.findall(r"`(\w+)`", (ROOT / "docs/supplement.md").read_text(encoding="utf-8"))
    assert [n for n in names if n not in bj.__all__ and f"def {n}(" not in tests] == []


def test_every_config_key_is_described():
    text = (ROOT / "docs/configs.md").read_text(encoding="utf-8")
    for key in flatten(default_config()):
        assert f"`{key}`" in text or key.startswith("method."), key


def test_the_tables_are_those_of_the_recorded_runs():
    tables, text = recorded_tables(), "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in tables if text.count(f"<!-- {name} -->") != 1] == []
    assert with_tables(text, tables) == text
