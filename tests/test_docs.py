"""The docs' examples run, their links lead somewhere, and their tables are current."""

import functools
import re
from pathlib import Path

import optax
import pytest
import toys

import bcl_jax as bj
from bcl_jax.store.keys import KEYS
from scripts.update_tables import PAGES, recorded_tables, with_tables

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def read(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    return re.findall(r"```python\n(.*?)```", read(page), re.DOTALL)


def run(sources):
    namespace = {}
    for source in sources:
        exec(source, namespace)
    return namespace


def anchors(page):
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(blocks(page))


def test_the_readmes_first_example_learns(monkeypatch):
    """The second tier runs it at full size."""
    small = functools.partial(bj.Recipe, functools.partial(bj.MLP, width=32), epochs=4)
    monkeypatch.setattr(bj, "Recipe", small)
    names = run(blocks(README)[:1])
    assert names["trained"].evaluate(*names["data"].test).accuracy > 0.7


@pytest.mark.integration
def test_the_readmes_examples_run(model, tmp_path, monkeypatch):
    """A tiny model and table stand in for the README's."""
    monkeypatch.chdir(tmp_path)
    rows = (f"{message},{intent}\n" for message, intent in zip(*toys.texts(), strict=True))
    (tmp_path / "messages.csv").write_text("text,intent\n" + "".join(rows))
    names = run(block.replace(ENCODER, model("bert")) for block in blocks(README))
    assert "loan" in names["trained"].labels()


@pytest.mark.parametrize("page", [README, *PAGES], ids=name_of)
def test_a_pages_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_and_the_site_list_every_page_in_one_order():
    listed = re.findall(r"^\|.*\]\(docs/(\w+\.md)\) \|$", read(README), re.MULTILINE)
    assert listed == re.findall(r"- (\w+\.md)", read(ROOT / "mkdocs.yml"))
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))


@pytest.mark.parametrize(
    ("page", "name"), [("architecture", "my_method"), ("methods", "ewc_with_replay")]
)
@pytest.mark.integration
def test_the_docs_own_methods_remember(page, name):
    factory = run(blocks(ROOT / f"docs/{page}.md"))[name]
    stream = bj.split_stream(toys.blobs(), 3)
    outcome = bj.train(factory(toys.problem_for(stream), optax.adam(0.02)), stream, epochs=20)
    assert outcome.scores[0, -1, 0] > 0.9


def test_the_map_of_the_paper_names_functions_and_tests_that_exist():
    tests = "".join(map(read, ROOT.glob("tests/*/test_*.py")))
    _, section = read(ROOT / "docs/game.md").split("## From the paper to the code")
    names = re.findall(r"`(\w+)`", section)
    assert [n for n in names if n not in bj.__all__ and f"def {n}(" not in tests] == []


def test_every_config_key_is_described():
    text = read(ROOT / "docs/configs.md")
    keys = [*KEYS, "sweep", *(f"model.{key}" for key in bj.make_config("", {}).model)]
    assert [key for key in keys if f"`{key}`" not in text and not key.startswith("method.")] == []


@pytest.mark.integration
def test_the_tables_are_those_of_the_recorded_runs():
    tables, text = recorded_tables(), "".join(map(read, PAGES))
    assert [name for name in tables if text.count(f"<!-- {name} -->") != 1] == []
    assert with_tables(text, tables) == text
