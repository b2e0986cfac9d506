"""A run's folder, which belongs to one config and one data set."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import digest, slug
from bcl_jax.common.results import FILENAME, Results, read_results
from bcl_jax.experiment.config import METHOD, MODEL, checked, default_config, flatten
from bcl_jax.experiment.references import is_reference
from bcl_jax.training.devices import on_leader

CHECKPOINTS = "checkpoints"
# These say which runs to make, how many at once and what to keep of them. They change no result.
_FREE_KEYS = (
    "seeds",
    "first_seed",
    "runs_at_once",
    "origin",
    "data.dir",
    "checkpoint.seconds",
    "checkpoint.keep_final",
    "curves.every",
    "curves.examples",
    "curves.tensorboard",
    "figures",
)
_REMEDY = "Choose another --workdir; this one is left as it is."

_log = logging.getLogger(__name__)


def identity(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide a result. Keys that a stored config lacks have their default."""
    values = {k: v for k, v in flatten(checked(config)).items() if k not in _FREE_KEYS}
    # Code and data files may move.
    for key, value in values.items():
        if is_reference(value) or key == "data.source":
            values[key] = Path(value).name
    # A sweep may gain values, as a run may gain seeds.
    return values | {"sweep": sorted(values["sweep"])}


def checkpoint_folder(workdir: Path, stage: str, overrides: Mapping[str, Any]) -> Path:
    """Where the checkpoints of one group of runs or trials go."""
    return workdir / CHECKPOINTS / f"{stage}-{digest(overrides)}"


def default_workdir(config: ConfigDict) -> Path:
    """A folder under `runs/` that is named after the config, and differs when its settings do."""
    # Defaults are left out, so that the name survives a release that adds keys.
    defaults = identity(default_config(config.method.name))
    changed = {key: value for key, value in identity(config).items() if value != defaults.get(key)}
    words = [
        config.name,
        config.method.name.rpartition(":")[2],
        *["quick"] * config.quick,
        digest(changed),
    ]
    return Path("runs", "-".join(map(slug, words)))


def stored_results(workdir: Path, config: ConfigDict | Mapping[str, Any]) -> Results | None:
    """The folder's results, if it has any. Another config's are refused, with the difference."""
    if not (workdir / FILENAME).exists():
        if (workdir / CHECKPOINTS).exists():
            raise UserError(
                f"{workdir} holds checkpoints, but no {FILENAME} to say whose. {_REMEDY}"
            )
        return None
    try:
        results = read_results(workdir)
    except UserError as error:
        raise UserError(f"{error}\n{_REMEDY}") from None
    _check_same(workdir, results["config"], config)
    return results


def _code(config: ConfigDict | Mapping[str, Any]) -> dict[str, str]:
    values = flatten(config)
    return {METHOD: values.get(METHOD, "bcl"), MODEL: values.get(MODEL, "mlp")}


def _check_same(
    workdir: Path, stored: Mapping[str, Any], config: ConfigDict | Mapping[str, Any]
) -> None:
    # Completing a config runs the code that it names, so the stored one borrows these names.
    there, here = ({k: Path(v).name for k, v in _code(c).items()} for c in (stored, config))
    if there == here:
        borrowed = unflatten_dict(flatten(stored) | _code(config), sep=".")
        try:
            there, here = identity(borrowed), identity(config)
        except UserError as error:
            raise UserError(f"{workdir / FILENAME}: {error}\n{_REMEDY}") from None
    lines = [f"  {k}: {there[k]!r} there, {v!r} here" for k, v in here.items() if there[k] != v]
    if lines:
        raise UserError("\n".join([f"{workdir} holds another config's run:", *lines, _REMEDY]))


def results_so_far(workdir: Path, fresh: Results) -> Results:
    """The results that new runs are added to: the folder's, if they agree with `fresh`."""
    results = stored_results(workdir, fresh["config"]) or fresh
    if results["data_sha256"] != fresh["data_sha256"]:
        raise UserError(f"{workdir} holds a run of this config on other data. {_REMEDY}")
    for name in results["method_configs"].keys() & fresh["method_configs"]:
        _check_same(workdir, results["method_configs"][name], fresh["method_configs"][name])
    hashes = fresh["code_sha256"] | results["code_sha256"]
    # Only a warning, since an edit elsewhere in the file must not strand a long run.
    if edited := [name for name, now in fresh["code_sha256"].items() if hashes[name] != now]:
        _log.warning(
            "Warning: %s changed since %s began, and the runs in it are not repeated. "
            "If the change matters, choose another --workdir.",
            *(", ".join(edited), workdir),
        )
    before, now = results["config"].get("sweep", {}), fresh["config"]["sweep"]
    sweep = {key: list(dict.fromkeys(before[key] + values)) for key, values in now.items()}
    return {
        **results,
        "config": results["config"] | {"sweep": sweep},
        "method_configs": fresh["method_configs"] | results["method_configs"],
        "metrics": max(results["metrics"], fresh["metrics"], key=len),
        "code_sha256": hashes,
    }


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
