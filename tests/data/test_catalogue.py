"""Downloads, from a loopback server that stands in for the catalogue's addresses."""

import concurrent.futures
import hashlib
import http.server
import os
import socket
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds
import toys

import bcl_jax as bj
from bcl_jax import cli

REMEDIES = r"(?s)bcl-jax prepare mnist.*data\.dir.*:quick"


def serve_catalogue(monkeypatch, folder, port):
    infos = {
        f"http://127.0.0.1:{port}/{path.name}": tfds.download.checksums.UrlInfo(
            tfds.core.utils.Size(path.stat().st_size),
            hashlib.sha256(path.read_bytes()).hexdigest(),
            path.name,
        )
        for path in folder.iterdir()
    }
    monkeypatch.setattr(type(tfds.builder("mnist")), "url_infos", infos)
    return infos


@pytest.fixture
def served(tmp_path):
    return toys.write_idx(tmp_path / "served")


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves a folder. Each GET first takes the next of the server's `faults`."""

    def do_GET(self):
        fault = self.server.faults.pop(0) if self.server.faults else None
        content = (self.server.folder / self.path.rpartition("/")[2]).read_bytes()
        self.send_response({"redirect": 302, "missing": 404}.get(fault, 200))
        self.send_header("Location", f"/moved{self.path}")
        if fault != "cut unannounced":
            self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content[:-9] if fault in ("cut", "cut unannounced") else content)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(served):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.faults = served, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def infos(served, server, monkeypatch):
    return serve_catalogue(monkeypatch, served, server.server_port)


def assert_loads():
    np.testing.assert_array_equal(bj.load_dataset("mnist").train.x, toys.idx_arrays()[0])


@pytest.mark.usefixtures("infos")
def test_a_download_follows_redirects_shows_progress_and_may_be_shared(server, capsys, tmp_path):
    server.faults.append("redirect")
    umask = os.umask(0o022)
    try:
        assert_loads()
    finally:
        os.umask(umask)
    assert "100%" in capsys.readouterr().err
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("tfds/**/*.gz")} == {0o644}


@pytest.mark.usefixtures("infos")
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("cut", "Connection broken"), ("cut unannounced", "does not match"), ("missing", "404")],
)
def test_a_failure_has_its_own_cause_and_spoils_no_later_try(server, fault, cause):
    server.faults.append(fault)
    with pytest.raises(bj.UserError, match=cause):
        bj.load_dataset("mnist")
    assert_loads()


@pytest.mark.usefixtures("infos")
def test_several_downloads_at_once_all_succeed():
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(bj.load_dataset, ["mnist"] * 3))
    assert [len(dataset.train.y) for dataset in datasets] == [40] * 3


def forbid_sockets(monkeypatch):
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("Network is unreachable")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    return attempts


@pytest.mark.usefixtures("infos")
def test_prepared_data_trains_with_no_connection_attempt(monkeypatch, tmp_path, capsys):
    assert cli.main(["prepare", "mnist"]) == 0
    assert "40 training and 20 test" in capsys.readouterr().out
    attempts = forbid_sockets(monkeypatch)
    assert_loads()
    assert cli.main(["run", "--config=smnist_icl:sgd", f"--workdir={tmp_path}"]) == 0
    assert attempts == []


def test_tfds_finds_the_download_in_its_own_cache(infos, tmp_path, monkeypatch):
    bj.load_dataset("mnist")
    attempts = forbid_sockets(monkeypatch)
    manager = tfds.download.DownloadManager(
        download_dir=tmp_path / "tfds/downloads", dataset_name="mnist", url_infos=infos
    )
    monkeypatch.setattr(manager, "_download", attempts.append)
    assert [path.stat().length for path in manager.download(list(infos))] == [
        i.size for i in infos.values()
    ]
    assert attempts == []


@pytest.mark.usefixtures("infos")
@pytest.mark.parametrize(
    "spoil", [lambda b: b[::-1], lambda b: b"<html>Please log in</html>", lambda b: b * 2]
)
def test_a_wrong_download_is_not_kept(served, tmp_path, spoil):
    path = served / "train-images-idx3-ubyte.gz"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(bj.UserError, match="does not match the known hash"):
        bj.load_dataset("mnist")
    assert not list(tmp_path.glob("tfds/downloads/mnist/*"))


@pytest.mark.usefixtures("infos")
def test_a_damaged_cache_is_downloaded_again(tmp_path):
    bj.load_dataset("mnist")
    for path in tmp_path.glob("tfds/downloads/mnist/*.gz"):
        path.write_bytes(b"")
    assert_loads()


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "kmnist"])
def test_no_network_and_no_data_names_the_remedies(name, offline):
    with pytest.raises(bj.UserError, match=REMEDIES.replace("mnist", name)):
        bj.load_dataset(name)
    assert len(offline) == 1


def test_a_silent_server_is_given_up_on(served, monkeypatch):
    monkeypatch.setattr("bcl_jax.sources.tfds.TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        serve_catalogue(monkeypatch, served, silent.getsockname()[1])
        with pytest.raises(bj.UserError, match=REMEDIES):
            bj.load_dataset("mnist")
