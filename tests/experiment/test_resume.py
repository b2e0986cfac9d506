import functools
import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import filelock
import jax
import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.experiment.build import config_job
from bcl_jax.experiment.config import update
from bcl_jax.experiment.run import stored_config
from bcl_jax.store import checkpoints
from bcl_jax.store.snapshots import named_leaves
from bcl_jax.training import run_batch

FORMAT_1 = Path(toys.__file__).with_name("format_1")
LAYOUTS = json.loads((FORMAT_1 / "states.json").read_bytes())


@pytest.fixture
def saved(tmp_path):
    """A workdir of format 1, with two runs stopped at step 7 of the second task, and its config."""
    workdir = shutil.copytree(FORMAT_1 / "workdir", tmp_path / "saved")
    return workdir, bj.read_results(workdir)["config"]


def checkpoint(workdir, name):
    (path,) = workdir.glob(f"checkpoints/*/*/{name}")
    return path


def flip_a_bit(path):
    largest = max(path.rglob("d/*"), key=lambda file: file.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)


def first_step(config, workdir):
    """Runs to the end, and gives the number of the first batch that it took."""
    reports = []
    runs = bj.run_experiment(config, workdir, callbacks=toys.hearing(reports.append))["runs"]
    return reports[0].step, runs


def test_format_1_goes_on_as_if_never_stopped_even_one_run_at_a_time(saved, tmp_path):
    workdir, config = saved
    step, runs = first_step(config | {"runs_at_once": 1}, workdir)
    unbroken = bj.run_experiment(config | {"scoring": "all"}, tmp_path / "unbroken")["runs"]
    assert step == 10 + 7 + 1
    np.testing.assert_allclose(*([run["scores"] for run in r] for r in (runs, unbroken)), atol=0.01)
    assert [path.name for path in workdir.glob("checkpoints/*/*/task-*")] == ["task-2-step-0"] * 2


@pytest.mark.parametrize("method", LAYOUTS)
def test_each_methods_state_still_has_the_layout_of_format_1(method):
    config = bj.load_config(f"smnist_itl:{method},quick")
    learner = config_job(config, (toys.sample(),)).learner
    leaves = jax.eval_shape(lambda: named_leaves(learner.init(jax.random.key(0))))
    layout = " ".join(f"{name}:{leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items())
    assert layout == LAYOUTS[method], "Saved states need a migration."


def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(saved, caplog):
    workdir, config = saved
    flip_a_bit(checkpoint(workdir, "task-1-step-7"))
    assert first_step(config, workdir)[0] == 10 + 1
    assert "task-1-step-7 is damaged" in caplog.text
    assert checkpoint(workdir, "task-1-step-7.damaged").is_dir()


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize(
    "damage", ["both", "index", "no index", "newer", "results", "config", "lock"]
)
def test_what_cannot_be_resumed_is_explained_and_left_alone(saved, damage):
    workdir, config = saved
    index, lock = checkpoint(workdir, "runs.json"), filelock.FileLock(workdir / ".lock")
    if damage == "both":
        flip_a_bit(checkpoint(workdir, "task-1-step-7"))
        (checkpoint(workdir, "task-1-step-0") / "ocdbt.process_0/manifest.ocdbt").write_bytes(b"")
    elif damage in ("index", "newer"):
        index.write_text('{"format": 99}' if damage == "newer" else '{"for')
    elif damage == "no index":
        index.unlink()
    elif damage == "results":
        (workdir / "results.json").unlink()
    elif damage == "config":
        config["matmul_precision"] = "highest"
    else:
        lock.acquire()
    error, message = {
        "both": (bj.StorageError, "are damaged. Restore"),
        "index": (bj.StorageError, "are damaged. Restore"),
        "no index": (bj.StorageError, "No such file"),
        "newer": (bj.UserError, "needs a newer bcl_jax"),
        "results": (bj.UserError, "no results.json"),
        "config": (bj.UserError, "matmul_precision: 'default' there, 'highest' here"),
        "lock": (bj.UserError, "Another process"),
    }[damage]
    before = sorted((workdir / "checkpoints").rglob("*"))
    with pytest.raises(error, match=message):
        bj.run_experiment(config, workdir)
    assert sorted((workdir / "checkpoints").rglob("*")) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_writes_a_checkpoint_and_the_old_handler_returns(
    saved, number, monkeypatch, request
):
    monkeypatch.setattr(run_batch, "CHUNK_SECONDS", 0.0)
    (workdir, config), handler = saved, lambda *_: None
    request.addfinalizer(functools.partial(signal.signal, number, signal.signal(number, handler)))
    with pytest.raises(bj.Stopped):
        bj.run_experiment(
            config, workdir, callbacks=toys.hearing(lambda _: signal.raise_signal(number))
        )
    assert toys.latest_snapshot(workdir)[:2] == (1, 8)
    assert signal.getsignal(number) is handler


def test_more_seeds_resume_the_saved_ones_and_keep_no_checkpoint_if_told(saved):
    (workdir, config), reports = saved, []
    config |= {"seeds": 3, "checkpoint": {"keep_final": False}}
    results = bj.run_experiment(config, workdir, callbacks=toys.hearing(reports.append))
    firsts = {report.runs_done: report for report in reversed(reports)}
    assert [(r.step, len(r.info["loss"])) for r in firsts.values()] == [(1, 1), (18, 2)]
    assert [run["seed"] for run in results["runs"]] == [0, 1, 2]
    assert not list(workdir.glob("checkpoints/*/*"))


def test_the_resume_command_finishes_format_1_and_then_has_nothing_to_do(saved, capsys, request):
    assert cli.main(["resume", str(saved[0]), "--config.train.steps=11"]) == 2
    assert cli.main(["resume", str(saved[0])]) == 0
    assert [run["updates"] for run in bj.read_results(saved[0])["runs"]] == [20, 20]
    request.getfixturevalue("no_compiling")
    assert cli.main(["resume", str(saved[0] / "results.json")]) == 0
    assert capsys.readouterr().out.count("Average accuracy") == 2


@pytest.mark.integration
def test_resume_follows_the_last_command_though_its_config_file_is_gone(tmp_path):
    class Stop(bj.Callback):
        def on_task_end(self, event):
            event.stop_training()

    (path := tmp_path / "own.py").write_text("from bcl_jax.configs.sine import get_config")
    config = bj.load_config(path)
    update(config, {"stream.tasks": 2, "train.epochs": 1, "figures": False, "curves.every": 0})
    config.sweep, config.optimizer.trainable = {"method": ["sgd"]}, "head"
    for config.first_seed in (0, 5):
        assert bj.run_experiment(config, tmp_path / "run", callbacks=[Stop()])["runs"] == []
    path.unlink()
    assert cli.main(["resume", str(tmp_path / "run")]) == 0
    (record,) = bj.read_results(tmp_path / "run")["runs"]
    assert (record["seed"], record["overrides"]) == (5, {"method.name": "sgd"})
    assert list(bj.load_run(tmp_path / "run").state.weights.params) == ["head"]


def test_resume_finds_seeds_that_a_later_command_of_format_1_added(saved):
    results = json.loads((path := saved[0] / "results.json").read_bytes())
    results["config"] |= {"first_seed": 7, "seeds": 1}
    path.write_text(json.dumps(results))
    config, _ = stored_config(saved[0])
    assert (config.first_seed, config.seeds) == (0, 2)


def test_a_hangup_is_ignored_under_nohup_and_a_last_signal_is_not_lost(saved, request):
    class Late(bj.Callback):
        def on_progress(self, event):
            signal.raise_signal(signal.SIGHUP)

        def on_end(self, event):
            signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    with pytest.raises(bj.Stopped, match="all results saved"):
        bj.run_experiment(saved[1], saved[0], callbacks=[Late()])
    assert len(bj.read_results(saved[0])["runs"]) == 2


def test_format_1_keeps_its_scoring_rule_for_more_seeds(saved):
    workdir, config = saved
    runs = bj.run_experiment(config | {"seeds": 3}, workdir)["runs"]
    assert [run["scoring"] for run in runs] == ["all"] * 3
    assert [run["revision"] for run in runs] == [0, 0, 3]
    assert stored_config(workdir)[0].scoring == "all"
    assert cli.main(["resume", str(workdir), "--config.data.normalize_by=first_task"]) == 2


@pytest.mark.parametrize(
    ("kind", "stored", "expected"),
    [
        ("given", None, "all_tasks"),
        ("given", "protocol", "first_task"),
        ("split", "protocol", "all_tasks"),
    ],
)
def test_an_earlier_workdir_keeps_its_normalisation(saved, kind, stored, expected):
    results = json.loads((path := saved[0] / "results.json").read_bytes())
    results["config"]["stream"]["kind"] = kind
    results["config"]["data"] |= {"normalize_by": stored} if stored else {}
    path.write_text(json.dumps(results))
    assert stored_config(saved[0])[0].data.normalize_by == expected


def test_a_batch_of_runs_does_not_list_the_checkpoints_of_each_earlier_one(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "children", listed := mock.Mock(wraps=checkpoints.children))
    config = bj.load_config("sine:adam,quick")
    config.update(seeds=4, runs_at_once=1, figures=False)
    config.checkpoint.keep_final = False
    bj.run_experiment(config, tmp_path)
    assert [call.args[0].parent.name for call in listed.call_args_list].count("checkpoints") == 2
    assert not list(tmp_path.rglob("runs.json"))


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize("name", ["curves.csv", "figures/training.png"])
def test_a_users_own_files_are_not_overwritten(run, name, tmp_path):
    (path := tmp_path / "run" / name).parent.mkdir(parents=True)
    path.write_text("mine")
    code, output = run()
    assert (code, f"holds {name}" in output, path.read_text()) == (2, True, "mine")


def test_an_empty_workdir_name_is_refused(run, saved):
    with pytest.raises(SystemExit, match="2"):
        run("--workdir=")
    with pytest.raises(bj.UserError, match="is empty"):
        bj.run_experiment(saved[1], "")
    with pytest.raises(bj.UserError, match="is empty"):
        bj.Recipe().fit(bj.split_stream(toys.blobs(), 2), workdir="")
