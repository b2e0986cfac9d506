"""Whether a workdir takes a call's runs. It does if their `identity` and data are its own."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bcl_jax.common.errors import UserError
from bcl_jax.common.files import children
from bcl_jax.store import curves
from bcl_jax.store.keys import METHOD, identity
from bcl_jax.store.results import FILENAME, Results, flatten, from_python, read_results

CHECKPOINTS = "checkpoints"
_REMEDY = "Choose another workdir; this one is left as it is."


def stored_results(path: Path) -> Results | None:
    """A folder's results, or None for a folder with no file that a run would overwrite."""
    names = [child.name for child in children(path)]
    if FILENAME in names:
        try:
            return read_results(path)
        except UserError as error:
            raise UserError(f"{error}\n{_REMEDY}") from None
    taken = [name for name in names if name in (CHECKPOINTS, curves.FILENAME)]
    figures = [child.name for child in children(path / "figures")]
    if ".drawn" not in figures:  # That file lists the figures that are ours.
        taken += [f"figures/{name}" for name in figures if name.endswith((".pdf", ".png"))]
    if taken:
        raise UserError(f"{path} holds {taken[0]}, but no {FILENAME} to say whose. {_REMEDY}")
    return None


def config_identity(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `identity` of a config as JSON holds it. A sweep may gain values, but no keys."""
    values = identity(flatten(json.loads(json.dumps(config))))
    return values | {"sweep": sorted(values["sweep"])}


def check_settings(
    path: Path, stored: Mapping[str, Any], config: Mapping[str, Any], defaults: Mapping[str, Any]
) -> None:
    """Refuses a stored config with other settings. `defaults` stand for the keys that it lacks."""
    if from_python(stored) != from_python(config):
        origin = "were started from Python" if from_python(stored) else "a config made"
        raise UserError(f"{path} holds runs that {origin}. {_REMEDY}")
    there, here = config_identity(stored), config_identity(config)
    keys = list(here | there)
    if from_python(config):
        # The program's hash stands for all that has no key. A method may have its folder's name.
        keys = [k for k in here if k in there and k != METHOD and not k.startswith("program.")]
    elif there[METHOD] != here[METHOD]:
        keys = [METHOD]
    there = json.loads(json.dumps(defaults)) | there
    if differing := [key for key in keys if there.get(key) != here.get(key)]:
        lines = [f"  {key}: {there.get(key)!r} there, {here.get(key)!r} here" for key in differing]
        remedy = "To go on with it, give the settings that it has there. Or start afresh:"
        raise UserError("\n".join([f"{path} holds another config's run:", *lines, remedy, _REMEDY]))


def _check_code(path: Path, stored: Results, fresh: Results) -> None:
    there, here = stored["code_sha256"], fresh["code_sha256"]
    if edited := [name for name in here if there.get(name, here[name]) != here[name]]:
        raise UserError(
            f"{', '.join(edited)} changed since the runs in {path} began. If that changes no "
            f"result, go on with --config.same_code. {_REMEDY}"
        )
    if stored["config"].get("program") != fresh["config"].get("program"):
        raise UserError(
            f"{path} holds a run of another computation: the method, the optimiser, the model, its "
            "initial weights or a hyper-parameter differs. If you have only upgraded a library, "
            f"go on with same_code=True. Otherwise: {_REMEDY}"
        )


def merged_results(
    path: Path, fresh: Results, defaults: Mapping[str, Mapping[str, Any]]
) -> Results:
    """The results that a call adds its runs to: the folder's, unless they are another call's.

    Args:
        path: the workdir.
        fresh: the call's results before any run has ended.
        defaults: those of each of the call's methods, by name, as `check_settings` takes them.
    """
    if not (stored := stored_results(path)):
        return fresh
    there, here = ({"": own["config"], **own["method_configs"]} for own in (stored, fresh))
    for name in filter(there.__contains__, here):
        check_settings(
            path, there[name], here[name], defaults.get(here[name]["method"]["name"], {})
        )
    if stored["data_sha256"] != fresh["data_sha256"]:
        raise UserError(f"{path} holds a run of this config on other data. {_REMEDY}")
    before, now = stored["config"], fresh["config"]
    if not now["same_code"]:
        _check_code(path, stored, fresh)
    sweep = {
        key: list(dict.fromkeys(before["sweep"][key] + now["sweep"][key])) for key in now["sweep"]
    }
    program = {"program": now["program"]} if from_python(now) else {}
    return {
        **stored,
        "config": before | {"sweep": sweep} | program,
        "method_configs": fresh["method_configs"] | stored["method_configs"],
        "metrics": max(stored["metrics"], fresh["metrics"], key=len),
        "code_sha256": stored["code_sha256"] | fresh["code_sha256"],
    }
