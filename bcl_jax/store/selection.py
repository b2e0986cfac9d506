"""The winners of a sweep, which validation data chooses among a workdir's runs."""

import itertools
import json
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bcl_jax.store.keys import METHOD, role
from bcl_jax.store.results import Choice, Results, RunRecord, flatten, grouped


def combinations(values: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Every choice of one value per name, the last name changing fastest."""
    return (dict(zip(values, point, strict=True)) for point in itertools.product(*values.values()))


def _key(overrides: Mapping[str, Any]) -> str:
    return json.dumps(overrides, sort_keys=True)


def by_overrides(runs: Iterable[RunRecord]) -> list[list[RunRecord]]:
    """The runs of each point of a sweep, which differ only in their seed."""
    return grouped(runs, lambda run: _key(run["overrides"]))


def compared_settings(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A point's method and benchmark. The points that share them compete for one winner."""
    return {key: value for key, value in overrides.items() if role(key).sweep == "compared"}


def tuned_settings(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A point's settings that validation data chooses."""
    return {key: value for key, value in overrides.items() if role(key).sweep != "compared"}


def by_compared_settings(runs: Iterable[RunRecord]) -> list[list[RunRecord]]:
    """The runs of each method and benchmark."""
    return grouped(runs, lambda run: _key(compared_settings(run["overrides"])))


def select(runs: Sequence[RunRecord], sweep: Mapping[str, Sequence[Any]]) -> list[Choice]:
    """The point with the best mean validation score, for each method and benchmark.

    Two points are compared on the seeds that they share, if any, so that a lucky seed which only
    one of them has decides nothing. A tie goes to the one with more seeds, and then to the first.
    A point at which any seed diverged cannot win.
    """
    choices = []
    for rivals in by_compared_settings(runs):
        best: dict[int, float] = {}
        for point in sorted(by_overrides(rivals), key=len, reverse=True):
            scores = {r["seed"]: r["validation"] for r in point if r["validation"] is not None}
            if len(scores) == len(point) and (not best or _beats(scores, best)):
                best, overrides = scores, point[0]["overrides"]
        if best:
            edges = [
                key
                for key, value in tuned_settings(overrides).items()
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
    """Whether the results are a sweep's, among which validation data chooses."""
    config = results["config"]
    scored = any(run["validation"] is not None for run in candidates(results))
    return bool(config["sweep"]) and (config["validation"]["fraction"] > 0 or scored)


def winners(results: Results) -> list[Choice]:
    """The winners among all of a workdir's runs, whichever command made them."""
    return select(candidates(results), results["config"]["sweep"]) if is_validated(results) else []


def _points(results: Results, sweep: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """The overrides that a sweep asks for. A swept method takes only the keys that it has."""
    for method in sweep.get(METHOD, [None]):
        own = dict(sweep)
        if config := results["method_configs"].get(method):
            own = {key: own[key] for key in own.keys() & flatten(config)} | {METHOD: [method]}
        yield from combinations(own)


def is_unfinished(results: Results) -> bool:
    """Whether a sweep with validation lacks runs that its last command asked for."""
    if not is_validated(results):
        return False
    request = results.get("request", results["config"])
    seeds, first = request.get("seeds", 1), request["first_seed"]
    # A config counts its seeds, and a call from Python lists them.
    seeds = range(first, first + seeds) if isinstance(seeds, int) else seeds

    def lacks(runs: Iterable[RunRecord], points: Iterable[Mapping[str, Any]]) -> bool:
        held = {(_key(run["overrides"]), run["seed"]) for run in runs}
        return not held.issuperset(itertools.product(map(_key, points), seeds))

    points = list(_points(results, request["sweep"]))
    asked = [compared_settings(point) for point in points]
    chosen = [
        c["overrides"] for c in winners(results) if compared_settings(c["overrides"]) in asked
    ]
    return lacks(candidates(results), points) or lacks(results["runs"], chosen)
