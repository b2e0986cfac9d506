"""Rewrites the tables in docs/reproduction.md from the runs in benchmarks/reproduction."""

import re
from pathlib import Path

from bcl_jax.experiment import reproduction
from bcl_jax.experiment.reproduction_table import reproduction_table

ROOT = Path(__file__).parents[1]


def table(marked: re.Match[str]) -> str:
    comparisons = [
        comparison
        for cell in reproduction.cells(marked["benchmark"])
        for comparison in reproduction.compare(cell, ROOT / "benchmarks/reproduction")
    ]
    return f"<!-- {marked['benchmark']} -->\n{reproduction_table(comparisons)}\n<!-- end -->"


if __name__ == "__main__":
    page = ROOT / "docs/reproduction.md"
    text = re.sub(r"(?s)<!-- (?P<benchmark>\w+) -->.*?<!-- end -->", table, page.read_text("utf-8"))
    page.write_text(text, "utf-8")
