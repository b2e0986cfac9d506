"""Workdirs in a bucket of an S3 server on loopback."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.common.files import children, files_in, remove, user_path, write_bytes
from bcl_jax.report.plotting import replace_all
from bcl_jax.store.checkpoints import CheckpointFolder, find_checkpoint_folders

pytestmark = pytest.mark.integration
DRIVER = Path(toys.__file__).with_name("driver.py")
FLAGS = """--config=pmnist_icl:er --config.stream.tasks=2 --config.model.width=16 --config.seeds=2
--config.train.epochs=1 --config.train.batch_size=8 --config.method.memory_size=12
--config.figures=False --config.curves.tensorboard=True"""


@pytest.fixture(scope="module", autouse=True)
def server():
    import s3fs
    from moto.server import ThreadedMotoServer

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
    (saved,) = find_checkpoint_folders(children(folder / "checkpoints")[0])
    assert saved.positions() == [(1, 0)]

    monkeypatch.chdir(tmp_path / "second")
    steps = []
    config = bj.read_results(url)["config"]
    bj.run_experiment(
        config, url, callbacks=toys.hearing(lambda progress: steps.append(progress.step))
    )
    assert (steps[0], saved.positions(), list(Path().iterdir())) == (5 + 1, [(2, 0)], [])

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
    CheckpointFolder.of(root, []).begin()
    monkeypatch.setattr(root.fs, request_name, mock.Mock(side_effect=error))
    with pytest.raises(bj.StorageError, match="once the bucket answers"):
        find_checkpoint_folders(root)


@pytest.mark.parametrize(
    "sample", ["format_1/workdir", "format_2/fit", "format_3/fit", "f89be74/seeds", "f89be74/sweep"]
)
def test_a_stored_sample_opens_there(sample):
    folder, local = user_path(f"s3://lab/old[1]/{sample}", "it"), DRIVER.parent / sample
    for name, file in files_in(local).items():
        write_bytes(folder / name, file.read_bytes())
    ours, theirs = (
        [saved.load() for group in children(root) for saved in find_checkpoint_folders(group)]
        for root in (folder / "checkpoints", local / "checkpoints")
    )
    assert ours
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("sample", ["format_1/workdir", "f89be74/seeds"])
def test_a_stored_sample_goes_on_there_as_on_a_disk(sample, tmp_path):
    local, url = shutil.copytree(DRIVER.parent / sample, tmp_path / "a"), f"s3://lab/on/{sample}"
    for name, file in files_in(local).items():
        write_bytes(user_path(url, "it") / name, file.read_bytes())
    assert [cli.main(["resume", workdir]) for workdir in (url, str(local))] == [0, 0]
    assert len(runs := bj.read_results(url)["runs"]) == 2
    assert runs == bj.read_results(local)["runs"]


def test_a_recipe_saves_there_and_sets_a_damaged_checkpoint_aside(caplog):
    class Stop(bj.Callback):
        def on_task_end(self, event):
            if event.task == 1:
                event.stop_training()

    recipe = bj.Recipe(toys.SmallMLP, method=bj.finetune, epochs=1)
    stream, folder = bj.split_stream(toys.blobs(), 3), user_path("s3://lab/fit", "it")
    recipe.fit(stream, workdir=folder, callbacks=[Stop()])
    (saved,) = find_checkpoint_folders(children(folder / "checkpoints")[0])
    saved.save(saved.load()._replace(step=1))
    (saved.folder / "task-2-step-1/runs-0-1.shard").write_bytes(b"no")
    recipe.fit(stream, workdir=folder).save("s3://lab/learner.bcl")
    assert "task-2-step-1 is damaged" in caplog.text
    assert [path.name for path in children(saved.folder)][1:] == [
        "task-2-step-1.damaged",
        "task-3-step-0",
    ]
    np.testing.assert_array_equal(
        recipe.load("s3://lab/learner.bcl").scores, recipe.fit(stream).scores
    )


def test_a_missing_bucket_is_refused():
    with pytest.raises(bj.UserError, match="does not exist"):
        bj.run_experiment(bj.load_config("sine:quick"), "s3://missing/a")
