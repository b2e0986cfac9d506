import shutil
import stat

import fsspec
import pytest

from bcl_jax.common.files import user_path


@pytest.fixture
def bucket(tmp_path):
    """gs://lab, kept in `tmp_path/lab`. Its folders are real, and outlast their files."""

    class StandIn(fsspec.AbstractFileSystem):
        protocol, cachable = "gs", False

        def info(self, path):
            folder = stat.S_ISDIR((tmp_path / path).stat().st_mode)
            return {"name": path, "type": "directory" if folder else "file"}

        def exists(self, path):
            return (tmp_path / path).exists()

        def ls(self, path, detail):
            return [str(child.relative_to(tmp_path)) for child in (tmp_path / path).iterdir()]

        def open(self, path, mode, **options):
            return (tmp_path / path).open(mode)

        def put_file(self, source, path):
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, tmp_path / path)

        def rm_file(self, path):
            (tmp_path / path).unlink()

        def rmdir(self, path):
            (tmp_path / path).rmdir()

    (tmp_path / "lab").mkdir()
    fsspec.register_implementation("gs", StandIn, clobber=True)
    return user_path("gs://lab", "the bucket")


@pytest.fixture(params=["disk", "bucket"])
def place(request, tmp_path):
    """A folder on a disk, and then one in a bucket. Both are `tmp_path/lab` underneath."""
    bucket = request.getfixturevalue("bucket")
    return bucket if request.param == "bucket" else tmp_path / "lab"


@pytest.fixture
def outage(bucket, monkeypatch):
    """`outage(*requests)` makes the bucket fail them as a client does, with an error of its own."""

    def fail(*args, **kwargs):
        raise RuntimeError("no connection")

    def begin(*requests):
        for request in requests:
            monkeypatch.setattr(type(bucket.fs), request, fail)

    return begin
