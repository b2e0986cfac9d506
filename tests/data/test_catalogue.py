"""Downloads, from a loopback server that stands in for the catalogue's addresses."""

import functools
import hashlib
import http.server
import socket
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds
import toys

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.data.readers import tfds as catalogue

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


@pytest.fixture
def infos(served, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield serve_catalogue(monkeypatch, served, server.server_port)
        finally:
            server.shutdown()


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
    np.testing.assert_array_equal(bj.load_dataset("mnist").train.x, toys.idx_arrays()[0])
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
def test_a_wrong_download_is_not_kept(served, tmp_path):
    (served / "train-images-idx3-ubyte.gz").write_bytes(b"<html>Please log in</html>")
    with pytest.raises(bj.UserError, match="wrong checksum"):
        bj.load_dataset("mnist")
    assert not list(tmp_path.glob("tfds/**/*.gz"))


@pytest.mark.usefixtures("infos")
def test_a_damaged_cache_is_noticed(tmp_path):
    bj.load_dataset("mnist")
    next(tmp_path.glob("tfds/downloads/mnist/*.gz")).write_bytes(b"")
    with pytest.raises(bj.UserError, match="is damaged"):
        bj.load_dataset("mnist")


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "kmnist"])
def test_no_network_and_no_data_names_the_remedies(name, monkeypatch):
    attempts = forbid_sockets(monkeypatch)
    with pytest.raises(bj.UserError, match=REMEDIES.replace("mnist", name)):
        bj.load_dataset(name)
    assert len(attempts) == 1


def test_a_silent_server_is_given_up_on(served, monkeypatch):
    monkeypatch.setattr(catalogue, "TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        serve_catalogue(monkeypatch, served, silent.getsockname()[1])
        with pytest.raises(bj.UserError, match=REMEDIES):
            bj.load_dataset("mnist")


def test_a_hanging_name_lookup_is_given_up_on(monkeypatch):
    monkeypatch.setattr(catalogue, "TIMEOUT_SECONDS", 0.2)
    released = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: released.wait(30) and [])
    with pytest.raises(bj.UserError, match="no answer"):
        bj.load_dataset("mnist")
    released.set()
