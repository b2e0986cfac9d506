"""The table that closes a run."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from bcl_jax.results import Results, RunRecord, by_overrides

END_TASKS = 10
"""How many tasks of a long stream are shown from each end."""


def title(config: Mapping[str, Any]) -> str:
    """A config in a few words. A quick run always says that it is one."""
    methods = config.get("sweep", {}).get("method.name", [config["method"]["name"]])
    return f"{config['name']}:{'/'.join(methods)}{',quick' if config['quick'] else ''}"


def percent(values: Sequence[float | None]) -> str:
    """Fractions as mean ± population standard deviation, in percent.

    >>> percent([0.9, 0.8]), percent([0.9]), percent([None])
    ('85.00 ± 5.00', '90.00', 'undefined')
    """
    defined = [100 * value for value in values if value is not None]
    if not defined:
        return "undefined"
    spread = f" ± {statistics.pstdev(defined):.2f}" if len(defined) > 1 else ""
    return f"{statistics.fmean(defined):z.2f}{spread}"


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


def _task_table(runs: Sequence[RunRecord]) -> Table:
    table = Table(box=box.SIMPLE)
    table.add_column("Test set, %")
    table.add_column(
        f"mean ± std of {len(runs)} seeds" if len(runs) > 1 else "1 seed", justify="right"
    )
    tasks = len(runs[0]["scores"][-1])
    for task in range(tasks):
        if tasks <= 2 * END_TASKS or min(task, tasks - 1 - task) < END_TASKS:
            table.add_row(f"Task {task + 1}", percent([run["scores"][-1][task] for run in runs]))
        elif task == END_TASKS:
            table.add_row("…", "…")
    table.add_section()
    table.add_row("Average accuracy", percent([run["final"] for run in runs]), style="bold")
    table.add_row("Forgetting", percent([run["forgetting"] for run in runs]))
    table.add_row("Backward transfer", percent([run["backward_transfer"] for run in runs]))
    table.add_row("Forward transfer", percent([run["forward_transfer"] for run in runs]))
    if runs[0]["validation"] is not None:
        table.add_section()
        table.add_row("On validation data", percent([run["validation"] for run in runs]))
    return table


def _sweep_table(results: Results) -> Table:
    """One row per point. Where validation data chooses, test scores are for the winners alone."""
    validated = results["config"]["validation"]["fraction"] > 0
    keys = list(results["config"]["sweep"])
    table = Table(box=box.SIMPLE, pad_edge=False)
    for key in keys:
        table.add_column(Text(key.replace(".", ".\n")), overflow="fold")
    for heading in ("Seeds", *(["Validation, %"] if validated else ["Test, %", "Forgetting, %"])):
        table.add_column(heading, justify="right", overflow="fold")
    for point in by_overrides(results["trials"] or results["runs"]):
        ok = _ok(point)
        columns = (
            [[run["validation"] for run in ok]]
            if validated
            else [[run["final"] for run in ok], [run["forgetting"] for run in ok]]
        )
        table.add_row(
            *(Text(str(point[0]["overrides"].get(key, ""))) for key in keys),
            str(len(ok)) if ok == point else f"{len(ok)} of {len(point)}",
            *(percent(column) if ok else "diverged" for column in columns),
        )
    return table


def _selection_notes(results: Results) -> Iterator[str]:
    validation = results["config"]["validation"]
    if not validation["fraction"]:
        yield "Test scores choose nothing. To choose settings, set validation.fraction, as to 0.1."
    for choice in results["selection"]:
        finals = [
            run["final"] for run in _ok(results["runs"]) if run["overrides"] == choice["overrides"]
        ]
        tasks = f" of the first {validation['tasks']} tasks" if validation["tasks"] else ""
        settings = settings_text(_swept(choice["overrides"], results))
        yield f"Best on validation data{tasks}: {settings}"
        yield f"  Its test accuracy, %: {percent(finals)}"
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
    tables = [_sweep_table(results)] if config["sweep"] else [_task_table(ok)] if ok else []
    return Group(heading, *tables, *map(Text, _notes(results)))
