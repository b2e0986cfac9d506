import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.methods.table import METHODS
from bcl_jax.report.measures import mean_text

ROOT = Path(__file__).parents[2]


@pytest.mark.integration
def test_the_launcher_runs_the_quick_experiment(tmp_path):
    command = [
        sys.executable,
        ROOT / "launch/main.py",
        "--config",
        ROOT / "configs/pmnist_icl.py:quick",
        "--config.stream.tasks=2",  # .ci/run runs all ten.
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=True)
    (path,) = tmp_path.glob("runs/pmnist_icl-bcl-quick-*/results.json")
    results = json.loads(path.read_text(), parse_constant=pytest.fail)
    (run,) = results["runs"]
    assert (results["format"], results["config"]["quick"], results["metrics"]) == (
        2,
        True,
        ["accuracy"] * 2,
    )
    assert (run["seed"], run["status"], run["updates"], np.shape(run["scores"])) == (
        0,
        "ok",
        94,
        (2, 2),
    )
    assert run["final"] == pytest.approx(np.mean(run["scores"][-1]))
    assert run["final"] > 0.85
    assert min(results["timing"]["compile_seconds"], results["timing"]["train_seconds"]) > 0
    assert mean_text([100 * run["final"]]) in done.stdout
    assert "Quick run" in done.stdout
    assert "task 2/2" in done.stderr
    assert " left" in done.stderr
    assert "\x1b" not in done.stderr


def test_results_are_added_to_and_never_overwritten(run, tmp_path, request):
    name = "--config.name=[bold]mine:smile:"
    assert run(name)[0] == 0
    (first,) = bj.read_results(tmp_path / "run")["runs"]
    code, output = run(name, "--config.seeds=3")
    runs = bj.read_results(tmp_path / "run")["runs"]
    finals = 100 * np.array([run["final"] for run in runs])
    assert (code, runs[0], [run["seed"] for run in runs]) == (0, first, [0, 1, 2])
    assert mean_text(finals.tolist()) in output
    assert output.count("[bold]mine:smile:") > 1

    request.getfixturevalue("no_compiling")
    saved = (tmp_path / "run/results.json").read_bytes()
    assert run(name, "--config.seeds=2")[0] == 0
    code, output = run(name, "--config.train.epochs=3")
    assert (code, "train.epochs: 2 there, 3 here" in output) == (2, True)
    code, output = run(name, config="smnist_icl:bcl")
    assert (code, "method.name: 'sgd' there, 'bcl' here" in output) == (2, True)
    (tmp_path / "data/t10k-labels-idx1-ubyte").write_bytes(
        toys.idx_bytes(toys.idx_arrays()[3][::-1])
    )
    code, output = run(name)
    assert (code, "on other data" in output) == (2, True)
    assert (tmp_path / "run/results.json").read_bytes() == saved


def test_offline_has_one_row_of_scores_and_no_transfer(run, tmp_path):
    code, output = run(config="smnist_itl:offline")
    (record,) = bj.read_results(tmp_path / "run")["runs"]
    assert (code, np.shape(record["scores"]), record["forgetting"], record["updates"]) == (
        0,
        (1, 5),
        None,
        2,
    )
    assert "undefined" in output


def test_divergence_exits_with_1_and_leaves_strict_json(run, tmp_path):
    code, output = run("--config.optimizer.learning_rate=1e30")
    (record,) = json.loads((tmp_path / "run/results.json").read_text(), parse_constant=pytest.fail)[
        "runs"
    ]
    assert (code, record["status"], record["final"], record["scores"][-1]) == (
        1,
        "diverged",
        None,
        [None] * 5,
    )
    assert "Diverged" in output


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ("smnist_ic", "", "Did you mean smnist_icl"),
        ("configs/none.py", "", "There is no file configs/none.py"),
        ("smnist_icl:adm", "", "Did you mean adam"),
        ("smnist_icl:adam,sgd", "", "one method"),
        ("smnist_icl:quick", "", "data.dir is set"),
        ("smnist_icl", "--config.train.epoch=3", "Did you mean train.epochs"),
        ("smnist_icl:adam", "--config.method.memory_size=3", "adam has no settings"),
        ("smnist_icl:dpmcl", "--config.method.beta=1", "Unknown setting of dpmcl"),
        ("smnist_icl:adam", "--config.optimizer.name=sgd", "named after its optimiser"),
        ("smnist_icl", "--config.method.exact False", "Unexpected argument 'False'"),
        ("smnist_icl", "--config.method.name=adam", "after the config's colon"),
        ("smnist_icl", "--config.seeds", "needs a value"),
        ("smnist_icl", "--config.seeds=2.5", "seeds takes a whole number"),
        ("smnist_icl", "--config.seeds=0", "seeds must be"),
        ("smnist_icl", "--config.first_seed=-1", "first_seed must be"),
        ("smnist_icl", "--config.train.batch_size=0", "batch_size must be"),
        ("smnist_icl", "--config.optimizer.learning_rate=nan", "learning_rate takes a number"),
        ("smnist_icl", "--config.stream.degrees=1e999", "must be a finite number"),
        ("smnist_icl", "--config.seeds={[1]:2}", "takes a whole number"),
        ("smnist_icl", "--config.data.augment=math:pi", "augment must be a function"),
        ("smnist_icl", "--config.method.relative_radius=1 --config.method.rule=sign", "radius"),
        ("smnist_icl", "--config.optimizer.name=adamm", "Did you mean adam"),
        ("smnist_icl", "--config.method.beta=2", "beta must be"),
        ("smnist_icl", "--config.method.gamma=halve", "Did you mean half"),
        (
            "smnist_icl",
            "--config.method.memory_size=4",
            "memory_size must be a whole number from 5",
        ),
        ("smnist_icl", "--config.data.bounds=255", "takes none or low,high"),
        ("smnist_icl", "--config.data.bounds=0,1", "in the inputs' stored units"),
        ("smnist_icl", "--config.optimizer.trainable=heads", "Did you mean head"),
        ("smnist_icl", "--config.scenario=klass", "Did you mean class"),
        ("smnist_icl", "--config.stream.tasks=11", "cannot be split into 11 tasks"),
        ("smnist_icl", "--config.data.source=minst", "Did you mean mnist"),
        ("smnist_icl", "--config.data.dir=nowhere", "nowhere is not a folder"),
        ("smnist_icl", "--config.model.width=3000000", "needs about"),
        ("smnist_icl", f"--workdir={__file__}/run", "Cannot write to"),
    ],
)
def test_a_mistake_gets_a_few_lines_and_exit_code_2(run, config, flags, message, tmp_path):
    code, output = run(*flags.split(), config=config)
    assert code == 2
    assert message in output
    assert len(output.splitlines()) <= 4
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "con', "Cannot read"),
        ('{"format": 99}', "newer bcl_jax"),
        ("{}", "lacks the field"),
        ("[]", "Cannot read"),
    ],
)
def test_unreadable_results_are_left_alone(run, tmp_path, content, message):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/results.json").write_text(content)
    code, output = run()
    assert (code, message in output) == (2, True)
    assert (tmp_path / "run/results.json").read_text() == content


def test_a_terminal_gets_a_bar_with_the_time_left(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    monkeypatch.setenv("TERM", "xterm")
    recipe = bj.Recipe(toys.SmallMLP, method=bj.finetune, batch_size=8)
    recipe.fit(bj.split_stream(toys.blobs(), 2), callbacks=[bj.ProgressBar("label")])
    output = capsys.readouterr().err
    assert "━" in output
    assert re.search(r"task 2/2  100%  loss \S+  0:00:\d\d left", output)


def test_methods_are_listed(capsys):
    assert cli.main(["methods"]) == 0
    assert set(METHODS) <= set(capsys.readouterr().out.split())


def test_the_version_stands_alike_everywhere(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert (capsys.readouterr().out, bj.__version__) == (f"bcl-jax {version}\n", version)
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
