"""A save leaves what writing the file in place would leave, only atomically."""

import concurrent.futures
import errno
import os
import stat
import sys
from pathlib import Path
from unittest import mock

import pytest

import bcl_jax as bj
from bcl_jax.common import files
from bcl_jax.common.files import append_bytes, children, read_bytes, remove, write_bytes


def test_saves_to_one_path_at_once_all_succeed_and_leave_one_of_them(tmp_path):
    contents = [bytes([number]) * 100_000 * (number + 1) for number in range(4)]

    def save(content):
        write_bytes(tmp_path / "a", content)
        return read_bytes(tmp_path / "a")

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save, contents * 25)) <= set(contents)
    assert children(tmp_path) == [tmp_path / "a"]


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left"), bj.StorageError, "Cannot write .*a: No space"),
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
    ],
)
def test_a_save_that_fails_leaves_the_old_file_alone(fault, error, message, tmp_path, monkeypatch):
    write_bytes(tmp_path / "a", b"old")
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=fault))
    with pytest.raises(error, match=message):
        write_bytes(tmp_path / "a", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_permissions(tmp_path):
    (tmp_path / "plain").touch()
    write_bytes(path := tmp_path / "a", b"old")
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    os.utime(path, (0, 0))
    write_bytes(path, b"new")
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_mtime > 0) == (0o640, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file away.")
def test_a_file_keeps_its_owner(tmp_path):
    (path := tmp_path / "a").touch()
    os.chown(path, 1234, 5678)
    write_bytes(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    write_bytes(path := tmp_path / "a", b"old")
    path.chmod(0o444)
    if os.geteuid() == 0:  # Root may write to any file.
        monkeypatch.setattr(os, "access", lambda *args: False)
    with pytest.raises(bj.StorageError, match="read-only"):
        write_bytes(path, b"new")
    assert (path.read_bytes(), children(tmp_path)) == (b"old", [path])


def test_a_save_goes_through_a_link_even_to_no_file(tmp_path):
    (link := tmp_path / "latest").symlink_to("a")
    for content in b"old", b"new":
        write_bytes(link, content)
        assert (link.is_symlink(), (tmp_path / "a").read_bytes()) == (True, content)


def test_a_pipe_gets_the_bytes_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_bytes(pipe, b"new")
        assert (reader.read(), pipe.is_fifo()) == (b"new", True)


def test_a_folder_is_not_replaced(tmp_path):
    with pytest.raises(bj.StorageError, match="Is a directory"):
        write_bytes(tmp_path, b"new")


def test_files_are_written_listed_and_removed_under_any_name(place, tmp_path):
    longest = "n" * 255
    write_bytes(place / "lr1/a", b"kept")
    write_bytes(place / "lr[1]/a/b", b"in ", memoryview(b"parts"))
    for line in b"one", b"two":
        append_bytes(place / "lr[1]" / longest, line)
    found = {name: read_bytes(file) for name, file in files.files_in(place / "lr[1]").items()}
    assert found == {"a/b": b"in parts", longest: b"onetwo"}
    for _ in range(2):
        remove(place / "lr[1]")
    assert (children(place), children(place / "lr[1]")) == ([place / "lr1"], [])
    assert (tmp_path / "lab/lr1/a").read_bytes() == b"kept"


def test_removing_a_folder_spares_what_its_links_point_to(tmp_path):
    write_bytes(tmp_path / "data/a", b"kept")
    (tmp_path / "old").mkdir()
    (tmp_path / "old/link").symlink_to(tmp_path / "data")
    remove(tmp_path / "old")
    assert list(files.files_in(tmp_path)) == ["data/a"]


@pytest.mark.parametrize("use", [read_bytes, files.exists, children, files.files_in, remove])
def test_an_outage_is_named_and_a_missing_file_is_none(use, bucket, outage):
    with pytest.raises(FileNotFoundError):
        read_bytes(bucket / "a")
    outage("open", "ls", "info", "exists")
    with pytest.raises(bj.StorageError, match=r"gs://lab/a: no connection.*the bucket answers"):
        use(bucket / "a")


def test_an_append_in_an_outage_does_not_start_the_file_again(bucket, outage, tmp_path):
    append_bytes(bucket / "a", b"old")
    outage("open")
    with pytest.raises(bj.StorageError, match="no connection"):
        append_bytes(bucket / "a", b"new")
    assert (tmp_path / "lab/a").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("gs://missing/a", "does not exist"),
        ("s3://", "neither a local path"),
        ("az://lab/a", "neither a local path"),
        (Path("gs://lab/a"), "Give the URL as text"),
    ],
)
@pytest.mark.usefixtures("bucket")
def test_a_wrong_url_is_refused_and_makes_no_local_folder(url, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "lab")
    with pytest.raises(bj.UserError, match=message):
        bj.run_experiment(bj.load_config("sine:quick"), url)
    assert not list(Path().iterdir())


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "upath", None)
    with pytest.raises(bj.UserError, match=r'pip install "bcl-jax\[gcs\]"'):
        bj.read_results("gs://lab/a")
