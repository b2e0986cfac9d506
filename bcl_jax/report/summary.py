"""The table that closes a run."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from bcl_jax.results import Results


def title(config: Mapping[str, Any]) -> str:
    """A config in a few words. A quick run always says that it is one."""
    return f"{config['name']}:{config['method']['name']}{',quick' if config['quick'] else ''}"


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


def summary(results: Results) -> Group:
    """Each task's final accuracy and the run's metrics, over the seeds that did not diverge."""
    config, runs = results["config"], [run for run in results["runs"] if run["status"] == "ok"]
    table = Table(box=box.SIMPLE)
    table.add_column("Test set, %")
    table.add_column(
        f"mean ± std of {len(runs)} seeds" if len(runs) > 1 else "1 seed", justify="right"
    )
    for task in range(len(results["metrics"])):
        table.add_row(f"Task {task + 1}", percent([run["scores"][-1][task] for run in runs]))
    table.add_section()
    table.add_row("Average accuracy", percent([run["final"] for run in runs]), style="bold")
    table.add_row("Forgetting", percent([run["forgetting"] for run in runs]))
    table.add_row("Backward transfer", percent([run["backward_transfer"] for run in runs]))
    table.add_row("Forward transfer", percent([run["forward_transfer"] for run in runs]))
    notes = []
    if config["quick"]:
        notes.append("Quick run: a shrunk experiment, not comparable with published figures.")
    if diverged := [str(run["seed"]) for run in results["runs"] if run["status"] != "ok"]:
        notes.append(
            f"Diverged and left out: seed {', '.join(diverged)}. Try a lower learning rate."
        )
    if runs:
        times = (f"{k.removesuffix('_seconds')} {v:.1f} s" for k, v in results["timing"].items())
        notes.append(
            f"{runs[0]['updates']:,} updates per seed. Workdir's total time: {', '.join(times)}."
        )
    heading = Text(f"{title(config)} on {config['data']['source']}", style="bold")
    return Group(heading, *[table] * bool(runs), *map(Text, notes))
