"""The results.json format, and the choice of a sweep's winners. See docs/results.md."""

import json
import os
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NotRequired, TypedDict, TypeVar, get_type_hints

from flax.traverse_util import flatten_dict

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import user_path, write_json
from bcl_jax.store import migrate
from bcl_jax.store.keys import METHOD, identity, role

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


def _key(overrides: Mapping[str, Any]) -> str:
    return json.dumps(overrides, sort_keys=True)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def by_overrides(runs: Iterable[RunRecord]) -> list[list[RunRecord]]:
    """The runs of each point of a sweep, which differ only in their seed."""
    return grouped(runs, lambda run: _key(run["overrides"]))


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
    path = path if path.is_file() else path / FILENAME
    try:
        results: Any = json.loads(path.read_bytes())
        if results["format"] > FORMAT:
            raise UserError(f"it has format {results['format']}, which needs a newer bcl_jax")
        _check_fields(results, Results)
        results = migrate.results(results, path.parent)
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


def run_identity(results: Results, run: RunRecord) -> dict[str, Any]:
    """All that made a run's scores, but for its seed. A report pools runs that agree in it."""
    config = results["method_configs"].get(run["overrides"].get(METHOD, ""), results["config"])
    values = flatten_dict({key: config[key] for key in config if key != "sweep"}, sep=".")
    values |= run["overrides"] | {"scoring": run["scoring"], "revision": run["revision"]}
    values = identity(values) | {"data.sha256": results["data_sha256"][:12]}
    values.pop("program.libraries", None)
    files = {str(value).partition(":")[0] for key, value in values.items() if key != "data.source"}
    return values | {
        f"code.{name}": h for name, h in results["code_sha256"].items() if name in files
    }


def contest(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A point's method and benchmark. The points that share them compete for one winner."""
    return {key: value for key, value in overrides.items() if role(key).sweep == "compared"}


def tuned(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A point's other settings, which validation data chooses."""
    return {key: value for key, value in overrides.items() if role(key).sweep != "compared"}


def by_contest(runs: Iterable[RunRecord]) -> list[list[RunRecord]]:
    """The runs of each method and benchmark."""
    return grouped(runs, lambda run: _key(contest(run["overrides"])))


def select(runs: Sequence[RunRecord], sweep: Mapping[str, Sequence[Any]]) -> list[Choice]:
    """Per method and benchmark, the point with the best mean validation score.

    Two points are compared on the seeds that they share, if any, so that a lucky seed which only
    one of them has decides nothing. A tie goes to the one with more seeds, and then to the first.
    A point at which any seed diverged cannot win.
    """
    choices = []
    for rivals in by_contest(runs):
        best: dict[int, float] = {}
        for point in sorted(by_overrides(rivals), key=len, reverse=True):
            scores = {r["seed"]: r["validation"] for r in point if r["validation"] is not None}
            if len(scores) == len(point) and (not best or _beats(scores, best)):
                best, overrides = scores, point[0]["overrides"]
        if best:
            edges = [
                key
                for key, value in tuned(overrides).items()
                if len(sweep[key]) > 1 and _on_edge(value, [r["overrides"][key] for r in rivals])
            ]
            validation = statistics.fmean(best.values())
            choices.append(Choice(overrides=overrides, validation=validation, edges=edges))
    return choices


def _beats(ours: Mapping[int, float], theirs: Mapping[int, float]) -> bool:
    shared = ours.keys() & theirs.keys()
    one, other = (statistics.fmean(own[seed] for seed in shared or own) for own in (ours, theirs))
    return one > other


def _on_edge(value: object, tried: Sequence[Any]) -> bool:
    # No setting goes below 0, so there is nothing to try beyond that edge.
    ordered = all(type(v) in (int, float) for v in tried)
    return ordered and value != 0 and value in (min(tried), max(tried))


def candidates(results: Results) -> list[RunRecord]:
    """The runs at the points of a sweep: its trials, if it has that stage."""
    return results["trials" if results["config"]["validation"]["first_tasks"] else "runs"]


def is_validated(results: Results) -> bool:
    """Whether these are a sweep's results, among which validation data chooses."""
    config = results["config"]
    scored = any(run["validation"] is not None for run in candidates(results))
    return bool(config["sweep"]) and (config["validation"]["fraction"] > 0 or scored)


def winners(results: Results) -> list[Choice]:
    """Those of all the runs. A stored `selection` may be that of one command's runs alone."""
    return select(candidates(results), results["config"]["sweep"]) if is_validated(results) else []


def _points(results: Results, sweep: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """The overrides that a sweep asks for. A swept method takes only the keys that it has."""
    for method in sweep.get(METHOD, [None]):
        own = dict(sweep)
        if config := results["method_configs"].get(method):
            keys = flatten_dict(config, sep=".")
            own = {key: values for key, values in own.items() if key in keys} | {METHOD: [method]}
        yield from (dict(zip(own, point, strict=True)) for point in product(*own.values()))


def _seeds(config: Mapping[str, Any]) -> Sequence[int]:
    """A config counts its seeds, and a call from Python lists them."""
    seeds, first = config.get("seeds", 1), config["first_seed"]
    return range(first, first + seeds) if isinstance(seeds, int) else seeds


def _holds(runs: Iterable[RunRecord], points: Iterable[Any], seeds: Sequence[int]) -> bool:
    held = {(_key(run["overrides"]), run["seed"]) for run in runs}
    return all((key, seed) in held for key in map(_key, points) for seed in seeds)


def is_unfinished(results: Results) -> bool:
    """Whether a sweep with validation lacks runs that its last command asked for."""
    if not is_validated(results):
        return False
    tried, chosen = candidates(results), [choice["overrides"] for choice in winners(results)]
    request = results.get("request", results["config"])
    points, seeds = list(_points(results, request["sweep"])), _seeds(request)
    contests = [contest(point) for point in points]
    own = [point for point in chosen if contest(point) in contests]
    return not (_holds(tried, points, seeds) and _holds(results["runs"], own, seeds))
