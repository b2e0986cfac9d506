"""What release f89be74 stored opens, predicts as it did, and goes on."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.data.dataset import fingerprint
from bcl_jax.experiment.build import load_data
from bcl_jax.experiment.run import stored_config
from bcl_jax.report import writing
from bcl_jax.store.migrate import MIXED
from bcl_jax.store.results import REVISION
from scripts.make_format_samples import PROBES, RECIPES, task

SAMPLES = Path(__file__).with_name("f89be74")
PREDICTIONS = json.loads((SAMPLES / "predictions.json").read_bytes())


@pytest.mark.parametrize("name", toys.first_tier(*RECIPES))
def test_a_saved_learner_predicts_as_it_did_and_goes_on(name, tmp_path):
    recipe, regression = RECIPES[name], name == "regression"
    trained = recipe.load(SAMPLES / f"{name}.bcl")
    np.testing.assert_allclose(trained.outputs(PROBES), PREDICTIONS[name], rtol=1e-4, atol=1e-5)
    later = task([2, 3], regression)
    trained.learn([later]).save(tmp_path / "later.bcl")
    trained = recipe.load(tmp_path / "later.bcl")
    if regression:
        # The new head passes the one that had learned the same data.
        errors = np.square(trained.predict(later.test.x, 2) - later.test.y[:, 0])
        assert errors.mean() == pytest.approx(trained.scores[2, 2], rel=1e-3)
        assert trained.scores[2, 2] < trained.scores[1, 1]
    else:
        assert min(trained.evaluate(*data.test).accuracy for data in (task([0, 1]), later)) > 0.9


class FirstStep(bj.Callback):
    def __init__(self):
        self.steps = []

    def on_start(self, event):
        self.steps.append(event.progress.step)


@pytest.mark.parametrize("name", toys.first_tier("sweep", "seeds"))
def test_a_workdir_gives_its_learner_and_resumes_under_the_settings_that_it_had(name, tmp_path):
    workdir, first = shutil.copytree(SAMPLES / name, tmp_path / name), FirstStep()
    (before,) = bj.read_results(workdir)["runs"]
    np.testing.assert_allclose(bj.load_run(workdir).predict(PROBES), PREDICTIONS[name], rtol=1e-4)
    runs = bj.run_experiment(stored_config(workdir)[0], workdir, callbacks=[first])["runs"]
    assert len(first.steps) == 1 and first.steps[0] > 9  # The first task has nine batches.
    assert [run["revision"] for run in runs] == [2, MIXED] and runs[0] == before
    finished = bj.load_run(workdir, before["seed"], before["overrides"])
    np.testing.assert_allclose(finished.predict(PROBES), PREDICTIONS[name], rtol=1e-4)


def test_a_report_never_pools_two_revisions(tmp_path, monkeypatch, capsys):
    workdir = shutil.copytree(SAMPLES / "seeds", tmp_path / "seeds")
    assert cli.main(["resume", str(workdir), "--config.seeds=4"]) == 0
    assert "mixed" in capsys.readouterr().out
    monkeypatch.setattr(writing, "column_figures", lambda *args: ())
    bj.write_report(workdir, tmp_path / "report")
    rows = csv.DictReader((tmp_path / "report/tables.csv").read_text("utf-8").splitlines())
    assert {int(row["revision"]): int(row["n"]) for row in rows} == {2: 1, MIXED: 1, REVISION: 2}


def test_todays_defaults_are_not_slipped_under_an_earlier_run(tmp_path):
    workdir = shutil.copytree(SAMPLES / "seeds", tmp_path / "seeds")
    config = stored_config(workdir)[0]
    config.data.scale_targets = config.data.robust = True
    with pytest.raises(bj.UserError, match=r"(?s)robust: False there.*scale_targets: False there"):
        bj.run_experiment(config, workdir)


@pytest.mark.parametrize(
    ("corrections", "revision"),
    [(None, 1), ([], 2), (["idle_heads"], 2), (["partial_idle_heads"], MIXED)],
)
def test_a_list_of_corrections_becomes_a_revision(corrections, revision, tmp_path):
    stored = json.loads((SAMPLES / "seeds/results.json").read_bytes())
    del stored["runs"][0]["corrections"]
    stored["runs"][0] |= {} if corrections is None else {"corrections": corrections}
    (tmp_path / "results.json").write_text(json.dumps(stored))
    assert bj.read_results(tmp_path)["runs"][0]["revision"] == revision


def test_an_earlier_run_on_a_table_keeps_its_row_numbers_its_classes_and_its_draw(tmp_path):
    rows = "".join(f"{n},{n % 7},{n % 20 / 4}\n" for n in range(80))
    (table := tmp_path / "a.csv").write_text(f"id,a,label\n{rows}")
    stored = json.loads((SAMPLES / "seeds/results.json").read_bytes())
    for config in stored["config"], stored["request"]:
        config["data"]["source"] = str(table)
    (tmp_path / "results.json").write_text(json.dumps(stored | {"metrics": ["accuracy"] * 2}))
    (data,) = load_data(stored_config(tmp_path)[0])
    assert fingerprint(data).startswith("eb71e87b8ad7ff60")  # As that release computes it.
