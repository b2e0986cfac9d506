"""Which settings decide a result, and so which config a workdir belongs to."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import digest, slug
from bcl_jax.experiment.config import MODEL, checked, default_config, flatten
from bcl_jax.experiment.registry import is_reference
from bcl_jax.store.keys import METHOD
from bcl_jax.store.results import FILENAME, Results, from_python, read_results
from bcl_jax.training.workdir import REMEDY, check_same, stored_results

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

_log = logging.getLogger(__name__)


def identity(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide a result."""
    values = {k: v for k, v in flatten(checked(config)).items() if k not in _FREE_KEYS}
    # Code and data files may move.
    for key, value in values.items():
        if is_reference(value) or key == "data.source" or (key == "data.encoder" and value):
            values[key] = Path(value).name
    # A sweep may gain values, as a run may gain seeds.
    return values | {"sweep": sorted(values["sweep"])}


def default_workdir(config: ConfigDict) -> Path:
    """A folder under `runs/` that is named after the config, and differs when its settings do."""
    # Defaults are left out, so that the name survives a release that adds keys.
    defaults = identity(default_config(config.method.name))
    changed = {key: value for key, value in identity(config).items() if value != defaults.get(key)}
    quick = ["quick"] if config.quick else []
    words = [config.name, config.method.name.rpartition(":")[2], *quick, digest(changed)]
    return Path("runs", "-".join(map(slug, words)))


def config_results(workdir: Path, config: ConfigDict) -> Results | None:
    """The folder's results, if it has any. Another config's are refused, with the difference."""
    if results := stored_results(workdir):
        check_config(workdir, results["config"], config)
    return results


def final_results(workdir: Path, config: ConfigDict) -> Results | None:
    """`config_results` for a table of final scores, which are the same under either `scoring`.

    `config` takes the folder's rule in place, so that its further seeds go there too.
    """
    if results := stored_results(workdir):
        config.scoring = results["config"]["scoring"]
        check_config(workdir, results["config"], config)
    return results


def _code(config: ConfigDict | Mapping[str, Any]) -> dict[str, str]:
    values = flatten(config)
    return {METHOD: values.get(METHOD, "bcl"), MODEL: values.get(MODEL, "mlp")}


def check_config(
    workdir: Path, stored: Mapping[str, Any], config: ConfigDict | Mapping[str, Any]
) -> None:
    """Refuses a stored config that differs from this one in more than its free keys."""
    if from_python(stored):
        raise UserError(f"{workdir} holds runs that were started from Python. {REMEDY}")
    # Completing a config runs the code that it names, so the stored one borrows these names.
    there, here = ({k: Path(v).name for k, v in _code(c).items()} for c in (stored, config))
    if there == here:
        borrowed = unflatten_dict(flatten(stored) | _code(config), sep=".")
        try:
            there, here = identity(borrowed), identity(config)
        except UserError as error:
            raise UserError(f"{workdir / FILENAME}: {error}\n{REMEDY}") from None
    check_same(workdir, there, here)


def check_results(workdir: Path, fresh: Results, stored: Results) -> None:
    """Refuses stored results to which the runs of `fresh` cannot be added."""
    check_config(workdir, stored["config"], fresh["config"])
    for name in stored["method_configs"].keys() & fresh["method_configs"]:
        check_config(workdir, stored["method_configs"][name], fresh["method_configs"][name])
    # Only a warning, since an edit elsewhere in the file must not strand a long run.
    hashes = fresh["code_sha256"] | stored["code_sha256"]
    if edited := [name for name, now in fresh["code_sha256"].items() if hashes[name] != now]:
        _log.warning(
            "Warning: %s changed since %s began, and the runs in it are not repeated. "
            "If the change matters, choose another --workdir.",
            *(", ".join(edited), workdir),
        )


def read_config_results(workdir: Path, remedy: str) -> Results:
    """The results of a workdir whose runs a config can rebuild."""
    if from_python((results := read_results(workdir))["config"]):
        raise UserError(f"{workdir} was started from Python, so it holds no config. {remedy}")
    return results
