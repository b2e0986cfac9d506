"""curves.csv and the .npz files, after a kill, a spreadsheet or an outage."""

import numpy as np
import pytest

import bcl_jax as bj
from bcl_jax.store import arrays, curves

SWEEP = {"rate": [0.0031622776601683794, 0.0025, 1.0]}
FINISHED = [{"overrides": {"rate": rate}, "seed": 0} for rate in SWEEP["rate"]]
KEYS = [curves.run_key(SWEEP, run["overrides"], 0) for run in FINISHED]


def write(workdir, keys=KEYS, split="test"):
    point = {"task": [0], "step": [3], "total_step": [3], "loss": [0.5], "scores": [[0.75, 0.25]]}
    rows = list(curves.point_rows([point], 0, [f"{split}_accuracy", f"{split}_mse"]))
    curves.append_rows(workdir, SWEEP, dict.fromkeys(keys, rows))
    return (workdir / "curves.csv").read_bytes()


@pytest.mark.parametrize("split", ["validation", "test"])
def test_a_curve_names_the_split_that_it_scored(split, place):
    write(place, split=split)
    ((key, curve),) = curves.read_curves(place, SWEEP, [KEYS[0], ("0.0025", "1")]).items()
    assert (key, curve.split, curve.scores.tolist()) == (KEYS[0], split, [[0.75, 0.25]])
    assert (curve.total_step.tolist(), curve.diagnostics["loss"].tolist()) == ([3], [0.5])


def test_an_unfinished_runs_rows_go_wherever_a_kill_has_cut_them(tmp_path):
    kept, whole = write(tmp_path), write(tmp_path, [("0.0025", "1")])
    for end in range(len(kept), len(whole) + 1):
        (tmp_path / "curves.csv").write_bytes(whole[:end])
        assert list(curves.read_curves(tmp_path, SWEEP, KEYS)) == KEYS
        curves.keep_runs(tmp_path, SWEEP, FINISHED)
        assert (tmp_path / "curves.csv").read_bytes() == kept


def test_a_spreadsheet_that_changes_no_value_does_no_harm(tmp_path):
    saved = write(tmp_path).replace(b"\n1.0,", b"\n1,")
    (tmp_path / "curves.csv").write_bytes(b"\xef\xbb\xbf" + saved.rstrip())
    curves.keep_runs(tmp_path, SWEEP, FINISHED)
    assert (tmp_path / "curves.csv").read_bytes() == saved
    assert list(curves.read_curves(tmp_path, SWEEP, KEYS)) == KEYS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"0.0031622776601683794", b"0.00316227766016838", "no run has rate=0.00316227766016838"),
        (b"0.0031622776601683794", b"3.16E-03", "no run has rate=0.00316"),
        (b"0.0025", b"my own", "no run has rate=my own"),
        (b"0.0025,0,", b"0.0025,0.0,", "no run wrote the row 0.0025,0.0,"),
        (b"0.5\r\n", b"0.5\r\na note\r\n", "no run wrote the row a note"),
        (b"0.5\r\n", b"0.5,a note\r\n", "no run wrote the row .*a note"),
        (b",", b";", "first line must be rate,seed"),
    ],
)
def test_any_other_edit_is_refused_and_loses_nothing(old, new, message, tmp_path):
    (tmp_path / "curves.csv").write_bytes(saved := write(tmp_path).replace(old, new))
    for use, runs in (curves.keep_runs, FINISHED), (curves.read_curves, KEYS):
        with pytest.raises(bj.UserError, match=f"{message}.*spreadsheet"):
            use(tmp_path, SWEEP, runs)
    assert (tmp_path / "curves.csv").read_bytes() == saved


def test_arrays_come_back_or_are_missing_or_damaged(place, tmp_path):
    assert (arrays.read_images(place, {}), arrays.read_confusion(place, {}, 0)) == (None, None)
    arrays.write_images(place, {}, {"clean": np.zeros(2), "perturbed": np.ones(2)})
    np.testing.assert_equal(arrays.read_images(place, {}), (np.zeros(2), np.ones(2)))
    (path,) = tmp_path.glob("lab/perturbed/*")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(bj.UserError, match="Remove it"):
        arrays.read_images(place, {})


@pytest.mark.parametrize(
    "read",
    [
        lambda workdir: curves.read_curves(workdir, SWEEP, KEYS),
        lambda workdir: curves.keep_runs(workdir, SWEEP, FINISHED),
        lambda workdir: arrays.read_images(workdir, {}),
        lambda workdir: arrays.read_confusion(workdir, {}, 0),
    ],
)
@pytest.mark.parametrize("requests", [["open"], ["open", "exists"]])
def test_an_outage_is_named_with_no_advice_to_delete(read, requests, bucket, outage):
    write(bucket)
    outage(*requests)
    with pytest.raises(bj.StorageError, match=r"no connection.*once the bucket answers"):
        read(bucket)
