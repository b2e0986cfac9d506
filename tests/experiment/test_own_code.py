"""Configs that name the user's data, model and method, and the examples that show them."""

import json
import runpy
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.cli.flags import apply_flags
from bcl_jax.experiment.registry import code_hashes, resolve

EXAMPLES = Path(toys.__file__).parents[1] / "examples"


@pytest.mark.parametrize(("name", "least"), toys.first_tier(("method", 0.75), ("data", 0.9)))
def test_an_example_learns(name, least, capsys):
    runpy.run_path(str(EXAMPLES / f"own_{name}.py"), run_name="__main__")
    assert float(capsys.readouterr().out.removeprefix("Accuracy: ")) > least


@pytest.mark.integration
def test_own_data_model_and_method_sweep_resume_from_moved_code_and_load(tmp_path):
    def config(folder):
        config = bj.load_config(f"{folder}/own_data.py:{folder}/own_method.py:averaged_replay")
        apply_flags(config, ["--config.model.hidden=16", "--config.seeds=2"], ["method.rate=0,1"])
        config.optimizer.name, config.optimizer.learning_rate = "optax:adamw", 0.01
        config.figures = False
        return config

    def stop(progress):
        if progress.task == 1:
            signal.raise_signal(signal.SIGTERM)

    moved, reports = shutil.copytree(EXAMPLES, tmp_path / "moved"), []
    with pytest.raises(bj.Stopped):
        bj.run_experiment(config(EXAMPLES), tmp_path / "run", callbacks=toys.hearing(stop))
    runs = bj.run_experiment(
        config(moved), tmp_path / "run", callbacks=toys.hearing(reports.append)
    )["runs"]
    assert reports[0].task == 1
    assert [run["final"] > 0.9 for run in runs] == [False, False, True, True]

    tasks = list(runpy.run_path(str(EXAMPLES / "own_data.py"))["measurements"]())
    for run in runs[1:3]:
        trained = bj.load_run(tmp_path / "run", run["seed"], run["overrides"])
        assert [np.mean(trained.predict(x) == y) for *_, x, y in tasks] == run["scores"][-1]
    assert trained.weights.params["first"]["kernel"].shape == (6, 16)
    with pytest.raises(bj.UserError, match=r"2 finished runs .* seed=0 method.rate=1.0") as error:
        bj.load_run(tmp_path / "run", seed=0)
    assert "seed=1" not in str(error.value)


def test_a_named_file_imports_its_neighbours_and_an_edit_is_refused(run, tmp_path):
    (tmp_path / "own_rates.py").write_text("FACTOR = 0.5")
    code = "from own_rates import FACTOR\nschedule = lambda progress: FACTOR\n"
    flag = f"--config.optimizer.schedule={tmp_path}/own.py:schedule"
    (tmp_path / "own.py").write_text(code)
    assert run(flag)[0] == 0
    (tmp_path / "own.py").write_text(code + "# A comment.")
    exit_code, output = run(flag, "--config.seeds=2")
    assert (exit_code, "own.py changed since" in output) == (2, True)
    assert len(bj.read_results(tmp_path / "run")["runs"]) == 1
    assert run(flag, "--config.same_code", "--config.first_seed=1")[0] == run(flag)[0] == 0
    # What was said of one edit does not hold for the next.
    (tmp_path / "own_rates.py").write_text("FACTOR = 2")
    assert cli.main(["resume", str(tmp_path / "run")]) == 2


def test_each_file_gets_its_own_neighbours_as_they_are_now(tmp_path):
    def write(folder, value):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "own_helper.py").write_text(f"VALUE = {value}")
        (tmp_path / folder / "own.py").write_text("from own_helper import VALUE")
        return f"{tmp_path / folder}/own.py:VALUE"

    assert [resolve(write(*given)) for given in (("a", 1), ("b", 2), ("b", 30))] == [1, 2, 30]
    with pytest.raises(bj.UserError, match=r"two are own\.py"):
        code_hashes([{"a": write("a", 1), "b": write("b", 2)}])


def test_a_neighbour_that_is_imported_from_its_package_is_hashed(tmp_path):
    (tmp_path / "own.py").write_text("from package import helper")
    hashes = []
    for text in "a = 1", "a = 2":
        (tmp_path / "helper.py").write_text(text)
        hashes.append(code_hashes([{"method.name": f"{tmp_path}/own.py:method"}]))
    assert hashes[0] != hashes[1]


def test_a_users_module_is_hashed_and_a_library_is_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    config = {"a": "own_schedules:flat", "b": "optax:adamw", "c": "bcl_jax:finetune"}
    (tmp_path / "own_schedules.py").write_text("flat = lambda progress: 1.0")
    assert all(map(callable, map(resolve, config.values())))
    before = code_hashes([config])
    (tmp_path / "own_schedules.py").write_text("flat = lambda progress: 0.5")
    assert list(before) == ["own_schedules"] and code_hashes([config]) != before


def test_an_npz_with_a_class_order_a_larger_first_task_and_a_convnet(run, tmp_path):
    x, y, test_x, test_y = toys.idx_arrays()
    names = np.array(list("abcdefghij"))
    np.savez(tmp_path / "a.npz", x_train=x, y_train=names[y], x_test=test_x, y_test=names[test_y])
    flags = """model.channels=2 model.name=convnet data.dir= data.augment=crop_and_flip
    stream.tasks=2 stream.first_classes=7 stream.order=j,i,h,g,f,e,d,c,b,a"""
    code, output = run(
        *(f"--config.{flag}" for flag in [*flags.split(), f"data.source={tmp_path}/a.npz"])
    )
    assert code == 0, output
    trained = bj.load_run(tmp_path / "run")
    assert set(trained.predict(test_x, task=1)) <= set("abc")
    right, last = trained.predict(test_x) == names[test_y], test_y < 3
    assert [right[~last].mean(), right[last].mean()] == trained.scores[-1].tolist()


@pytest.mark.integration
def test_the_sine_config_is_scored_and_selected_by_its_error(run, tmp_path):
    flags = "--config.data.dir=", "--config.stream.tasks=2", "--config.validation.fraction=0.1"
    code, output = run(*flags, "--sweep=optimizer.learning_rate=1e-6,0.01", config="sine:quick")
    results = bj.read_results(tmp_path / "run")
    idle, learned = results["runs"]
    assert (code, results["metrics"]) == (0, ["mse"] * 2)
    assert f"{learned['final']:.4g}" in output
    assert learned["final"] < 0.1 * idle["final"]
    assert learned["forgetting"] == learned["scores"][1][0] - learned["scores"][0][0]
    assert results["selection"][0]["overrides"] == learned["overrides"]


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("model.name=resnet", "Name your own as path.py:name"),
        ("model.name=none.py:Net", "none.py: FileNotFoundError"),
        (f"model.name={EXAMPLES}/own_data.py:Netwrok", "Did you mean Network"),
        ("model.name=convnet model.width=3", "Unknown setting of the model convnet"),
        ("model.name=wide_resnet model.layers=11", "10, 16, 22"),
        ("optimizer.name=optax:adom", "adom"),
        ("stream.kind=given", "set stream.tasks=1"),
        ("stream.order=1,2", "2 classes cannot be split into 5 tasks"),
        ("stream.order=1,2,3,4,1", "names class 1 more than once"),
        ("stream.first_classes=7", "with 7 in the first, cannot be split into 5 tasks"),
        ("stream.classes_per_task=3", "make 4 tasks, not 5"),
        ("stream.kind=rotated stream.order_seed=1", "is for split streams"),
        ("data.dir= data.source=bcl_jax:sine_tasks", "set stream.kind=given"),
        ("data.dir= data.source=bcl_jax:sine_tasks stream.kind=given", "Regression has no classes"),
    ],
)
def test_a_mistake_is_found_first(run, flags, message):
    code, output = run(*(f"--config.{f}" for f in flags.split()), config="smnist_icl:er")
    assert (code, message in output) == (2, True), output


TYPED = """
from collections.abc import Callable, Sequence
import flax.linen as nn
import bcl_jax

class Net(nn.Module):
    outputs: int
    hidden: Sequence[int] = (4, 4)
    scale: float = 1
    train: bool | None = None

    @nn.compact
    def __call__(self, x):
        x = x.reshape(len(x), -1)
        for width in self.hidden:
            x = nn.Dense(width)(x)
        return self.scale * nn.Dense(self.outputs)(x)

def method(
    problem, optimizer, a: float = 1, clip: float | None = None,
    betas: tuple[float, float] = (1, 0.5), free=None, hook: Callable | None = None,
):
    assert type(betas) is tuple and hook is None
    return bcl_jax.finetune(problem, optimizer)
"""


@pytest.fixture
def typed(tmp_path):
    (path := tmp_path / "typed.py").write_text(TYPED)
    return path


@pytest.mark.parametrize("first_line", ["", "from __future__ import annotations"])
def test_own_keys_take_the_annotated_type(typed, first_line):
    typed.write_text(first_line + TYPED)

    def sections(*flags):
        config = bj.load_config(f"smnist_icl:{typed}:method")
        apply_flags(config, [f"--config.{f}" for f in (f"model.name={typed}:Net", *flags)])
        values = config.method.to_dict() | config.model.to_dict()
        return " ".join(f"{k}={v!r}" for k, v in sorted(values.items()) if k != "name")

    assert sections() == (
        "a=1.0 betas=(1.0, 0.5) clip=None free=None hidden=(4, 4) scale=1.0 weights=None"
    )
    flags = "method.a=.5 method.betas=2,3 method.clip=1 method.free=(1,x) model.hidden=[8]"
    assert sections(*flags.split(), "model.scale=0.5") == (
        "a=0.5 betas=(2.0, 3.0) clip=1.0 free=(1, 'x') hidden=(8,) scale=0.5 weights=None"
    )
    with pytest.raises(bj.UserError, match=r"Each entry of model\.hidden takes a whole number"):
        sections("model.hidden=8,0.5")
    with pytest.raises(bj.UserError, match=r"method\.a takes a number"):
        sections("method.a=none")


@pytest.mark.integration
def test_none_and_tuples_are_swept_selected_resumed_and_loaded(run, typed, tmp_path):
    flags = (
        f"model.name={typed}:Net stream.tasks=1 validation.fraction=0.25 validation.first_tasks=1"
    )
    flags = [f"--config.{flag}" for flag in flags.split()]
    flags += ["--sweep=method.clip=none,1", "--sweep=model.hidden=(),"]
    code, output = run(*flags, config=f"smnist_icl:{typed}:method")
    assert code == 0, output
    results = bj.read_results(workdir := tmp_path / "run")
    points = [{"method.clip": clip, "model.hidden": "()"} for clip in (None, 1.0)]
    assert [trial["overrides"] for trial in results["trials"]] == points
    assert [run["overrides"] for run in results["runs"]] == points[:1]
    assert results["config"]["method"]["betas"] == [1, 0.5]
    assert list(bj.load_run(workdir).weights.params) == ["Dense_0"]
    assert cli.main(["resume", str(workdir)]) == 0

    # A workdir may be older than some of its method's and model's keys.
    stored = json.loads((workdir / "results.json").read_bytes())
    for config in stored["config"], stored["request"]:
        del config["method"]["betas"], config["method"]["free"], config["model"]["hidden"]
        config["method"]["a"] = 1
    (workdir / "results.json").write_text(json.dumps(stored))
    assert run(*flags, config=f"smnist_icl:{typed}:method")[0] == 0
    assert bj.read_results(workdir)["runs"] == results["runs"]
