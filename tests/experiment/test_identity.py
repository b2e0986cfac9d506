"""One rule says whether two runs are the same, for workdirs, sweeps and reports."""

from pathlib import Path

import pytest

import bcl_jax as bj
from bcl_jax.cli.flags import apply_flags
from bcl_jax.experiment.build import make_recipe
from bcl_jax.experiment.config import checked, config_values, update
from bcl_jax.experiment.run import default_workdir
from bcl_jax.experiment.sweep import sweep_groups, sweep_values
from bcl_jax.store.identity import check_settings
from bcl_jax.store.keys import KEYS, Role
from bcl_jax.store.results import empty_results, run_identity

CONFIG = bj.make_config("bcl", {})
NAMES = {"method.name": "bcl_plus", "model.name": "convnet"}
FREE = {"origin", "seeds", "first_seed", "runs_at_once", "same_code", "data.dir", "figures"}
FREE |= {"score_ahead"}


def other_value(key):
    value, annotation = config_values(CONFIG)[key], KEYS[key].annotation
    if value is None:
        return next(own for own in ("a", True, 3) if type(own) in annotation.__args__)
    if isinstance(value, str):
        return NAMES.get(key, value + "a")
    return not value if isinstance(value, bool) else value + 1


def identity_in_a_report(config, overrides=None):
    run = {"overrides": overrides or {}, "scoring": config["scoring"], "revision": 3}
    return run_identity(empty_results(config, [], ""), run)


@pytest.mark.parametrize("key", KEYS)
def test_a_key_separates_runs_everywhere_or_nowhere(key):
    update(other := checked(CONFIG), {key: other_value(key)})
    free = key in FREE or key.startswith(("checkpoint.", "curves."))
    stored, given = CONFIG.to_dict(), other.to_dict()
    assert (identity_in_a_report(stored) == identity_in_a_report(given)) == free
    assert (default_workdir(CONFIG) == default_workdir(other)) == free
    if free:
        check_settings(Path(), stored, given, {})
    else:
        with pytest.raises(bj.UserError, match=f"  {key}: "):
            check_settings(Path(), stored, given, {})

    (swept := checked(CONFIG)).sweep = {key: [other_value(key)]}
    if KEYS[key].role in (Role.FREE, Role.DATA, Role.PROVENANCE):
        with pytest.raises(bj.UserError, match="cannot be swept"):
            sweep_values(swept)
    else:
        assert sweep_values(swept) == swept.sweep


def test_a_key_that_nobody_declared_separates_runs():
    stored, given = CONFIG.to_dict() | {"novelty": 1}, CONFIG.to_dict()
    assert identity_in_a_report(stored) != identity_in_a_report(given)
    with pytest.raises(bj.UserError, match="novelty: 1 there, None here"):
        check_settings(Path(), stored, given, {})


def test_a_key_that_a_workdir_lacks_has_its_default_there():
    stored, defaults = CONFIG.to_dict(), config_values(CONFIG)
    del stored["method"]["beta"]
    check_settings(Path(), stored, CONFIG.to_dict(), defaults)
    with pytest.raises(bj.UserError, match=r"method\.beta: .* there, 0\.25 here"):
        check_settings(
            Path(), stored, bj.make_config("", {"method.beta": 0.25}).to_dict(), defaults
        )


def test_softmax_is_swept_and_each_value_has_its_row(run, tmp_path):
    assert run("--sweep=softmax=seen,all", "--config.stream.tasks=2")[0] == 0
    results = bj.read_results(tmp_path / "run")
    assert [run_identity(results, own)["softmax"] for own in results["runs"]] == ["seen", "all"]


@pytest.mark.parametrize(
    ("spec", "key"), [(None, "radius"), ("sine", "radius"), ("smnist_icl", "relative_radius")]
)
def test_a_radius_is_played_and_recorded_alike_however_it_is_given(spec, key):
    def config():
        return bj.load_config(spec) if spec else checked(CONFIG)

    flagged, swept, assigned = config(), config(), config()
    apply_flags(flagged, [f"--config.method.{key}=0.2"])
    swept.sweep, assigned.method[key] = {f"method.{key}": [0.2]}, 0.2
    ((own, _),) = sweep_groups(swept, {})
    # Beside a relative radius that a config has chosen, an assigned radius gives way.
    for given in (flagged, own) if spec == "sine" else (flagged, own, checked(assigned)):
        game = make_recipe(given).method.keywords["game"]
        assert {k: v for k, v in vars(game).items() if "radius" in k and v} == {key: 0.2}
        assert given.method == flagged.method
    overrides = {f"method.{key}": 0.2}
    assert identity_in_a_report(swept.to_dict(), overrides) == identity_in_a_report(
        flagged.to_dict()
    )


@pytest.mark.parametrize(
    "settings", [{"method.rule": "sign"}, {"sweep": {"method.ascent_rate": [0.1, 5.0]}}]
)
def test_a_config_refuses_a_step_that_its_game_would_ignore(settings, tmp_path, no_compiling):
    config = bj.make_config("", settings | {"data.source": "mnist_sample"})
    with pytest.raises(bj.UserError, match="Give a radius too"):
        bj.run_experiment(config, tmp_path)


@pytest.mark.parametrize("method", ["bcl", "bcl_plus", "er"])
def test_a_methods_own_step_is_not_refused(method, tmp_path, no_compiling):
    config = bj.make_config(method, {"data.source": "mnist_sample", "figures": False})
    with pytest.raises(pytest.fail.Exception, match="It compiled"):
        bj.run_experiment(config, tmp_path)
