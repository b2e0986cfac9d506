"""The table that closes a run."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from bcl_jax.common.results import Results, RunRecord, by_overrides

END_TASKS = 10
"""How many tasks of a long stream are shown from each end."""


def title(config: Mapping[str, Any]) -> str:
    """A config in a few words. A quick run always says that it is one."""
    methods = config.get("sweep", {}).get("method.name", [config["method"]["name"]])
    return f"{config['name']}:{'/'.join(methods)}{',quick' if config['quick'] else ''}"


def percent(values: Sequence[float | None], scale: float = 100, form: str = "z.2f") -> str:
    """Fractions as mean ± population standard deviation, in percent.

    >>> percent([0.9, 0.8]), percent([0.9]), percent([None])
    ('85.00 ± 5.00', '90.00', 'undefined')
    """
    defined = [scale * value for value in values if value is not None]
    if not defined:
        return "undefined"
    spread = f" ± {statistics.pstdev(defined):{form}}" if len(defined) > 1 else ""
    return f"{statistics.fmean(defined):{form}}{spread}"


class _Unit(NamedTuple):
    """How the scores of some tasks are named and written."""

    name: str
    show: Callable[[Sequence[float | None]], str]


def _unit(metrics: Sequence[str]) -> _Unit:
    if set(metrics) == {"accuracy"}:
        return _Unit("accuracy, %", percent)
    name = "squared error" if set(metrics) == {"mse"} else "mixed scores"
    return _Unit(name, functools.partial(percent, scale=1, form="z.4g"))


def settings_text(settings: Mapping[str, Any]) -> str:
    """Settings as `--sweep` spells them.

    >>> settings_text({"a": 1, "b": [0.1, 0.2]})
    'a=1 b=0.1,0.2'
    """
    lists = {key: value if isinstance(value, list) else [value] for key, value in settings.items()}
    return " ".join(f"{key}={','.join(map(str, values))}" for key, values in lists.items())


def _ok(runs: Sequence[RunRecord]) -> list[RunRecord]:
    return [run for run in runs if run["status"] == "ok"]


def _swept(overrides: Mapping[str, Any], results: Results) -> dict[str, Any]:
    return {key: overrides[key] for key in results["config"]["sweep"] if key in overrides}


def _task_table(runs: Sequence[RunRecord], metrics: Sequence[str]) -> Table:
    table, tasks, unit = Table(box=box.SIMPLE), len(metrics), _unit(metrics)
    mixed = len(set(metrics)) > 1
    table.add_column("Test set" if mixed else f"Test {unit.name}")
    table.add_column(
        f"mean ± std of {len(runs)} seeds" if len(runs) > 1 else "1 seed", justify="right"
    )
    for task, metric in enumerate(metrics):
        if tasks <= 2 * END_TASKS or min(task, tasks - 1 - task) < END_TASKS:
            name, show = _unit([metric])
            label = f"Task {task + 1}, {name}" if mixed else f"Task {task + 1}"
            table.add_row(label, show([run["scores"][-1][task] for run in runs]))
        elif task == END_TASKS:
            table.add_row("…", "…")
    if mixed:  # A mean of accuracies and errors says nothing.
        return table
    table.add_section()
    average = "Average accuracy" if metrics[0] == "accuracy" else "Average error"
    table.add_row(average, unit.show([run["final"] for run in runs]), style="bold")
    table.add_row("Forgetting", unit.show([run["forgetting"] for run in runs]))
    table.add_row("Backward transfer", unit.show([run["backward_transfer"] for run in runs]))
    table.add_row("Forward transfer", unit.show([run["forward_transfer"] for run in runs]))
    if runs[0]["validation"] is not None:
        table.add_section()
        table.add_row("On validation data", unit.show(_validation(runs, metrics)))
    return table


def _validation(runs: Sequence[RunRecord], metrics: Sequence[str]) -> list[float | None]:
    """The records negate errors, so that more is better. Errors alone are shown as errors."""
    sign = -1 if set(metrics) == {"mse"} else 1
    return [run["validation"] and sign * run["validation"] for run in runs]


def _sweep_table(results: Results) -> Table:
    """One row per point. Where validation data chooses, test scores are for the winners alone."""
    validated = results["config"]["validation"]["fraction"] > 0
    keys = list(results["config"]["sweep"])
    table = Table(box=box.SIMPLE, pad_edge=False)
    for key in keys:
        table.add_column(Text(key.replace(".", ".\n")), overflow="fold")
    unit = _unit(results["metrics"])
    scores = [f"Validation\n{unit.name}"] if validated else [f"Test\n{unit.name}", "Forgetting"]
    for heading in ("Seeds", *scores):
        table.add_column(heading, justify="right", overflow="fold")
    for point in by_overrides(results["trials"] or results["runs"]):
        ok = _ok(point)
        columns = (
            [_validation(ok, results["metrics"])]
            if validated
            else [[run["final"] for run in ok], [run["forgetting"] for run in ok]]
        )
        table.add_row(
            *(Text(str(point[0]["overrides"].get(key, ""))) for key in keys),
            str(len(ok)) if ok == point else f"{len(ok)} of {len(point)}",
            *(unit.show(column) if ok else "diverged" for column in columns),
        )
    return table


def _selection_notes(results: Results) -> Iterator[str]:
    validation, unit = results["config"]["validation"], _unit(results["metrics"])
    if not validation["fraction"]:
        yield "Test scores choose nothing. To choose settings, set validation.fraction, as to 0.1."
    for choice in results["selection"]:
        finals = [
            run["final"] for run in _ok(results["runs"]) if run["overrides"] == choice["overrides"]
        ]
        tasks = (
            f" of the first {validation['first_tasks']} tasks" if validation["first_tasks"] else ""
        )
        settings = settings_text(_swept(choice["overrides"], results))
        yield f"Best on validation data{tasks}: {settings}"
        yield f"  Its test {unit.name}: {unit.show(finals)}"
        for key in choice["edges"]:
            yield f"  Warning: its {key} lies on the grid's edge. Try values beyond it."


def _notes(results: Results) -> Iterator[str]:
    if results["config"]["sweep"]:
        yield from _selection_notes(results)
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


def summary(results: Results) -> Group:
    """What `run_experiment` gave, as means over the seeds that did not diverge."""
    config, ok = results["config"], _ok(results["runs"])
    heading = Text(f"{title(config)} on {config['data']['source']}", style="bold")
    tables = (
        [_sweep_table(results)]
        if config["sweep"]
        else [_task_table(ok, results["metrics"])]
        if ok
        else []
    )
    return Group(heading, *tables, *map(Text, _notes(results)))
