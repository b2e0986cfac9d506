"""The results.json format: write, read, check. docs/results.md describes each field."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import write_json

FORMAT = 1
FILENAME = "results.json"


class RunRecord(TypedDict):
    """One run's figures. Scores are fractions, and None where they are undefined."""

    seed: int
    overrides: dict[str, Any]
    status: str
    updates: int
    scores: list[list[float | None]]
    initial_scores: list[float | None]
    final: float | None
    forgetting: float | None
    backward_transfer: float | None
    forward_transfer: float | None
    validation: float | None
    environment: int


class Choice(TypedDict):
    """A method's best settings on the validation data."""

    overrides: dict[str, Any]
    validation: float
    edges: list[str]


class GroupTime(TypedDict):
    """The training time of all the runs, trials aside, that have these overrides among theirs."""

    overrides: dict[str, Any]
    runs: int
    train_seconds: float


class Results(TypedDict):
    """The runs of one config."""

    format: int
    config: dict[str, Any]
    method_configs: dict[str, dict[str, Any]]
    metrics: list[str]
    runs: list[RunRecord]
    trials: list[RunRecord]
    selection: list[Choice]
    timing: dict[str, float]
    groups: list[GroupTime]
    environments: list[dict[str, Any]]
    data_sha256: str
    code_sha256: dict[str, str]


def by_overrides(runs: Iterable[RunRecord]) -> list[list[RunRecord]]:
    """The runs of each point of a sweep, which differ only in their seed."""
    points: dict[str, list[RunRecord]] = {}
    for run in runs:
        points.setdefault(json.dumps(run["overrides"], sort_keys=True), []).append(run)
    return list(points.values())


def write_results(workdir: Path, results: Results) -> None:
    write_json(workdir / FILENAME, results)


def read_results(workdir: str | os.PathLike[str]) -> Results:
    """Reads and checks the results.json in a run's folder. The file's own path serves too."""
    path = Path(workdir).expanduser()
    path = path if path.is_file() else path / FILENAME
    try:
        results = json.loads(path.read_bytes())
        if results["format"] > FORMAT:
            raise UserError(f"it has format {results['format']}, which needs a newer bcl_jax")
        _check_fields(results, Results)
        for run in results["runs"] + results["trials"]:
            _check_fields(run, RunRecord)
    except KeyError as error:
        raise UserError(f"Cannot read {path}: it lacks the field {error}.") from None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None
    return results


def _check_fields(record: dict[str, Any], kind: type) -> None:
    for name, annotation in kind.__annotations__.items():
        expected: Any = getattr(annotation, "__origin__", annotation)
        if not isinstance(record[name], expected):
            raise TypeError(f"its field {name!r} holds a {type(record[name]).__name__}")
