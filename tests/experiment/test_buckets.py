"""Workdirs in a bucket of an S3 server on loopback."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import s3fs
import toys
from moto.server import ThreadedMotoServer

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.common.files import children, remove, user_path
from bcl_jax.report.plotting import replace_all
from bcl_jax.store.checkpoints import Series, find_series
from bcl_jax.training import workdir

DRIVER = Path(toys.__file__).with_name("driver.py")
FLAGS = """--config=pmnist_icl:er --config.stream.tasks=2 --config.model.width=16 --config.seeds=2
--config.train.epochs=1 --config.train.batch_size=8 --config.method.memory_size=12
--config.figures=False --config.curves.tensorboard=True"""


@pytest.fixture(scope="module", autouse=True)
def server():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "*",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem().mkdir("lab")
        yield
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def test_a_killed_job_goes_on_from_an_empty_machine_and_is_reported(tmp_path, monkeypatch, capsys):
    url, data = "s3://lab/runs/lr[0.1] a", toys.write_idx(tmp_path / "data")
    flags = ["run", *FLAGS.split(), f"--config.data.dir={data}"]
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    command = [sys.executable, DRIVER, "SIGKILL@8", *flags, f"--workdir={url}"]
    variables = os.environ | {"TMPDIR": str(tmp_path / "first")}
    killed = subprocess.run(command, cwd=tmp_path / "first", env=variables, check=False)
    assert killed.returncode == -signal.SIGKILL
    folder = user_path(url, "it")
    (series,) = find_series(children(folder / "checkpoints")[0])
    assert series.positions() == [(1, 0)]

    monkeypatch.chdir(tmp_path / "second")
    steps = []
    config = bj.read_results(url)["config"]
    bj.run_experiment(
        config, url, callbacks=toys.hearing(lambda progress: steps.append(progress.step))
    )
    assert (steps[0], series.positions(), list(Path().iterdir())) == (5 + 1, [(2, 0)], [])

    assert cli.main([*flags, "--workdir=local"]) == 0
    assert bj.read_results(url)["runs"] == bj.read_results("local")["runs"]
    ours, theirs = (bj.load_run(name, seed=1).weights for name in (url, "local"))
    np.testing.assert_equal(*map(toys.host, (ours, theirs)))
    curves = (sorted((f / "curves.csv").read_bytes().split()) for f in (folder, Path("local")))
    assert next(curves) == next(curves)
    assert len(children(folder / "tensorboard")) == 2
    assert cli.main(["resume", url]) == 0

    assert cli.main(["report", "s3://lab/runs", "--out=s3://lab/report"]) == 0
    assert "Permuted" in capsys.readouterr().out
    figures = {path.name for path in children(user_path("s3://lab/report/figures", "it"))}
    assert {"training.png", "confusion.pdf"} <= figures


def test_a_name_with_brackets_is_no_pattern():
    plain, odd = (user_path(f"s3://lab/names/{name}", "it") for name in ("lr1", "lr[1]"))
    for folder in plain, odd:
        (folder / "a/b").write_bytes(b"kept")
    remove(odd)
    assert (children(odd), (plain / "a/b").read_bytes()) == ([], b"kept")


def test_stale_figures_go_from_their_own_folder_alone():
    plain, odd = (user_path(f"s3://lab/figures/{name}", "it") for name in ("lr1", "lr[1]"))
    for folder in plain, odd:
        (folder / ".drawn").write_bytes(b"old")
        (folder / "old.png").write_bytes(b"kept")
    replace_all([], odd)
    assert (children(odd), (plain / "old.png").read_bytes()) == ([odd / ".drawn"], b"kept")


@pytest.mark.parametrize("request_name", ["ls", "open"])
@pytest.mark.parametrize("error", [OSError("503"), RuntimeError("no connection")])
def test_an_outage_is_neither_damage_nor_an_empty_folder(request_name, error, monkeypatch):
    root = user_path("s3://lab/outage", "it")
    Series.of(root, []).begin()
    monkeypatch.setattr(root.fs, request_name, mock.Mock(side_effect=error))
    with pytest.raises(bj.StorageError, match="once the bucket answers"):
        find_series(root)


def test_a_cohort_does_not_list_the_checkpoints_of_each_earlier_one(tmp_path, monkeypatch):
    monkeypatch.setattr(workdir, "find_series", listed := mock.Mock(wraps=find_series))
    config = bj.load_config("sine:adam,quick")
    config.update(seeds=4, runs_at_once=1, figures=False)
    config.checkpoint.keep_final = False
    bj.run_experiment(config, tmp_path)
    assert listed.call_count == 2
    assert not list(tmp_path.rglob("runs.json"))


@pytest.mark.parametrize("lost", [False, True])
def test_a_recipe_saves_there_and_sets_a_damaged_checkpoint_aside(lost, caplog):
    class Stop(bj.Callback):
        def on_task_end(self, event):
            if event.task == 1:
                event.stop_training()

    recipe = bj.Recipe(toys.SmallMLP, method=bj.finetune, epochs=1)
    stream, folder = bj.split_stream(toys.blobs(), 3), user_path(f"s3://lab/fit-{lost}", "it")
    recipe.fit(stream, workdir=folder, callbacks=[Stop()])
    (series,) = find_series(children(folder / "checkpoints")[0])
    series.save(series.load()._replace(step=1))
    (series.folder / "task-2-step-1/runs-0-1/manifest.ocdbt").write_bytes(b"no")
    if lost:
        remove(series.folder / "task-2-step-1/runs-0-1")
    recipe.fit(stream, workdir=folder).save("s3://lab/learner.bcl")
    assert "task-2-step-1 is damaged" in caplog.text
    assert [path.name for path in children(series.folder)][1:] == [
        "task-2-step-1.damaged",
        "task-3-step-0",
    ]
    np.testing.assert_array_equal(
        recipe.load("s3://lab/learner.bcl").scores, recipe.fit(stream).scores
    )


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://missing/a", "does not exist"),
        ("s3://", "neither a local path"),
        ("az://lab/a", "neither a local path"),
    ],
)
def test_a_wrong_url_is_refused_and_makes_no_local_folder(url, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(bj.UserError, match=message):
        bj.run_experiment(bj.load_config("sine:quick"), url)
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_and_a_url_that_pathlib_has_spoilt_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "upath", None)
    with pytest.raises(bj.UserError, match=r'pip install ".\[gcs\]"'):
        bj.read_results("gs://lab/a")
    with pytest.raises(bj.UserError, match="Give the URL as text"):
        bj.read_results(Path("gs://lab/a"))
