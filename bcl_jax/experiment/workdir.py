"""A run's folder, which belongs to one config and one data set."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from bcl_jax.errors import UserError
from bcl_jax.experiment.config import checked, default_config, flatten
from bcl_jax.results import FILENAME, FORMAT, Results, read_results
from bcl_jax.training.hosts import on_leader

CHECKPOINTS = "checkpoints"
# These say which runs to make, how many at once and where files lie. They change no run's result.
_FREE_KEYS = (
    "seeds",
    "first_seed",
    "runs_at_once",
    "origin",
    "data.dir",
    "checkpoint.seconds",
    "checkpoint.keep",
)
_REMEDY = "Choose another --workdir; this one is left as it is."


def _identity(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide a result. Keys that a stored config lacks have their default."""
    values = {k: v for k, v in flatten(checked(config)).items() if k not in _FREE_KEYS}
    # A sweep may gain values, as a run may gain seeds.
    return values | {"sweep": sorted(values["sweep"])}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def checkpoint_folder(workdir: Path, stage: str, overrides: Mapping[str, Any]) -> Path:
    """Where the checkpoints of one group of runs or trials go."""
    return workdir / CHECKPOINTS / f"{stage}-{_digest(overrides)}"


def default_workdir(config: ConfigDict) -> Path:
    """A folder under `runs/` that is named after the config, and differs when its settings do."""
    # Defaults are left out, so that the name survives a release that adds keys.
    defaults = _identity(default_config(config.method.name))
    changed = {key: value for key, value in _identity(config).items() if value != defaults[key]}
    words = [config.name[:60], config.method.name, *["quick"] * config.quick, _digest(changed)]
    return Path("runs", re.sub(r"[^\w-]", "_", "-".join(words)))


def stored_results(workdir: Path, config: ConfigDict) -> Results | None:
    """The folder's results, if it has any. Another config's are refused, with the difference."""
    if not (workdir / FILENAME).exists():
        if (workdir / CHECKPOINTS).exists():
            raise UserError(
                f"{workdir} holds checkpoints, but no {FILENAME} to say whose. {_REMEDY}"
            )
        return None
    try:
        results = read_results(workdir)
        there = _identity(results["config"])
    except UserError as error:
        raise UserError(f"{error}\n{_REMEDY}") from None
    lines = [
        f"  {key}: {there[key]!r} there, {value!r} here"
        for key, value in _identity(config).items()
        if there.get(key, value) != value
    ]
    if lines:
        raise UserError("\n".join([f"{workdir} holds another config's run:", *lines, _REMEDY]))
    return results


def results_so_far(workdir: Path, config: ConfigDict, data_sha256: str) -> Results:
    """The results that new runs of this config on this data are added to."""
    results = stored_results(workdir, config) or Results(
        format=FORMAT,
        config=config.to_dict(),
        metrics=["accuracy"] * config.stream.tasks,
        runs=[],
        trials=[],
        selection=[],
        timing={},
        environments=[],
        data_sha256=data_sha256,
    )
    if results["data_sha256"] != data_sha256:
        raise UserError(f"{workdir} holds a run of this config on other data. {_REMEDY}")
    before = results["config"].get("sweep", {})
    sweep = {key: list(dict.fromkeys(before[key] + values)) for key, values in config.sweep.items()}
    return {**results, "config": results["config"] | {"sweep": sweep}}


@contextlib.contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Keeps other processes out. The system frees the lock however its holder dies."""
    with contextlib.ExitStack() as stack:

        def lock() -> None:
            try:
                workdir.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(workdir / ".lock", blocking=False))
            except filelock.Timeout:
                raise UserError(
                    f"Another process is using {workdir}. Wait, or choose another --workdir."
                ) from None
            except OSError as error:
                raise UserError(f"Cannot write to {workdir}: {error.strerror}. {_REMEDY}") from None

        on_leader(lock)
        yield
