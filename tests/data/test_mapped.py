"""Memory-mapped data stays on disk, and only the current task is on the device."""

import gc
import tracemalloc

import jax
import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax.data import streams
from bcl_jax.data.dataset import fingerprint
from bcl_jax.sources.array_files import KERAS_NAMES
from bcl_jax.training import held_out


def write(folder, tasks, features, dtype=np.float32):
    """Tasks of 100 training and 30 test examples."""
    rng, arrays = np.random.default_rng(0), []
    for count in 100, 30:
        y = rng.permutation(count * tasks) % (2 * tasks)
        arrays += [(y[:, None] % 7 + rng.random((len(y), features))).astype(dtype), y]
    folder.mkdir(exist_ok=True)
    for name, array in zip(KERAS_NAMES, arrays, strict=True):
        np.save(folder / name, array)
    return bj.Dataset(arrays[:2], arrays[2:])


def prepared(data):
    """By all the steps that pick or join examples."""
    split = bj.split_stream(data.with_validation(0.1), 3, order=range(6))
    for stream in split, bj.task_stream([data, data]):
        yield fingerprint(data), streams.fingerprint(stream), stream.moments(per_channel=True)
    first = next(split.train_tasks(put=lambda arrays: arrays))
    yield first.inputs[first.rows]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_mapped_arrays_give_the_same_tasks_without_being_read_whole(tmp_path, dtype, monkeypatch):
    monkeypatch.setattr("bcl_jax.data.arrays._CHUNK_ENTRIES", 4000)
    data = write(tmp_path, 20, 2000, dtype)
    expected = list(prepared(data))
    tracemalloc.start()
    found = list(prepared(bj.load_dataset(tmp_path)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_equal(found, expected)
    assert peak < data.train.x.nbytes / 3


def test_nan_in_a_mapped_array_is_found_by_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr("bcl_jax.data.arrays._CHUNK_ENTRIES", 40)
    write(tmp_path, 1, 4)
    np.load(tmp_path / "x_train.npy", "r+")[37, 2] = np.nan
    with pytest.raises(bj.UserError, match="Row 37 of the training inputs holds NaN"):
        bj.load_dataset(tmp_path)


def fit(stream, workdir=None):
    """The scores, and the most bytes of inputs that were on the device as any chunk ended."""
    held, width = [], stream.example.shape

    def note(progress):
        gc.collect()
        held.append(
            sum(a.nbytes for a in jax.live_arrays() if a.shape[1:] == width and len(a) > 16)
        )

    recipe = bj.Recipe(toys.SmallMLP, method=bj.finetune, epochs=1)
    return recipe.fit(stream, callbacks=toys.hearing(note), workdir=workdir).scores, max(held)


def test_the_device_holds_one_task_however_many_there_are(tmp_path, monkeypatch):
    monkeypatch.setattr(held_out, "SMALL_TESTS", 0)
    in_memory = write(tmp_path, 12, 53)
    scores, held = fit(bj.split_stream(bj.load_dataset(tmp_path), 12))
    assert held == 100 * 53 * 4
    monkeypatch.setattr("bcl_jax.training.job.accelerator_bytes", lambda: in_memory.train.x.nbytes)
    np.testing.assert_equal(fit(bj.split_stream(in_memory, 12)), (scores, held))


@pytest.mark.integration
def test_tests_in_parts_give_the_same_scores_and_confusions(tmp_path, monkeypatch):
    # The tasks have unlike sizes, so that batches are padded.
    whole = fit(bj.split_stream(write(tmp_path, 7, 5), 5), tmp_path / "whole")[0]
    stream = bj.split_stream(bj.load_dataset(tmp_path), 5)
    monkeypatch.setattr(held_out, "SMALL_TESTS", 0)
    assert len(list(held_out.HeldOut.of(stream, "test").parts(stream))) == 2
    np.testing.assert_array_equal(fit(stream, tmp_path / "parts")[0], whole)
    one, other = (next((tmp_path / name / "confusion").iterdir()) for name in ("whole", "parts"))
    assert one.read_bytes() == other.read_bytes()


def test_a_mapped_split_still_behaves_as_an_array(tmp_path):
    expected = write(tmp_path, 1, 4, np.float64).train.x
    x = bj.load_dataset(tmp_path).train.x
    for use in (
        lambda a: a.mean(0),
        lambda a: a.reshape(-1),
        lambda a: 1 - a / 2,
        lambda a: a[:, 0],
    ):
        np.testing.assert_array_equal(use(x), use(expected))
