"""The format of results.json, which docs/results.md describes."""

import json
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, TypeVar, get_type_hints

from flax.traverse_util import flatten_dict

from bcl_jax.common.errors import StorageError, UserError
from bcl_jax.common.files import children, read_bytes, user_path, write_json
from bcl_jax.store import migrate
from bcl_jax.store.keys import METHOD, identity, with_one_radius

T = TypeVar("T")
FORMAT = 2
REVISION = 3
"""The training rules of today's runs. CHANGELOG.md says what each revision changed."""
FILENAME = "results.json"


class RunRecord(TypedDict):
    """One run's figures. Scores are fractions, and None where they are undefined."""

    seed: int
    overrides: dict[str, Any]
    revision: int
    scoring: str
    status: str
    updates: int
    scores: list[list[float | None]]
    initial_scores: list[float | None]
    final: float | None
    forgetting: float | None
    generalization: float | None
    backward_transfer: float | None
    forward_transfer: float | None
    validation: float | None
    environment: int
    recorded: NotRequired[dict[str, list[float | None]]]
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


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items in lists that share a key, in the order in which the keys first appear."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config's values by dotted key. The sweep, whose own keys hold dots, is one value."""
    return flatten_dict(dict(config), sep=".", is_leaf=lambda path, _: path == ("sweep",))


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
    path = user_path(workdir, "the workdir")
    path = path if path.suffix == ".json" and not children(path) else path / FILENAME
    try:
        results: Any = json.loads(read_bytes(path))
        if results["format"] > FORMAT:
            raise UserError(f"it has format {results['format']}, which needs a newer bcl_jax")
        _check_fields(results, Results)
        results = migrate.results(results, path.parent)
        for run in results["runs"] + results["trials"]:
            _check_fields(run, RunRecord)
    except StorageError:
        raise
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


def config_of(results: Results, run: RunRecord) -> dict[str, Any]:
    """The stored config of a run's method, before the run's overrides."""
    return results["method_configs"].get(run["overrides"].get(METHOD, ""), results["config"])


def run_identity(results: Results, run: RunRecord) -> dict[str, Any]:
    """All that made a run's scores, but for its seed. A report pools runs that agree in it."""
    values = flatten(config_of(results, run))
    del values["sweep"]
    values |= with_one_radius(run["overrides"], values)
    values |= {"scoring": run["scoring"], "revision": run["revision"]}
    return identity(values, results["code_sha256"]) | {"data.sha256": results["data_sha256"][:12]}
