"""One small sweep of BCL, and all that it leaves behind."""

import csv
import json
import shutil
import signal

import numpy as np
import pytest
import toys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.experiment.config import update

SETTINGS = {
    "seeds": 2,
    "stream.tasks": 2,
    "model.width": 8,
    "train.steps": 12,
    "train.batch_size": 8,
    "method.memory_size": 10,
    "curves.every": 5,
    "curves.tensorboard": True,
    "sweep": {"method.beta": [0.5, 1.0]},
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    config = bj.load_config("smnist_icl")
    update(config, SETTINGS | {"data.dir": toys.write_idx(tmp_path_factory.mktemp("data"))})
    return config


@pytest.fixture(scope="module")
def workdir(config, tmp_path_factory):
    bj.run_experiment(config, workdir := tmp_path_factory.mktemp("run"))
    return workdir


def rows(workdir):
    with (workdir / "curves.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def curve(workdir, metric, beta="0.5", tested=""):
    wanted = {"method.beta": beta, "seed": "1", "metric": metric, "tested_task": tested}
    own = [row for row in rows(workdir) if wanted.items() <= row.items()]
    return {int(row["total_step"]): float(row["value"]) for row in own}


def events(workdir):
    (folder,) = workdir.glob("tensorboard/0_5-seed1-*")
    return [(e.step, e.value) for e in EventAccumulator(str(folder)).Reload().Scalars("H")]


def test_the_curves_of_bcl(workdir):
    h = curve(workdir, "H")
    assert list(h) == [1, 4, 5, 10, 12, 13, 16, 17, 22, 24]
    assert dict(events(workdir)) == pytest.approx(h)
    cost, forgetting, generalization = (
        np.array(list(curve(workdir, f"H_{term}").values()))
        for term in ("cost", "forgetting", "generalization")
    )
    np.testing.assert_allclose(cost + forgetting + generalization, list(h.values()), rtol=1e-5)
    assert (forgetting < 0).all() and (generalization > 0).all()
    assert 0 < max(curve(workdir, "delta_x_norm").values()) <= 3 * 16**0.5 + 1e-4
    # The sample of 1,000 examples takes in all of this test set.
    runs = bj.read_results(workdir)["runs"]
    (run,) = (r for r in runs if (r["seed"], r["overrides"]["method.beta"]) == (1, 0.5))
    ends = [[curve(workdir, "test_accuracy", tested=j)[step] for j in "12"] for step in (12, 24)]
    np.testing.assert_allclose(ends, run["scores"], atol=1e-6)


@pytest.mark.integration
def test_the_figures_of_a_run_and_of_its_report(workdir, tmp_path):
    bj.write_report(workdir, tmp_path)
    own, reported = (
        {path.stem.rpartition("-")[2] for path in folder.glob("figures/*.png")}
        for folder in (workdir, tmp_path)
    )
    assert own == {"method_beta"}
    scores = {"tasks", "matrix", "confusion", "forgetting"}
    assert reported == own | scores | {"training", "game", "perturbed", "switches"}


@pytest.mark.integration
def test_the_balance_command(workdir, tmp_path, capsys):
    command = ["balance", str(workdir), "--seed=1", "--steps=5", f"--out={tmp_path}"]
    assert cli.main(command) == 2
    assert cli.main([*command, "--where=method.beta=0.5"]) == 0
    assert "is not a saddle point" in capsys.readouterr().out
    found = json.loads((tmp_path / "balance.json").read_bytes())
    assert min(found["player1_gain"], found["player2_gain"]) > 0
    assert found["plane"]["h"][7][7] == pytest.approx(found["h"], rel=1e-5)


def test_a_resume_leaves_each_point_once(workdir, config, tmp_path):
    def stop(progress):
        if progress.step == 16:
            signal.raise_signal(signal.SIGTERM)

    again = config.to_dict() | {"figures": False}
    with pytest.raises(bj.Stopped):
        bj.run_experiment(again, resumed := tmp_path / "resumed", callbacks=toys.hearing(stop))
    # A crash leaves rows that came after the checkpoint, the last one torn.
    (resumed / "curves.csv").write_bytes((workdir / "curves.csv").read_bytes()[:-9])
    shutil.copytree(workdir / "tensorboard", resumed / "tensorboard", dirs_exist_ok=True)
    bj.run_experiment(again, resumed)
    assert sorted(map(str, rows(resumed))) == sorted(map(str, rows(workdir)))
    assert events(resumed) == events(workdir)


def test_curves_survive_a_spreadsheet_or_are_left_alone(workdir, config, tmp_path):
    copy, again = shutil.copytree(workdir, tmp_path / "a"), config.to_dict() | {"figures": False}
    saved = (workdir / "curves.csv").read_bytes().replace(b"\n1.0,", b"\n1,").rstrip()
    (copy / "curves.csv").write_bytes(b"\xef\xbb\xbf" + saved)
    bj.run_experiment(again, copy)
    assert (copy / "curves.csv").read_bytes().rstrip() == saved
    (copy / "curves.csv").write_bytes(semicolons := saved.replace(b",", b";"))
    with pytest.raises(bj.UserError, match=r"first line must be method\.beta,seed"):
        bj.run_experiment(again, copy)
    assert (copy / "curves.csv").read_bytes() == semicolons
    (copy / "curves.csv").write_bytes(saved.replace(b",loss,", b",other,"))
    with pytest.raises(bj.UserError, match="lacks the rows"):
        bj.write_report(copy, tmp_path)
    assert (tmp_path / "tables.md").exists()


def test_curves_change_no_weight(workdir, config, tmp_path):
    unwatched = config.to_dict() | {"figures": False, "curves": {"every": 0}}
    bj.run_experiment(unwatched, tmp_path / "unwatched")
    np.testing.assert_equal(
        *(toys.latest_snapshot(folder).leaves for folder in (workdir, tmp_path / "unwatched"))
    )
    assert not (tmp_path / "unwatched/curves.csv").exists()
    assert bj.read_results(tmp_path / "unwatched")["runs"][0]["anytime"] is None


def test_curves_never_see_test_data_where_there_is_validation_data(run, tmp_path):
    flags = "validation.fraction=0.25", "curves.every=100", "stream.tasks=2"
    assert run(*(f"--config.{flag}" for flag in flags))[0] == 0
    assert {row["metric"] for row in rows(tmp_path / "run")} == {"loss", "validation_accuracy"}
    with pytest.raises(bj.UserError, match="does not play the game"):
        bj.check_run_balance(tmp_path / "run")
