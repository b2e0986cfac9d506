"""Comparisons with published figures as a Markdown table, which also reads well in a terminal."""

from collections.abc import Sequence

from bcl_jax.experiment.published import SOURCES
from bcl_jax.experiment.reproduction import Comparison
from bcl_jax.report.markup import markdown_grid
from bcl_jax.report.summary import percent

COLUMNS = (
    "Scenario",
    "Method",
    "Memory",
    "Training",
    "Seeds",
    "Ours",
    "Published",
    "Source",
    "Difference",
    "Tolerance",
    "Verdict",
)


def _row(comparison: Comparison) -> tuple[str, ...]:
    cell, figure, seeds = comparison.cell, comparison.published, len(comparison.finals)
    train = cell.config.train
    spread = f" ± {figure.std:.2f}" if figure and figure.std else ""
    return (
        cell.config.name.partition("_")[2].upper(),
        cell.config.method.name,
        str(cell.memory or ""),
        f"{train.steps} steps" if train.steps else f"{train.epochs} epochs",
        str(seeds) if comparison.finished else f"{seeds} of {cell.config.seeds}",
        percent([final / 100 for final in comparison.finals]) if seeds else "",
        f"{figure.mean:.2f}{spread}" if figure else "",
        figure.source if figure else "",
        "" if comparison.difference is None else f"{comparison.difference:+z.2f}",
        "" if comparison.tolerance is None else f"{comparison.tolerance:.2f}",
        comparison.verdict,
    )


def reproduction_table(comparisons: Sequence[Comparison]) -> str:
    """One row per comparison, then the sources and a count of the verdicts."""
    grid = markdown_grid([COLUMNS, *map(_row, comparisons)])
    verdicts = [comparison.verdict for comparison in comparisons if comparison.published]
    waiting = verdicts.count("not run")
    count = (
        f"{verdicts.count('ok')} of {len(verdicts) - waiting} compared figures are within tolerance"
    )
    cited = {comparison.published.source for comparison in comparisons if comparison.published}
    sources = [f"- {name}: {text}" for name, text in SOURCES.items() if name in cited]
    return "\n".join([grid, "", *sources, "", f"{count}; {waiting} more are not run."])
