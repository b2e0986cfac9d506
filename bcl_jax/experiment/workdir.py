"""A run's folder, which belongs to one config and one data set."""

import hashlib
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bcl_jax.errors import UserError
from bcl_jax.experiment.config import checked, default_config, flatten
from bcl_jax.results import FILENAME, FORMAT, Results, read_results

# These say which runs to make and where the files lie. They change no run's result.
_FREE_KEYS = ("seeds", "first_seed", "data.dir")
_REMEDY = "Choose another --workdir; this one is left as it is."


def _identity(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide a result. Keys that a stored config lacks have their default."""
    return {k: v for k, v in flatten(checked(config)).items() if k not in _FREE_KEYS}


def default_workdir(config: ConfigDict) -> Path:
    """A folder under `runs/` that is named after the config, and differs when its settings do."""
    # Defaults are left out, so that the name survives a release that adds keys.
    defaults = flatten(default_config(config.method.name))
    changed = {key: value for key, value in _identity(config).items() if value != defaults[key]}
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()
    words = [config.name[:60], config.method.name, *["quick"] * config.quick, digest[:8]]
    return Path("runs", re.sub(r"[^\w-]", "_", "-".join(words)))


def stored_results(workdir: Path, config: ConfigDict) -> Results | None:
    """The folder's results, if it has any. Another config's are refused, with the difference."""
    if not (workdir / FILENAME).exists():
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
        timing={},
        environments=[],
        data_sha256=data_sha256,
    )
    if results["data_sha256"] != data_sha256:
        raise UserError(f"{workdir} holds a run of this config on other data. {_REMEDY}")
    return results


def check_writable(workdir: Path) -> None:
    """Finds out before training, rather than after it, whether results can be saved."""
    existing = next(folder for folder in (workdir, *workdir.absolute().parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UserError(f"Cannot write to {workdir}: {error.strerror}. {_REMEDY}") from None
