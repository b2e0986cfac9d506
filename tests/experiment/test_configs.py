import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax.cli.flags import apply_flags
from bcl_jax.experiment.build import config_job, seed_groups
from bcl_jax.methods.table import METHODS

CONFIGS = sorted(Path(__file__).parents[2].glob("configs/*_i?l.py"))


@pytest.mark.parametrize("path", toys.first_tier(*reversed(CONFIGS)), ids=lambda path: path.stem)
def test_every_config_plans_every_method(path, tmp_path):
    dataset = bj.load_dataset("mnist", toys.write_idx(tmp_path))
    kind = {"itl": "task", "idl": "domain", "icl": "class"}[path.stem[-3:]]
    for method in METHODS:
        full, quick = (
            bj.load_config(f"{path}:{method}"),
            bj.load_config(f"{path.stem}:quick,{method}"),
        )
        assert (full.name, full.method.name, quick.method.name) == (path.stem, method, method)
        assert (full.quick, full.data.source) == (
            False,
            "cifar100" if "cifar" in path.stem else "mnist",
        )
        assert (quick.quick, quick.data.source) == (True, "mnist_sample")
        assert config_job(full, (dataset,)).learner.problem.scenario.kind == kind


def test_a_small_table_gets_enough_updates_and_its_run_loads_after_a_move(tmp_path):
    (table := tmp_path / "t.csv").write_text(
        "x,label\n" + "".join(f"{n},{n % 4}\n" for n in range(80))
    )
    config = bj.load_config("classes")
    apply_flags(config, [f"--config.data.source={table}", "--config.stream.tasks=2"])
    config.figures, config.method.memory_size, config.model.width = False, 20, 4
    (run,) = bj.run_experiment(config, workdir := tmp_path / "run")["runs"]
    assert run["updates"] == 2 * 400

    moved = table.rename(tmp_path / "moved.csv")
    with pytest.raises(bj.UserError, match=r"(?s)Cannot read .*t\.csv.*source="):
        bj.load_run(workdir)
    assert bj.load_run(workdir, source=moved).scores[-1].tolist() == run["scores"][-1]
    with pytest.raises(bj.UserError, match=r"does not sweep method\.beta"):
        bj.load_run(workdir, 0, {"method.beta": 0.5}, source=moved)
    moved.write_text(moved.read_text().replace("\n79,", "\n97,"))
    with pytest.raises(bj.UserError, match="no longer the data"):
        bj.load_run(workdir, source=moved)


def test_flags_set_keys_of_every_type_and_unset_ones():
    config = bj.load_config("smnist_icl")
    assert config.data.dir is None
    flags = "--config.data.dir=a=b --config.seeds 5 --config.method.beta=0 --config.method.exact"
    apply_flags(config, flags.split())
    assert (config.data.dir, config.seeds, config.method.exact) == ("a=b", 5, True)
    assert repr(config.method.beta) == "0.0"
    apply_flags(config, ["--config.method.exact=false"])
    assert config.method.exact is False


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("config.train.epoch = 3", r"(?s)line 4.*epochs"),
        ("config.unlock().seed = 3", "Did you mean seeds"),
        ("config = None", "must define get_config"),
        ("config =", "SyntaxError.*line 4"),
    ],
)
def test_a_mistake_in_a_users_config_is_named(tmp_path, body, message):
    path = tmp_path / "a:b.py"
    lines = ["def get_config():", "config = bj.load_config('smnist_icl')", body, "return config"]
    path.write_text("import bcl_jax as bj\n" + "\n ".join(lines))
    with pytest.raises(bj.UserError, match=message):
        bj.load_config(str(path))


@pytest.mark.integration
def test_importing_and_loading_a_config_has_no_side_effects():
    program = """
import sys, jax
before = dict(jax.config.values)
import bcl_jax
from absl import flags
assert bcl_jax.load_config("pmnist_icl").seeds == 1
assert not flags.FLAGS.is_parsed()
assert before.items() <= jax.config.values.items()
assert not {"tensorflow_datasets", "tensorflow", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, "--config.seeds=5", "--unknown"], check=True)


def test_van_de_vens_protocol():
    dataset = bj.load_dataset("mnist_sample")
    config = bj.load_config("smnist_itl:lwf,van_de_ven")
    plans = [config_job(config, (dataset,), seed) for (seed,) in seed_groups(config, [0, 1])]
    first, second = (set(dataset.train.y[next(iter(plan.stream)).rows]) for plan in plans)
    assert (len(first), len(second), first == second) == (2, 2, False)
    inputs = plans[0].learner.problem.inputs(dataset.train.x[:10])
    assert (inputs.shape, inputs.min(), inputs.max(), config.train.steps) == (
        (10, 28, 28),
        0,
        1,
        2000,
    )

    config = bj.load_config("pmnist_icl:lwf,van_de_ven")
    assert seed_groups(config, [0, 1]) == [[0, 1]]
    image = next(iter(config_job(config, (dataset,)).stream)).take(np.arange(1)).x[0]
    assert (image != dataset.padded(2).train.x[0]).any()


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        ({"sgb": {}}, {"quick": {}}, "Did you mean sgd"),
        ({}, {"quick": {}, "gme,quick": {}}, "Did you mean .*gem"),
        ({}, {"quick": {"method.memory_sise": 5}}, "Did you mean method.memory_size"),
    ],
)
def test_a_typo_in_a_configs_tables_is_not_passed_over(methods, options, message):
    with pytest.raises(bj.UserError, match=message):
        bj.make_config("quick", {}, methods, options)


@pytest.mark.parametrize("name", ["pmnist_icl", "pmnist_idl", "pmnist_itl"])
@pytest.mark.parametrize("method", ["bcl", "bcl_plus"])
def test_a_quick_run_of_the_game_has_a_stable_rate(name, method):
    """Ten times the full rate takes validation accuracy from 89% to 85%, and bcl_plus's to 55%."""
    config = bj.load_config(f"{name}:{method},quick")
    assert config.optimizer.learning_rate == pytest.approx(0.003)


@pytest.mark.parametrize("spec", ["er", "bcl_plus", "bcl_plus,quick"])
@pytest.mark.parametrize("size", [500, 4400])
def test_a_memory_option_sets_any_methods_buffer(spec, size):
    assert bj.load_config(f"smnist_icl:{spec},memory_{size}").method.memory_size == size


@pytest.mark.parametrize(
    ("spec", "sweep", "message"),
    [
        ("smnist_icl:EWC", "", "Write it as ewc"),
        ("smnist_icl:der++", "", "Write it as derpp"),
        ("smnist_icl:er-ace", "", "Write it as er_ace"),
        ("smnist_icl:A-GEM,quick", "", "Write it as agem"),
        ("smnist_icl:BCL+", "", "Write it as bcl_plus"),
        ("smnist_icl:van-de-Ven", "", "Write it as van_de_ven"),
        ("smnist_icl:er:quick", "", "commas, as in er,quick"),
        ("smnist_icl:quick:DER++", "", "commas, as in quick,derpp"),
        ("SMNIST-ICL:er", "", "Write it as smnist_icl"),
        ("smnist_icl", "method.name=er,DER++", "Write it as derpp"),
        ("smnist_icl", "method=er:ewc", "commas, as in er,ewc"),
    ],
)
def test_another_spelling_of_a_name_gets_the_right_one(spec, sweep, message):
    with pytest.raises(bj.UserError, match=message):
        apply_flags(bj.load_config(spec), [], [sweep] if sweep else [])
