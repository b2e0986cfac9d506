"""Jobs that follow one another in a workdir, also on file systems without locks."""

import errno
import fcntl

import pytest
import toys

import bcl_jax as bj
from bcl_jax.common.files import TEMPORARY, files_in, write_bytes
from bcl_jax.store.locks import OwnerToken

STREAM = bj.split_stream(toys.blobs(), 2)


def test_a_new_owner_clears_what_killed_saves_left_and_nothing_else(tmp_path):
    leftover = TEMPORARY.replace("*", "0123")
    kept = {f"another-workdir/{leftover}", "mine.tmp"}
    for name in *kept, leftover, f"confusion/{leftover}", f"tensorboard/seed0/{leftover}":
        write_bytes(tmp_path / "lr[1]" / name, b"")
    OwnerToken.make(tmp_path / "lr[1]")
    assert set(files_in(tmp_path / "lr[1]")) == kept | {".owner"}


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
