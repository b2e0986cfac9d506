"""The table that closes a run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group
from rich.text import Text

from bcl_jax.report import names
from bcl_jax.report.folders import rules
from bcl_jax.report.markup import Cell, Heading, Table
from bcl_jax.report.measures import METRICS
from bcl_jax.report.names import settings_text
from bcl_jax.report.rounding import ABSENT, mean_text
from bcl_jax.report.terminal import paragraph, table_text
from bcl_jax.store.results import Results, RunRecord, by_overrides, candidates, is_validated

END_TASKS = 10
"""How many tasks of a long stream are shown from each end."""
_OVERALL = "pooled", "average_incremental", "anytime"
_TRANSFER = "forgetting", "backward_transfer", "forward_transfer"
_TUNED_FOR_PLUS = "smnist_icl", "smnist_idl", "smnist_itl", "pmnist_icl", "pmnist_idl"
_UNITS = {"accuracy": "accuracy, %", "mse": "squared error", "mixed": "mixed scores"}


def _methods(config: Mapping[str, Any]) -> list[str]:
    return config.get("sweep", {}).get("method.name", [config["method"]["name"]])


def title(config: Mapping[str, Any], between: str = "/") -> str:
    """A config in a few words. A quick run always says that it is one."""
    return f"{config['name']}:{between.join(_methods(config))}{',quick' if config['quick'] else ''}"


def _metric(results: Results) -> str:
    return results["metrics"][0] if len(set(results["metrics"])) == 1 else "mixed"


def _mean(values: Sequence[float | None], metric: str) -> str:
    scaled = [v * (100 if metric == "accuracy" else 1) for v in values if v is not None]
    if not scaled:
        return "undefined"
    return mean_text(scaled, metric) if len(scaled) == len(values) else ABSENT


def _field(runs: Sequence[Any], field: str, metric: str) -> str:
    """The mean of a field of the records, if all have it."""
    if not all(field in run for run in runs):
        return ABSENT
    # The records negate errors on validation data, so that more is better.
    sign = -1 if (field, metric) == ("validation", "mse") else 1
    return _mean([run[field] and sign * run[field] for run in runs], metric)


def _ok(runs: Sequence[RunRecord]) -> list[RunRecord]:
    return [run for run in runs if run["status"] == "ok"]


def _swept(overrides: Mapping[str, Any], results: Results) -> dict[str, Any]:
    return {key: overrides[key] for key in results["config"]["sweep"] if key in overrides}


def _rules(run: RunRecord, results: Results) -> dict[str, Any]:
    return rules(run, run["overrides"].get("scenario", results["config"]["scenario"]))


def _poolable(runs: Sequence[RunRecord], results: Results) -> dict[str, list[RunRecord]]:
    """One point's runs, by those of their `rules` in which they differ."""
    found, groups = [_rules(run, results) for run in runs], dict[str, list[RunRecord]]()
    telling = {key for own in found for key in own if own[key] != found[0][key]}
    for run, own in zip(runs, found, strict=True):
        groups.setdefault(names.phrases({k: own[k] for k in own if k in telling}), []).append(run)
    return groups


def _headings(results: Results, *fields: str) -> dict[str, str]:
    headings = {field: METRICS[field].heading for field in fields}
    if results["config"]["validation"]["fraction"] > 0:
        headings["anytime"] += " (validation)"
    return headings


def _task_table(results: Results) -> Table:
    metrics, metric, rows = results["metrics"], _metric(results), []
    groups = _poolable(_ok(results["runs"]), results)
    header = [Heading("Test set" if metric == "mixed" else f"Test {_UNITS[metric]}")]
    for rule, runs in groups.items():
        header.append(
            Heading(f"mean ± std ({len(runs)} seeds)" if len(runs) > 1 else "1 seed", rule)
        )
    for task, own in enumerate(metrics):
        if len(metrics) <= 2 * END_TASKS or min(task, len(metrics) - 1 - task) < END_TASKS:
            label = f"Task {task + 1}, {_UNITS[own]}" if metric == "mixed" else f"Task {task + 1}"
            scores = ([run["scores"][-1][task] for run in runs] for runs in groups.values())
            rows.append([Cell(label), *(Cell(_mean(values, own)) for values in scores)])
        elif task == END_TASKS:
            rows.append([Cell("…")] * len(header))
    if metric == "mixed":  # A mean of accuracies and errors says nothing.
        return Table("", header, rows)
    average = "Average accuracy" if metric == "accuracy" else "Average error"
    fields = {"final": average} | _headings(results, *_OVERALL, *_TRANSFER)
    if any(run["validation"] is not None for run in results["runs"]):
        fields["validation"] = "On validation data"
    rows.append([Cell("")] * len(header))
    for field, label in fields.items():
        texts = label, *(_field(runs, field, metric) for runs in groups.values())
        rows.append([Cell(text, bold=field == "final") for text in texts])
    return Table("", header, rows)


def _sweep_table(results: Results) -> Table:
    """One row per point. Where validation data chooses, test scores are for the winners alone."""
    keys, metric = list(results["config"]["sweep"]), _metric(results)
    fields = {"final": f"Test {_UNITS[metric]}"} | _headings(results, *_OVERALL, "forgetting")
    if is_validated(results):
        fields = {"validation": f"Validation {_UNITS[metric]}"}
    points = [_poolable(point, results) for point in by_overrides(candidates(results))]
    ruled, rows = any(len(groups) > 1 for groups in points), []
    for rule, runs in (item for groups in points for item in groups.items()):
        ok = _ok(runs)
        texts = (
            *(str(runs[0]["overrides"].get(key, "")) for key in keys),
            *([rule] if ruled else []),
            str(len(ok)) if ok == runs else f"{len(ok)} of {len(runs)}",
            *(_field(ok, field, metric) if ok else "diverged" for field in fields),
        )
        rows.append([Cell(text) for text in texts])
    named = [*keys, "Runs"] if ruled else keys
    return Table("", [Heading(t) for t in (*named, "Seeds", *fields.values())], rows, len(named))


def _selection_notes(results: Results) -> Iterator[str]:
    first, metric = results["config"]["validation"]["first_tasks"], _metric(results)
    if not is_validated(results):
        yield "Test scores choose nothing. To choose settings, set validation.fraction, as to 0.1."
        return
    tasks = f" of the first {first} tasks" if first else ""
    for choice in results["selection"]:
        settings = settings_text(_swept(choice["overrides"], results))
        yield f"Best on validation data{tasks}: {settings}"
        own = [run for run in _ok(results["runs"]) if run["overrides"] == choice["overrides"]]
        for rule, runs in _poolable(own, results).items():
            name = names.qualified(f"Its test {_UNITS[metric]}", rule)
            yield f"  {name}: {_field(runs, 'final', metric)}"
            for field, heading in _headings(results, *_OVERALL).items():
                yield f"  {heading}: {_field(runs, field, metric)}"
        for key in choice["edges"]:
            yield f"  Warning: its {key} lies on the grid's edge. Try values beyond it."
    if results["selection"]:
        yield "All of the workdir's points compete, each pair on the seeds that both have."


def _notes(results: Results) -> Iterator[str]:
    if results["config"]["sweep"]:
        yield from _selection_notes(results)
    used = (_rules(run, results).get("scoring") for run in results["runs"])
    for rule in dict.fromkeys(filter(None, used)):
        yield f"Class-IL scores {names.SCORING_RULES.get(rule, rule)}."
    if results["config"]["quick"]:
        yield "Quick run: a shrunk experiment, not comparable with published figures."
    for point in by_overrides(results["trials"]) + by_overrides(results["runs"]):
        if diverged := [str(run["seed"]) for run in point if run["status"] != "ok"]:
            settings = settings_text(_swept(point[0]["overrides"], results))
            where = f" at {settings}" if settings else ""
            yield f"Diverged and left out: seed {', '.join(diverged)}{where}."
    if len(updates := {run["updates"] for run in _ok(results["runs"])}) == 1:
        yield f"{updates.pop():,} updates per run."
    times = (f"{k.removesuffix('_seconds')} {v:.1f} s" for k, v in results["timing"].items())
    yield f"Workdir's total time: {', '.join(times)}."
    if _methods(results["config"]) == ["bcl"]:
        name = results["config"]["name"]
        example = f"{name if name in _TUNED_FOR_PLUS else 'pmnist_icl'}:bcl_plus"
        yield f"bcl follows the paper. bcl_plus scores higher on MNIST: try --config {example}"


def summary(results: Results) -> Group:
    """What `run_experiment` gave, as means over the seeds that did not diverge."""
    config, tables = results["config"], []
    # A long list of methods may wrap between two of them.
    name = title(config)
    if len(name) > 60:
        name = title(config, ", ")
    if config["sweep"] and candidates(results):
        tables = [Text(), table_text(_sweep_table(results)), Text()]
    elif _ok(results["runs"]):
        tables = [Text(), table_text(_task_table(results)), Text()]
    heading = paragraph(f"{name} on {config['data']['source']}", "bold")
    return Group(heading, *tables, *map(paragraph, _notes(results)))
