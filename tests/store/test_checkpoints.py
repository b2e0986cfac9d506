"""Checkpoints that several processes write, that get damaged, and that earlier releases wrote."""

import itertools
import os
import shutil
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import bcl_jax as bj
from bcl_jax.common.files import children
from bcl_jax.store.checkpoints import CheckpointFolder, find_checkpoint_folders
from bcl_jax.store.snapshots import RunSpec, Scores, Snapshot

TESTS = Path(__file__).parents[1]
SAMPLES = [str(path.relative_to(TESTS)) for path in sorted(TESTS.glob("f*/*/checkpoints/*"))]
SPECS = [RunSpec(seed, {}) for seed in range(5)]
STATE = np.arange(5 * 8, dtype=np.float32).reshape(5, -1)
SCORES = Scores(np.zeros((5, 2)), np.zeros((5, 2, 2)), np.zeros((5, 2)), np.ones(5, bool))


def shard(step, runs=range(5)):
    return Snapshot(0, step, {"w": STATE[runs] + step}, SCORES, held=runs)


def names(folder):
    return [path.name for path in children(folder)]


@pytest.fixture
def saved(place):
    """Whole checkpoints at steps 1 and 2, and at step 3 one of two shards."""
    saved = CheckpointFolder.of(place, SPECS)
    saved.begin()
    for step in (1, 2, 3):
        for runs in (range(3), range(3, 5))[: 1 if step == 3 else 2]:
            saved.save(shard(step, runs))
    return saved


@pytest.fixture
def on_disk(saved, tmp_path):
    return tmp_path / "lab" / saved.folder.name


def test_a_checkpoint_counts_once_all_its_shards_are_written(saved):
    assert saved.positions() == [(0, 1), (0, 2)]
    np.testing.assert_array_equal(saved.load().leaves["w"], STATE + 2)
    saved.begin()  # As a job does that goes on in another layout.
    saved.save(shard(3))
    assert saved.load().step == 3


def test_a_process_reads_only_the_shards_of_its_runs(saved, on_disk):
    (on_disk / "task-0-step-2/runs-0-3.shard").write_bytes(b"")
    own = saved.load([4]).select([1, 4])
    assert (own.step, own.held, len(own.scores.healthy)) == (2, [1], 2)
    np.testing.assert_array_equal(own.leaves["w"], STATE[4:] + 2)


@pytest.mark.parametrize("name", ["lr[0.1]", "a\\b", "gs:", "a.__lock", "*?#% 中"])
def test_every_field_and_type_comes_back_under_any_name(name, tmp_path):
    leaves = {
        "['z/é']": STATE.astype(jnp.bfloat16),
        "odd": STATE[:, :3] > 9,
        "strided": STATE[::-1, ::2],
        "count": np.arange(5, dtype=np.int32),
        "empty": np.zeros((5, 0, 3), np.uint8),
    }
    points = [{"step": np.full(5, step), "loss": STATE[:, step]} for step in (1, 2)]
    others = {"train_seconds": 1.5}, points, {"clean": STATE}, {"own": STATE}, 7, ["Stop"], 2
    snapshot = Snapshot(1, 9, leaves, SCORES, *others, held=list(range(5)))
    (saved := CheckpointFolder.of(tmp_path / name, SPECS)).save(snapshot)
    np.testing.assert_equal(tuple(loaded := saved.load()), tuple(snapshot))
    assert all(loaded.leaves[key].dtype == leaf.dtype for key, leaf in leaves.items())


def test_a_save_copies_no_state_and_a_load_holds_two_copies(place):
    state, saved = np.ones((5, 2**20), np.float32), CheckpointFolder.of(place, SPECS)
    tracemalloc.start()
    saved.save(Snapshot(0, 1, {"w": state}, SCORES))
    saving = tracemalloc.get_traced_memory()[1]
    saved.load()
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < 0.1 * state.nbytes and loading < 2.1 * state.nbytes


def test_any_flipped_bit_or_cut_is_noticed(tmp_path):
    (saved := CheckpointFolder.of(tmp_path, SPECS)).save(shard(1))
    content = (path := saved.folder / "task-0-step-1/runs-0-5.shard").read_bytes()
    for at, byte in enumerate(content):
        for spoilt in content[:at], content[:at] + bytes([byte ^ 1 << at % 8]) + content[at + 1 :]:
            path.write_bytes(spoilt)
            with pytest.raises(bj.StorageError, match="are damaged"):
                saved.load()


def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(saved, on_disk, caplog):
    (on_disk / "task-0-step-2/runs-3-5.shard").write_bytes(b"no")
    assert saved.load().step == 1
    assert "task-0-step-2 is damaged" in caplog.text
    saved.begin()
    assert names(on_disk) == ["runs.json", "task-0-step-1", "task-0-step-2.damaged"]
    assert (on_disk / "task-0-step-2.damaged/runs-3-5.shard").read_bytes() == b"no"


@pytest.mark.parametrize("request_name", ["ls", "open"])
def test_an_outage_is_neither_damage_nor_an_empty_folder(request_name, bucket, outage):
    (saved := CheckpointFolder.of(bucket, SPECS)).begin()
    saved.save(shard(1))
    outage(request_name)
    for read in saved.load, lambda: find_checkpoint_folders(bucket):
        with pytest.raises(bj.StorageError, match="once the bucket answers"):
            read()


def test_folders_go_with_their_files_and_empty_ones_are_no_damage(saved, on_disk, place):
    saved.begin()
    saved.prune(1)
    assert names(on_disk) == ["runs.json", "task-0-step-2"]
    for left in "task-1-step-0/runs-0-5/d", "task-2-step-0/d", "../0123/task-1-step-0/runs-0-5":
        (on_disk / left).mkdir(parents=True)
    (found,) = find_checkpoint_folders(place)
    assert found.load().step == 2
    saved.remove()
    assert (on_disk.exists(), find_checkpoint_folders(place)) == (False, [])


def test_a_kill_at_any_moment_leaves_a_whole_checkpoint_and_no_litter(tmp_path, monkeypatch):
    """A copy of the folder before each change to it stands for a kill there."""
    saved, copies = CheckpointFolder.of(tmp_path / "live", SPECS), []
    saved.begin()
    saved.save(shard(1))

    def after_a_copy(change):
        def changed(*args, **kwargs):
            copies.append(shutil.copytree(tmp_path / "live", tmp_path / str(len(copies))))
            return change(*args, **kwargs)

        return changed

    with monkeypatch.context() as patch:
        for name in "replace", "unlink", "rmdir":
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        saved.begin()
        for step, runs in itertools.product((2, 3), (range(3), range(3, 5))):
            saved.save(shard(step, runs))
            saved.prune(1)
    steps = []
    for copy in copies:
        (found,) = find_checkpoint_folders(copy)
        steps.append((snapshot := found.load()).step)
        np.testing.assert_array_equal(snapshot.leaves["w"], STATE + snapshot.step)
        found.begin()
        found.prune(1)
        assert names(found.folder) == ["runs.json", f"task-0-step-{snapshot.step}"]
        assert not list(copy.rglob("*.tmp"))
    assert steps == sorted(steps) and set(steps) == {1, 2, 3}


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_stored_sample_opens_anywhere_and_gives_way_to_todays_format(sample, place, tmp_path):
    shutil.copytree(TESTS / sample, tmp_path / "lab/lr[0.1]")
    both = [find_checkpoint_folders(root) for root in (place / "lr[0.1]", TESTS / sample)]
    assert both[0]
    for copy, original in zip(*both, strict=True):
        snapshot = copy.load()
        assert snapshot[:2] == copy.positions()[-1] == original.positions()[-1]
        assert {len(leaf) for leaf in snapshot.leaves.values()} == {len(copy.specs)}
        copy.begin()
        copy.save(snapshot._replace(task=9, step=0))
        copy.prune(1)
        assert names(copy.folder) == ["runs.json", "task-9-step-0"]
        np.testing.assert_equal(copy.load()[2:], original.load()[2:])


@pytest.mark.parametrize("damage", ["bit", "manifest", "lost"])
@pytest.mark.parametrize("sample", ["format_1/workdir", "format_2/fit", "format_3/fit"])
def test_a_damaged_sample_is_set_aside(sample, damage, place, tmp_path, caplog):
    shutil.copytree(TESTS / sample / "checkpoints/runs-44136fa3", tmp_path / "lab/a")
    latest = max(tmp_path.glob("lab/a/*/task-*"))
    (part,) = latest.rglob("ocdbt.process_0")
    if damage == "bit":
        largest = max(part.glob("d/*"), key=lambda file: file.stat().st_size)
        content = bytearray(largest.read_bytes())
        content[len(content) // 2] ^= 1
        largest.write_bytes(content)
    elif damage == "manifest":
        (part / "manifest.ocdbt").write_bytes(b"no")
    else:
        shutil.rmtree(part)
    assert find_checkpoint_folders(place / "a")[0].load()[:2] == (1, 0)
    assert f"{latest.name} is damaged" in caplog.text
    assert (latest.exists(), latest.with_suffix(".damaged").is_dir()) == (False, True)


def test_a_store_that_format_1_left_unmerged_opens(tmp_path):
    sample = TESTS / "format_1/workdir/checkpoints/runs-44136fa3"
    (path,) = shutil.copytree(sample, tmp_path / "lr[0.1]").glob("*/task-1-step-7")
    shutil.rmtree(path / "d")
    (path / "manifest.ocdbt").unlink()
    found, expected = (
        find_checkpoint_folders(root)[0].load() for root in (path.parents[1], sample)
    )
    np.testing.assert_equal(found[:3], expected[:3])
