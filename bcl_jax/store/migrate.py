"""What earlier releases stored, turned into today's form as it is read.

No other module knows of the older forms. Revision 1 wrote checkpoints and saved learners of format
1. Revision 2 wrote checkpoints of formats 2 and 3 and learners of format 2. Both wrote results of
format 1. Checkpoints up to format 4 were written by orbax.
"""

import contextlib
import copy
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from bcl_jax.common.files import children, files_in, read_bytes, unpack

MIXED = 0
"""The revision of a run that began under one revision and ended under another."""
ANY_CALLBACK = "a callback"
"""Stands for a callback whose name a checkpoint lacks."""

# What a stored config means by lacking a key: the behaviour before the key came.
_BOTH = {
    "scoring": "all",
    "compute_dtype": "float32",
    "data.normalize_by": "all_tasks",
    "train.shuffle": True,
}
_CALL = _BOTH | {"method.default_optimizer": False}
_CONFIG = _BOTH | {
    **dict.fromkeys(("data.encoder", "data.inputs", "data.label", "data.max_length")),
    **dict.fromkeys(("data.image_size", "optimizer.trainable", "stream.classes_per_task")),
    **dict.fromkeys(("optimizer.warmup", "optimizer.weight_decay", "stream.blur"), 0.0),
    "softmax": "seen",
    "data.bounds": "none",
    "data.test_fraction": 0.2,
}
_PERIODS = {"time": None, "every": None, "history": 1, "horizon": 0}
_RESERVOIR = {"balanced": False, "updates_per_batch": 1, "every_epoch": True}
_GAME = {"balanced": False, "task_free": False, "layer": None, "relative_radius": None}
_METHODS: dict[str, dict[str, Any]] = {
    "bcl": _GAME,
    "bcl_plus": _GAME | {"features": 0.0, "momentum": 0.99},
    "bcl_released": {"layer": None},
    "er": _RESERVOIR,
    "derpp": _RESERVOIR | {"separate_passes": False},
    "er_ace": _RESERVOIR | {"separate_passes": False, "task_free": False},
    "clser": {"every_epoch": True},
    "mer": {"every_epoch": True},
}
_IMAGES = "mnist", "mnist_sample", "fashion_mnist", "kmnist", "cifar10", "cifar100"


def _fill_config(config: dict[str, Any], regression: bool) -> None:
    """Writes out the settings under which the config's runs were made."""
    data, from_python = config["data"], "program" in config
    absent: dict[str, Any] = dict(_CALL if from_python else _CONFIG)
    absent |= {f"method.{k}": v for k, v in _METHODS.get(config["method"]["name"], {}).items()}
    config.get("program", {}).pop("libraries", None)
    if config["model"]["name"].lower() == "mlp":
        absent["model.xavier"] = False
    # Where today's default changes nothing it stands, so the same command still fits the workdir.
    by_column = data.get("per_channel") or "data.per_channel" in config["sweep"]
    absent["data.robust"] = not from_python and (not by_column or data["source"] in _IMAGES)
    absent["data.scale_targets"] = not (from_python or regression)
    for key in absent.keys() - flatten_dict(config, sep=".").keys():
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = absent[key]
    if config["method"].get("relative_radius") is not None:
        config["method"]["radius"] = None  # It had no effect.
    if data["normalize_by"] == "protocol":
        first = config["stream"]["kind"] == "given" and not from_python
        data["normalize_by"] = "first_task" if first else "all_tasks"


def _fill_reading(config: dict[str, Any], regression: bool) -> None:
    """Writes out how a config's data was read, if it is older than the key `data.hold_out`."""
    data = config["data"]
    if "hold_out" in data or "program" in config:
        return
    data |= {"hold_out": None, "regression": None, "prefix": data.get("prefix")}
    if data["source"] not in _IMAGES:
        data["hold_out"] = "position"
        # A file's labels were classes, and its row numbers were inputs.
        if not regression and not re.search(r":\w+$", data["source"]):
            data["regression"] = False
        if not data["inputs"] and not data["encoder"]:
            data["inputs"] = "*"


def _last_request(stored: Mapping[str, Any], workdir: Path) -> dict[str, Any]:
    """The last command, as far as it shows in a workdir that kept only the first one's config."""
    config = copy.deepcopy(stored["config"])
    stopped = set[int]()
    for series in (s for group in children(workdir / "checkpoints") for s in children(group)):
        # Whoever needs a damaged checkpoint is told. Results can do without it.
        with contextlib.suppress(
            FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError
        ):
            stopped |= {seed for seed, _ in json.loads(read_bytes(series / "runs.json"))["runs"]}
    stopped -= {run["seed"] for run in stored["runs"]}
    first = config["first_seed"]
    if "program" not in config and not stopped <= set(range(first, first + config["seeds"])):
        config |= {"first_seed": min(stopped), "seeds": max(stopped) - min(stopped) + 1}
    # The sweep has the values of all commands, which need not have run every combination.
    points = {tuple(sorted(r["overrides"].items())) for r in stored["trials"] or stored["runs"]}
    asked = {(key, value) for key, values in config["sweep"].items() for value in values}
    sparse = len(points) < math.prod(map(len, config["sweep"].values()))
    if stored["selection"] and sparse and asked <= {item for point in points for item in point}:
        winner = stored["selection"][0]["overrides"]
        config["sweep"] = {k: [winner.get(k, values[0])] for k, values in config["sweep"].items()}
    return config


def results(stored: dict[str, Any], workdir: Path) -> dict[str, Any]:
    """The contents of a workdir's results.json, in format 2."""
    if stored["format"] < 2:
        stored = _results_of_format_1(stored, workdir)
    request = stored.get("request", stored["config"])
    for config in stored["config"], request, *stored["method_configs"].values():
        _fill_reading(config, "mse" in stored["metrics"])
        if "program" not in config:
            for key, value in _PERIODS.items():
                config["stream"].setdefault(key, value)
            if config["method"]["name"] in ("bcl", "bcl_plus"):
                config["method"].setdefault("player", "ascent")
    for run in stored["runs"] + stored["trials"]:
        if "generalization" not in run:
            ahead = [row[task + 1] for task, row in enumerate(run["scores"][:-1])]
            defined = ahead and None not in ahead and len(set(stored["metrics"])) == 1
            run["generalization"] = float(np.mean(ahead)) if defined else None
    return stored


def _results_of_format_1(stored: dict[str, Any], workdir: Path) -> dict[str, Any]:
    if "request" not in stored:
        stored["request"] = _last_request(stored, workdir)
    for config in stored["config"], stored["request"], *stored["method_configs"].values():
        _fill_config(config, "mse" in stored["metrics"])
    for run in stored["runs"] + stored["trials"]:
        corrections = run.pop("corrections", None)
        resumed = any(name.startswith("partial_") for name in corrections or ())
        run["revision"] = 1 if corrections is None else MIXED if resumed else 2
        run.setdefault("scoring", "all")
    return stored | {"format": 2}


def earlier_groups(
    sweep: Mapping[str, Sequence[Any]], overrides: Mapping[str, Any], grid: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Other overrides that may name the checkpoint folders of a group's runs.

    An argument such as `a: float = 1` was recorded as 1 where it is now 1.0, and each whole value
    had a group of its own. The stored `sweep` still has that spelling.
    """
    whole = {key: [v for v in values if type(v) is int] for key, values in sweep.items()}
    fixed = {
        k: int(v) if v in whole.get(k, ()) and type(v) is float else v for k, v in overrides.items()
    }
    choices = [[{}, *({key: value} for value in whole.get(key, ()))] for key in grid]
    for parts in itertools.product(*choices):
        group = fixed | {key: value for part in parts for key, value in part.items()}
        if json.dumps(group) != json.dumps(overrides):
            yield group


def orbax_shards(checkpoint: Path, names: Sequence[str], runs: int) -> dict[Path, range]:
    """The finished orbax stores among a checkpoint's entries, each with its runs."""
    if "_CHECKPOINT_METADATA" in names or "manifest.ocdbt" in names:  # Formats 1 and 2 had one.
        return {checkpoint / "default" if "default" in names else checkpoint: range(runs)}
    marks = filter(None, (re.fullmatch(r"(runs-(\d+)-(\d+))\.done", name) for name in names))
    return {checkpoint / mark[1]: range(int(mark[2]), int(mark[3])) for mark in marks}


def orbax_shard(store: Path) -> dict[str, Any]:
    """The fields of a shard of formats 1 to 4. Raises a `ValueError` if it is damaged."""
    import tensorstore

    # In memory, the store can come from any bucket or folder. One process's part holds all of it.
    context = tensorstore.Context()
    memory = tensorstore.KvStore.open("memory://store/", context=context).result()
    for name, file in files_in(store).items():
        if name.startswith("ocdbt.process_"):
            memory[name.partition("/")[2]] = read_bytes(file)

    def read(key: str) -> np.ndarray:
        base = {"driver": "ocdbt", "base": "memory://store/", "path": f"{key}/"}
        array = tensorstore.open({"driver": "zarr", "kvstore": base}, context=context).result()
        return array.read().result()

    fields: dict[str, Any] = {"recorded": {}, "skipped": 0} | unpack(read("snapshot").data)
    for name, about in fields["leaves"].items():
        if isinstance(about, dict):  # The others lie in the fields themselves.
            fields["leaves"][name] = leaf = read(about["key"])
            if zlib.crc32(leaf.tobytes()) != about["crc32"]:
                raise ValueError(f"The checksum of state{name} differs.")
    if fields["format"] < 4:
        fields["revision"] = min(fields["format"], 2)
        fields["steering"] = [ANY_CALLBACK] if fields["recorded"] or fields["skipped"] else []
    return fields


def learner(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of a saved learner, in format 5, of which format 4 is a special case."""
    if stored["format"] >= 4:
        return stored
    about = json.loads(stored["about"])
    tasks = len(about["learned"])
    absent = {
        "shared_labels": False,
        "spare": [],
        "columns": [[[], []]] * tasks,  # Without names, columns are taken by position.
        "source": [],
        "encoder": None,
        "compress": False,
        "target_scales": [[[], []]] * tasks,
        "recipe": None,
        "confidences": [],
    }
    return stored | {"format": 5, "about": json.dumps(absent | about)}
