"""Split-MNIST ICL at equal buffer size, equal updates and equal tuning effort."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from bcl_jax.experiment.config import Settings
from bcl_jax.report.markup import markdown_grid
from bcl_jax.store.results import Choice, Results
from benchmarks.plus import cells
from benchmarks.plus.sweeps import TRIAL

# The test figures come from seeds that no search has used.
TEST = {"first_seed": 200, "seeds": 5}
BUFFER_SIZES = (200, 500, 4400, 16_000)
TUNING_BUFFER_SIZE = 500
# Learning rates that suit a small replay buffer are too low for a large one, so both are tuned.
RETUNING_BUFFER_SIZE = 16_000
LEARNING_RATES = (0.0003, 0.001, 0.003)

# `bcl_plus` in a ball, without features. The shipped recipe is tuned for four times the updates.
_PLAIN_PLUS = {
    "method.updates_per_batch": 1,
    "optimizer.warmup": 0.0,
    "method.radius": 2.0,
    "method.growth": 0.35,
    "method.teaching": 0.35,
    "method.smoothing": 0.1,
    "method.features": 0.0,
}
_SCHEDULES = {"optimizer.schedule": ["constant", "linear"]}
_NO_PLAYER_1 = {"method.ascent_steps": 0}
_NO_LOOKAHEAD = {"method.lookahead_steps": 0}


class Method(NamedTuple):
    name: str
    """Its name in a config."""
    settings: Settings
    """Those that give it one update for each batch of two epochs."""
    tuned: Settings
    """Two values of its main hyper-parameter, or of the schedule if it has none."""


class Variant(NamedTuple):
    """A method with its tuned hyper-parameters, and some changes."""

    base: str
    changes: Settings


METHODS = {
    "bcl_plus": Method("bcl_plus", _PLAIN_PLUS, {"method.radius": [1.0, 2.0]}),
    "bcl_plus, no game": Method(
        "bcl_plus", _PLAIN_PLUS | _NO_PLAYER_1, {"method.teaching": [0.35, 0.7]}
    ),
    "bcl": Method("bcl", {}, {"method.radius": [3.0, 6.0]}),
    # Its epochs grow with the buffer. Two epochs of a task alone average 188.4 batches.
    "naive_rehearsal": Method("naive_rehearsal", {"train.steps": 188}, _SCHEDULES),
    "er": Method("er", {}, _SCHEDULES),
    "derpp": Method("derpp", {}, {"method.alpha": [0.2, 1.0]}),
    "er_ace": Method("er_ace", {}, _SCHEDULES),
    "clser": Method("clser", {}, {"method.consistency": [0.5, 2.0]}),
    # Its last network gets the others' updates, each on as many examples as theirs.
    "gdumb": Method("gdumb", {"method.retrain_steps": 942, "method.replay_size": 256}, _SCHEDULES),
}
ABLATIONS = {
    "bcl, no player 1": Variant("bcl", _NO_PLAYER_1),
    "bcl, no look-ahead": Variant("bcl", _NO_LOOKAHEAD),
    "bcl, neither": Variant("bcl", _NO_PLAYER_1 | _NO_LOOKAHEAD),
}
# The game's updates cost more, so these spend that time on more updates instead.
LONGER = {
    "bcl_plus, no game, 3 repeats": Variant("bcl_plus, no game", {"method.updates_per_batch": 3}),
    "derpp, 6 epochs": Variant("derpp", {"train.epochs": 6}),
}
VARIANTS = ABLATIONS | LONGER
VARIANT_BUFFER_SIZES = (500, 16_000)
# Their recorded runs are from another machine, and GDumb's work counts as testing.
_UNTIMED = ("clser", "gdumb")


def _variant(name: str) -> Variant:
    return VARIANTS.get(name, Variant(name, {}))


def _config(name: str, settings: Settings) -> ConfigDict:
    base, changes = _variant(name)
    method, own, _ = METHODS[base]
    settings = {"optimizer.schedule": "linear", **own, **settings, **changes}
    return cells.configured(f"smnist_icl:{method}", settings)


def _folder(workdir: Path, name: str, suffix: object, retuned: bool) -> Path:
    return cells.folder(workdir, "retuned" if retuned else "fair", name, suffix)


def trials(workdir: Path, name: str, retuned: bool = False) -> cells.Cell:
    """A method's six trials."""
    size = RETUNING_BUFFER_SIZE if retuned else TUNING_BUFFER_SIZE
    sweep = {"optimizer.learning_rate": list(LEARNING_RATES), **METHODS[name].tuned}
    config = _config(name, {**TRIAL, "method.memory_size": size, "sweep": sweep})
    return _folder(workdir, name, "trials", retuned), config


def _choice(workdir: Path, name: str, retuned: bool) -> Choice | None:
    return cells.choice(*trials(workdir, _variant(name).base, retuned))


def _tests(workdir: Path, name: str, size: int, retuned: bool = False) -> cells.Cell | None:
    if not (choice := _choice(workdir, name, retuned)):
        return None
    config = _config(name, TEST | choice["overrides"] | {"method.memory_size": size})
    return _folder(workdir, name, size, retuned), config


def plan(workdir: Path) -> Iterator[cells.Cell]:
    """The folders to fill, in order: the later ones depend on what the trials chose."""
    yield from (trials(workdir, name) for name in METHODS)
    for names, sizes in ((METHODS, BUFFER_SIZES), (VARIANTS, VARIANT_BUFFER_SIZES)):
        yield from filter(None, (_tests(workdir, n, m) for m in sizes for n in names))
    for name in METHODS:
        yield trials(workdir, name, retuned=True)
        yield from filter(None, [_tests(workdir, name, RETUNING_BUFFER_SIZE, retuned=True)])


def _results(workdir: Path, name: str, size: int, retuned: bool = False) -> Results | None:
    cell = _tests(workdir, name, size, retuned)
    return cell and cells.finished(*cell)


def _sizes() -> list[str]:
    return [f"M = {size:,}" for size in BUFFER_SIZES]


def _seconds(workdir: Path, name: str) -> str:
    results = _results(workdir, name, BUFFER_SIZES[-1])
    return f"{cells.seconds(results):.0f}" if results and name not in _UNTIMED else ""


def _chosen(workdir: Path, name: str, retuned: bool = False) -> str:
    """The learning rate and the other hyper-parameter of a method's best trial."""
    if not (choice := _choice(workdir, name, retuned)):
        return cells.NOT_RUN
    (key,), values = METHODS[name].tuned, choice["overrides"]
    return f"{values['optimizer.learning_rate']}, {cells.format_key(key)} {values[key]}"


def _accuracy(workdir: Path) -> str:
    rows = [["Method", *_sizes(), "Seconds", "Chosen"]]
    for name in METHODS:
        scores = [cells.format_accuracy(_results(workdir, name, size)) for size in BUFFER_SIZES]
        rows.append([name, *scores, _seconds(workdir, name), _chosen(workdir, name)])
    return markdown_grid(rows)


def _retuned(workdir: Path) -> str:
    rows = [["Method", "M = 16,000", "bcl_plus − method", "Chosen"]]
    found = {name: _results(workdir, name, RETUNING_BUFFER_SIZE, retuned=True) for name in METHODS}
    for name, results in found.items():
        lead = "" if name == "bcl_plus" else cells.format_difference(found["bcl_plus"], results)
        chosen = _chosen(workdir, name, retuned=True)
        rows.append([name, cells.format_accuracy(results), lead, chosen])
    return markdown_grid(rows)


def _game(workdir: Path) -> str:
    pairs = [("bcl", name) for name in ABLATIONS]
    pairs += [("bcl_plus", name) for name in ("bcl_plus, no game", *LONGER)]
    rows = [["Paired difference", *_sizes(), "Seconds"]]
    for pair in pairs:
        sizes = VARIANT_BUFFER_SIZES if pair[1] in VARIANTS else BUFFER_SIZES
        differences = [
            cells.format_difference(*(_results(workdir, name, size) for name in pair))
            if size in sizes
            else ""
            for size in BUFFER_SIZES
        ]
        seconds = " / ".join(_seconds(workdir, name) for name in pair)
        rows.append([f"{pair[0]} − ({pair[1]})", *differences, seconds])
    return markdown_grid(rows)


def tables(workdir: Path) -> dict[str, str]:
    return {"accuracy": _accuracy(workdir), "retuned": _retuned(workdir), "game": _game(workdir)}
