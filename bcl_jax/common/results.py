"""The results.json format, and the choice of a sweep's winners. See docs/results.md."""

import json
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict, get_type_hints

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import write_json

FORMAT = 1
FILENAME = "results.json"
METHOD = "method.name"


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
    recorded: NotRequired[dict[str, list[float | None]]]
    # Version 0.1 wrote none of these.
    scoring: NotRequired[str]
    corrections: NotRequired[list[str]]
    test_sizes: NotRequired[list[int]]
    pooled: NotRequired[float | None]
    average_incremental: NotRequired[float | None]
    anytime: NotRequired[float | None]
    stored_bytes: NotRequired[int]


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
    request: NotRequired[dict[str, Any]]


def empty_results(config: dict[str, Any], metrics: Iterable[str], data_sha256: str) -> Results:
    """The results before any run has ended."""
    return Results(
        format=FORMAT,
        config=config,
        method_configs={},
        metrics=list(metrics),
        runs=[],
        trials=[],
        selection=[],
        timing={},
        groups=[],
        environments=[],
        data_sha256=data_sha256,
        code_sha256={},
    )


def from_python(config: Mapping[str, Any]) -> bool:
    """Whether `train` or a recipe wrote this stored config, which cannot rebuild its runs."""
    return "program" in config


def by_overrides(runs: Iterable[RunRecord]) -> list[list[RunRecord]]:
    """The runs of each point of a sweep, which differ only in their seed."""
    points: dict[str, list[RunRecord]] = {}
    for run in runs:
        points.setdefault(json.dumps(run["overrides"], sort_keys=True), []).append(run)
    return list(points.values())


def write_results(workdir: Path, results: Results) -> None:
    write_json(workdir / FILENAME, results)


def read_results(workdir: str | os.PathLike[str]) -> Results:
    """Reads and checks the results.json in a run's folder.

    Args:
        workdir: the folder, or the file's own path.

    Returns:
        A dict with one record per run under "runs". docs/results.md describes every field.

    Raises:
        UserError: if the file is missing, malformed or of a newer format.

    Examples:
        A checkout holds the recorded runs of the published benchmarks:

        >>> import bcl_jax, pathlib
        >>> recorded = pathlib.Path(bcl_jax.__file__).parents[1] / "benchmarks/reproduction"
        >>> results = bcl_jax.read_results(recorded / "smnist_icl-adam")
        >>> results["config"]["scenario"], round(results["runs"][0]["final"], 1)
        ('class', 0.2)
    """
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


def _check_fields(record: dict[str, Any], kind: Any) -> None:
    for name, annotation in get_type_hints(kind).items():
        if name in kind.__optional_keys__ and name not in record:
            continue
        expected: Any = getattr(annotation, "__origin__", annotation)
        if not isinstance(record[name], expected):
            raise TypeError(f"its field {name!r} holds a {type(record[name]).__name__}")


# These set the method or the benchmark, which are compared and not chosen.
_APART = (METHOD, "scenario", "stream.")


def select(runs: Sequence[RunRecord], sweep: Mapping[str, Sequence[Any]]) -> list[Choice]:
    """Per method and benchmark, the point with the best mean validation score.

    A tie goes to the first. A point at which any seed diverged cannot win.
    """
    best: dict[tuple[Any, ...], Choice] = {}
    for point in by_overrides(runs):
        scores = [run["validation"] for run in point if run["validation"] is not None]
        if len(scores) < len(point):
            continue
        overrides, score = point[0]["overrides"], statistics.fmean(scores)
        contest = tuple(overrides.get(key) for key in sweep if key.startswith(_APART))
        if contest not in best or score > best[contest]["validation"]:
            tuned = [key for key in sweep if not key.startswith(_APART)]
            edges = [key for key in tuned if _on_edge(overrides.get(key), sweep[key])]
            best[contest] = Choice(overrides=overrides, validation=score, edges=edges)
    return list(best.values())


def _on_edge(value: object, values: Sequence[Any]) -> bool:
    # No setting goes below 0, so there is nothing to try beyond that edge.
    ordered = len(values) > 1 and all(type(v) in (int, float) for v in values)
    return ordered and value != 0 and value in (min(values), max(values))
