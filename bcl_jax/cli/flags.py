"""Settings and sweeps as a command line spells them."""

from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from bcl_jax.common.errors import UserError
from bcl_jax.experiment.config import config_values, key_type, update
from bcl_jax.experiment.sweep import swept_key
from bcl_jax.experiment.values import parse, split_list
from bcl_jax.store.keys import METHOD, MODEL, role

FLAG = "--config."


def apply_flags(config: ConfigDict, flags: Sequence[str], sweeps: Sequence[str] = ()) -> None:
    """Applies `--config.key=value` or `--config.key value`, and sweeps such as `key=a,b,c`.

    A bare boolean key means True.
    """
    words, texts = list(flags), {}
    while words:
        word = words.pop(0)
        if not word.startswith(FLAG):
            raise UserError(f"Unexpected argument {word!r}. Write a setting as {FLAG}key=value.")
        key, equals, text = word.removeprefix(FLAG).partition("=")
        if key in ("method", METHOD, "quick"):
            raise UserError(
                f"{key} brings other settings with it, so it goes after the config's colon, "
                "as in smnist_icl:adam,quick."
            )
        if key.partition(".")[0] == "sweep":
            raise UserError("Write a sweep as --sweep key=a,b,c.")
        if any(swept_key(sweep.partition("=")[0]) == key for sweep in sweeps):
            raise UserError(f"{key} is both set and swept. Drop one of the two.")
        spaced = not equals and words and not words[0].startswith("--")
        texts[key] = (True, words.pop(0)) if spaced else (False, text if equals else None)
    if model := texts.get(MODEL, (False, None))[1]:
        update(config, {MODEL: model})  # First, since it brings the other keys of its section.
    _apply_sweeps(config, sweeps)
    for key, (spaced, given) in texts.items():
        setting = key_type(config, key, config.sweep.get(METHOD, ()))
        if setting.kind is bool and spaced:
            raise UserError(f"Unexpected argument {given!r}. Write {FLAG}{key}={given}.")
        if setting.kind is not bool and given is None:
            raise UserError(f"{FLAG}{key} needs a value, as in {FLAG}{key}=VALUE.")
        _set(config, key, parse(key, setting, "True" if given is None else given))


def _set(config: ConfigDict, key: str, value: Any) -> None:
    """Sets a key, for every swept method too, and in place of the config file's sweep of it."""
    # Swept methods inherit only the values that differ from the config file's. A value that does
    # not differ reaches them as a sweep of one value.
    no_change = (
        METHOD in config.sweep
        and role(key).sweep
        and config_values(config).get(key, value) == value
    )
    if no_change or key in config.sweep:
        config.sweep[key] = [value]
    else:
        update(config, {key: value})


def _apply_sweeps(config: ConfigDict, sweeps: Sequence[str]) -> None:
    config.sweep = {swept_key(key): values for key, values in config.sweep.items()}
    texts: dict[str, list[str]] = {}
    for sweep in sweeps:
        values = split_list(sweep.partition("=")[2])
        if not values:
            raise UserError(f"Write a sweep as --sweep key=a,b,c, not {sweep!r}.")
        texts.setdefault(swept_key(sweep.partition("=")[0]), []).extend(values)
    methods = texts.get(METHOD, config.sweep.get(METHOD, ()))
    for key, values in texts.items():
        setting = key_type(config, key, methods)
        config.sweep[key] = [parse(key, setting, text) for text in values]
