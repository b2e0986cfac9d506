"""What a table's columns can hold, and the rows of tables.csv."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bcl_jax.report.comparisons import Column, Comparison, Entry
from bcl_jax.report.error_bars import mean_and_error
from bcl_jax.report.names import settings_text


class Metric(NamedTuple):
    """A field of a run. In `meaning`, {} stands for "accuracy" or "squared error"."""

    heading: str
    meaning: str


METRICS = {
    "final": Metric("Final", "Final: the test {} after the last task, averaged over tasks."),
    "pooled": Metric("Pooled", "Pooled: the final {} on all test examples together."),
    "average_incremental": Metric(
        "Average incremental",
        "Average incremental: the test {} on the tasks so far, averaged over the tasks' ends.",
    ),
    "anytime": Metric(
        "Anytime", "Anytime: the {} on the tasks so far, averaged over the whole of training."
    ),
    "forgetting": Metric("Forgetting", "Forgetting: how much worse than its best a task ends."),
    "backward_transfer": Metric(
        "Backward transfer", "Backward transfer: how much a task improves after it is learned."
    ),
    "forward_transfer": Metric(
        "Forward transfer",
        "Forward transfer: how much better than the untrained network a task is before it arrives.",
    ),
}
COSTS = {
    "stored_examples": Metric("Stored examples", "Stored examples: the memory's capacity."),
    "stored_bytes": Metric(
        "Stored bytes", "Stored bytes: all that is kept beyond the network and its optimiser."
    ),
    "updates": Metric("Updates", "Updates are per run."),
    "train_seconds": Metric("Time (s)", "Time is that of training one run."),
}


def more_is_better(field: str, metric: str) -> bool:
    """Errors enter forgetting and the transfers negated, so those keep their direction."""
    return field.endswith("transfer") or (field != "forgetting" and metric == "accuracy")


class Estimate(NamedTuple):
    """A mean over seeds. None stands for undefined."""

    mean: float | None
    error: float | None


def estimate(values: Sequence[float], errors: str) -> Estimate:
    if not values:
        return Estimate(None, None)
    mean, error = map(float, mean_and_error(values, errors))
    return Estimate(mean, None if math.isnan(error) else error)


def differences(entry: Entry, baseline: Entry | None) -> list[float]:
    """Its final score less the baseline's, for each seed that both have."""
    theirs = baseline.finals if baseline and baseline is not entry else {}
    return [ours - theirs[seed] for seed, ours in entry.finals.items() if seed in theirs]


def costs(entry: Entry) -> dict[str, Any]:
    """Its value of each of `COSTS`, or None where that is unknown."""
    method, runs = entry.method, entry.runs
    if entry.withheld:
        return dict.fromkeys(COSTS)
    # What a user's own method stores is unknown, unless it has the usual setting.
    usual = "all" if method == "offline" else None if ":" in method else 0
    sizes = [run.record["stored_bytes"] for run in runs if "stored_bytes" in run.record]
    return {
        "stored_examples": entry.settings.get("method.memory_size", usual),
        "stored_bytes": max(sizes, default=None),
        "updates": round(statistics.fmean(r.record["updates"] for r in runs)) if runs else None,
        "train_seconds": statistics.fmean(run.train_seconds for run in runs) if runs else None,
    }


_FURTHER = [field for field in METRICS if field != "final"]
# Programs read these by name and by place, so new ones go to the end.
CSV_FIELDS = (
    *("benchmark", "protocol", "metric", "scenario", "method", "n", "diverged", "mean", "error"),
    *("error_kind", "stored_examples", "updates", "train_seconds", "baseline", "pairs"),
    *("difference", "difference_ci95", "settings"),
    *("label", "benchmark_label", "scenario_label", "scoring", "revision", "withheld"),
    *("chosen", "stored_bytes"),
    *(name for field in _FURTHER for name in (field, f"{field}_error")),
)


def csv_rows(
    comparison: Comparison, column: Column, baseline: Entry | None, errors: str
) -> Iterator[list[Any]]:
    """One for each entry, unrounded."""
    for entry in column.entries:
        pairs = differences(entry, baseline)
        row = {
            "benchmark": comparison.key,
            "protocol": comparison.protocol,
            "metric": comparison.metric,
            "scenario": column.key,
            "method": entry.key,
            "n": len(entry.runs),
            "diverged": entry.diverged,
            **estimate(entry.values("final"), errors)._asdict(),
            "error_kind": errors,
            **costs(entry),
            "baseline": baseline.key if baseline else "",
            "pairs": len(pairs),
            "settings": entry.own_settings,
            "label": entry.label,
            "benchmark_label": comparison.title,
            "scenario_label": column.label,
            "scoring": column.scoring,
            "revision": entry.settings["revision"],
            "withheld": entry.withheld,
            "chosen": settings_text(entry.chosen),
        }
        row["difference"], row["difference_ci95"] = estimate(pairs, "ci95")
        for field in _FURTHER:
            row[field], row[f"{field}_error"] = estimate(entry.values(field), errors)
        yield [row[name] for name in CSV_FIELDS]
