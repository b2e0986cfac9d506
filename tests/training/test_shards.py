"""Checkpoints that several processes write, and file systems without locks."""

import errno
import fcntl
import shutil

import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax.store.checkpoints import Series
from bcl_jax.store.snapshots import RunSpec, Scores, Snapshot

STREAM = bj.split_stream(toys.blobs(), 2)
STATE = np.arange(5 * 5000, dtype=np.float32).reshape(5, -1)


def shard(step, runs):
    return Snapshot(0, step, {"w": STATE[runs] + step}, Scores.blank(5, STREAM), held=runs)


@pytest.fixture
def series(tmp_path):
    """Whole checkpoints at steps 1 and 2, and at step 3 one of two shards."""
    series = Series.of(tmp_path, [RunSpec(seed, {}) for seed in range(5)])
    series.begin()
    for step in (1, 2, 3):
        for runs in (range(3), range(3, 5))[: 1 if step == 3 else 2]:
            series.save(shard(step, runs))
    return series


def test_a_checkpoint_counts_once_all_its_shards_are_written(series):
    assert series.positions() == [(0, 1), (0, 2)]
    np.testing.assert_array_equal(series.load().leaves["w"], STATE + 2)
    series.begin()  # As a job does that goes on in another layout.
    series.save(shard(3, range(5)))
    assert series.load().step == 3


def test_a_process_reads_only_the_shards_of_its_runs(series):
    shutil.rmtree(series.folder / "task-0-step-2/runs-0-3")
    own = series.load([4]).select([1, 4])
    assert (own.step, own.held, len(own.scores.healthy)) == (2, [1], 2)
    np.testing.assert_array_equal(own.leaves["w"], STATE[4:] + 2)


def test_a_flipped_bit_in_the_state_is_noticed(series, caplog):
    files = series.folder.glob("task-0-step-2/runs-3-5/**/d/*")
    largest = max(files, key=lambda file: file.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[data.index((STATE[4, 9:12] + 2).tobytes())] ^= 1
    largest.write_bytes(data)
    assert series.load().step == 1
    assert "task-0-step-2 is damaged" in caplog.text


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_the_newer_job_takes_over_and_the_older_stops(code, monkeypatch, tmp_path):
    def flock(*_):
        raise OSError(code, "No locks")

    class StartAnother(bj.Callback):
        def on_start(self, event):
            recipe.fit(STREAM, workdir=tmp_path)

    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / ".lock").write_text("1\na-killed-job\n")
    recipe = bj.Recipe(toys.SmallMLP, method=bj.finetune, epochs=1)
    with pytest.raises(bj.StorageError, match="Another job has taken over"):
        recipe.fit(STREAM, workdir=tmp_path, callbacks=[StartAnother()])
    assert len(bj.read_results(tmp_path)["runs"]) == 1
    rows = (tmp_path / "curves.csv").read_text().splitlines()
    assert len(rows) == len(set(rows))
