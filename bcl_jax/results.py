"""The results.json format: write, read, check. docs/results.md describes each field."""

import json
import os
import uuid
from pathlib import Path
from typing import Any, TypedDict

from bcl_jax.errors import UserError

FORMAT = 1
FILENAME = "results.json"


class RunRecord(TypedDict):
    """One seed's figures. Scores are fractions, and None where they are undefined."""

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
    environment: int


class Results(TypedDict):
    """The runs of one config."""

    format: int
    config: dict[str, Any]
    metrics: list[str]
    runs: list[RunRecord]
    timing: dict[str, float]
    environments: list[dict[str, Any]]
    data_sha256: str


def write_results(workdir: Path, results: Results) -> None:
    """Writes strict JSON in such a way that the file is always whole: the old one or the new."""
    text = json.dumps(results, allow_nan=False)
    partial = workdir / f".{uuid.uuid4().hex}.tmp"
    try:
        with partial.open("w", encoding="utf-8") as file:
            print(text, file=file, flush=True)
            os.fsync(file.fileno())
        partial.replace(workdir / FILENAME)
    finally:
        partial.unlink(missing_ok=True)


def read_results(workdir: str | os.PathLike[str]) -> Results:
    """Reads and checks the results.json in a run's folder. The file's own path serves too."""
    path = Path(workdir).expanduser()
    path = path if path.is_file() else path / FILENAME
    try:
        results = json.loads(path.read_bytes())
        if results["format"] > FORMAT:
            raise UserError(f"it has format {results['format']}, which needs a newer bcl_jax")
        _check_fields(results, Results)
        for run in results["runs"]:
            _check_fields(run, RunRecord)
    except KeyError as error:
        raise UserError(f"Cannot read {path}: it lacks the field {error}.") from None
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None
    return results


def _check_fields(record: dict[str, Any], kind: type) -> None:
    for name, annotation in kind.__annotations__.items():
        expected: Any = getattr(annotation, "__origin__", annotation)
        if not isinstance(record[name], expected):
            raise TypeError(f"its field {name!r} holds a {type(record[name]).__name__}")
