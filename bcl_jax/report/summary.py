"""The table that closes a run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group

from bcl_jax.report import names
from bcl_jax.report.comparisons import differing
from bcl_jax.report.markup import Bold, Table, paragraph
from bcl_jax.report.measures import ABSENT, METRICS, OVERALL, mean_text
from bcl_jax.store.results import Results, RunRecord, run_identity
from bcl_jax.store.selection import by_overrides, candidates, is_validated

END_TASKS = 10
"""How many tasks of a long stream are shown from each end."""
_TRADE_OFF = "forgetting", "generalization"
_TRANSFER = "backward_transfer", "forward_transfer"
_TUNED_FOR_PLUS = "smnist_icl", "smnist_idl", "smnist_itl", "pmnist_icl", "pmnist_idl"
_MNIST = "mnist", "mnist_sample"
_UNITS = {"accuracy": "accuracy, %", "mse": "squared error", "mixed": "mixed scores"}


def _methods(config: Mapping[str, Any]) -> list[str]:
    return config.get("sweep", {}).get("method.name", [config["method"]["name"]])


def title(config: Mapping[str, Any]) -> str:
    """A config in a few words. A quick run always says that it is one."""
    return f"{config['name']}:{'/'.join(_methods(config))}{',quick' if config['quick'] else ''}"


def _metric(results: Results) -> str:
    return results["metrics"][0] if len(set(results["metrics"])) == 1 else "mixed"


def _mean(values: Sequence[float | None], metric: str) -> str:
    scaled = [v * (100 if metric == "accuracy" else 1) for v in values if v is not None]
    if not scaled:
        return "undefined"
    return mean_text(scaled, metric) if len(scaled) == len(values) else ABSENT


def _field_mean(runs: Sequence[Any], field: str, metric: str) -> str:
    if not all(field in run for run in runs):
        return ABSENT
    # The records negate errors on validation data, so that more is better.
    sign = -1 if (field, metric) == ("validation", "mse") else 1
    return _mean([run[field] and sign * run[field] for run in runs], metric)


def _ok(runs: Sequence[RunRecord]) -> list[RunRecord]:
    return [run for run in runs if run["status"] == "ok"]


def _point_text(overrides: Mapping[str, Any], results: Results) -> str:
    swept = results["config"]["sweep"]
    return names.settings_text({key: overrides[key] for key in swept if key in overrides})


def _pools(runs: Sequence[RunRecord], results: Results) -> dict[str, list[RunRecord]]:
    """One point's runs of each identity, by the words that tell that identity from the others."""
    identities, pools = [run_identity(results, run) for run in runs], dict[str, list[RunRecord]]()
    telling = sorted(differing(identities))
    for run, own in zip(runs, identities, strict=True):
        pools.setdefault(names.phrases({key: own.get(key) for key in telling}), []).append(run)
    return pools


def _headings(results: Results, *fields: str) -> dict[str, str]:
    headings = {field: METRICS[field].heading for field in fields}
    if names.curve_split(results["runs"]) == "validation":
        headings["anytime"] += " (validation)"
    return headings


def _task_table(results: Results) -> Table:
    metrics, metric, rows = results["metrics"], _metric(results), []
    pools = _pools(_ok(results["runs"]), results)
    header = ["Test set" if metric == "mixed" else f"Test {_UNITS[metric]}"]
    for words, runs in pools.items():
        seeds = f"mean ± std ({len(runs)} seeds)" if len(runs) > 1 else "1 seed"
        header.append(names.joined(words, seeds))
    for task, own in enumerate(metrics):
        if min(task, len(metrics) - 1 - task) < END_TASKS:
            label = f"Task {task + 1}, {_UNITS[own]}" if metric == "mixed" else f"Task {task + 1}"
            scores = ([run["scores"][-1][task] for run in runs] for runs in pools.values())
            rows.append([label, *(_mean(values, own) for values in scores)])
        elif task == END_TASKS:
            rows.append(["…"] * len(header))
    if metric == "mixed":  # A mean of accuracies and errors says nothing.
        return Table(header, rows)
    average = "Average accuracy" if metric == "accuracy" else "Average error"
    fields = {"final": average} | _headings(results, *OVERALL, *_TRADE_OFF, *_TRANSFER)
    if any(run["validation"] is not None for run in results["runs"]):
        fields["validation"] = "On validation data"
    rows.append([""] * len(header))
    for field, label in fields.items():
        row = [label, *(_field_mean(runs, field, metric) for runs in pools.values())]
        rows.append(list(map(Bold, row)) if field == "final" else row)
    return Table(header, rows)


def _sweep_table(results: Results) -> Table:
    """One row per point. Where validation data chooses, test scores are for the winners alone."""
    keys, metric, rows = list(results["config"]["sweep"]), _metric(results), []
    fields = {"final": f"Test {_UNITS[metric]}"} | _headings(results, *_TRADE_OFF, *OVERALL)
    if is_validated(results):
        fields = {"validation": f"Validation {_UNITS[metric]}"}
    for point in by_overrides(candidates(results)):
        values = [str(point[0]["overrides"].get(key, "")) for key in keys]
        for words, runs in _pools(point, results).items():
            ok = _ok(runs)
            seeds = names.qualified(names.share(len(ok), len(runs)), words)
            means = (_field_mean(ok, field, metric) if ok else "diverged" for field in fields)
            rows.append([*values, seeds, *means])
    return Table([*keys, "Seeds", *fields.values()], rows, names=len(keys))


def _selection_notes(results: Results) -> Iterator[str]:
    first, metric = results["config"]["validation"]["first_tasks"], _metric(results)
    if not is_validated(results):
        yield "Test scores choose nothing. To choose settings, set validation.fraction, as to 0.1."
        return
    tasks = f" of the first {first} tasks" if first else ""
    for choice in results["selection"]:
        yield f"Best on validation data{tasks}: {_point_text(choice['overrides'], results)}"
        own = [run for run in _ok(results["runs"]) if run["overrides"] == choice["overrides"]]
        for words, runs in _pools(own, results).items():
            fields = {"final": names.qualified(f"Its test {_UNITS[metric]}", words)}
            for field, heading in (fields | _headings(results, *OVERALL, *_TRADE_OFF)).items():
                yield f"- {heading}: {_field_mean(runs, field, metric)}"
        for key in choice["edges"]:
            yield f"- Warning: its {key} lies on the grid's edge. Try values beyond it."
    if results["selection"]:
        yield "All of the workdir's points compete, each pair on the seeds that both have."


def _notes(results: Results) -> Iterator[str]:
    config = results["config"]
    if config["sweep"]:
        yield from _selection_notes(results)
    used = (run_identity(results, run).get("scoring") for run in results["runs"])
    for rule in dict.fromkeys(filter(None, used)):
        yield f"Class-IL scores {names.SCORING_RULES.get(rule, rule)}."
    if config["quick"]:
        yield "Quick run: a shrunk experiment, not comparable with published figures."
    for point in by_overrides(results["trials"]) + by_overrides(results["runs"]):
        if diverged := [str(run["seed"]) for run in point if run["status"] != "ok"]:
            where = f" at {_point_text(point[0]['overrides'], results)}" if config["sweep"] else ""
            yield f"Diverged and left out: seed {', '.join(diverged)}{where}."
    if len(updates := {run["updates"] for run in _ok(results["runs"])}) == 1:
        yield f"{updates.pop():,} updates per run."
    times = (f"{k.removesuffix('_seconds')} {v:.1f} s" for k, v in results["timing"].items())
    yield f"Workdir's total time: {', '.join(times)}."
    on_mnist = config["name"] in _TUNED_FOR_PLUS and config["data"]["source"] in _MNIST
    if on_mnist and _methods(config) == ["bcl"]:
        yield "bcl follows the paper, and bcl_plus scores higher on MNIST."
        yield f"Try --config {config['name']}:bcl_plus"


def summary(results: Results) -> Group:
    """What `run_experiment` gave, as means over the seeds that did not diverge."""
    config, tables = results["config"], []
    if config["sweep"] and candidates(results):
        tables = [_sweep_table(results)]
    elif _ok(results["runs"]):
        tables = [_task_table(results)]
    heading = Bold(f"{title(config)} on {config['data']['source']}")
    return Group(paragraph(heading), *tables, *map(paragraph, _notes(results)))
